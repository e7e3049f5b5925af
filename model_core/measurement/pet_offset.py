"""Find how far a lesion's uptake lies from its mask on the CT, as it does when the patient breathes.

The mask is a matched filter: a candidate offset is a local maximum of the mean SUV within the moved mask.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from model_core.imaging.body import MIN_TISSUE_HU
from model_core.imaging.geometry import Array, Grid, Volume, get_padded_bounding_box
from model_core.imaging.lungs import AERATED_HU
from model_core.imaging.mask_geometry import compute_centroid_mm, shift_volume
from model_core.imaging.resampling import resample
from model_core.result import NO_OFFSET, Point, Result
from model_core.segmentation.lesion_masks import LesionMask
from model_core.segmentation.threshold_rules import ThresholdRule
from model_core.segmentation.watershed import get_connected_component

MAX_OFFSET_MM = np.array([20.0, 20.0, 28.0])  # semi-axes along x, y and z of the ellipsoid that is searched
SIGNIFICANT_OFFSET_MM = 6.0  # about the resolution of a PET
VOXEL_MM, SEARCH_VOXELS = 2.0, 16
MIN_GAIN = 1.05  # of the mean SUV in the mask; a smaller one does not justify moving the mask on an aligned PET
MIN_FOCUS_SUV = 2.0
FOCUS_LEVEL_FRACTION, CORE_LEVEL_FRACTION = 0.5, 0.7  # of the focus's maximum
BLUR_VOXELS = 3  # by which a focus may exceed its lesion, due to the PET's resolution
MIN_ENCLOSED_FRACTION = 0.75  # of a focus within the moved mask; an organ extends beyond it
MAX_OTHER_TISSUE_FRACTION = 0.25  # of a focus's core; with more, that tissue may be its source
CONTEXT_MM, CONTEXT_SAMPLE_COUNT = 50, 8000
MIN_CORRELATION_GAIN = 0.02


class PetOffset(NamedTuple):
    offset_mm: Point = NO_OFFSET
    doubtful_focus_mm: Point | None = None  # a focus that may be the lesion's, to which its mask was not moved


@dataclass(frozen=True)
class _Candidate:
    offset_mm: Array
    gain: float
    core_points: Array  # (n, 3): the focus's hottest voxels, by descending SUV


def estimate_pet_offset(
    mask: Volume, other_masks: list[Volume], ct: Volume, suv: Volume, start_mm: Point = NO_OFFSET
) -> PetOffset:
    """Return the offset from `mask` to the nearest focus that fits in it, unless that may have another source.

    A focus in aerated lung has none. One on other tissue, or within reach of one of `other_masks`, is accepted only if
    the surrounding anatomy shows the same offset. The search starts at `start_mm`, the offset of the whole anatomy,
    which is also the result if no focus is accepted.
    """
    # Search the same lattice of offsets from any start.
    start_mm = tuple((VOXEL_MM * np.rint(np.divide(start_mm, VOXEL_MM)).astype(int)).tolist())
    suv = shift_volume(suv, -np.array(start_mm))
    min_gain = MIN_GAIN if start_mm == NO_OFFSET else 1
    for candidate in _iter_candidates(mask, suv):
        if candidate.gain < min_gain:
            break
        points = candidate.core_points
        if any(other.sample_nearest(points).mean() > 0.5 for other in other_masks):
            continue
        is_other_tissue = (ct.sample_nearest(points) > MIN_TISSUE_HU) & ~mask.sample_nearest(points)
        other_reach = min((_compute_reach(points[0] - compute_centroid_mm(other)) for other in other_masks), default=2)
        is_contested = is_other_tissue.mean() > MAX_OTHER_TISSUE_FRACTION or other_reach <= 1
        if is_contested and not _is_anatomy_offset(mask, candidate.offset_mm, ct, suv):
            return PetOffset(start_mm, tuple((points[0] + start_mm).tolist()))
        return PetOffset(tuple((candidate.offset_mm + start_mm).tolist()))
    return PetOffset(start_mm)


def inherit_pet_offset(edited: LesionMask, first_result: Result, suv: Volume | None) -> LesionMask:
    """Give a reader's mask the offset of the model's lesion at its position, unless it already lies on the uptake.

    A mask that was thresholded on the PET, or that is at no lesion of `first_result`, is measured where it was drawn.
    """
    if suv is None or (edited.rule and ThresholdRule.parse(edited.rule).kind != "ct"):
        return edited
    mask = edited.cropped.mask
    centroid = compute_centroid_mm(mask)
    nearby = [
        (float(np.linalg.norm(centroid - lesion.centroid_mm)), lesion.pet_offset_mm)
        for lesion in (*first_result.lesions, *first_result.candidates)
        if lesion.origin == "model" and lesion.pet_offset_mm
        if (lesion.box_mm[:3] <= centroid).all() and (centroid <= lesion.box_mm[3:]).all()
    ]
    if not nearby:
        return edited
    points = mask.grid.to_points(np.argwhere(mask.voxels))
    offset_mm = max(NO_OFFSET, min(nearby)[1], key=lambda offset_mm: suv.sample_nearest(points + offset_mm).mean())
    return replace(edited, pet_offset_mm=offset_mm)


def _compute_reach(offsets_mm: Array) -> Array:
    """Return the length of each offset as a fraction of the largest that is searched in its direction."""
    return np.asarray(np.linalg.norm(offsets_mm / MAX_OFFSET_MM, axis=-1))


def _iter_candidates(mask: Volume, suv: Volume) -> Iterator[_Candidate]:
    """Yield the offsets at which `mask` encloses a focus, shortest first."""
    grid = _build_search_grid(mask)
    if suv.voxels[suv.grid.get_bounding_box(grid.get_bounding_points())].max(initial=0) < MIN_FOCUS_SUV:
        return
    values = resample(suv, grid).voxels
    weights = resample(Volume(mask.voxels.view(np.uint8), mask.grid), grid).voxels
    spectrum = fft.rfftn(values) * fft.rfftn(weights).conj()
    steps = np.arange(-SEARCH_VOXELS, SEARCH_VOXELS + 1)
    scores = fft.irfftn(spectrum, grid.shape)[np.ix_(steps, steps, steps)]
    shifts = np.argwhere(scores == ndimage.maximum_filter(scores, 3)) - SEARCH_VOXELS
    reaches = _compute_reach(VOXEL_MM * shifts[:, ::-1])
    inside = weights >= weights.max() / 2
    for shift in shifts[np.argsort(reaches)[: np.count_nonzero(reaches <= 1)]]:
        if (core := _find_enclosed_core(values, np.roll(inside, shift, (0, 1, 2)))) is not None:
            gain = scores[tuple(shift + SEARCH_VOXELS)] / max(scores[(SEARCH_VOXELS,) * 3], 1e-6)
            yield _Candidate(VOXEL_MM * shift[::-1], gain, grid.to_points(core))


def _build_search_grid(mask: Volume) -> Grid:
    """Return an axis-aligned (z, y, x) grid that holds `mask` at every offset, and the PET just beyond it."""
    bounds, margin_mm = mask.grid.get_bounding_points(), VOXEL_MM * (SEARCH_VOXELS + BLUR_VOXELS)
    affine = np.eye(4)
    affine[:3] = np.c_[VOXEL_MM * np.eye(3)[::-1], bounds.min(axis=0) - margin_mm]
    shape = np.ceil((np.ptp(bounds, axis=0)[::-1] + 2 * margin_mm) / VOXEL_MM).astype(int)
    return Grid.from_affine(affine, tuple(fft.next_fast_len(size, real=True) for size in shape.tolist()))


def _find_enclosed_core(values: Array, inside: Array) -> Array | None:
    """Return the core indices of the hottest focus in `inside`, or None if that is cold or extends far beyond it."""
    peak = np.unravel_index(np.where(inside, values, 0).argmax(), values.shape)
    if values[peak] < MIN_FOCUS_SUV:
        return None
    focus = get_connected_component(values >= FOCUS_LEVEL_FRACTION * values[peak], tuple(map(int, peak)))
    if ndimage.maximum_filter(inside, 2 * BLUR_VOXELS + 1)[focus].mean() < MIN_ENCLOSED_FRACTION:
        return None
    core = focus & (values >= CORE_LEVEL_FRACTION * values[peak])
    return np.asarray(np.argwhere(core)[np.argsort(-values[core])])


def _is_anatomy_offset(mask: Volume, offset_mm: Array, ct: Volume, suv: Volume) -> bool:
    """Return whether the background uptake around `mask` follows the CT's tissue and air better with `offset_mm`."""
    box = get_padded_bounding_box(ct.grid, mask.grid.get_bounding_points(), CONTEXT_MM)
    low, high = zip(*((span.start, span.stop) for span in box), strict=True)
    points = ct.grid.to_points(np.random.default_rng(0).integers(low, high, (CONTEXT_SAMPLE_COUNT, 3)))
    uptakes = np.stack([suv.sample_nearest(points), suv.sample_nearest(points + offset_mm)])
    is_tissue = ct.sample_nearest(points) > AERATED_HU
    is_used = uptakes.all(axis=0) & ~mask.sample_nearest(points) & ~mask.sample_nearest(points - offset_mm)
    if is_tissue[is_used].all() or not is_tissue[is_used].any():
        return False
    # Clip at the tissue's level, so that the focus and hot organs weigh no more than muscle.
    uptakes = uptakes[:, is_used].clip(max=np.median(uptakes[1, is_used & is_tissue]))
    with np.errstate(invalid="ignore"):  # the correlation of constant uptake is NaN
        unmoved, moved = np.corrcoef(is_tissue[is_used], uptakes)[0, 1:]
    return bool(moved > unmoved + MIN_CORRELATION_GAIN)
