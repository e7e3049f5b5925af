"""A series of images with its geometry and descriptive attributes."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import time
from functools import cached_property

import numpy as np

from model_core.dicom.parsing.decoding import is_lossy
from model_core.dicom.parsing.frames import Frame, select_distinct_frames
from model_core.dicom.parsing.instances import MODALITY_BY_SOP_CLASS
from model_core.dicom.series.planes import ImagePlane
from model_core.errors import McifError
from model_core.imaging.geometry import Grid

GAP_RATIO = 1.5
MAX_STEP_MM = 12  # a step above this and well above the median step is always a gap
MAX_THICKNESS_MM = 20  # a larger Slice Thickness is invalid and would mask all gaps
PLACEHOLDER_UID_PATTERN = re.compile(r"\d|[^1-9]*")  # such as 1, 0.0.0 or ANONYMOUS
MAX_SHIFT_MM = 5  # in-plane offset between adjacent slices, after subtracting gantry tilt


@dataclass(frozen=True, eq=False)
class Series:
    """Slices that form one spatial stack regardless of their UIDs, or skipped images with a `skip_reason`."""

    frames: list[Frame]  # inferior to superior, unless skip_reason is set
    skip_reason: str | None = None  # set if the frames are not a stack of axial slices
    read_error: McifError | None = None  # raised when the volume is read

    @property
    def first_frame(self) -> Frame:
        return self.frames[0]

    @property
    def uid(self) -> str:
        return self.first_frame.series_uid

    @property
    def modality(self) -> str:
        return self.first_frame.get_text("Modality")

    @property
    def sop_modality(self) -> str | None:
        """CT, PT or MR according to the SOP class. None for other classes, such as a CT screen capture."""
        return MODALITY_BY_SOP_CLASS.get(self.first_frame.sop_class)

    @property
    def description(self) -> str:
        return self.first_frame.get_text("SeriesDescription")

    @cached_property
    def frame_of_reference(self) -> str:
        """The Frame of Reference UID of all slices, or "" if it is missing, inconsistent or a placeholder."""
        uids = {
            frame.get_text("FrameOfReferenceUID")
            for frame in select_distinct_frames(self.frames, "FrameOfReferenceUID")
        }
        return "" if len(uids) != 1 or PLACEHOLDER_UID_PATTERN.fullmatch(single_uid := uids.pop()) else single_uid

    @property
    def reconstruction(self) -> str:
        method = self.first_frame.get_text("ConvolutionKernel" if self.sop_modality == "CT" else "ReconstructionMethod")
        return f"{method or 'method not stated'}, {self.grid.thickness:.3g} mm"

    @property
    def scanner(self) -> str | None:
        return (
            " ".join(
                self.first_frame.get_strings("Manufacturer") + self.first_frame.get_strings("ManufacturerModelName")
            )
            or None
        )

    @cached_property
    def acquisition_time(self) -> time | None:
        """The acquisition time of the middle slice, falling back to Series Time."""
        return self.frames[len(self.frames) // 2].acquisition_time or self.first_frame.series_time

    @cached_property
    def is_lossy(self) -> bool:
        return any(map(is_lossy, self.frames))

    @cached_property
    def plane(self) -> ImagePlane:
        """The most common plane among the slices. The others differ from it only by rounding."""
        plane = Counter(map(ImagePlane.from_frame, self.frames[:: 1 + len(self.frames) // 25])).most_common(1)[0][0]
        assert plane is not None
        return plane

    @cached_property
    def grid(self) -> Grid:
        origins, plane = np.array([frame.position for frame in self.frames]), self.plane
        return Grid(
            origins, plane.row_step, plane.column_step, plane.rows, plane.columns, compute_median_thickness(self.frames)
        )

    @cached_property
    def z_range_mm(self) -> tuple[float, float]:
        z = self.grid.get_bounding_points()[:, 2]
        return float(z.min()), float(z.max())

    def get_series_uids(self) -> set[str]:
        return {frame.series_uid for frame in self.frames}

    def get_instance_uids(self) -> set[str]:
        return {frame.instance_uid for frame in self.frames}

    def find_gaps(self) -> list[tuple[float, float]]:
        """Return the z range in mm of each step that is much longer than the adjacent steps and the slice thickness."""
        steps = np.diff(self.grid.slice_positions)
        padded_steps = np.pad(steps, 1)
        neighbour_steps = padded_steps[:-2].clip(min=padded_steps[2:]) if len(steps) > 1 else steps
        z = self.grid.get_slice_corners()[:, :, 2].mean(axis=1)
        is_gap = steps > GAP_RATIO * np.maximum(neighbour_steps, self.grid.thickness)
        if len(steps):  # two gaps around an isolated slice would mask each other in the check above
            is_gap |= steps > max(MAX_STEP_MM, GAP_RATIO * max(float(np.median(steps)), self.grid.thickness))
        return [(float(z[index]), float(z[index + 1])) for index in np.flatnonzero(is_gap)]

    def find_in_plane_shifts(self) -> list[float]:
        """Return the z in mm of each slice whose in-plane offset from the previous slice exceeds MAX_SHIFT_MM."""
        offsets, steps = (
            np.diff(self.grid.origins @ self.plane.axes.T, axis=0),
            np.diff(self.grid.slice_positions)[:, None],
        )
        if len(offsets) < 2:
            return []
        residual_shifts = np.linalg.norm(offsets - np.median(offsets / steps, axis=0) * steps, axis=1)
        return self.grid.origins[1:, 2][residual_shifts > MAX_SHIFT_MM].tolist()


def compute_median_thickness(frames: list[Frame]) -> float:
    thicknesses = (abs(frame.get_number("SliceThickness") or 0) for frame in frames[:: 1 + len(frames) // 5])
    return float(np.median([thickness for thickness in thicknesses if 0.01 < thickness <= MAX_THICKNESS_MM] or [1.0]))
