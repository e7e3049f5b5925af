"""What one study shows at and around the site of a lesion or focus of the other, segmented there or not."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from model_core.comparison.registration import RigidTransform, find_local_shift
from model_core.comparison.uptake import TimepointUptake, has_increased
from model_core.imaging.geometry import Array, get_padded_bounding_box, get_spacing_mm
from model_core.result import Lesion, Point

MAX_PET_OFFSET_MM = 30.0  # between a lesion on the CT and its uptake, due to breathing or movement
SPILL_OUT_MM = 9.0  # within this distance of a lesion, uptake may be its own
MAX_DISPLACEMENT_MM = 20.0  # of one focus between two studies, after the CTs around it are matched
LISTED_FOCUS_FACTOR = 1.5  # a focus is listed from an SUVpeak of this × the reference's mean + 2 SD
SURROUNDING_RANGE_MM = 12.0, 24.0
SURROUNDING_PERCENTILE = 90  # high, because a site at the edge of the lung is compared with the mediastinum
SURROUNDING_TOLERANCE_SUV = 0.25  # allows for noise


@dataclass(frozen=True, order=True)
class UptakeMaximum:
    sul_peak: float
    position_mm: Point


@dataclass(frozen=True)
class LesionSite:
    """The position in the study `other` of `lesion`, which belongs to the study `own`."""

    lesion: Lesion
    own: TimepointUptake
    other: TimepointUptake
    to_other: RigidTransform

    @cached_property
    def points(self) -> Array:
        return self.to_other(self.own.timepoint.get_lesion_points(self.lesion))

    @property
    def is_in_view(self) -> bool:
        return self.other.timepoint.is_in_view(self.points)

    @property
    def is_near_pet_end(self) -> bool:
        """Whether an offset along z could have moved the lesion's uptake out of the other PET."""
        extremes = self.points.mean(axis=0) + np.outer([-1, 1], [0, 0, MAX_PET_OFFSET_MM])
        return not self.other.timepoint.is_in_view(extremes)

    def is_near(self, point: Point) -> bool:
        return bool(np.linalg.norm(self.points - point, axis=1).min() <= MAX_PET_OFFSET_MM)

    def is_at_background(self) -> bool:
        """Return whether the uptake is at most the reference's mean and, within noise, the surrounding tissue's."""
        timepoint, reference = self.other.timepoint, self.other.reference
        points, distances_mm = self._neighbourhood
        shell = points[(distances_mm > SURROUNDING_RANGE_MM[0]) & (distances_mm <= SURROUNDING_RANGE_MM[1])]
        if (site_peak := timepoint.estimate_suv_peak(self.points)) is None or not len(shell):
            return False
        surrounding = float(np.percentile(timepoint.sample_suv_peaks(shell), SURROUNDING_PERCENTILE))
        return site_peak <= min(reference.suv_mean, surrounding + SURROUNDING_TOLERANCE_SUV)

    def find_unsegmented_maxima(self) -> list[UptakeMaximum]:
        """Return the other study's avid local maxima outside its lesions that could be this lesion's uptake.

        A maximum is a neighbour's if it is clear of the lesion and this study has as much uptake at its position.
        """
        timepoint = self.other.timepoint
        points, distances_mm = self._neighbourhood
        is_candidate = timepoint.is_local_maximum(points) & ~timepoint.is_measured_at(points)
        points, distances_mm = points[is_candidate], distances_mm[is_candidate]
        peaks = timepoint.sample_suv_peaks(points).tolist()
        own_peaks = self.own.timepoint.sample_suv_peaks(self.to_other.inverse(points)).tolist()
        return [
            UptakeMaximum(self.other.to_sul(peak), tuple(point))
            for point, distance_mm, peak, own_peak in zip(points.tolist(), distances_mm, peaks, own_peaks, strict=True)
            if self.other.is_avid(peak)
            and (distance_mm <= SPILL_OUT_MM or has_increased(self.own.to_sul(own_peak), self.other.to_sul(peak)))
        ]

    @cached_property
    def _neighbourhood(self) -> tuple[Array, Array]:
        """The other study's voxel centres within `MAX_PET_OFFSET_MM` of the site, and their distances from it."""
        grid = self.other.timepoint.overview.suv.grid
        points = self.points[grid.contains(grid.to_indices(self.points))]
        if not len(points):
            return points, np.empty(0)
        grid = grid.crop(get_padded_bounding_box(grid, points, MAX_PET_OFFSET_MM))
        is_outside = np.ones(grid.shape, bool)
        is_outside[tuple(grid.to_indices(points).T)] = False
        distances_mm = ndimage.distance_transform_edt(is_outside, get_spacing_mm(grid))
        is_near = distances_mm <= MAX_PET_OFFSET_MM
        return grid.to_points(np.argwhere(is_near)), distances_mm[is_near]


@dataclass(frozen=True, eq=False)
class PointSite:
    """The position in the study `other` of `point`, an uptake maximum of the study `own`, anywhere in the body."""

    point: Point
    own: TimepointUptake
    other: TimepointUptake
    to_other: RigidTransform

    @cached_property
    def ct_position_mm(self) -> Array:
        """The rigidly registered position on the other CT, corrected by matching the two CTs around it."""
        own, other = self.own.timepoint, self.other.timepoint
        point = np.subtract(self.point, own.result.study.pet_offset_mm)
        shift_mm = find_local_shift(own.overview.ct, other.overview.ct, point, self.to_other)
        return np.asarray(self.to_other(point) + shift_mm)

    @property
    def position_mm(self) -> Array:
        """The position on the other PET, which may be offset from its CT."""
        return np.asarray(self.ct_position_mm + self.other.timepoint.result.study.pet_offset_mm)

    @property
    def is_in_view(self) -> bool:
        """Whether both overviews cover the position. An overview ends where its CT does, even if the PET continues."""
        return self.other_site_peak is not None and self.own_suv_peak > 0

    @cached_property
    def own_suv_peak(self) -> float:
        return float(self.own.timepoint.sample_suv_peaks(np.array([self.point]))[0])

    @cached_property
    def other_site_peak(self) -> float | None:
        """The other study's SUVpeak at the position. None outside its PET."""
        return self.other.timepoint.estimate_suv_peak(self.position_mm[None])

    @cached_property
    def other_suv_peak(self) -> float | None:
        """The same, or that of a nearby maximum which may be this uptake, displaced by breathing."""
        return (
            round(float(self.other.timepoint.sample_suv_peaks(self._counterpart_points).max()), 2)
            if self.is_in_view
            else None
        )

    @cached_property
    def is_hotter_than_other(self) -> bool:
        """Whether SUVpeak is significantly higher in `own`, or else SUVmax, which a warm neighbour does not mask."""
        if self.other_suv_peak is None:
            return False
        own_max = self.own.timepoint.estimate_suv_max(np.array(self.point))
        other_max = max(map(self.other.timepoint.estimate_suv_max, self._counterpart_points))
        return self._is_increase(self.own_suv_peak, self.other_suv_peak) or self._is_increase(own_max, other_max)

    @property
    def has_listed_counterpart(self) -> bool:
        """Whether the other study has a lesion or an unexplained focus at the position."""
        return bool(self.other.timepoint.is_listed_at(self.position_mm[None], MAX_DISPLACEMENT_MM)[0])

    @property
    def is_physiological_in_other(self) -> bool:
        positions = [focus.suv_max_mm for focus in self.other.timepoint.foci if focus.physiological]
        return any(np.linalg.norm(self.position_mm - position) <= MAX_DISPLACEMENT_MM for position in positions)

    def _is_increase(self, own_suv: float, other_suv: float) -> bool:
        return has_increased(self.other.to_sul(other_suv), self.own.to_sul(own_suv))

    @cached_property
    def _counterpart_points(self) -> Array:
        """The position, and the other study's nearby maxima that this study does not have at theirs.

        A maximum that is hot enough to be listed, but is no lesion or unexplained focus, is physiological.
        """
        timepoint, reference = self.other.timepoint, self.other.reference
        points = timepoint.list_voxel_centres(self.position_mm, MAX_DISPLACEMENT_MM)
        points = points[timepoint.is_local_maximum(points)]
        peaks = timepoint.sample_suv_peaks(points)
        own_peaks = self.own.timepoint.sample_suv_peaks(points - self.position_mm + self.point)
        is_displaced = [
            has_increased(self.own.to_sul(own_peak), self.other.to_sul(peak))
            for own_peak, peak in zip(own_peaks.tolist(), peaks.tolist(), strict=True)
        ]
        is_faint = peaks < LISTED_FOCUS_FACTOR * reference.suv_mean + 2 * reference.suv_sd
        is_counterpart = np.array(is_displaced, bool) & (is_faint | timepoint.is_listed_at(points, SPILL_OUT_MM))
        return np.vstack([self.position_mm, points[is_counterpart]])
