"""Read the segments of a BINARY, FRACTIONAL or LABELMAP SEG as masks in patient coordinates."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from model_core.dicom.parsing.decoding import get_transfer_syntax
from model_core.dicom.parsing.frames import Frame, get_value, list_frames
from model_core.dicom.parsing.transfer_syntaxes import NATIVE_SYNTAXES
from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box
from model_core.imaging.mask_planes import (
    SAME_PLANE_TOLERANCE_MM,
    group_coplanar,
    infer_slabs,
    match_slices,
    stack_planes,
)
from model_core.limits import MAX_PIXELS_PER_SIDE, MAX_WIDTH_MM, check_input_limit, check_spacing

BACKGROUND_CODE = "125040"  # DCM
SPACING_TOLERANCE = 0.01  # relative


class SegReader:
    """Reads the segments of one SEG. Invalid content raises ValueError."""

    def __init__(self, seg: Dataset) -> None:
        self._seg = seg
        self._type = get_value(seg, "SegmentationType")

    @cached_property
    def segment_names(self) -> dict[int, str]:
        """The names by Segment Number, excluding a label map's background."""
        segments = get_value(self._seg, "SegmentSequence") or []
        names = {int(item.SegmentNumber): str(item.get("SegmentLabel") or item.SegmentNumber) for item in segments}
        if len(names) < len(segments):
            raise ValueError("two segments have the same Segment Number (0062,0004)")
        return {number: name for number, name in names.items() if number not in self._background_values}

    @cached_property
    def _background_values(self) -> set[int]:
        if self._type != "LABELMAP":
            return set()
        values = {int(item.SegmentNumber) for item in self._seg.SegmentSequence if _is_background(item)}
        padding_value = get_value(self._seg, "PixelPaddingValue")
        return (values if padding_value is None else values | {padding_value}) or {0}

    @cached_property
    def _frames(self) -> list[Frame]:
        frames = list_frames(self._seg)
        if len(frames) != (frame_count := int(self._seg.get("NumberOfFrames") or 1)):
            raise ValueError(f"Number of Frames (0028,0008) is {frame_count}, but it describes {len(frames)} frames")
        return frames

    def list_segment_frames(self, segment_number: int) -> list[Frame]:
        """Return the frames that may contain the segment."""
        return self._frames if self._type == "LABELMAP" else self._frames_by_segment[segment_number]

    @cached_property
    def _frames_by_segment(self) -> dict[int, list[Frame]]:
        frames: dict[int, list[Frame]] = {number: [] for number in self.segment_names}
        for frame in self._frames:
            number = frame.get("ReferencedSegmentNumber")
            number = next(iter(frames)) if number is None and len(frames) == 1 else number
            if number not in frames:
                raise ValueError(f"a frame's Referenced Segment Number (0062,000B) is {number}, which is no segment")
            frames[number].append(frame)
        return frames

    def read_masks(self, segment_number: int, image_grids: Sequence[Grid]) -> list[Volume]:
        """Return a mask for each run of adjoining frames in which the segment is not empty."""
        if not (frames := self.list_segment_frames(segment_number)):
            return []
        grids = [_make_frame_grid(frame) for frame in frames]
        if np.ptp([np.r_[grid.row_step, grid.column_step] for grid in grids], axis=0).max() > 1e-3:
            raise ValueError("the frames of a segment differ in orientation or Pixel Spacing (0028,0030)")
        normal = grids[0].normal
        positions, plane_indices = group_coplanar(np.array([grid.origins[0] @ normal for grid in grids]))
        slabs = _compute_slabs(positions, grids[0], image_grids)
        planes = sorted(self._iter_planes(frames, grids, segment_number), key=lambda entry: plane_indices[entry[0]])
        slab_indices = plane_indices[[index for index, _ in planes]]
        return stack_planes([plane for _, plane in planes], slabs[slab_indices], normal)

    def _iter_planes(self, frames: list[Frame], grids: list[Grid], number: int) -> Iterator[tuple[int, Volume]]:
        """Yield the index in `frames` and the cropped mask of each frame in which segment `number` is not empty."""
        threshold = self._compute_threshold(frames, number) if self._type == "FRACTIONAL" else 1
        for index, frame in enumerate(frames):
            pixels = self._decode_frame(frame)[None]
            if self._type == "LABELMAP":
                self._check_label_values(pixels)
            inside = pixels == number if self._type == "LABELMAP" else pixels >= threshold
            if inside.any():
                box = find_bounding_box(inside)
                yield index, Volume(inside[box].copy(), grids[index].crop(box))

    def _check_label_values(self, pixels: Array) -> None:
        values = set(np.unique(pixels[pixels != 0]).tolist())
        if unknown_values := values - self._background_values - self.segment_names.keys():
            raise ValueError(f"its pixel value {min(unknown_values)} is not in the Segment Sequence (0062,0002)")

    def _compute_threshold(self, frames: list[Frame], number: int) -> float:
        highest = max(int(self._decode_frame(frame).max()) for frame in frames)
        maximum = self._seg.get("MaximumFractionalValue") or highest or 1
        if 0 < highest < maximum / 2:
            raise ValueError(
                f"the values of {self.segment_names[number]} reach only {highest}, under half of the Maximum "
                f"Fractional Value (0062,000E) of {maximum}"
            )
        return float(maximum / 2)

    def _decode_frame(self, frame: Frame) -> Array:
        seg, index = self._seg, (frame.number or 1) - 1
        if seg.BitsAllocated != 1 or get_transfer_syntax(seg) not in NATIVE_SYNTAXES:
            return pixel_array(seg, index=index).reshape(seg.Rows, seg.Columns)
        # pydicom cannot decode a single 1-bit frame that starts within a byte.
        start_byte, start_bit = divmod(index * self._frame_stride_bits, 8)
        stop_bit = start_bit + seg.Rows * seg.Columns
        packed = np.frombuffer(seg.PixelData, np.uint8, -(-stop_bit // 8), start_byte)
        return np.unpackbits(packed, bitorder="little")[start_bit:stop_bit].reshape(seg.Rows, seg.Columns)

    @cached_property
    def _frame_stride_bits(self) -> int:
        """The standard packs 1-bit frames without padding, but some writers pad each to a byte or a word.

        If the length fits several strides, the smallest applies, unless it would leave set bits after the last frame.
        """
        pixel_data, frame_count = self._seg.PixelData, len(self._frames)
        pixel_count, byte_count = self._seg.Rows * self._seg.Columns, len(pixel_data)
        strides = [int(-(-pixel_count // alignment_bits) * alignment_bits) for alignment_bits in (1, 8, 16)]
        if not (strides := [stride for stride in strides if 0 <= byte_count - -(-stride * frame_count // 8) <= 1]):
            raise ValueError(f"Pixel Data has {byte_count} bytes for {frame_count} frames of {pixel_count} bits")

        def has_trailing_bits(stride: int) -> bool:
            stop_byte, stop_bit = divmod(stride * (frame_count - 1) + pixel_count, 8)
            return bool(int.from_bytes(pixel_data[stop_byte:], "little") >> stop_bit)

        return min(strides, key=has_trailing_bits)


def _is_background(segment: Dataset) -> bool:
    codes = {item.get("CodeValue") for item in segment.get("SegmentedPropertyTypeCodeSequence") or []}
    return BACKGROUND_CODE in codes or str(segment.get("SegmentLabel")).casefold() == "background"


def _make_frame_grid(frame: Frame) -> Grid:
    """Return the grid of `frame`. Its `thickness` is the header's slice spacing, which may be wrong."""
    cosines, spacing = _require_vector(frame, "ImageOrientationPatient", 6), _require_vector(frame, "PixelSpacing", 2)
    origin, seg = _require_vector(frame, "ImagePositionPatient", 3), frame.instance
    if not np.allclose(cosines.reshape(2, 3) @ cosines.reshape(2, 3).T, np.eye(2), atol=0.01):
        raise ValueError("a frame has no valid ImageOrientationPatient")
    thickness = abs(frame.get_number("SpacingBetweenSlices") or frame.get_number("SliceThickness") or 1.0)
    check_spacing([*spacing, thickness])
    check_input_limit(max(seg.Rows, seg.Columns), MAX_PIXELS_PER_SIDE, "pixels across a slice")
    check_input_limit((spacing * [seg.Rows, seg.Columns]).max(), MAX_WIDTH_MM, "mm across a slice")
    return Grid(origin[None], cosines[3:] * spacing[0], cosines[:3] * spacing[1], seg.Rows, seg.Columns, thickness)


def _require_vector(frame: Frame, keyword: str, length: int) -> Array:
    if (numbers := frame.get_vector(keyword, length)) is None:
        raise ValueError(f"a frame has no valid {keyword}")
    return numbers


def _compute_slabs(positions: Array, frame_grid: Grid, image_grids: Sequence[Grid]) -> Array:
    """Return the slab of each frame position. A SEG may omit its empty frames, so a long step may be a gap.

    The slices of an image with the same pixels decide that. Otherwise the header's spacing does, if a step confirms it.
    """
    stated_mm, steps = frame_grid.thickness, np.diff(positions)
    for grid in image_grids:
        has_same_pixels = np.allclose(grid.pixel_mm, frame_grid.pixel_mm, rtol=SPACING_TOLERANCE)
        if has_same_pixels and (match := match_slices(positions, frame_grid.normal, grid)):
            index_steps, slabs = match
            if not len(steps) or index_steps.min() == 1 or stated_mm < 1.5 * np.diff(slabs).max():
                return slabs
    multiples = np.rint(steps / stated_mm)
    if 1 in multiples and np.allclose(steps, multiples * stated_mm, atol=SAME_PLANE_TOLERANCE_MM):
        slabs = positions[:, None] + np.array([-0.5, 0.5]) * stated_mm
        slabs[1:, 0] = np.where(multiples == 1, slabs[:-1, 1], slabs[1:, 0])
        return slabs
    return infer_slabs(positions, stated_mm)
