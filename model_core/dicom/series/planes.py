"""The matrix size, pixel spacing and orientation that all slices of a stack share."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from model_core.dicom.parsing.frames import Frame
from model_core.imaging.geometry import Array

PIXEL_SPACING_RANGE_MM = (0.01, 30)
MAX_TILT_DEGREES = 40
ROUNDING_TOLERANCE = 0.0051  # maximum error of a direction cosine or spacing rounded to two decimals


@dataclass(frozen=True, eq=False)
class ImagePlane:
    axes: Array  # (2, 3): unit vectors along a row and down a column
    spacing: Array  # (row spacing, column spacing) in mm
    rows: int
    columns: int

    @classmethod
    def from_frame(cls, frame: Frame) -> ImagePlane | None:
        """Return the plane of `frame`, or None if its geometry attributes are missing or invalid."""
        cosines, spacing = frame.get_numbers("ImageOrientationPatient", 6), frame.get_numbers("PixelSpacing", 2)
        rows, columns = frame.get_number("Rows"), frame.get_number("Columns")
        if frame.position is None or cosines is None or spacing is None or not rows or not columns:
            return None
        return _make_valid_plane(cosines, spacing, int(rows), int(columns))

    @property
    def row_step(self) -> Array:
        return self.axes[1] * self.spacing[0]

    @property
    def column_step(self) -> Array:
        return self.axes[0] * self.spacing[1]

    @cached_property
    def superior_normal(self) -> Array:
        normal = np.cross(*self.axes)
        return normal / np.linalg.norm(normal) * (-1 if normal[2] < 0 else 1)

    @cached_property
    def is_axial(self) -> bool:
        return bool(self.superior_normal[2] >= np.cos(np.radians(MAX_TILT_DEGREES)))

    def is_close_to(self, other: ImagePlane) -> bool:
        """Return whether the two planes are equal within ROUNDING_TOLERANCE."""
        return self is other or (
            (self.rows, self.columns) == (other.rows, other.columns)
            and max(np.abs(self.axes - other.axes).max(), np.abs(self.spacing - other.spacing).max())
            <= ROUNDING_TOLERANCE
        )


@lru_cache(64)
def _make_valid_plane(
    cosines: tuple[float, ...], spacing: tuple[float, ...], rows: int, columns: int
) -> ImagePlane | None:
    axes = np.reshape(cosines, (2, 3))
    is_orthonormal = np.abs(axes).max() < 2 and np.abs(axes @ axes.T - np.eye(2)).max() < 0.02
    if not is_orthonormal or min(spacing) < PIXEL_SPACING_RANGE_MM[0] or max(spacing) > PIXEL_SPACING_RANGE_MM[1]:
        return None
    return ImagePlane(axes, np.array(spacing), rows, columns)
