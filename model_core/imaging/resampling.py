"""Resample volumes between grids in patient coordinates."""

import math

import cv2
import numpy as np

from model_core.imaging.geometry import Array, Grid, Volume
from model_core.system.cores import map_in_parallel_chunks

# A smaller slice weight comes from rounding in the slice positions, so that slice is skipped.
NEGLIGIBLE_WEIGHT = 0.02
NEGLIGIBLE_PIXELS = 0.01


def resample(source: Volume, grid: Grid, fill: float = 0.0) -> Volume:
    """Resample `source` to `grid` as float32, with linear interpolation and anti-aliasing when downsampling.

    `fill` is the value outside `source`. It is also the lower clip bound, which removes padding values.
    """
    voxels, positions = np.empty(grid.shape, np.float32), _project_slice_positions(source.grid, grid)
    source = _crop_to_target(source, grid)
    # Without shear, source slices can be blended first and then warped once.
    is_unsheared = np.ptp(source.grid.origins @ source.grid.pixel_transform.T, axis=0).max() < NEGLIGIBLE_PIXELS

    def read_clipped_slice(source_index: int) -> Array:
        plane = source.voxels[source_index].astype(np.float32, order="C")
        return plane.clip(fill, np.inf, out=plane)

    def fill_slice(index: int) -> None:
        weights = compute_slab_weights(source.grid.slab_boundaries, positions[index], grid.slab_thicknesses[index])
        if weights and is_unsheared and positions[index].ndim == 0:
            first, *others = weights
            blend = read_clipped_slice(first)
            if others:
                blend *= weights[first]
            for source_index in others:
                cv2.scaleAdd(read_clipped_slice(source_index), float(weights[source_index]), blend, blend)
            voxels[index] = _warp_antialiased(blend, source.grid, first, grid, index, fill)
            return
        voxels[index] = fill
        for source_index, weight in weights.items():
            voxels[index] += weight * (
                _warp_antialiased(read_clipped_slice(source_index), source.grid, source_index, grid, index, fill) - fill
            )

    map_in_parallel_chunks(fill_slice, range(len(voxels)))
    return Volume(voxels, grid)


def resample_labels(source: Volume, grid: Grid) -> Volume:
    """Resample `source` to `grid` with nearest-neighbour interpolation. Voxels outside `source` are zero."""
    voxels = np.zeros(grid.shape, source.voxels.dtype)
    for index, position in enumerate(_project_slice_positions(source.grid, grid)):
        nearest = np.searchsorted(source.grid.slab_boundaries, position, side="right") - 1
        for source_index in np.unique(nearest).tolist():
            if 0 <= source_index < len(source.voxels):
                matrix = _compute_pixel_affine(source.grid, source_index, grid, index)
                plane = _warp_plane(source.voxels[source_index], matrix, grid, cv2.INTER_NEAREST, 0)
                np.copyto(voxels[index], plane, where=nearest == source_index)
    return Volume(voxels, grid)


def compute_slab_weights(boundaries: Array, position: Array, thickness: float) -> dict[int, Array]:
    """Return the weight of each source slice, by index, in a target slab of `thickness` centred at `position`.

    `position` is a scalar or has one value per pixel. The slab is widened to at least the source slice at its centre,
    which gives linear interpolation for thin slabs and a mean for thick ones. Weights are zero outside `boundaries`.
    """
    slice_count = len(boundaries) - 1
    inside = (position >= boundaries[0]) & (position <= boundaries[-1])
    if not inside.any():
        return {}
    centre_index = np.minimum(np.maximum(boundaries.searchsorted(position) - 1, 0), slice_count - 1)
    half_thickness = np.maximum(thickness, boundaries[centre_index + 1] - boundaries[centre_index]) / 2
    low, high = position - half_thickness, position + half_thickness
    first, last = boundaries.searchsorted([low.min(), high.max()]).tolist()
    first, last = max(first - 1, 0), min(last, slice_count)
    faces = boundaries[first : last + 1].reshape(-1, *[1] * position.ndim)
    overlaps = np.maximum(np.minimum(high, faces[1:]) - np.maximum(low, faces[:-1]), 0) / (2 * half_thickness)
    max_overlaps = overlaps.max(axis=tuple(range(1, overlaps.ndim)))
    (offsets,) = (max_overlaps * len(overlaps) > NEGLIGIBLE_WEIGHT).nonzero()
    weights = inside * overlaps[offsets] / np.maximum(overlaps[offsets].sum(axis=0), 1e-9)
    return dict(zip((first + offsets).tolist(), weights.astype(np.float32), strict=True))


def _crop_to_target(source: Volume, grid: Grid) -> Volume:
    """Crop `source` to the rows and columns that contribute to `grid`."""
    _, rows, columns = source.grid.get_bounding_box(grid.get_bounding_points())
    if rows.start == rows.stop or columns.start == columns.stop:
        return source
    margin = 2 + int(grid.pixel_mm.min() / source.grid.pixel_mm.max())  # for the anti-aliasing kernel
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, size))
        for span, size in ((rows, source.grid.rows), (columns, source.grid.columns))
    )
    return source.crop((slice(0, len(source.voxels)), rows, columns))


def _project_slice_positions(source: Grid, grid: Grid) -> list[Array]:
    """Return each slice of `grid`'s position along the normal of `source`: a scalar if parallel, else one per pixel."""
    row_slope, column_slope = grid.row_step @ source.normal, grid.column_step @ source.normal
    slope = np.add.outer(np.arange(grid.rows) * row_slope, np.arange(grid.columns) * column_slope)
    offset = slope if np.ptp(slope) > 0.05 else slope.mean()
    return [np.asarray(origin @ source.normal + offset) for origin in grid.origins]


def _compute_pixel_affine(source: Grid, source_index: int, grid: Grid, index: int) -> Array:
    """Return the 2 × 3 affine from (column, row) in slice `index` of `grid` to slice `source_index` of `source`."""
    offset = grid.origins[index] - source.origins[source_index]
    return source.pixel_transform[::-1] @ np.array([grid.column_step, grid.row_step, offset]).T


def _warp_antialiased(plane: Array, source: Grid, source_index: int, grid: Grid, index: int, fill: float) -> Array:
    downsampling_factor = min(grid.pixel_mm.tolist()) / max(source.pixel_mm.tolist())
    if downsampling_factor > 1.5:
        # Combined with linear interpolation, this Gaussian has the variance of a box filter over the target pixel.
        sigma = math.sqrt((downsampling_factor**2 - 2) / 12)
        size = 2 * math.ceil(1.5 * sigma) + 1
        plane = cv2.GaussianBlur(plane, (size, size), sigma)
    return _warp_plane(plane, _compute_pixel_affine(source, source_index, grid, index), grid, cv2.INTER_LINEAR, fill)


def _warp_plane(plane: Array, matrix: Array, grid: Grid, interpolation: int, fill: float) -> Array:
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, (grid.columns, grid.rows), flags=flags, borderValue=(fill,))
