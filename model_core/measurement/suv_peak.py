"""SUVpeak: the mean SUV of a 1 mL sphere. Each voxel is weighted by the volume that it shares with the sphere."""

from functools import cache

import cv2
import numpy as np

from model_core.imaging.geometry import Array, Grid, Volume, get_spacing_mm

PEAK_RADIUS_MM = (3 * 1000 / (4 * np.pi)) ** (1 / 3)
SPHERE_CELL_EDGES_MM = np.linspace(-PEAK_RADIUS_MM, PEAK_RADIUS_MM, 49)  # the sphere's subdivision along each axis


def compute_suv_peak(suv: Volume, inside: Array) -> float:
    """Return the highest mean of a sphere centred on a voxel of the mask `inside`, as in IBSI's intensity peak.

    A sphere that extends beyond `suv` is averaged over its remaining part.
    """
    grid, peaks = suv.grid, []
    plane_weights = _compute_plane_weights(*grid.pixel_mm.tolist())
    for index in np.flatnonzero(inside.any(axis=(1, 2))):
        kernel = np.tensordot(_compute_overlaps(grid.slab_boundaries - grid.slice_positions[index]), plane_weights, 1)
        slice_indices = np.flatnonzero(kernel.any(axis=(1, 2)))
        totals = np.sum([_correlate(suv.voxels[other], kernel[other]) for other in slice_indices], axis=0)
        means = totals / _correlate(np.ones(totals.shape), kernel.sum(axis=0))
        peaks.append(float(means[inside[index]].max()))
    return max(peaks)


def make_peak_kernel(grid: Grid) -> Array:
    """Return the weights, which sum to 1, of the voxels around the sphere's centre at the median slice spacing."""
    slice_mm, row_mm, column_mm = get_spacing_mm(grid).tolist()
    return np.tensordot(_compute_overlaps(_compute_voxel_edges(slice_mm)), _compute_plane_weights(row_mm, column_mm), 1)


def _compute_plane_weights(row_mm: float, column_mm: float) -> Array:
    """Return the fraction of the sphere in each (cell along the slice normal, row, column)."""
    rows, columns = (_compute_overlaps(_compute_voxel_edges(spacing_mm)) for spacing_mm in (row_mm, column_mm))
    return np.asarray(rows @ _subdivide_sphere() @ columns.T)


@cache
def _subdivide_sphere() -> Array:
    """Return the fraction of the sphere in each cell of `SPHERE_CELL_EDGES_MM`."""
    squares = ((SPHERE_CELL_EDGES_MM[:-1] + SPHERE_CELL_EDGES_MM[1:]) / 2) ** 2
    is_inside = squares[:, None, None] + squares[:, None] + squares <= PEAK_RADIUS_MM**2
    return np.asarray(is_inside / is_inside.sum())


def _compute_voxel_edges(spacing_mm: float) -> Array:
    """Return the edges along one axis of the voxels that the sphere intersects, relative to its centre."""
    radius_voxels = round(PEAK_RADIUS_MM / spacing_mm)
    return (np.arange(-radius_voxels, radius_voxels + 2) - 0.5) * spacing_mm


def _compute_overlaps(voxel_edges_mm: Array) -> Array:
    """Return the (voxels, cells) fraction of each cell of the sphere that lies in each voxel, along one axis."""
    fractions_below = (voxel_edges_mm[:, None] - SPHERE_CELL_EDGES_MM[:-1]) / np.diff(SPHERE_CELL_EDGES_MM)
    return np.diff(fractions_below.clip(0, 1), axis=0)


def _correlate(plane: Array, kernel: Array) -> Array:
    return cv2.filter2D(plane.astype(float, order="C"), -1, kernel, borderType=cv2.BORDER_CONSTANT)
