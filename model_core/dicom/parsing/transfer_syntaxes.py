"""The supported transfer syntaxes, and a pydicom decoder plugin that uses imagecodecs.

pydicom's own plugins hold the GIL and so use one core. imagecodecs releases it.
"""

import re
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

DECODER_PLUGIN = "imagecodecs"
NATIVE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
LOSSLESS_SYNTAXES = (
    uid.JPEGLSLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.JPEG2000Lossless,
    uid.RLELossless,
)
OPTIONALLY_LOSSY_SYNTAXES = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
EXACT_SYNTAXES = NATIVE_SYNTAXES + LOSSLESS_SYNTAXES
SUPPORTED_SYNTAXES = EXACT_SYNTAXES + OPTIONALLY_LOSSY_SYNTAXES
LOSSLESS_JPEG_FRAME_HEADER = re.compile(rb"\xff\xc3\x00\x0b(.)", re.DOTALL)  # single-component SOF3, and its precision
DECODER_DEPENDENCIES = dict.fromkeys(
    LOSSLESS_SYNTAXES + OPTIONALLY_LOSSY_SYNTAXES, (DECODER_PLUGIN,)
)  # pydicom plugin API


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Decode one greyscale frame to little-endian integers of Bits Allocated width."""
    syntax, sample_bytes = runner.transfer_syntax, runner.bits_allocated // 8
    if syntax == uid.RLELossless:
        return bytes(
            imagecodecs.dicomrle_decode(encoded, f"<u{sample_bytes}", out=runner.rows * runner.columns * sample_bytes)
        )
    if syntax in uid.JPEG2000TransferSyntaxes:
        decode: Any = imagecodecs.jpeg2k_decode
    else:
        decode = imagecodecs.jpegls_decode if syntax in uid.JPEGLSTransferSyntaxes else imagecodecs.jpeg8_decode
    precision = runner.get_option("j2k_precision") or runner.get_option("jls_precision") or runner.bits_stored
    if syntax in uid.JPEGTransferSyntaxes and (frame_header := LOSSLESS_JPEG_FRAME_HEADER.search(encoded)):
        precision = frame_header[1][0]  # encoders use either Bits Stored or Bits Allocated
    is_signed = syntax in uid.JPEG2000TransferSyntaxes and runner.get_option("j2k_is_signed")
    # Preallocate from the header, so that a stream declaring a huge size fails before it allocates memory.
    output_buffer = np.empty(
        (runner.rows, runner.columns), f"{'ui'[bool(is_signed)]}{1 + (precision > 8) + 2 * (precision > 16)}"
    )
    values = decode(encoded, out=output_buffer).astype(f"<u{sample_bytes}", copy=False)
    if syntax in uid.JPEGTransferSyntaxes and runner.pixel_representation:
        # JPEG samples are unsigned, and pydicom sign-extends only for the other codecs.
        unused_bits = runner.bits_allocated - runner.bits_stored
        values = values.view(f"<i{sample_bytes}") << unused_bits >> unused_bits
    return values.tobytes()


def is_possibly_lossy(syntax: str, encoded: bytes) -> bool:
    """Return whether `encoded`, in one of OPTIONALLY_LOSSY_SYNTAXES, may be lossy."""
    if syntax != uid.JPEGLSNearLossless:
        return True  # even a reversible JPEG 2000 stream can be truncated without any indication
    scan_header_offset = encoded.find(b"\xff\xda\x00\x08\x01")  # single-component SOS marker; byte 7 is NEAR
    return scan_header_offset < 0 or encoded[scan_header_offset + 7 : scan_header_offset + 8] != b"\0"


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(DECODER_PLUGIN, (__name__, decode_frame.__name__))
