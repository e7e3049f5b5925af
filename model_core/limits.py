"""Input size limits. Each is well above the size of a thin-slice total-body PET/CT."""

from collections.abc import Iterable

from model_core.errors.study import InputTooLargeError

MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_ZIP_NESTING = 4  # a multipart upload is stored as a zip, which counts as one level
MAX_SERIES_VOXELS = 4 * 2**30
MAX_IMAGE_BYTES = 2 * MAX_SERIES_VOXELS  # of a NIfTI or NRRD image, after decompression
MAX_PIXELS_PER_SIDE = 4096
MAX_EXTENT_MM = 3000  # of a series, along any axis
MAX_WIDTH_MM = 1200  # of a slice; the widest bores are 900 mm, and a PET may be padded beyond that
MIN_SPACING_MM, MAX_SPACING_MM = 0.05, 100  # of a mask, or of a NIfTI or NRRD image
MAX_MASK_BYTES = 2**30  # after decompression; a label map may also be as large as its CT in float64
MAX_MASK_PARTS = 1000


def check_input_limit(value: float, limit: float, unit: str) -> None:
    if value > limit:
        raise InputTooLargeError(f"The input has more than {limit:,} {unit}. Send only the PET and its CT.")


def check_spacing(spacings_mm: Iterable[float]) -> None:
    """Raise ValueError, which each reader converts to its format's error, if a voxel spacing is implausible."""
    for spacing_mm in spacings_mm:
        if not MIN_SPACING_MM <= spacing_mm <= MAX_SPACING_MM:
            raise ValueError(f"its spacing is {spacing_mm:g} mm; expected {MIN_SPACING_MM} to {MAX_SPACING_MM} mm")
