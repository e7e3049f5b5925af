"""Resample a mask from any grid to the CT grid, preserving its position and volume."""

from dataclasses import dataclass, replace

import numpy as np

from model_core.errors.study import InvalidMaskError
from model_core.imaging.geometry import Array, BoundingBox, Grid, Volume, find_bounding_box
from model_core.imaging.mask_planes import SAME_PLANE_TOLERANCE_MM
from model_core.imaging.resampling import resample

MAX_SAMPLE_POINTS = 50_000
MIN_OCCUPANCY = 0.25  # lower bound of the volume-preserving threshold; occupancy is a voxel's fraction in the mask


@dataclass(frozen=True)
class ResampledMask:
    bounding_box: BoundingBox  # in the CT grid
    voxels: Array  # bool, cropped to bounding_box, never empty
    fraction_outside: float  # fraction of the source mask that lies outside the CT
    source_mask: Volume | None = None  # the mask on its original grid, if that differs from the CT grid


def resample_mask(mask: Volume, grid: Grid, name: str) -> ResampledMask:
    """Resample a nonempty boolean `mask` to `grid`. `name` identifies it in error messages."""
    source_mask = mask.crop(find_bounding_box(mask.voxels))
    resampled = resample_mask_parts([source_mask], grid, name)
    source_grid, target_grid = source_mask.grid, grid.crop(resampled.bounding_box)
    is_same_grid = sorted(source_grid.shape) == sorted(target_grid.shape) and has_same_bounds(
        source_grid, target_grid, SAME_PLANE_TOLERANCE_MM
    )
    return resampled if is_same_grid else replace(resampled, source_mask=source_mask)


def has_same_bounds(grid: Grid, other: Grid, tolerance_mm: float) -> bool:
    return bool(np.allclose(_compute_bounds_mm(grid), _compute_bounds_mm(other), atol=tolerance_mm))


def _compute_bounds_mm(grid: Grid) -> Array:
    return np.percentile(grid.get_bounding_points(), [0, 100], axis=0)


def resample_mask_parts(parts: list[Volume], grid: Grid, name: str) -> ResampledMask:
    """Resample and combine the disjoint, nonempty boolean volumes `parts`.

    A voxel of `grid` is set if its occupancy is at least 0.5. Interpolation erodes coarse masks, so that threshold is
    lowered, down to `MIN_OCCUPANCY`, until the volume matches the source.
    """
    box = grid.get_bounding_box(np.concatenate([part.grid.get_bounding_points() for part in parts]))
    occupancy = np.zeros([span.stop - span.start for span in box], np.float32)
    for part in parts if occupancy.size else []:
        _accumulate_occupancy(part, occupancy, grid.crop(box))
    if not occupancy.any():
        raise InvalidMaskError(f"{name} lies outside the CT. It was drawn on other images, or its origin is wrong.")
    threshold = np.clip(_find_volume_preserving_threshold(occupancy), MIN_OCCUPANCY, 0.5)
    # For a mask smaller than one voxel, keep the voxel with the highest occupancy.
    inside = occupancy >= min(threshold, occupancy.max())
    tight_box = find_bounding_box(inside)
    slices, rows, columns = (
        slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in zip(box, tight_box, strict=True)
    )
    return ResampledMask(
        (slices, rows, columns), inside[tight_box], compute_fraction_outside(sample_mask_points(parts), grid)
    )


def _find_volume_preserving_threshold(occupancy: Array) -> float:
    descending = np.sort(occupancy[occupancy > 0])[::-1]
    return float(descending[: max(round(float(descending.sum(dtype=float))), 1)][-1])


def _accumulate_occupancy(part: Volume, occupancy: Array, grid: Grid) -> None:
    # Zero padding makes the end slices interpolate like the sides, so a thin plane adds only its partial volume.
    padded = _pad_with_empty_slices(part, max(grid.slab_thicknesses.max(), grid.pixel_mm.max()))
    box = grid.get_bounding_box(padded.grid.get_bounding_points())
    if occupancy[box].size:
        occupancy[box] += resample(padded, grid.crop(box)).voxels


def _pad_with_empty_slices(part: Volume, padding_mm: float) -> Volume:
    grid = part.grid
    # The first empty slice mirrors the end slice in its end face, so that an asymmetric slab keeps its boundary.
    face_distances = np.abs(grid.slab_boundaries[[0, -1]] - grid.slice_positions[[0, -1]])
    below, above = (
        2 * distance + np.arange(np.ceil(padding_mm / thickness)) * thickness
        for distance, thickness in zip(face_distances, grid.slab_thicknesses[[0, -1]], strict=True)
    )
    padding_origins = (
        grid.origins[0] - np.outer(below[::-1], grid.normal),
        grid.origins[-1] + np.outer(above, grid.normal),
    )
    origins = np.concatenate([padding_origins[0], grid.origins, padding_origins[1]])
    voxels = np.pad(part.voxels, ((len(below), len(above)), (0, 0), (0, 0)))
    return Volume(voxels, Grid(origins, grid.row_step, grid.column_step, grid.rows, grid.columns, grid.thickness))


def sample_mask_points(parts: list[Volume]) -> Array:
    """Return the (n, 3) centres of an even sample of the voxels of `parts`, with at least one from each part."""
    stride = max(1, sum(int(np.count_nonzero(part.voxels)) for part in parts) // MAX_SAMPLE_POINTS)
    points = []
    for part in parts:
        for index, plane in enumerate(part.voxels):
            rows, columns = np.divmod(np.flatnonzero(plane)[::stride], part.grid.columns)
            points.append(part.grid.to_points(np.c_[np.full(len(rows), index), rows, columns]))
    return np.concatenate(points)


def compute_fraction_outside(points: Array, grid: Grid) -> float:
    return float(1 - grid.contains(grid.to_indices(points)).mean())
