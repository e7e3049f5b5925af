"""Steepest-ascent watershed. A basin is the set of voxels whose ascent paths end at the same local maximum (peak)."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume, get_spacing_mm

FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)
NEIGHBOUR_OFFSETS = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)])
NOISE_SIGMA_MM = 2.5

VoxelIndex = tuple[int, ...]


@dataclass(frozen=True)
class WatershedBasins:
    labels: Array  # zero-based basin label of each voxel; -1 outside the region
    peak_indices: Array  # (basins, 3)
    peak_values: Array  # (basins,)
    saddles: list[tuple[float, int, int]]  # (value, basin, basin) for each adjacent pair, by descending value

    @classmethod
    def from_image(cls, values: Array, region: Array, spacing: Array) -> Self:
        """Partition the boolean mask `region` into the basins of `values`. `spacing` is the voxel size per axis."""
        padded, offsets = _pad_region(values, region)
        flat = padded.ravel()
        voxels = np.flatnonzero(flat > -np.inf)
        parents = _find_roots(_find_uphill_neighbours(flat, voxels, offsets, spacing))
        roots, basin_labels = np.unique(parents, return_inverse=True)
        labels = np.full(flat.shape, -1)
        labels[voxels] = basin_labels
        peak_indices = np.column_stack(np.unravel_index(voxels[roots], padded.shape)) - 1
        saddles = _find_saddles(flat, labels, voxels, offsets[offsets > 0], len(roots))
        return cls(labels.reshape(padded.shape)[1:-1, 1:-1, 1:-1], peak_indices, flat[voxels[roots]], saddles)

    def get_mask(self, is_selected: Array) -> Array:
        """Return the voxel mask of the selected basins. `is_selected` has one boolean per basin."""
        return np.append(is_selected, False)[self.labels]

    def count_voxels(self) -> Array:
        return np.bincount(self.labels[self.labels >= 0])


def propagate_labels_downhill(labels: Array, values: Array, region: Array, spacing: Array) -> Array:
    """Give each voxel of `region` the first nonzero value of `labels` on its steepest-ascent path in `values`."""
    padded, offsets = _pad_region(values, region)
    voxels, region_labels = np.flatnonzero(padded > -np.inf), labels[region]
    parents = _find_uphill_neighbours(padded.ravel(), voxels, offsets, spacing)
    propagated = labels.copy()
    propagated[region] = region_labels[_find_roots(np.where(region_labels, np.arange(len(voxels)), parents))]
    return propagated


def denoise_suv(suv: Volume) -> Array:
    """Apply a Gaussian filter that suppresses local maxima caused by noise."""
    return np.asarray(ndimage.gaussian_filter(suv.voxels, NOISE_SIGMA_MM / get_spacing_mm(suv.grid), truncate=2))


def find_local_maximum(values: Array, start: VoxelIndex) -> VoxelIndex:
    """Return the local maximum that steepest ascent reaches from `start`."""
    current = np.array(start)
    while True:
        neighbours = (current + NEIGHBOUR_OFFSETS).clip(0, np.array(values.shape) - 1)
        best = neighbours[values[tuple(neighbours.T)].argmax()]
        if values[tuple(best)] <= values[tuple(current)]:
            return tuple(current.tolist())
        current = best


def get_connected_component(region: Array, voxel: VoxelIndex) -> Array:
    """Return the mask of the 26-connected component of `region` that contains `voxel`."""
    components, _ = ndimage.label(region, FULL_CONNECTIVITY)
    return np.asarray(region & (components == components[voxel]))


def _pad_region(values: Array, region: Array) -> tuple[Array, Array]:
    """Return `values` with -inf outside `region` and in a one-voxel border, and the neighbours' flat offsets."""
    padded = np.ascontiguousarray(np.pad(np.where(region, values, -np.inf), 1, constant_values=-np.inf))
    return padded, NEIGHBOUR_OFFSETS @ (np.array(padded.strides) // padded.itemsize)


def _find_uphill_neighbours(flat: Array, voxels: Array, offsets: Array, spacing: Array) -> Array:
    """Return the index in `voxels` of each voxel's steepest higher neighbour, or its own index if it is a peak."""
    voxel_values, max_slopes, steepest_neighbours = flat[voxels], np.zeros(len(voxels)), voxels.copy()
    for offset, length in zip(offsets, np.linalg.norm(NEIGHBOUR_OFFSETS * spacing, axis=1), strict=True):
        # Break ties towards the higher index, so that a plateau does not give one basin per voxel.
        slope = (flat[voxels + offset] - voxel_values) / length + np.float64(1e-30) * (offset > 0)
        is_steeper = slope > max_slopes
        max_slopes[is_steeper], steepest_neighbours[is_steeper] = slope[is_steeper], voxels[is_steeper] + offset
    return np.searchsorted(voxels, steepest_neighbours)


def _find_roots(parents: Array) -> Array:
    while ((grandparents := parents[parents]) != parents).any():
        parents = grandparents
    return parents


def _find_saddles(
    flat: Array, labels: Array, voxels: Array, offsets: Array, basin_count: int
) -> list[tuple[float, int, int]]:
    """Return the highest value on the boundary of each pair of adjacent basins, as `WatershedBasins.saddles`."""
    key_arrays, value_arrays, own_labels = [], [], labels[voxels]
    for offset in offsets:
        neighbour_labels = labels[voxels + offset]
        is_boundary = (neighbour_labels >= 0) & (neighbour_labels != own_labels)
        pair_keys = np.minimum(own_labels, neighbour_labels) * basin_count + np.maximum(own_labels, neighbour_labels)
        key_arrays.append(pair_keys[is_boundary])
        edge_values: Array = flat.take([voxels[is_boundary], voxels[is_boundary] + offset])
        value_arrays.append(edge_values.min(axis=0))
    keys, values = np.concatenate(key_arrays), np.concatenate(value_arrays)
    order = np.argsort(-values)
    highest = order[np.sort(np.unique(keys[order], return_index=True)[1])]
    first_basins, second_basins = np.divmod(keys[highest], basin_count)
    return list(zip(values[highest].tolist(), first_basins.tolist(), second_basins.tolist(), strict=True))
