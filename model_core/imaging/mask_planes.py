"""Stack the planes of a mask (contour planes or SEG frames) into volumes, deriving each plane's thickness."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from model_core.imaging.geometry import Array, Grid, Volume
from model_core.limits import MAX_EXTENT_MM, MAX_MASK_BYTES, check_input_limit

SAME_PLANE_TOLERANCE_MM = 0.1
GAP_RATIO = 1.75  # on a regular grid, omitting one plane doubles the step
MAX_STEP_MM = 12  # a longer step is a gap, unless it is between adjacent image slices
MAX_ISOLATED_STEP_MM = 7  # the same for a mask of two planes, which has no other step to compare with


def group_coplanar(positions: Array) -> tuple[Array, Array]:
    """Return the distinct plane positions in ascending order, and the plane index of each of `positions`."""
    check_input_limit(np.ptp(positions), MAX_EXTENT_MM, "mm of extent in a mask")
    ascending = np.sort(positions)
    distinct = ascending[np.diff(ascending, prepend=-np.inf) > SAME_PLANE_TOLERANCE_MM]
    return distinct, np.searchsorted(distinct, positions, side="right") - 1


def match_slices(positions: Array, normal: Array, grid: Grid) -> tuple[Array, Array] | None:
    """Return the index steps and the (n, 2) slabs of the slices of `grid` at `positions`, or None if any is missing."""
    if abs(alignment := grid.normal @ normal) < 0.9999:
        return None
    own_positions = grid.slice_positions
    signed = positions * np.sign(alignment)
    indices = (np.searchsorted(grid.slab_boundaries, signed) - 1).clip(0, len(own_positions) - 1)
    index_steps = np.abs(np.diff(indices))
    if np.abs(own_positions[indices] - signed).max() > SAME_PLANE_TOLERANCE_MM or not index_steps.all():
        return None
    return index_steps, np.sort(grid.slab_boundaries[np.c_[indices, indices + 1]] * np.sign(alignment))


def infer_slabs(positions: Array, default_mm: float) -> Array:
    """Return (n, 2) slabs that reach midway to the neighbouring planes. An isolated plane is `default_mm` thick.

    A step that is much longer than both the adjacent steps and the median is a gap, which no slab fills.
    """
    steps = np.diff(positions)
    if len(steps) > 1:
        padded = np.pad(steps, 1)
        typical_steps = padded[:-2].clip(min=padded[2:]).clip(min=np.median(steps))
        is_contiguous = steps <= (GAP_RATIO * typical_steps).clip(max=MAX_STEP_MM)
    else:
        is_contiguous = steps <= MAX_ISOLATED_STEP_MM
    # At the end of a run of planes, the slab extends by half of the run's median step.
    default_mm = float(np.median(steps[is_contiguous])) if is_contiguous.any() else default_mm
    slabs = []
    for run in np.split(positions, np.flatnonzero(~is_contiguous) + 1):
        end_mm = (np.median(np.diff(run)) if len(run) > 1 else default_mm) / 2
        boundaries = np.r_[run[0] - end_mm, (run[:-1] + run[1:]) / 2, run[-1] + end_mm]
        slabs.append(np.c_[boundaries[:-1], boundaries[1:]])
    return np.concatenate(slabs)


def stack_planes(planes: Sequence[Volume], slabs: Array, normal: Array) -> list[Volume]:
    """Return one volume for each run of adjoining `slabs`, which has one row along `normal` for each of `planes`.

    `planes` are single-slice boolean volumes with equal pixel steps, in ascending order. Coplanar ones are united.
    """
    run_starts = np.flatnonzero(slabs[1:, 0] > slabs[:-1, 1] + SAME_PLANE_TOLERANCE_MM / 10) + 1
    runs = np.split(np.arange(len(planes)), run_starts)
    return [_stack_run([planes[index] for index in run.tolist()], slabs[run], normal) for run in runs if len(run)]


def _stack_run(planes: list[Volume], slabs: Array, normal: Array) -> Volume:
    first = planes[0].grid
    origins = np.array([plane.grid.origins[0] for plane in planes])
    # Whole-pixel offsets move a plane within the array. The remainder, as from gantry tilt, stays in its origin.
    offsets = np.rint((origins - origins[0]) @ first.pixel_transform.T)
    offsets -= offsets.min(axis=0)
    size = (offsets + np.array([plane.grid.shape[1:] for plane in planes])).max(axis=0)
    _, first_indices, slice_indices = np.unique(slabs[:, 0], return_index=True, return_inverse=True)
    check_input_limit(len(first_indices) * size.prod(), MAX_MASK_BYTES, "voxels in a mask")
    grid = replace(
        first,
        origins=(origins - offsets @ np.stack([first.row_step, first.column_step]))[first_indices],
        rows=int(size[0]),
        columns=int(size[1]),
        thickness=float(np.diff(slabs).mean()),
        end_face_points=np.outer([slabs[0, 0], slabs[-1, 1]], normal),
    )
    voxels = np.zeros(grid.shape, bool)
    for plane, index, (top, left) in zip(planes, slice_indices, offsets.astype(int), strict=True):
        voxels[index, top : top + plane.grid.rows, left : left + plane.grid.columns] |= plane.voxels[0]
    return Volume(voxels, grid)
