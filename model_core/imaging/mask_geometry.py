"""The volume and centroid of a binary mask, and its voxels on another grid."""

from dataclasses import replace

import numpy as np

from model_core.imaging.geometry import Array, Grid, Volume, compute_voxel_centres


def compute_volume_ml(mask: Volume) -> float:
    return float(mask.voxels.sum(axis=(1, 2)) @ mask.grid.voxel_ml)


def compute_centroid_mm(mask: Volume) -> Array:
    grid = mask.grid
    by_row, by_column = (mask.voxels.sum(axis=axis) * grid.slab_thicknesses[:, None] for axis in (2, 1))
    moment = (
        by_row.sum(axis=1) @ grid.origins
        + by_row.sum(axis=0) @ np.arange(grid.rows) * grid.row_step
        + by_column.sum(axis=0) @ np.arange(grid.columns) * grid.column_step
    )
    return np.asarray(moment / by_row.sum())


def shift_volume(volume: Volume, offset_mm: Array) -> Volume:
    grid = volume.grid
    end_face_points = None if grid.end_face_points is None else grid.end_face_points + offset_mm
    return Volume(volume.voxels, replace(grid, origins=grid.origins + offset_mm, end_face_points=end_face_points))


def sample_mask_on_grid(mask: Volume, grid: Grid) -> Array:
    """Mark the voxels of `grid` whose centres lie in `mask`. If there are none, mark the voxel at its centroid."""
    first_slice = grid.crop((slice(0, 1), slice(0, grid.rows), slice(0, grid.columns)))
    offsets = (compute_voxel_centres(first_slice)[0] - grid.origins[0]).reshape(-1, 3)
    inside = np.stack([mask.sample_nearest(origin + offsets) for origin in grid.origins]).reshape(grid.shape)
    if not inside.any():
        nearest = grid.to_indices(compute_centroid_mm(mask)[None])
        inside[tuple(nearest[grid.contains(nearest)].T)] = True
    return inside
