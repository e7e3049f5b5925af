"""Compute the factors that convert a PET's rescaled values to SUVbw."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from model_core.dicom.parsing.frames import Frame, get_first_item
from model_core.dicom.suv.body_size import (
    BodySize,
    check_inferred_units,
    compute_normalization_factor,
    get_consistent_text,
    make_attribute_error,
)
from model_core.dicom.suv.decay_reference_time import (
    check_corrected_to_injection,
    check_not_corrected,
    resolve_reference_time,
)
from model_core.dicom.suv.injection import DecayTimeline, read_dose_bq
from model_core.dicom.suv.tracers import identify_tracer
from model_core.errors import McifError
from model_core.errors.study import PetNotQuantitativeError
from model_core.imaging.geometry import Array
from model_core.result import AnalysisWarning, SuvMethod

PHILIPS_TO_SUV, PHILIPS_TO_ACTIVITY = 0x70531000, 0x70531009
# Maps the coded units of an Enhanced PET to the equivalent (Units, SUV Type).
CODED_UNITS = {
    "Bq/ml": ("BQML", ""),
    "g/ml{SUVbw}": ("GML", "BW"),
    "g/ml{SUVlbm}": ("GML", "LBM"),
    "g/ml{SUVlbm(James128)}": ("GML", "LBMJAMES128"),
    "g/ml{SUVlbm(Janma)}": ("GML", "LBMJANMA"),
    "g/ml{SUVibw}": ("GML", "IBW"),
    "cm2/ml{SUVbsa}": ("CM2ML", "BSA"),
}


@dataclass(frozen=True)
class SuvScale:
    factors: Array  # one per frame
    method: SuvMethod
    warnings: list[AnalysisWarning]


def compute_suv_scale(frames: list[Frame], overrides: BodySize | None = None) -> SuvScale:
    """Compute the SUVbw factor of each frame. Fields set in `overrides` replace the header's values."""
    conversion = _SuvConversion(frames, overrides or BodySize())
    factors = np.broadcast_to(conversion.compute_factors(), len(frames))
    with suppress(McifError):
        # Report the uptake time even if the factors do not depend on it.
        conversion.record_times(conversion.decay or DecayTimeline.from_frames(frames, conversion.tracer.name, []))
    factor = float(factors[0]) if np.ptp(factors) == 0 else None
    return SuvScale(factors, SuvMethod(factor=factor, **conversion.method_fields), conversion.warnings)


def read_units(frames: list[Frame]) -> tuple[str, str]:
    """Return Units and SUV Type."""
    if header_units := get_consistent_text(frames, "Units"):
        return header_units.upper(), get_consistent_text(frames, "SUVType").upper()
    items = [get_first_item(frame.get("MeasurementUnitsCodeSequence")) for frame in frames]
    code = get_consistent_text(items, "CodeValue")
    return CODED_UNITS.get(code.replace("/mL", "/ml"), (code, ""))


class _SuvConversion:
    def __init__(self, frames: list[Frame], overrides: BodySize) -> None:
        self.frames, self.first_frame = frames, frames[0]
        self.tracer = identify_tracer(frames)
        self.decay: DecayTimeline | None = None
        self.warnings = [*check_inferred_units(frames), *self.tracer.warnings]
        self.header_size, self.overrides = BodySize.from_frames(frames), overrides
        self.size = overrides.with_fallback(self.header_size)
        self.method_fields = self.size.to_method_fields() | {"tracer": self.tracer.name}

    def compute_factors(self) -> Array | float:
        unit, suv_type = read_units(self.frames)
        if unit == "BQML":
            return self._convert_activity("BQML")
        if unit in ("GML", "CM2ML"):
            suv_type = "BSA" if unit == "CM2ML" else suv_type or "BW"
            return self._convert_suv(f"{unit}, SUV type {suv_type}", suv_type)
        if unit != "CNTS":
            raise PetNotQuantitativeError(
                f"The PET's Units (0054,1001) are {unit or 'missing'}, which give no SUV. "
                "Send the corrected PET, or set use_pet=false.",
            )
        return self._convert_philips_counts()

    def record_times(self, decay: DecayTimeline) -> None:
        self.method_fields |= {
            "half_life_s": decay.half_life_s,
            "injection_time": decay.format_time(decay.injected_at),
            "uptake_minutes": round((decay.scanned_at - decay.injected_at).total_seconds() / 60, 1),
        }

    def _convert_philips_counts(self) -> Array | float:
        to_suv, to_activity = (
            np.array([frame.get_number(tag) or 0.0 for frame in self.frames])
            for tag in (PHILIPS_TO_SUV, PHILIPS_TO_ACTIVITY)
        )
        has_suv, has_activity = (to_suv > 0).all(), (to_activity > 0).all()
        if has_suv and not (has_activity and self.overrides.weight_kg):
            return to_suv * self._convert_suv("CNTS, Philips SUV factor", self.first_frame.get_text("SUVType") or "BW")
        if has_activity:
            return to_activity * self._convert_activity("CNTS, Philips activity factor")
        raise PetNotQuantitativeError(
            "The PET's Units (0054,1001) are CNTS, with no factor in (7053,1000) or (7053,1009). "
            "Export it with its private tags, or set use_pet=false.",
        )

    def _convert_suv(self, method: str, suv_type: str) -> float:
        """Return the factor from `suv_type`, normalized with the header's body size, to SUVbw with any overrides."""
        self.method_fields["method"] = method
        if suv_type == "BW" and not self.header_size.weight_kg:
            if self.overrides.weight_kg:
                detail = (
                    "The PET is already in SUVbw and does not say for what weight, so patient_weight_kg changed no SUV."
                )
                self.warnings.append(AnalysisWarning(code="weight_not_used", detail=detail))
            return 1.0
        return self._get_weight_grams() / compute_normalization_factor(
            suv_type, self.header_size.with_fallback(self.overrides), self.frames
        )

    def _convert_activity(self, method: str) -> Array | float:
        grams = self._get_weight_grams()
        correction = get_consistent_text(self.frames, "DecayCorrection").upper() or {"YES": "START", "NO": "NONE"}.get(
            self.first_frame.get_text("DecayCorrected")
        )
        dose = read_dose_bq(self.frames, self.warnings)
        self.method_fields |= {"method": f"{method}, {correction}", "injected_dose_bq": dose}
        return grams / (dose * self._compute_remaining_fraction(correction))

    def _compute_remaining_fraction(self, correction: str | None) -> Array | float:
        """Return the fraction of the injected dose that remains at the reference time of the pixel values."""
        if correction == "ADMIN":
            self.method_fields["reference_source"] = "injection time"
            with suppress(McifError):
                check_corrected_to_injection(
                    self.frames, DecayTimeline.from_frames(self.frames, self.tracer.name, []), self.warnings
                )
            return 1.0
        if correction not in ("START", "NONE"):
            raise make_attribute_error("DecayCorrection", correction)
        decay = self.decay = DecayTimeline.from_frames(self.frames, self.tracer.name, self.warnings)
        if correction == "NONE":
            self.method_fields["reference_source"] = "each slice's acquisition"
            check_not_corrected(self.frames, decay, self.warnings)
            return np.array(
                [decay.compute_remaining_fraction(decay.compute_mean_activity_time(frame)) for frame in self.frames]
            )
        source, reference_time = resolve_reference_time(self.frames, decay, self.warnings)
        self.method_fields |= {"reference_time": decay.format_time(reference_time), "reference_source": source}
        return decay.compute_remaining_fraction(reference_time)

    def _get_weight_grams(self) -> float:
        return compute_normalization_factor("BW", self.size, self.frames)
