"""Which points a PET covers, and the fraction of the lungs that lies outside the CT or the PET."""

from dataclasses import dataclass

import numpy as np

from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.lungs import Lungs
from model_core.result import AnalysisWarning

NEGLIGIBLE_FRACTION = 0.01
MIN_TRUNCATED_AREA_FRACTION = 0.1
TYPICAL_LUNG_HEIGHT_MM = 240
MIN_TRUNCATED_MM = 20


@dataclass(frozen=True)
class LungCoverage:
    fraction_outside_ct: float  # extrapolated from the cross-sections at the ends of the CT
    fraction_outside_pet: float  # of the lung volume within the CT

    @property
    def is_complete(self) -> bool:
        return max(self.fraction_outside_ct, self.fraction_outside_pet) < NEGLIGIBLE_FRACTION

    @property
    def rank(self) -> float:
        """The covered fraction in 5% steps, so that a small difference does not override the ranking by headers."""
        return round((1 - self.fraction_outside_ct) * (1 - self.fraction_outside_pet) * 20)

    def get_warnings(self) -> list[AnalysisWarning]:
        warnings = []
        if self.fraction_outside_ct >= NEGLIGIBLE_FRACTION:
            detail = (
                f"The CT ends within the lungs. An estimated {self.fraction_outside_ct:.0%} of them was not searched."
            )
            warnings.append(AnalysisWarning(code="lungs_cut_off", detail=detail))
        if self.fraction_outside_pet >= NEGLIGIBLE_FRACTION:
            detail = (
                f"The PET does not cover {self.fraction_outside_pet:.0%} of the lungs. "
                "That part was searched on CT alone."
            )
            warnings.append(AnalysisWarning(code="pet_partial_coverage", detail=detail))
        return warnings


def is_within_pet(pet: Grid | Volume, points: Array) -> Array:
    """Return whether `pet` covers each of (n, 3) `points`.

    A `Volume` does not cover its padding: its all-zero slices, and the pixels that are zero in every slice.
    """
    grid = pet.grid if isinstance(pet, Volume) else pet
    indices = grid.to_indices(points)
    is_covered = grid.contains(indices)
    if isinstance(pet, Volume) and (is_zero := is_covered & (pet.sample_nearest(points) == 0)).any():
        slices, rows, columns = indices[is_zero].T
        padding_slices = [index for index in np.unique(slices) if not pet.voxels[index].any()]
        is_covered[is_zero] = ~np.isin(slices, padding_slices) & pet.voxels.any(axis=0)[rows, columns]
    return is_covered


def compute_lung_coverage(lungs: Lungs, pet: Grid | Volume | None) -> LungCoverage:
    points = lungs.aerated.grid.to_points(np.argwhere(lungs.aerated.voxels[:, ::2, ::2]) * [1, 2, 2])
    fraction_outside_pet = 0.0 if pet is None else float(1 - is_within_pet(pet, points).mean())
    return LungCoverage(_estimate_truncated_fraction(lungs), fraction_outside_pet)


def _estimate_truncated_fraction(lungs: Lungs) -> float:
    """Estimate the lung fraction outside the CT, assuming a linear taper to zero at `TYPICAL_LUNG_HEIGHT_MM`."""
    areas, step_mm = lungs.aerated.voxels.sum(axis=(1, 2)), lungs.aerated.grid.thickness
    truncated_areas = [area for area in areas[[0, -1]] if area > MIN_TRUNCATED_AREA_FRACTION * areas.max()]
    if not truncated_areas:
        return 0.0
    missing_mm = max(TYPICAL_LUNG_HEIGHT_MM - np.count_nonzero(areas) * step_mm, MIN_TRUNCATED_MM)
    missing_volume = np.mean(truncated_areas) * missing_mm / 2
    return float(missing_volume / (missing_volume + areas.sum() * step_mm))
