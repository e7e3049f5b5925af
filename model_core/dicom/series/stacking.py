"""Assign each image of a study to a stack of axial slices, or record why it is skipped."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from pydicom import Dataset

from model_core.dicom.parsing.decoding import has_same_pixels, is_readable
from model_core.dicom.parsing.frames import Frame, get_encoded_key, list_frames
from model_core.dicom.parsing.instances import MODALITY_BY_SOP_CLASS, MODALITY_DISPLAY_NAMES
from model_core.dicom.series.acquisitions import (
    MIN_PHASE_SLICES,
    RECONSTRUCTION_KEYWORDS,
    SliceStack,
    group_frames,
    merge_stacks,
    remove_duplicate_slices,
    split_acquisitions,
)
from model_core.dicom.series.image_series import Series
from model_core.dicom.series.planes import ImagePlane
from model_core.errors import McifError
from model_core.errors.study import DamagedFileError, DuplicatePositionError, PetNotStaticError
from model_core.limits import MAX_EXTENT_MM, MAX_PIXELS_PER_SIDE, MAX_SERIES_VOXELS, MAX_WIDTH_MM, check_input_limit

MAX_PLANES = 50  # distinct planes per series; more indicate a rotating projection
# Image Type values that identify images other than cross-sectional slices.
IMAGE_TYPES_BY_SKIP_REASON = {
    "It is a localizer.": {"LOCALIZER", "SCOUT"},
    "It is a projection.": {"REPROJECTION", "MIP", "MINIP", "MAX_IP", "MIN_IP"},
    "It is a material map or a subtraction, whose values are not the HU of tissue.": {
        "MAT_SPECIFIC", "MAT_FRACTIONAL", "MAT_VALUE_BASED", "MAT_MODIFIED", "EFF_ATOMIC_NUM", "ELECTRON_DENSITY",
        "SUBTRACTION",
    },
}  # fmt: skip
IMAGE_TYPE_KEYWORDS = ("ImageType", "FrameType", "SeriesType")
# The attributes that `ImagePlane.from_frame` and `_get_skip_reason` read, except for the position.
CLASSIFYING_KEYWORDS = (
    "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns", "PhotometricInterpretation", *IMAGE_TYPE_KEYWORDS,
)  # fmt: skip
INVALID_GEOMETRY_REASON = "Its images state no valid position, orientation or pixel spacing."
DUPLICATE_POSITION_REASON = "Other images cover the same positions: they are duplicates, or two acquisitions overlap."

FramesBySkipReason = dict[str, list[Frame]]


def stack_images(instances: list[Dataset]) -> tuple[list[Series], int]:
    """Return the series, which contain each image exactly once, and the count of duplicate images removed."""
    received = [frame for instance in instances for frame in list_frames(instance)]
    frames = _remove_duplicate_instances(received)
    skipped: FramesBySkipReason = defaultdict(list)
    slice_stacks = [
        slice_stack for group in _group_by_series(frames) for slice_stack in _build_slice_stacks(group, skipped)
    ]
    compatible_stacks = defaultdict(list)
    for slice_stack in slice_stacks:
        plane = next(other.plane for other in slice_stacks if other.plane.is_close_to(slice_stack.plane))
        compatible_stacks[
            plane, slice_stack.frames[0].get_text("FrameOfReferenceUID"), _get_reconstruction_key(slice_stack.frames[0])
        ].append(slice_stack)
    damaged = {frame.series_uid: frame for frame in skipped[INVALID_GEOMETRY_REASON]}
    stacks = [
        _build_series(slice_stack, damaged)
        for group in compatible_stacks.values()
        for slice_stack in merge_stacks(group)
    ]
    assigned_frames = {frame for stack in stacks for frame in stack.frames}.union(*skipped.values())
    skipped[DUPLICATE_POSITION_REASON] = [frame for frame in frames if frame not in assigned_frames]
    stacks += [
        Series(group, reason)
        for reason, skipped_frames in skipped.items()
        for group in group_frames(skipped_frames, lambda frame: frame.series_uid)
    ]
    stacks.sort(key=lambda series: (series.first_frame.get_number("SeriesNumber") or 0, series.uid))
    return stacks, len(received) - len(frames)


def _remove_duplicate_instances(frames: list[Frame]) -> list[Frame]:
    """Remove repeated instances, preferring a readable copy to a truncated one."""
    unique_frames = []
    for copies in group_frames(frames, lambda frame: (frame.series_uid, frame.instance_uid, frame.number)):
        readable = (list(filter(is_readable, copies)) or copies[-1:]) if len(copies) > 1 else copies
        # An anonymizer may assign one UID to all slices, so also compare positions and pixels.
        for first, *others in group_frames(readable, lambda frame: frame.get_numbers("ImagePositionPatient", 3)):
            unique_frames += [first, *(other for other in others if not has_same_pixels(first, other))]
    return unique_frames


def _group_by_series(frames: list[Frame]) -> list[list[Frame]]:
    """Group by Series Instance UID, or by reconstruction attributes where each slice has its own UID."""
    groups, ungrouped_frames = [], []
    for group in group_frames(
        frames, lambda frame: (frame.series_uid, MODALITY_BY_SOP_CLASS.get(frame.sop_class, frame.sop_class))
    ):
        if len(group) < MIN_PHASE_SLICES and group[0].sop_class in MODALITY_BY_SOP_CLASS:
            ungrouped_frames += group
        else:
            groups.append(group)
    for same_reconstruction in group_frames(ungrouped_frames, _get_reconstruction_key):
        groups += (
            [same_reconstruction]
            if len(same_reconstruction) >= MIN_PHASE_SLICES
            else group_frames(same_reconstruction, lambda frame: frame.series_uid)
        )
    return groups


def _get_reconstruction_key(frame: Frame) -> tuple[object, ...]:
    modality = MODALITY_BY_SOP_CLASS[frame.sop_class]
    # Each PET series has its own decay reference time.
    return modality, *map(frame.get_text, RECONSTRUCTION_KEYWORDS), frame.series_time if modality == "PT" else None


def _build_slice_stacks(frames: list[Frame], skipped: FramesBySkipReason) -> list[SliceStack]:
    """Return the slice stacks of one series. Add frames that are not axial slices to `skipped`."""
    if frames[0].sop_class not in MODALITY_BY_SOP_CLASS:
        skipped[f"It is {frames[0].sop_class.name}, not CT, PET or MR images."] += frames
        return []
    by_plane: dict[ImagePlane, list[Frame]] = {}
    for frame, plane, reason in _classify_frames(frames):
        if reason or plane is None:
            skipped[reason or INVALID_GEOMETRY_REASON].append(frame)
        elif known_plane := next((known_plane for known_plane in by_plane if known_plane.is_close_to(plane)), None):
            by_plane[known_plane].append(frame)
        elif len(by_plane) < MAX_PLANES:
            by_plane[plane] = [frame]
        else:
            skipped["Its images each have another orientation or pixel spacing."].append(frame)
    slice_stacks = []
    for plane, slices in sorted(by_plane.items(), key=lambda entry: -len(entry[1])):
        slice_stack, is_pet = SliceStack.from_frames(slices, plane), MODALITY_BY_SOP_CLASS[slices[0].sop_class] == "PT"
        slice_stacks += (
            [slice_stack]
            if is_pet and "DYNAMIC" in _get_image_types(slices[0])
            else split_acquisitions(remove_duplicate_slices(slice_stack), is_pet)
        )
    return slice_stacks


def _classify_frames(frames: list[Frame]) -> Iterator[tuple[Frame, ImagePlane | None, str | None]]:
    """Yield each frame with its plane and skip reason, which are reused while the frames have the same attributes."""
    previous_key, plane, reason = None, None, None
    for frame in frames:
        key = frame.position is None, [get_encoded_key(frame, keyword) for keyword in CLASSIFYING_KEYWORDS]
        if key != previous_key or frame.number:
            plane = ImagePlane.from_frame(frame)
            previous_key, reason = None if frame.number else key, _get_skip_reason(frame, plane)
        yield frame, plane, reason


def _get_image_types(frame: Frame) -> set[str]:
    return {word for name in IMAGE_TYPE_KEYWORDS for word in frame.get_text(name).upper().split()}


def _get_skip_reason(frame: Frame, plane: ImagePlane | None) -> str | None:
    image_types = _get_image_types(frame)
    if reason := next((reason for reason, words in IMAGE_TYPES_BY_SKIP_REASON.items() if image_types & words), None):
        return reason
    if frame.get_text("PhotometricInterpretation") not in ("", "MONOCHROME1", "MONOCHROME2"):
        return "It is in colour."
    if plane and not plane.is_axial:
        return "Its slices are not axial."
    return None


def _build_series(slice_stack: SliceStack, damaged: dict[str, Frame]) -> Series:
    try:
        _validate_stack(slice_stack, damaged)
    except McifError as error:
        return Series(slice_stack.frames, read_error=error)
    return Series(slice_stack.frames)


def _validate_stack(slice_stack: SliceStack, damaged: dict[str, Frame]) -> None:
    modality, plane = MODALITY_BY_SOP_CLASS[slice_stack.frames[0].sop_class], slice_stack.plane
    if damaged_frame := next(
        (damaged[frame.series_uid] for frame in slice_stack.frames if frame.series_uid in damaged), None
    ):
        raise DamagedFileError(
            f"Instance {damaged_frame.instance_uid} has no valid position, orientation or pixel "
            "spacing; its file may be truncated. Export the study again.",
        )
    if (
        len(slice_stack.duplicate_positions)
        and modality == "PT"
        and {"DYNAMIC", "GATED"} & _get_image_types(slice_stack.frames[0])
    ):
        raise PetNotStaticError("The PET has several time frames or gates. Send a static reconstruction.")
    if len(slice_stack.duplicate_positions):
        raise DuplicatePositionError(
            f"The {MODALITY_DISPLAY_NAMES[modality]} has different images at "
            f"z = {slice_stack.duplicate_positions[0]:.1f} mm, which suggests time frames, gated phases "
            "or merged series. Send one image for each position.",
        )
    check_input_limit(max(plane.rows, plane.columns), MAX_PIXELS_PER_SIDE, "rows or columns")
    check_input_limit(len(slice_stack.frames) * plane.rows * plane.columns, MAX_SERIES_VOXELS, "voxels in a series")
    extents = np.ptp(Series(slice_stack.frames).grid.get_bounding_points(), axis=0)
    check_input_limit(extents.max(), MAX_EXTENT_MM, "mm of extent in a series")
    check_input_limit(extents[:2].max(), MAX_WIDTH_MM, "mm of in-plane extent")
