"""Run-length encoding and validation of masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from model_core.errors.files import InvalidMaskEncodingError
from model_core.io.rle import decode_mask_slice, validate_masks
from model_core.result import MaskSlice, Rle
from model_core.segmentation.lesion_masks import CroppedMask
from tests.measurement.scans import make_grid

CT_GRID = make_grid((4, 70, 45), (2, 1, 1))
FULL_BOX = tuple(slice(0, size) for size in CT_GRID.shape)


def make_mask_slice(counts, index=0, size=(70, 45)):
    return MaskSlice(slice_index=index, mask=Rle(size=size, counts=counts))


FULL_COUNTS = coco_mask.encode(np.ones((70, 45), np.uint8, order="F"))["counts"]
EMPTY_COUNTS = coco_mask.encode(np.zeros((70, 45), np.uint8, order="F"))["counts"]


@given(arrays(bool, CT_GRID.shape).filter(np.any))
def test_mask_round_trips_through_rle(mask):
    mask_slices = CroppedMask.from_array(mask, FULL_BOX, CT_GRID).to_rle(CT_GRID)
    restored, decoded = np.zeros_like(mask), CroppedMask.from_rle(mask_slices, CT_GRID)
    restored[decoded.bounding_box] = decoded.mask.voxels
    assert np.array_equal(restored, mask)
    assert all(
        np.array_equal(decode_mask_slice(mask_slice), mask[mask_slice.slice_index]) for mask_slice in mask_slices
    )


@given(st.text(max_size=12) | st.text(st.characters(min_codepoint=48, max_codepoint=111), max_size=12))
def test_arbitrary_counts_decode_or_raise_validation_error(counts):
    try:
        validate_masks([[make_mask_slice(counts, size=(2, 3))]], (1, 2, 3))
    except InvalidMaskEncodingError:
        return
    assert decode_mask_slice(make_mask_slice(counts, size=(2, 3))).any()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[make_mask_slice(FULL_COUNTS, index=4)]], "has 4 slices"),
        ([[make_mask_slice(FULL_COUNTS, size=(45, 70))]], "size"),
        ([[make_mask_slice(FULL_COUNTS), make_mask_slice(FULL_COUNTS)]], "twice"),
        ([[make_mask_slice(EMPTY_COUNTS)]], "empty"),
        ([[make_mask_slice("05")]], "add up"),
        ([[make_mask_slice(FULL_COUNTS), make_mask_slice(FULL_COUNTS, index=3)]] * 9, "times as large"),
    ],
)
def test_invalid_mask_is_rejected(masks, message):
    with pytest.raises(InvalidMaskEncodingError, match=message):
        validate_masks(masks, CT_GRID.shape)
