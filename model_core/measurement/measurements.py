"""Size, density and uptake measurements of one mask."""

from typing import Any

import cv2
import numpy as np

from model_core.imaging.coverage import is_within_pet
from model_core.imaging.geometry import (
    Array,
    Grid,
    Volume,
    compute_pairwise_distances,
    get_padded_bounding_box,
)
from model_core.imaging.mask_geometry import compute_volume_ml, sample_mask_on_grid
from model_core.measurement.metabolic_mask import build_metabolic_mask
from model_core.measurement.suv_peak import PEAK_RADIUS_MM, compute_suv_peak
from model_core.result import NO_OFFSET, Point, UptakeVolume
from model_core.segmentation.lesion_masks import CroppedMask
from model_core.segmentation.threshold_rules import COLD_SUV, DEFAULT_PET_RULE, REPORTED_RULES, ThresholdRule

CHORD_STEPS = 400  # samples along the long axis when searching for the short axis
HALF_PIXEL_OFFSETS = np.array([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])


def compute_bounds_mm(mask: Volume) -> Array:
    """Return the bounds of `mask` in patient coordinates: minimum x, y, z, then maximum x, y, z."""
    grid = mask.grid
    indices = _find_hull_indices(mask)
    in_plane: Array = np.abs(grid.row_step) + np.abs(grid.column_step)
    thicknesses: Array = grid.slab_thicknesses.take(indices[:, 0])
    voxel_extents: Array = in_plane + thicknesses[:, None] * abs(grid.normal)
    points = grid.to_points(indices)
    return np.r_[(points - voxel_extents / 2).min(axis=0), (points + voxel_extents / 2).max(axis=0)]


def compute_diameters_mm(mask: Volume) -> tuple[float, float]:
    """Return the longest in-plane diameter, and the longest chord perpendicular to it in the same slice.

    Both end on the mask's contour, which lies midway between inside and outside pixel centres.
    """
    axes = {index: _find_long_axis(hull, mask.grid.pixel_mm) for index, hull in _compute_convex_hulls(mask).items()}
    index = max(axes, key=lambda index: round(float(np.linalg.norm(axes[index][1])), 6))
    start, long_axis = axes[index]
    longest = float(np.linalg.norm(long_axis))
    perpendicular = np.array([-long_axis[1], long_axis[0]])
    # Rotate the slice so that its rows are perpendicular to the long axis.
    to_pixels = (
        np.c_[perpendicular / CHORD_STEPS, long_axis / CHORD_STEPS, start - perpendicular] / mask.grid.pixel_mm[:, None]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    size = 2 * CHORD_STEPS + 1, CHORD_STEPS + 1
    rotated = cv2.warpAffine(mask.voxels[index].astype(np.uint8) * 255, to_pixels[::-1], size, flags=flags) > 127
    rotated = rotated[rotated.any(axis=1)]
    chord = (size[0] - rotated.argmax(axis=1) - rotated[:, ::-1].argmax(axis=1)).max()
    return longest, min(longest, float(chord) * longest / CHORD_STEPS)


def compute_masked_mean(mask: Volume, values: Array) -> float:
    return float((values * mask.voxels).sum(axis=(1, 2), dtype=float) @ mask.grid.voxel_ml / compute_volume_ml(mask))


def measure_uptake(
    mask: Volume, suv: Volume, ct_grid: Grid | None = None, offset_mm: Point | None = None
) -> dict[str, Any]:
    """Return the uptake fields of `Lesion` for `mask`. The result is empty unless the PET covers the lesion."""
    hull_points = mask.grid.to_points(_find_hull_indices(mask))
    if not is_within_pet(suv, np.r_[hull_points, hull_points + (offset_mm or NO_OFFSET)]).all():
        return {}
    return measure_metabolic_mask(build_metabolic_mask(mask, suv, offset_mm), suv, ct_grid, offset_mm)


def measure_metabolic_mask(
    metabolic: CroppedMask, suv: Volume, ct_grid: Grid | None, offset_mm: Point | None
) -> dict[str, Any]:
    """Return the uptake fields of `Lesion`, for a mask on the grid of `suv` that was moved by `offset_mm`.

    A mask that was drawn on the PET ends where the PET does, even if the lesion continues. Given `ct_grid`, the result
    is therefore empty if the metabolic volume reaches an edge of the PET that lies within the CT.
    """
    cropped_suv = suv.crop(get_padded_bounding_box(suv.grid, metabolic.mask.grid.get_bounding_points(), PEAK_RADIUS_MM))
    inside = Volume(sample_mask_on_grid(metabolic.mask, cropped_suv.grid), cropped_suv.grid)
    max_index = np.unravel_index(np.where(inside.voxels, cropped_suv.voxels, -np.inf).argmax(), cropped_suv.grid.shape)
    suv_max = float(cropped_suv.voxels[max_index])
    active_masks = {rule: _apply_threshold(inside, cropped_suv, rule, suv_max) for rule in REPORTED_RULES}
    if ct_grid and _is_truncated(active_masks[DEFAULT_PET_RULE], suv, ct_grid):
        return {}
    volumes = [_measure_uptake_volume(active, cropped_suv, rule) for rule, active in active_masks.items()]
    return {
        "suv_max": suv_max,
        "suv_max_mm": cropped_suv.grid.to_points(np.array([max_index]))[0],
        "suv_mean": compute_masked_mean(inside, cropped_suv.voxels),
        "suv_peak": compute_suv_peak(cropped_suv, inside.voxels),
        "mtv_ml": volumes[0].mtv_ml,
        "tlg": volumes[0].tlg,
        "uptake_volumes": volumes,
        "pet_offset_mm": offset_mm or NO_OFFSET,
        "pet_slices": metabolic.to_rle(suv.grid),
    }


def _is_truncated(active: Volume, suv: Volume, ct_grid: Grid) -> bool:
    """Return whether a voxel of `active` has a neighbour that is within `ct_grid` but not within the PET."""
    if not active.voxels.any():
        return False
    grid = active.grid
    steps = np.stack([grid.normal * grid.slab_thicknesses.max(), grid.row_step, grid.column_step])
    neighbours = (grid.to_points(_find_hull_indices(active))[:, None] + np.r_[steps, -steps]).reshape(-1, 3)
    return bool((ct_grid.contains(ct_grid.to_indices(neighbours)) & ~is_within_pet(suv, neighbours)).any())


def _find_hull_indices(mask: Volume) -> Array:
    """Return the (n, 3) indices of the vertices of every slice's convex hull."""
    return np.concatenate([np.insert(hull, 0, index, axis=1) for index, hull in _compute_convex_hulls(mask).items()])


def _compute_convex_hulls(mask: Volume) -> dict[int, Array]:
    """Return the (n, 2) row and column indices of the convex hull of each nonempty slice, by slice index."""
    return {
        index: cv2.convexHull(cv2.findNonZero(mask.voxels[index].astype(np.uint8))).reshape(-1, 2)[:, ::-1]
        for index in np.flatnonzero(mask.voxels.any(axis=(1, 2))).tolist()
    }


def _find_long_axis(hull: Array, pixel_mm: Array) -> tuple[Array, Array]:
    """Return the start point and the vector of the longest diameter of `hull`, in in-plane millimetres."""
    boundary = (hull[:, None] + HALF_PIXEL_OFFSETS).reshape(-1, 2) * pixel_mm
    first, second = divmod(int(compute_pairwise_distances(boundary, boundary).round(6).argmax()), len(boundary))
    return boundary[first], boundary[second] - boundary[first]


def _apply_threshold(inside: Volume, suv: Volume, rule: ThresholdRule, suv_max: float) -> Volume:
    return Volume(inside.voxels & (suv.voxels > rule.compute_suv_threshold(suv_max)) & (suv_max >= COLD_SUV), suv.grid)


def _measure_uptake_volume(active: Volume, suv: Volume, rule: ThresholdRule) -> UptakeVolume:
    mtv_ml = compute_volume_ml(active)
    tlg = mtv_ml * compute_masked_mean(active, suv.voxels) if mtv_ml else 0.0
    return UptakeVolume(rule=str(rule), mtv_ml=round(mtv_ml, 4), tlg=round(tlg, 4))
