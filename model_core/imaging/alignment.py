"""Measure how well a PET's background uptake matches the body and lungs on a CT, and at which translation.

The CT predicts the background: none in air, some in lung and fat, most in soft tissue. The edges of that prediction are
compared with those of the PET by masked normalised cross-correlation, at every translation within `SEARCH_MM`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft, ndimage

from model_core.imaging.body import MIN_TISSUE_HU, downsample_ct
from model_core.imaging.geometry import Array, BoundingBox, Grid, Volume, find_bounding_box, get_spacing_mm
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.lungs import Lungs
from model_core.imaging.resampling import resample

VOXEL_MM, SEARCH_MM = 12, 48
MAX_OFFSET_MM = 32  # a larger offset is not due to breathing
MARGIN_MM = 32  # around the lungs along z, and around the body in plane
MAX_LENGTH_MM = 320  # along z, of the part of a CT without lungs that is compared
LUNG_AND_FAT_UPTAKE = 0.45  # relative to soft tissue
UPTAKE_BY_HU = {-700: 0.0, -300: LUNG_AND_FAT_UPTAKE, -80: LUNG_AND_FAT_UPTAKE, 20: 1.0}
HU_STEP = 5  # of the 8-bit lookup table, which starts at AIR_HU
MIN_SOFT_TISSUE_UPTAKE = 0.8
MIN_TISSUE_VOXELS = 100
MIN_CONTRAST = 0.03  # root mean square of an image's edges, relative to soft tissue; a body has about 0.1
MIN_CORRELATION = 0.2  # an aligned study has 0.3 or more, and another patient's PET about 0.1


class _MinGains(NamedTuple):
    """The factors by which another position must reduce the residual, 1 - correlation, to count as evidence."""

    offset: float
    mismatch: float


CHEST_GAINS = _MinGains(offset=1.02, mismatch=1.04)
LIMB_GAINS = _MinGains(offset=1.2, mismatch=1.2)  # a limb matches at many positions along z


@dataclass(frozen=True)
class ImageAlignment:
    offset_mm: Array  # from a structure on the CT to the same structure on the PET; zero if no translation fits better
    mismatch: str | None  # the evidence that the PET is elsewhere, as a clause


class _Edges(NamedTuple):
    values: Array  # zero outside the field of view
    weights: Array  # 1 inside the field of view, and 0 outside


def measure_alignment(ct: Volume, lungs: Lungs | None, suv: Volume) -> ImageAlignment | None:
    """Return the alignment of `suv` with `ct`, or None if they share too little anatomy to measure it."""
    coarse_ct = lungs.coarse_ct if lungs else downsample_ct(ct)
    if (box := _find_compared_box(coarse_ct, lungs, suv.grid)) is None:
        return None
    expected, is_in_ct = _predict_background(coarse_ct.crop(box), lungs.aerated.voxels[box] if lungs else False)
    margins = np.ceil(SEARCH_MM / get_spacing_mm(expected.grid) - 0.25).astype(int)
    affine = expected.grid.affine
    steps = affine[:3, :3]
    affine[:3, 3] -= steps @ margins
    observed = resample(suv, Grid.from_affine(affine, tuple((expected.grid.shape + 2 * margins).tolist()))).voxels
    tissue_suvs = observed[tuple(slice(size, -size) for size in margins)][expected.voxels > MIN_SOFT_TISSUE_UPTAKE]
    if np.count_nonzero(tissue_suvs) < MIN_TISSUE_VOXELS:
        return None
    # Clip at the level of soft tissue, so that tumours and hot organs weigh no more than muscle.
    background = (observed / np.median(tissue_suvs[tissue_suvs != 0])).clip(max=1)
    edges = _extract_edges(expected.voxels, is_in_ct), _extract_edges(background, _find_pet_field_of_view(observed))
    if any(np.square(values).sum() <= MIN_CONTRAST**2 * weights.sum() for values, weights in edges):
        return None
    return _interpret_scores(*_correlate_edges(*edges), steps, CHEST_GAINS if lungs else LIMB_GAINS)


def _interpret_scores(scores: Array, mirrored_score: float, steps: Array, min_gains: _MinGains) -> ImageAlignment:
    """`scores` has the zero translation at its centre, and `steps` maps its index differences to millimetres."""
    centre = np.array(scores.shape) // 2
    offsets_mm = (np.moveaxis(np.indices(scores.shape), 0, -1) - centre) @ steps.T
    is_near = np.linalg.norm(offsets_mm, axis=-1) <= MAX_OFFSET_MM
    peak, correlation = _interpolate_peak(scores, np.where(is_near, scores, -1).argmax())

    def is_better(score: float, other_score: float, min_gain: float = min_gains.mismatch) -> bool:
        return bool(score >= MIN_CORRELATION and 1 - other_score > min_gain * (1 - score))

    mismatch = None
    if is_better(mirrored_score, max(correlation, scores.max())):
        mismatch = "they match better with one of them mirrored"
    elif is_better(scores.max(), correlation):
        mismatch = f"they match better at an offset of over {MAX_OFFSET_MM} mm"
    elif correlation < MIN_CORRELATION:
        mismatch = f"their edges have a correlation of {correlation:.2f}, expected at least {MIN_CORRELATION}"
    is_offset = is_better(correlation, scores[tuple(centre)], min_gains.offset)
    return ImageAlignment(steps @ (peak - centre) * is_offset, mismatch)


def _find_compared_box(coarse_ct: Volume, lungs: Lungs | None, pet_grid: Grid) -> BoundingBox | None:
    """Return the box of the body around the lungs, or else around the middle of the z range that the PET covers."""
    z = coarse_ct.grid.get_slice_corners().mean(axis=1)[:, 2]
    if lungs:
        is_used = (z > lungs.z_range_mm[0] - MARGIN_MM) & (z < lungs.z_range_mm[1] + MARGIN_MM)
    else:
        pet_z = pet_grid.get_slice_corners()[..., 2].clip(z.min(), z.max())
        is_used = abs(z - (pet_z.min() + pet_z.max()) / 2) < MAX_LENGTH_MM / 2
    indices = np.flatnonzero(is_used)
    is_tissue = coarse_ct.voxels[indices[::4]].max(axis=0, initial=MIN_TISSUE_HU, keepdims=True) > MIN_TISSUE_HU
    if not is_tissue.any():
        return None
    _, *spans = find_bounding_box(is_tissue)
    margin = round(MARGIN_MM / 2 / coarse_ct.grid.pixel_mm[0])
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, size))
        for span, size in zip(spans, is_tissue.shape[1:], strict=True)
    )
    return slice(int(indices[0]), int(indices[-1]) + 1), rows, columns


def _predict_background(ct: Volume, is_lung: Array | bool) -> tuple[Volume, Array]:
    """Return the expected uptake relative to soft tissue, in voxels of about VOXEL_MM, and the CT's field of view."""
    levels = cv2.convertScaleAbs(ct.voxels.reshape(len(ct.voxels), -1), alpha=1 / HU_STEP, beta=-AIR_HU / HU_STEP)
    table = np.interp(AIR_HU + HU_STEP * np.arange(256), list(UPTAKE_BY_HU), list(UPTAKE_BY_HU.values()))
    uptake = cv2.LUT(levels, table.astype(np.float32)).reshape(ct.grid.shape)
    np.maximum(uptake, LUNG_AND_FAT_UPTAKE, out=uptake, where=is_lung)
    factors = np.rint(VOXEL_MM / get_spacing_mm(ct.grid)).astype(int).clip(1, uptake.shape)
    affine = ct.grid.affine
    affine[:3, 3] += affine[:3, :3] @ (factors - 1) / 2
    affine[:3, :3] *= factors
    uptake = _average_blocks(uptake, factors)
    is_padding = (np.ptp(ct.voxels[:: factors[0]], axis=0, keepdims=True) < 1) & (ct.voxels[0] < MIN_TISSUE_HU)
    is_in_ct = _average_blocks(is_padding.astype(np.float32), np.r_[1, factors[1:]]) == 0
    return Volume(uptake, Grid.from_affine(affine, uptake.shape)), np.broadcast_to(is_in_ct, uptake.shape)


def _average_blocks(values: Array, factors: Array) -> Array:
    """Return the mean of each whole block of `factors` voxels."""
    counts = values.shape // factors
    slices, rows, columns = counts * factors
    slabs = values[:slices, :rows, :columns].reshape(counts[0], -1, rows, columns).mean(axis=1)
    return np.stack([cv2.resize(slab, counts[:0:-1].tolist(), interpolation=cv2.INTER_AREA) for slab in slabs])


def _find_pet_field_of_view(suvs: Array) -> Array:
    """Return the box of nonzero planes, less its outermost planes, which resampling has blended with the padding."""
    is_inside = np.ones(suvs.shape, bool)
    for axes in ((1, 2), (0, 2), (0, 1)):
        is_inside &= ndimage.minimum_filter(suvs.any(axis=axes, keepdims=True), 3)
    return is_inside


def _extract_edges(values: Array, is_inside: Array) -> _Edges:
    """Subtract from each voxel the mean of its neighbours in the field of view, `is_inside`."""
    weights = is_inside.astype(np.float32)
    means = ndimage.uniform_filter(values * weights) / ndimage.uniform_filter(weights).clip(1e-3)
    return _Edges((values - means) * weights, weights)


def _correlate_edges(ct: _Edges, pet: _Edges) -> tuple[Array, float]:
    """Return the correlation at each position of `ct` within `pet`, and the highest with `ct` mirrored on any axis."""
    shape = [fft.next_fast_len(size, real=True) for size in pet.values.shape]
    counts = np.subtract(pet.values.shape, ct.values.shape) + 1
    templates = np.stack([ct.values**2, ct.weights, ct.values, *(np.flip(ct.values, axis) for axis in range(3))])
    image_spectra = fft.rfftn(np.stack([pet.weights, pet.values**2, pet.values]), shape)
    sums = fft.rfftn(templates, shape).conj() * image_spectra[[0, 1, 2, 2, 2, 2]]
    # Invert one axis at a time, and drop the positions that wrap around.
    sums = fft.ifft(sums, axis=1)[:, : counts[0]]
    sums = fft.ifft(sums, axis=2)[:, :, : counts[1]]
    sums = fft.irfft(sums, shape[2])[..., : counts[2]]
    energies = sums[0] * sums[1]
    # A translation must not score higher by reducing the overlap.
    scores = sums[2:] / np.sqrt(energies.clip(max(energies[tuple(counts // 2)], 1e-6)))
    return scores[0], float(scores[1:].max())


def _interpolate_peak(scores: Array, flat_index: np.intp) -> tuple[Array, float]:
    """Return the fractional index and the value of the maximum at `flat_index`, from a parabola along each axis."""
    index = np.array(np.unravel_index(flat_index, scores.shape))
    padded, value = np.pad(scores, 1, "reflect"), scores[tuple(index)]
    before, after = (padded[tuple((index + 1 + sign * np.eye(3, dtype=int)).T)] for sign in (-1, 1))
    fractions = ((after - before) / (2 * (2 * value - before - after)).clip(1e-6)).clip(-0.5, 0.5)
    return index + fractions, float(value + (after - before) @ fractions / 4)
