"""Unusual but intact Pixel Data is decoded, and Pixel Data that contradicts its header is not."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from model_core.dicom.parsing.decoding import StoredPixels
from model_core.dicom.parsing.frames import list_frames
from model_core.errors import McifError
from tests.dicom import small_study

PIXELS = np.pad(np.random.default_rng(0).integers(100, 120, (30, 30), np.uint16), 17)


def decode(pixel_data, syntax=uid.ExplicitVRLittleEndian, **values):
    instance = small_study.make_series()[1][0]
    instance.update({"Rows": 64, "Columns": 64, "PixelRepresentation": 0, "PixelData": pixel_data} | values)
    instance.file_meta.TransferSyntaxUID = syntax
    return StoredPixels(instance).decode_frame(list_frames(instance)[0])


@pytest.mark.parametrize("precision", [8, 12, 16])
def test_8_bits_stored_in_16_as_lossless_jpeg(precision):
    samples = PIXELS.astype(np.uint8) if precision == 8 else PIXELS
    encoded = encapsulate([imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=precision)])
    assert np.array_equal(decode(encoded, uid.JPEGLosslessSV1, BitsStored=8, HighBit=7), PIXELS)


@pytest.mark.parametrize("byte_count", [2, 128, 1000, 8192])
def test_excess_padding_is_ignored(byte_count):
    assert np.array_equal(decode(PIXELS.tobytes() + bytes(byte_count)), PIXELS)


@pytest.mark.parametrize("size", [{"Columns": 63}, {"Rows": 60, "Columns": 60}, {"Rows": 32}])
def test_image_larger_than_its_header_is_rejected(size):
    with pytest.raises(McifError, match="damaged_file"):
        decode(PIXELS.tobytes(), **size)
