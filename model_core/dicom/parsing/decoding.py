"""Decode the stored pixel values of an instance."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_deferred_data_element
from pydicom.pixels import get_decoder

from model_core.dicom.parsing.frames import Frame, get_value
from model_core.dicom.parsing.header_templates import UNDEFINED_LENGTH
from model_core.dicom.parsing.transfer_syntaxes import (
    DECODER_PLUGIN,
    LOSSY_SYNTAXES,
    NATIVE_SYNTAXES,
    OPTIONALLY_LOSSY_SYNTAXES,
    SUPPORTED_SYNTAXES,
    is_possibly_lossy,
)
from model_core.errors import McifError
from model_core.errors.study import DamagedFileError, UnsupportedTransferSyntaxError
from model_core.imaging.geometry import Array

PIXEL_LAYOUT_KEYWORDS = {
    "rows": "Rows",
    "columns": "Columns",
    "number_of_frames": "NumberOfFrames",
    "samples_per_pixel": "SamplesPerPixel",
    "photometric_interpretation": "PhotometricInterpretation",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}


def get_transfer_syntax(instance: Dataset) -> uid.UID:
    syntax = get_value(instance.file_meta, "TransferSyntaxUID")
    return syntax if isinstance(syntax, uid.UID) else uid.UID(str(syntax))


class StoredPixels:
    """The encoded Pixel Data of an instance, in memory. Frames are decoded individually, from any thread."""

    def __init__(self, instance: Dataset) -> None:
        self._instance, self._syntax = instance, get_transfer_syntax(instance)
        if self._syntax not in SUPPORTED_SYNTAXES:
            raise UnsupportedTransferSyntaxError(
                f"The transfer syntax {self._syntax.name} ({self._syntax}) cannot be decoded. "
                "Send the images uncompressed or lossless.",
            )
        self._layout: dict[str, Any] = {
            option: get_value(instance, name) for option, name in PIXEL_LAYOUT_KEYWORDS.items()
        }
        self._layout["number_of_frames"] = int(self._layout["number_of_frames"] or 1)
        self._layout["samples_per_pixel"] = self._layout["samples_per_pixel"] or 1
        self._layout["photometric_interpretation"] = self._layout["photometric_interpretation"] or "MONOCHROME2"
        with self._translate_decode_errors():
            self.encoded = self._read_pixel_data()

    def decode_frame(self, frame: Frame) -> Array:
        """Return the stored values with shape (rows, columns). Treat the array as read-only."""
        plugin = "" if self._syntax in NATIVE_SYNTAXES else DECODER_PLUGIN
        with self._translate_decode_errors():
            if self._is_native_16_bit():
                return self._read_native_frame(frame.number)
            options: dict[str, Any] = self._layout | {"pixel_keyword": "PixelData", "pixel_vr": "OW"}
            index = frame.number - 1 if frame.number else None
            stored = get_decoder(self._syntax).as_array(self.encoded, index=index, decoding_plugin=plugin, **options)[0]
            return stored.reshape(options["rows"], options["columns"])

    def _is_native_16_bit(self) -> bool:
        """Return whether the pixels are uncompressed little-endian 16-bit greyscale, which needs no decoder."""
        layout = self._layout
        is_16_bit_greyscale = (layout["bits_allocated"], layout["samples_per_pixel"]) == (16, 1)
        is_valid = layout["pixel_representation"] in (0, 1) and layout["bits_stored"] in range(1, 17)
        return (
            self._syntax in NATIVE_SYNTAXES
            and self._syntax != uid.ExplicitVRBigEndian
            and is_16_bit_greyscale
            and is_valid
        )

    def _read_native_frame(self, number: int | None) -> Array:
        layout = self._layout
        shape, unused_bits = (layout["number_of_frames"], layout["rows"], layout["columns"]), 16 - layout["bits_stored"]
        stored = np.ndarray(shape, "<i2" if layout["pixel_representation"] else "<u2", self.encoded)
        plane = stored[number - 1] if number else stored.reshape(shape[1:])
        if not unused_bits:
            return plane
        return (
            plane << unused_bits >> unused_bits if layout["pixel_representation"] else plane & (0xFFFF >> unused_bits)
        )

    def _read_pixel_data(self) -> bytes:
        instance, element = self._instance, self._instance.get_item("PixelData", keep_deferred=True)
        # Access through the dataset would cache a deferred value there and double the study's memory use.
        is_deferred = isinstance(element, RawDataElement) and element.value is None
        encoded = _read_deferred_value(instance, element) if is_deferred else element.value
        return self._remove_padding(encoded) if self._syntax in NATIVE_SYNTAXES else encoded

    def _remove_padding(self, encoded: bytes) -> bytes:
        """Raise if the bytes beyond the header's size are image data, since the rows would then be misaligned."""
        layout = self._layout
        row_count, row_bytes = (
            layout["rows"] * layout["number_of_frames"],
            layout["columns"] * layout["bits_allocated"] // 8,
        )
        if len(encoded) - (byte_count := row_count * row_bytes) < row_bytes - layout["columns"] // 2:
            return encoded
        samples = np.frombuffer(encoded, f"<u{layout['bits_allocated'] // 8}")
        # A wider image may also end in zeros. Adjacent rows are most alike at the true width.
        widths = {layout["columns"], len(samples) // row_count, math.isqrt(len(samples) // layout["number_of_frames"])}
        other_widths = sorted(width for width in widths if width > layout["columns"] and len(samples) % width == 0)
        true_width = min([layout["columns"], *other_widths], key=lambda width: _compute_row_difference(samples, width))
        if true_width != layout["columns"] or encoded[byte_count:].strip(b"\0"):
            raise ValueError(f"Pixel Data has {len(encoded)} bytes; expected {byte_count}")
        return encoded[:byte_count]

    @contextmanager
    def _translate_decode_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each codec raises its own exception types
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            missing_keywords = [
                PIXEL_LAYOUT_KEYWORDS[option] for option, value in self._layout.items() if value is None
            ]
            problem = (
                f"have no {missing_keywords[0]}"
                if missing_keywords
                else "are missing, truncated, damaged or inconsistent with its header"
            )
            raise DamagedFileError(
                f"The pixels of instance {self._instance.SOPInstanceUID} ({self._syntax.name}) {problem}. "
                "Export the study again.",
            ) from error


def _read_deferred_value(instance: Dataset, element: Any) -> Any:
    """Return the bytes of the raw `element`, from the file or buffer that `instance` was parsed from."""
    if element.length == UNDEFINED_LENGTH:
        return read_deferred_data_element(open, instance.filename or instance.buffer, None, element).value
    with Path(instance.filename).open("rb") if instance.filename else nullcontext(instance.buffer) as stream:
        stream.seek(element.value_tell)
        return stream.read(element.length)


def _compute_row_difference(samples: Array, width: int) -> float:
    return float(np.abs(np.subtract(samples[width:], samples[:-width], dtype=np.float32)).sum())


def is_lossy(frame: Frame) -> bool:
    lossy_flag, syntax = frame.get_text("LossyImageCompression"), get_transfer_syntax(frame.instance)
    if lossy_flag == "01" or syntax in LOSSY_SYNTAXES:
        return True
    with suppress(McifError):  # damaged pixel data raises later, when the volume is read
        return (
            syntax in OPTIONALLY_LOSSY_SYNTAXES
            and not lossy_flag
            and is_possibly_lossy(syntax, StoredPixels(frame.instance).encoded)
        )
    return True


def is_readable(frame: Frame) -> bool:
    try:
        StoredPixels(frame.instance).decode_frame(frame)
    except McifError:
        return False
    return True


def has_same_pixels(frame: Frame, other: Frame) -> bool:
    """Return whether two frames have identical rescale parameters and stored values."""
    if any(frame.get(name) != other.get(name) for name in ("RescaleSlope", "RescaleIntercept")):
        return False
    try:
        first, second = StoredPixels(frame.instance), StoredPixels(other.instance)
        if first.encoded == second.encoded and frame.number == other.number:
            return True
        return np.array_equal(first.decode_frame(frame), second.decode_frame(other))
    except McifError:
        return False
