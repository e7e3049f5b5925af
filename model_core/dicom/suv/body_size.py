"""Patient weight, height and sex, and the body size measures that normalize an SUV."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from pydicom.datadict import dictionary_description, tag_for_keyword
from pydicom.tag import Tag

from model_core.dicom.parsing.frames import Frame, parse_number, select_distinct_frames
from model_core.errors import McifError
from model_core.errors.study import SuvNotComputableError
from model_core.options import HEIGHT_RANGE_M, WEIGHT_RANGE_KG, Options, Sex
from model_core.result import AnalysisWarning

# (male, female) formulas by SUV Type: mass in kg from weight `w` in kg and height `h` in cm (PS3.3 C.8.9.1.1.3).
Formula = Callable[[float, float], float]
MASS_FORMULAS: dict[str, tuple[Formula, Formula]] = {
    "LBM": (lambda w, h: 1.10 * w - 120 * (w / h) ** 2, lambda w, h: 1.07 * w - 148 * (w / h) ** 2),
    "LBMJAMES128": (lambda w, h: 1.10 * w - 128 * (w / h) ** 2, lambda w, h: 1.07 * w - 148 * (w / h) ** 2),
    "LBMJANMA": (
        lambda w, h: 9270 * w / (6680 + 216 * w / (h / 100) ** 2),
        lambda w, h: 9270 * w / (8780 + 244 * w / (h / 100) ** 2),
    ),
    "IBW": (lambda w, h: 48.0 + 1.06 * (h - 152), lambda w, h: 45.5 + 0.91 * (h - 152)),
}


def make_attribute_error(keyword: str, value: object, resolution: str = "Correct the header") -> McifError:
    tag = Tag(tag_for_keyword(keyword) or 0)
    state = "is missing" if value in (None, "") else f"is {value}, which is implausible or ambiguous"
    return SuvNotComputableError(
        f"The PET's {dictionary_description(tag)} {tag} {state}. {resolution}, or set use_pet=false."
    )


def get_consistent_value[Value](
    keyword: str, values: list[Value | None], resolution: str = "Correct the header"
) -> Value | None:
    """Return the value common to all slices, ignoring None. Raise if `values` conflict (floats by over 0.1%)."""
    unique_values = list(dict.fromkeys(value for value in values if value is not None))
    conflicting_values = [
        other
        for other in unique_values[1:]
        if not (isinstance(other, float) and abs(other - unique_values[0]) < 1e-3 * other)  # type: ignore[operator]
    ]
    if conflicting_values:
        raise make_attribute_error(
            keyword, f"{unique_values[0]} on some slices and {conflicting_values[0]} on others", resolution
        )
    return unique_values[0] if unique_values else None


def get_consistent_text(frames: list[Frame], keyword: str) -> str:
    return (
        get_consistent_value(keyword, [frame.get_text(keyword) for frame in select_distinct_frames(frames, keyword)])
        or ""
    )


@dataclass(frozen=True)
class BodySize:
    """Patient weight, height and sex. A field is None if it is missing or implausible."""

    weight_kg: float | None = None
    height_m: float | None = None
    sex: str | None = None

    @classmethod
    def from_frames(cls, frames: list[Frame]) -> BodySize:
        """Read the values from the headers. An attribute that differs between `frames` is None."""
        weight, height, sex = (
            _get_unique_value(frames, keyword) for keyword in ("PatientWeight", "PatientSize", "PatientSex")
        )
        return cls(
            _convert_to_range(parse_number(weight), WEIGHT_RANGE_KG, unit_divisor=1000),
            _convert_to_range(parse_number(height), HEIGHT_RANGE_M, unit_divisor=100),
            str(sex).upper() if str(sex).upper() in get_args(Sex) else None,
        )

    @classmethod
    def from_options(cls, options: Options) -> BodySize:
        return cls(options.patient_weight_kg, options.patient_height_m, options.patient_sex)

    def with_fallback(self, fallback: BodySize) -> BodySize:
        """Return a copy whose missing fields are taken from `fallback`."""
        return BodySize(
            self.weight_kg or fallback.weight_kg, self.height_m or fallback.height_m, self.sex or fallback.sex
        )

    def compute_mass_kg(self, suv_type: str) -> float | None:
        """Return the lean or ideal body mass for `suv_type`. For sex O, average the male and female formulas."""
        if not (self.weight_kg and self.height_m and self.sex):
            return None
        male, female = (formula(self.weight_kg, self.height_m * 100) for formula in MASS_FORMULAS[suv_type])
        return {"M": male, "F": female, "O": (male + female) / 2}[self.sex]

    def to_method_fields(self) -> dict[str, Any]:
        """Return the fields of SuvMethod that describe the patient."""
        # Use Janmahasatian: the James formula, PERCIST's default, decreases with weight in obese patients.
        lean_kg = self.compute_mass_kg("LBMJANMA")
        return {
            "patient_weight_kg": self.weight_kg,
            "patient_height_m": self.height_m and round(self.height_m, 3),
            "patient_sex": self.sex,
            "lean_mass_kg": lean_kg and round(lean_kg, 3),
            "lean_mass_formula": "Janmahasatian" if lean_kg else None,
        }


def _convert_to_range(value: float | None, limits: tuple[float, float], unit_divisor: float) -> float | None:
    """Return `value` or `value / unit_divisor` (g to kg, cm to m), whichever is within `limits`, else None."""
    candidates = (value, value / unit_divisor) if value else ()
    return next((candidate for candidate in candidates if limits[0] <= candidate <= limits[1]), None)


def _get_unique_value(frames: list[Frame], keyword: str) -> object:
    values = [frame.get(keyword) for frame in select_distinct_frames(frames, keyword)]
    return values[0] if values and all(value == values[0] for value in values) else None


def check_inferred_units(frames: list[Frame]) -> list[AnalysisWarning]:
    header_size = BodySize.from_frames(frames)
    parsed_values = (("Weight", header_size.weight_kg, "grams"), ("Size", header_size.height_m, "centimetres"))
    return [
        AnalysisWarning(code="unit_inferred", detail=f"Patient's {name} {header_value:g} was read as {unit}.")
        for name, value, unit in parsed_values
        if value and (header_value := parse_number(_get_unique_value(frames, f"Patient{name}"))) != value
    ]


def _make_missing_value_error(frames: list[Frame], keyword: str, option: str) -> McifError:
    return make_attribute_error(
        keyword,
        " or ".join(frame.get_text(keyword) for frame in select_distinct_frames(frames, keyword)[:2]),
        f"Give {option}",
    )


def compute_normalization_factor(suv_type: str, size: BodySize, frames: list[Frame]) -> float:
    """Return the body size term of `suv_type`: grams, or cm² for BSA. `frames` is only used in error messages."""
    if suv_type not in (*MASS_FORMULAS, "BW", "BSA"):
        raise make_attribute_error("SUVType", suv_type)
    if not size.weight_kg:
        raise _make_missing_value_error(frames, "PatientWeight", "patient_weight_kg")
    if suv_type == "BW":
        return size.weight_kg * 1000
    if size.height_m and suv_type == "BSA":
        return float(71.84 * size.weight_kg**0.425 * (size.height_m * 100) ** 0.725)  # Du Bois, in cm²
    if size.height_m and not size.sex:
        raise _make_missing_value_error(frames, "PatientSex", "patient_sex")
    if not size.height_m or (mass_kg := size.compute_mass_kg(suv_type) or 0) <= 0:
        raise _make_missing_value_error(frames, "PatientSize", "patient_height_m")
    return mass_kg * 1000
