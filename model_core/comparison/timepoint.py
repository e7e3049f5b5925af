"""The baseline or the follow-up of a comparison: a result and its overview images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from model_core.comparison.overview import MARGIN_MM, SUV_STEP, VOXEL_MM, Overview
from model_core.imaging.coverage import is_within_pet
from model_core.imaging.geometry import Array, Volume, compute_voxel_centres, get_padded_bounding_box
from model_core.imaging.lungs import AERATED_HU, Lungs, segment_lungs
from model_core.measurement.other_uptake import find_other_uptake
from model_core.measurement.suv_peak import PEAK_RADIUS_MM
from model_core.result import Focus, Lesion, Result, aggregate_known
from model_core.scan import Scan

CLEAR_LUNG_RADIUS_MM, MIN_CLEAR_LUNG_FRACTION = 8, 0.8  # the fraction allows for vessels
LUNG_END_TOLERANCE_MM = 15  # between the lungs of the original CT and those of the overview
LUNG_SAMPLE_STEP = 4  # in voxels
MIN_COVERED_FRACTION = 0.95  # allows for the 3 mm voxels and for registration error


@dataclass(frozen=True)
class PatientIdentity:
    patient_id: str | None
    sex: str
    birth_date: str


@dataclass(frozen=True)
class Timepoint:
    result: Result
    overview: Overview

    @property
    def patient(self) -> PatientIdentity:
        study = self.result.study
        sex = study.suv.patient_sex if study.suv else None
        return PatientIdentity(study.patient_id, sex or self.overview.sex, self.overview.birth_date)

    def get_lesion_points(self, lesion: Lesion) -> Array:
        """Return the (n, 3) voxel centres of `lesion`, or its centroid if it covers no overview voxel."""
        inside = self._lesion_indices[self.overview.labels.voxels[tuple(self._lesion_indices.T)] == lesion.id]
        return self.overview.labels.grid.to_points(inside) if len(inside) else np.array([lesion.centroid_mm])

    @cached_property
    def uncovered_lesions(self) -> list[Lesion]:
        """The lesions with unknown uptake. Results before release 0.3.0 have values for partly covered ones."""
        return [
            lesion
            for lesion in self.result.lesions
            if lesion.suv_peak is None or not self.is_in_view(self.get_lesion_points(lesion))
        ]

    @property
    def max_sul_peak(self) -> float | None:
        """The highest SULpeak of all lesions. None if there is no lesion, or if any lesion's is unknown."""
        lesions = self.result.lesions
        is_known = lesions and not self.uncovered_lesions
        return aggregate_known(max, (lesion.sul_peak for lesion in lesions)) if is_known else None

    @cached_property
    def foci(self) -> list[Focus]:
        """The result's `other_uptake`. A result before release 0.3.0 lists only the chest, so it is searched again."""
        result, overview = self.result, self.overview
        if result.other_uptake_z_range_mm is not None:
            return result.other_uptake
        scan = Scan(overview.ct, overview.suv, self._lungs, result.study)
        return find_other_uptake(scan, overview.labels, result.reference.liver)

    def get_focus_number(self, focus: Focus) -> int | None:
        """Return the one-based index of `focus` in the result, or None if the result does not list it."""
        foci = self.result.other_uptake
        return foci.index(focus) + 1 if focus in foci else None

    @property
    def is_wholly_searched(self) -> bool:
        """Whether `foci` covers the whole PET. It does not if an earlier release cropped the overview to the chest."""
        if self.overview.is_whole_study or not self._lungs:
            return True
        suv, (low, high) = self.overview.suv, self._lungs.z_range_mm
        slice_z = suv.grid.get_slice_corners().mean(axis=1)[:, 2]
        margins_mm = np.array([low - slice_z[0], slice_z[-1] - high])
        return not (suv.voxels[[0, -1]].any(axis=(1, 2)) & (margins_mm > MARGIN_MM - LUNG_END_TOLERANCE_MM)).any()

    def sample_lung_points(self) -> Array:
        """Return (n, 3) points that are evenly spread over the aerated lungs."""
        overview, steps = self.overview, (slice(None, None, LUNG_SAMPLE_STEP),) * 3
        is_lung = overview.landmarks.voxels[steps] & (overview.ct.voxels[steps] < AERATED_HU)
        return overview.ct.grid.to_points(np.argwhere(is_lung) * LUNG_SAMPLE_STEP)

    def list_voxel_centres(self, point: Array, radius_mm: float) -> Array:
        """Return the (n, 3) voxel centres within `radius_mm` of `point`, which must lie in the overview."""
        grid = self.overview.suv.grid
        centres = compute_voxel_centres(grid.crop(get_padded_bounding_box(grid, point[None], radius_mm))).reshape(-1, 3)
        return np.asarray(centres[np.linalg.norm(centres - point, axis=1) <= radius_mm])

    def is_listed_at(self, points: Array, tolerance_mm: float) -> Array:
        """Return whether each of (n, 3) `points` is in a lesion, or near the maximum of an unexplained focus."""
        is_listed = self.is_measured_at(points)
        for focus in self.foci:
            if focus.physiological is None:
                is_listed |= np.linalg.norm(points - focus.suv_max_mm, axis=1) <= tolerance_mm
        return is_listed

    def is_in_view(self, points: Array) -> bool:
        """Return whether (n, 3) `points` lie within the PET, or within the CT if there is no PET."""
        suv = self.overview.suv
        covered = (
            (suv.sample_nearest(points) > 0) & is_within_pet(self._uptake_mask, points)
            if self.overview.has_pet
            else suv.grid.contains(suv.grid.to_indices(points))
        )
        return bool(covered.mean() >= MIN_COVERED_FRACTION)

    def is_clear_lung_at(self, point: Array) -> bool:
        """Return whether aerated lung surrounds `point`, which rules out misregistered uptake of the heart."""
        neighbours = point + CLEAR_LUNG_RADIUS_MM * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)
        return bool((self.overview.ct.sample_nearest(neighbours) < AERATED_HU).mean() >= MIN_CLEAR_LUNG_FRACTION)

    def estimate_suv_peak(self, points: Array) -> float | None:
        """Estimate SUVpeak at (n, 3) `points`, with a one-voxel tolerance for misregistration. None outside the PET."""
        if not (self.overview.has_pet and self.is_in_view(points)):
            return None
        return round(float(self.sample_suv_peaks(points).max()), 2)

    def estimate_suv_max(self, point: Array) -> float:
        """Return the highest SUV within two voxels of `point`, which must lie in the overview."""
        return float(self.overview.suv.sample_nearest(self.list_voxel_centres(point, 2 * VOXEL_MM)).max(initial=0))

    def is_measured_at(self, points: Array) -> Array:
        """Return whether each of (n, 3) `points` is in a lesion's mask, moved by that lesion's PET offset."""
        is_measured = np.zeros(len(points), bool)
        for lesion in self.result.lesions:
            is_measured |= self.overview.labels.sample_nearest(points - (lesion.pet_offset_mm or 0)) == lesion.id
        return is_measured

    def is_local_maximum(self, points: Array) -> Array:
        """Return whether the estimated SUVpeak has a local maximum at each of (n, 3) `points`."""
        return np.asarray(self._sample_sphere_means(points, 0) == self.sample_suv_peaks(points))

    def sample_suv_peaks(self, points: Array) -> Array:
        """Return the highest estimated SUVpeak within one voxel of each of (n, 3) `points`."""
        return self._sample_sphere_means(points, 1)

    def _sample_sphere_means(self, points: Array, tolerance_voxels: int) -> Array:
        grid = self.overview.suv.grid
        inside = points[grid.contains(grid.to_indices(points))]
        if not len(inside):
            return np.zeros(len(points))
        spacing = np.r_[grid.slab_thicknesses.mean(), grid.pixel_mm]
        suv = self.overview.suv.crop(get_padded_bounding_box(grid, inside, 3 * spacing.max()))
        # A box filter of 3 × 3 × 3 voxels of 3 mm approximates the SUVpeak sphere and is much faster.
        means = ndimage.uniform_filter(suv.voxels, np.maximum(np.rint(1.5 * PEAK_RADIUS_MM / spacing), 1).astype(int))
        return Volume(ndimage.maximum_filter(means, 2 * tolerance_voxels + 1), suv.grid).sample_nearest(points)

    @cached_property
    def _lungs(self) -> Lungs | None:
        return segment_lungs(self.overview.ct)

    @cached_property
    def _uptake_mask(self) -> Volume:
        """The voxels above `SUV_STEP`, to which the overview raises the PET's zeros, padding included."""
        return Volume(self.overview.suv.voxels > 1.5 * SUV_STEP, self.overview.suv.grid)

    @cached_property
    def _lesion_indices(self) -> Array:
        return np.argwhere(self.overview.labels.voxels)
