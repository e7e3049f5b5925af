"""Pair and rank the CT and PET series of a study. Lower rank keys are better."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from model_core.dicom.parsing.frames import find_nearest_datetime
from model_core.dicom.series.image_series import Series
from model_core.dicom.suv.conversion import SuvScale
from model_core.dicom.suv.injection import MIDNIGHT, PLACEHOLDER_DATE
from model_core.errors.study import FramesOfReferenceDifferError, NoOverlapError

IDEAL_UPTAKE_MINUTES = 60
SAME_EXAM_MINUTES = 30
IDEAL_CT_STEP_MM = 2.5
MIN_STACK_SLICES = 10
# Matches spectral maps, subtractions and slab projections. Older scanners label them only in free text.
COMPUTED_IMAGE_PATTERN = re.compile(
    r"iodine|subtract|z.?eff|eff\w*.z\b|electron|mat_"
    r"|(?<![a-z])(vnc|vue|vmi|md|rho|monoe?|\d+ ?kev|mi(ni)?p|mu.?map)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PetSeries:
    series: Series
    scale: SuvScale


@dataclass(frozen=True)
class SeriesPair:
    ct: Series
    pet: PetSeries | None

    @property
    def series(self) -> list[Series]:
        return [self.ct, self.pet.series] if self.pet else [self.ct]

    @property
    def has_frame_of_reference(self) -> bool:
        return all(series.frame_of_reference for series in self.series)

    @property
    def shares_frame_of_reference(self) -> bool:
        return self.has_frame_of_reference and self.is_registered

    @property
    def is_registered(self) -> bool:
        """Whether the headers place the PET in the CT's coordinates."""
        return self.pet is None or _is_registered(self.ct, self.pet.series)


def rank_pairs(cts: list[Series], pets: list[PetSeries]) -> list[SeriesPair]:
    """Return the overlapping CT and PET pairs, best first. Raise if there are none.

    If the headers register any pair, only such pairs are returned. Otherwise `check_pet_alignment` must accept one.
    """
    pairs = [(ct, pet) for pet in pets for ct in cts]
    registered = [(ct, pet) for ct, pet in pairs if _is_registered(ct, pet.series)]
    overlapping = [(ct, pet) for ct, pet in registered or pairs if _compute_pet_overlap_fraction(ct, pet.series) > 0]
    if not (registered or overlapping):
        raise FramesOfReferenceDifferError(
            "The PET and the CT do not share a Frame of Reference UID (0020,0052), and their positions do not overlap. "
            "Send the CT that was acquired with the PET, or set use_pet=false.",
        )
    if not overlapping:
        raise NoOverlapError(
            "The PET and the CT show different parts of the body. Send a matching pair, or set use_pet=false.",
        )
    return [SeriesPair(ct, pet) for ct, pet in sorted(overlapping, key=lambda pair: _rank_pair(*pair))]


def is_attenuation_corrected(pet: Series) -> bool | None:
    """Return whether `pet` is attenuation-corrected, or None if its header does not specify it."""
    if corrections := pet.first_frame.get_text("CorrectedImage"):
        return "ATTN" in corrections.upper()
    return {"YES": True, "NO": False}.get(pet.first_frame.get_text("AttenuationCorrected"))


def rank_ct(ct: Series) -> tuple[float, ...]:
    length = np.ptp(ct.grid.slice_positions)
    step = length / max(len(ct.frames) - 1, 1) or ct.grid.thickness
    deviation = round(abs(np.log(step / IDEAL_CT_STEP_MM)), 1)
    return len(ct.frames) < MIN_STACK_SLICES, _get_derivation_level(ct), ct.is_lossy, deviation, -round(length / 10)


def rank_pet(pet: PetSeries) -> tuple[float, ...]:
    uptake = pet.scale.method.uptake_minutes
    deviation = round(abs(uptake - IDEAL_UPTAKE_MINUTES) / 10) if uptake else np.inf
    return len(pet.series.frames) < MIN_STACK_SLICES, not is_attenuation_corrected(pet.series), deviation


def _rank_pair(ct: Series, pet: PetSeries) -> tuple[float, ...]:
    minutes = _compute_minutes_apart(ct, pet.series)
    minutes = SAME_EXAM_MINUTES if minutes is None else minutes
    return (
        len(ct.frames) < MIN_STACK_SLICES,
        not SeriesPair(ct, pet).has_frame_of_reference,
        minutes > SAME_EXAM_MINUTES,
        *rank_pet(pet),
        _get_derivation_level(ct),
        round(minutes),
        -round(_compute_pet_overlap_fraction(ct, pet.series), 1),
    )


def _get_derivation_level(ct: Series) -> int:
    """Return 0 for an original CT, 1 for a derived one, and 2 if it matches COMPUTED_IMAGE_PATTERN."""
    image_type = ct.first_frame.get_text("ImageType")
    if COMPUTED_IMAGE_PATTERN.search(f"{image_type} {ct.description}"):
        return 2
    return int("DERIVED" in image_type or ct.first_frame.get_text("RescaleType") in ("US", "HU_MOD"))


def _is_registered(ct: Series, pet: Series) -> bool:
    """Compare the Frame of Reference UIDs. If either is missing, require acquisition within SAME_EXAM_MINUTES."""
    if ct.frame_of_reference and pet.frame_of_reference:
        return ct.frame_of_reference == pet.frame_of_reference
    minutes, days = _compute_minutes_apart(ct, pet), [series.first_frame.acquisition_date for series in (ct, pet)]
    return minutes is not None and minutes <= SAME_EXAM_MINUTES and (None in days or days[0] == days[1])


def _compute_minutes_apart(ct: Series, pet: Series) -> float | None:
    # Anonymizers replace times with exactly 00:00:00.
    if (
        ct.acquisition_time is None
        or pet.acquisition_time is None
        or ct.acquisition_time == pet.acquisition_time == MIDNIGHT
    ):
        return None
    ct_time = datetime.combine(PLACEHOLDER_DATE, ct.acquisition_time)
    return abs(find_nearest_datetime(pet.acquisition_time, ct_time) - ct_time) / timedelta(minutes=1)


def _compute_pet_overlap_fraction(ct: Series, pet: Series) -> float:
    (ct_low, ct_high), (low, high) = ct.z_range_mm, pet.z_range_mm
    return (min(high, ct_high) - max(low, ct_low)) / (high - low)
