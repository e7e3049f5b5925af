"""Threshold the PET, and partition the result into the basins of its local maxima."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Grid, Volume, get_spacing_mm
from model_core.measurement.suv_peak import make_peak_kernel
from model_core.result import ReferenceRegion
from model_core.segmentation.watershed import FULL_CONNECTIVITY, WatershedBasins, denoise_suv

ALWAYS_LISTED_SUV = 7.0
MAX_THRESHOLD_SUV = 6.0  # applies to a liver with metastases, and to tracers that the liver takes up
MIN_SPLIT_VOLUME_ML = 2  # a smaller component is one basin
MAX_WATERSHED_VOXEL_MM = 4.5  # a finer PET is subsampled up to this spacing


@dataclass(frozen=True)
class Thresholds:
    voxel_suv: float = 4.0
    peak_suv: float = 3.4

    @classmethod
    def from_liver(cls, liver: ReferenceRegion | None) -> Self:
        if liver is None:
            return cls()
        measurable_suv = 1.5 * liver.suv_mean + 2 * liver.suv_sd  # as in PERCIST
        return cls(min(2 * liver.suv_mean, MAX_THRESHOLD_SUV), min(measurable_suv, MAX_THRESHOLD_SUV))

    def select_measurable(self, suv: Volume, max_indices: Array) -> Array:
        """Return which of the maxima at (n, 3) `max_indices` have a sufficient SUVpeak or SUVmax."""
        totals, coverage = _sum_peak_spheres(suv, max_indices)
        # Voxels outside the PET count as zero, which penalises its noisy end slices.
        is_intense = suv.voxels[tuple(max_indices.T)] >= min(2 * self.peak_suv, ALWAYS_LISTED_SUV)
        return np.asarray((totals >= self.peak_suv) | (is_intense & (coverage > 0.9)))


def compute_suv_peaks(suv: Volume, indices: Array) -> Array:
    """Return the mean SUV of the 1 mL sphere around each of (n, 3) `indices`."""
    totals, coverage = _sum_peak_spheres(suv, indices)
    return np.asarray(totals / coverage)


@lru_cache(1)
def _get_peak_kernel(grid: Grid) -> Array:
    return make_peak_kernel(grid)


def _sum_peak_spheres(suv: Volume, indices: Array) -> tuple[Array, Array]:
    """Return the weighted sum of the SUVs in each sphere, and the fraction of the sphere that is inside the PET."""
    sphere = _get_peak_kernel(suv.grid)
    weights = sphere[sphere > 0]
    neighbours = (indices[:, None] + np.argwhere(sphere) - np.array(sphere.shape) // 2).reshape(-1, 3)
    is_inside = suv.grid.contains(neighbours)
    values = suv.voxels[tuple(neighbours.clip(0, np.array(suv.grid.shape) - 1).T)] * is_inside
    return values.reshape(-1, len(weights)) @ weights, is_inside.reshape(-1, len(weights)) @ weights


@dataclass(frozen=True, eq=False)
class HotRegions:
    """The PET voxels above the threshold, by descending SUV, each with its basin."""

    indices: Array  # (n, 3)
    points: Array  # (n, 3)
    values: Array  # (n,)
    basins: Array  # (n,): zero-based
    peaks: Array  # (basins,): the position in `indices` of each basin's maximum
    saddles: list[tuple[float, int, int]]  # (SUV, basin, basin), by descending SUV

    @classmethod
    def from_suv(cls, suv: Volume, thresholds: Thresholds) -> Self | None:
        flat_indices = np.flatnonzero(suv.voxels > thresholds.voxel_suv)
        indices = np.column_stack(np.unravel_index(flat_indices, suv.grid.shape))
        indices = indices[np.argsort(-suv.voxels[tuple(indices.T)], kind="stable")]
        if not len(indices):
            return None
        components, basins = split_components(indices), np.full(len(indices), -1)
        saddles, basin_count = [], 0
        is_measurable = thresholds.select_measurable(suv, indices[[members[0] for members in components]])
        for members, has_measurable_maximum in zip(components, is_measurable, strict=True):
            if suv.grid.voxel_ml[indices[members, 0]].sum() >= MIN_SPLIT_VOLUME_ML:
                labels, component_saddles = _split_basins(suv, indices[members])
                basins[members] = labels + basin_count
                saddles += [(value, a + basin_count, b + basin_count) for value, a, b in component_saddles]
                basin_count += labels.max() + 1
            elif has_measurable_maximum:
                basins[members] = basin_count
                basin_count += 1
        if not basin_count:
            return None
        indices, basins = indices[basins >= 0], basins[basins >= 0]
        peaks = np.unique(basins, return_index=True)[1]
        values = suv.voxels[tuple(indices.T)]
        return cls(indices, suv.grid.to_points(indices), values, basins, peaks, sorted(saddles, reverse=True))

    def merge_basins(self, is_included: Array, min_saddle_ratio: float) -> list[Array]:
        """Merge the basins of the voxels `is_included` across saddles of `min_saddle_ratio` × the lower maximum.

        Return the positions in `indices` of each group's included voxels, in ascending order.
        """
        has_voxels = np.bincount(self.basins[is_included], minlength=len(self.peaks)) > 0
        groups, peak_suvs = list(range(len(self.peaks))), self.values[self.peaks].tolist()

        def find_root(basin: int) -> int:
            while groups[basin] != basin:
                groups[basin] = basin = groups[groups[basin]]
            return basin

        for saddle_suv, first, second in self.saddles:
            if has_voxels[first] and has_voxels[second]:
                lower, higher = sorted((find_root(first), find_root(second)), key=peak_suvs.__getitem__)
                if saddle_suv >= min_saddle_ratio * peak_suvs[lower]:
                    groups[lower] = higher
        roots = np.array([find_root(basin) for basin in range(len(groups))])
        members = np.flatnonzero(is_included)
        return [members[group] for group in _group_positions(roots[self.basins[members]])]


def split_components(indices: Array) -> list[Array]:
    """Return the positions in (n, 3) `indices` of each 26-connected component, in ascending order."""
    if not len(indices):
        return []
    # Each axis is compressed by shrinking its empty ranges to one voxel, which keeps the connectivity.
    compressed = []
    for coordinates in indices.T:
        is_occupied = np.bincount(coordinates) > 0
        compressed.append(np.cumsum(is_occupied | np.r_[False, is_occupied[:-1]])[coordinates] - 1)
    mask = np.zeros([coordinates.max() + 1 for coordinates in compressed], bool)
    mask[tuple(compressed)] = True
    return _group_positions(ndimage.label(mask, FULL_CONNECTIVITY)[0][tuple(compressed)])


def _group_positions(labels: Array) -> list[Array]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []


def _split_basins(suv: Volume, indices: Array) -> tuple[Array, list[tuple[float, int, int]]]:
    low, high = (indices.min(axis=0) - 2).clip(0), np.minimum(indices.max(axis=0) + 3, suv.grid.shape)
    cropped = suv.crop((slice(low[0], high[0]), slice(low[1], high[1]), slice(low[2], high[2])))
    spacing = get_spacing_mm(cropped.grid)
    strides = (MAX_WATERSHED_VOXEL_MM // spacing).astype(int).clip(1)
    smoothed = denoise_suv(cropped)[:: strides[0], :: strides[1], :: strides[2]]
    region, local_indices = np.zeros(smoothed.shape, bool), tuple(((indices - low) // strides).T)
    region[local_indices] = True
    basins = WatershedBasins.from_image(smoothed, region, spacing * strides)
    return basins.labels[local_indices], basins.saddles
