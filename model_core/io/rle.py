"""Decode and validate the COCO run-length encoded (RLE) masks of result.json and review requests."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from pycocotools import mask as coco_mask

from model_core.errors.files import InvalidMaskEncodingError
from model_core.imaging.geometry import Array, BoundingBox
from model_core.result import MaskSlice

# Limits on the totals over all masks of one revision: slice count, and bounding box volume relative to the CT.
MAX_SLICES, MAX_BOX_TO_CT_RATIO = 20_000, 8
MAX_RUN_LENGTH_BITS = 35  # enough for a run that spans a whole image


def decode_mask_slice(mask_slice: MaskSlice) -> Array:
    """Return a boolean array of shape (rows, columns)."""
    runs = _decode_run_lengths(mask_slice.mask.counts)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(mask_slice.mask.size, order="F")


def are_masks_equal(first: Sequence[MaskSlice], second: Sequence[MaskSlice]) -> bool:
    """Compare two masks by their decoded voxels, since a mask has more than one valid encoding."""
    first_by_index = {mask_slice.slice_index: mask_slice for mask_slice in first}
    return first_by_index.keys() == {mask_slice.slice_index for mask_slice in second} and all(
        mask_slice.mask == first_by_index[mask_slice.slice_index].mask
        or np.array_equal(decode_mask_slice(mask_slice), decode_mask_slice(first_by_index[mask_slice.slice_index]))
        for mask_slice in second
    )


def find_overlapping_pairs(masks: Mapping[str, Sequence[MaskSlice]]) -> set[tuple[str, str]]:
    """Return the sorted pairs of keys whose masks share a voxel. The masks must have passed `validate_masks`."""
    encodings_by_slice: dict[int, dict[str, dict[str, object]]] = defaultdict(dict)
    for key in sorted(masks):
        for mask_slice in masks[key]:
            encodings_by_slice[mask_slice.slice_index][key] = mask_slice.mask.model_dump()
    pairs: set[tuple[str, str]] = set()
    for encodings_by_key in encodings_by_slice.values():
        keys, encodings = list(encodings_by_key), list(encodings_by_key.values())
        overlaps = coco_mask.iou(encodings, encodings, [False] * len(keys))
        pairs.update((keys[row], keys[column]) for row, column in np.argwhere(np.triu(overlaps, 1)))
    return pairs


def validate_masks(masks: Sequence[Sequence[MaskSlice]], shape: tuple[int, int, int]) -> None:
    """Raise `InvalidMaskEncodingError` if `masks` are malformed, do not fit a CT of `shape` or exceed the limits."""
    if sum(map(len, masks)) > MAX_SLICES:
        raise InvalidMaskEncodingError(f"The masks have more than {MAX_SLICES:,} slices in total.")
    for mask_slices in masks:
        _validate_mask(mask_slices, shape)
    boxes = map(compute_rle_bounding_box, masks)
    voxel_count = sum(math.prod(span.stop - span.start for span in box) for box in boxes)
    if voxel_count > MAX_BOX_TO_CT_RATIO * math.prod(shape):
        raise InvalidMaskEncodingError(
            f"The masks' bounding boxes are in total more than {MAX_BOX_TO_CT_RATIO} times as large as the CT."
        )


def compute_rle_bounding_box(mask_slices: Sequence[MaskSlice]) -> BoundingBox:
    """Return the 3D bounding box of a mask. Call `validate_masks` first: pycocotools does not validate its input."""
    boxes = coco_mask.toBbox([mask_slice.mask.model_dump() for mask_slice in mask_slices]).astype(int)
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0).tolist(), (boxes[:, :2] + boxes[:, 2:]).max(axis=0).tolist()
    indices = [mask_slice.slice_index for mask_slice in mask_slices]
    return slice(min(indices), max(indices) + 1), slice(top, bottom), slice(left, right)


def _validate_mask(mask_slices: Sequence[MaskSlice], shape: tuple[int, int, int]) -> None:
    if len({mask_slice.slice_index for mask_slice in mask_slices}) < len(mask_slices):
        raise InvalidMaskEncodingError("A mask lists one slice_index twice.")
    for mask_slice in mask_slices:
        if not 0 <= mask_slice.slice_index < shape[0] or mask_slice.mask.size != shape[1:]:
            raise InvalidMaskEncodingError(
                f"The CT has {shape[0]} slices of size {list(shape[1:])}. "
                f"A mask has slice_index {mask_slice.slice_index} with size {list(mask_slice.mask.size)}."
            )
        runs = _decode_run_lengths(mask_slice.mask.counts)
        if min(runs, default=0) < 0 or sum(runs) != shape[1] * shape[2]:
            raise InvalidMaskEncodingError(f"The counts of slice {mask_slice.slice_index} do not add up to its size.")
        if not any(runs[1::2]):
            raise InvalidMaskEncodingError(f"The mask of slice {mask_slice.slice_index} is empty. Omit that slice.")


def _decode_run_lengths(counts: str) -> list[int]:
    """Decode COCO's `counts`: signed varints in 5-bit groups. From index 3, each is a delta from the run two before."""
    runs: list[int] = []
    number = shift = 0
    for character in counts:
        group = ord(character) - 48
        if not 0 <= group < 64 or shift > MAX_RUN_LENGTH_BITS:
            raise InvalidMaskEncodingError("A mask's counts are not valid COCO compressed run-length encoding.")
        number, shift = number | (group & 31) << shift, shift + 5
        if not group & 32:
            signed = number - (1 << shift) if group & 16 else number
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    if shift:
        raise InvalidMaskEncodingError("A mask's counts are truncated: the last run length is incomplete.")
    return runs
