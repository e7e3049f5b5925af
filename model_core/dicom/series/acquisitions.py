"""Split and merge slice stacks by position. Acquisition attributes are used only where positions overlap."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from model_core.dicom.parsing.decoding import has_same_pixels
from model_core.dicom.parsing.frames import Frame, select_distinct_frames
from model_core.dicom.series.image_series import GAP_RATIO, compute_median_thickness
from model_core.dicom.series.planes import ImagePlane
from model_core.imaging.geometry import Array

POSITION_TOLERANCE_MM = 0.06  # positions may be rounded to one decimal
COVERAGE_THICKNESS_FRACTION = 0.75  # a slice covers positions within this fraction of its thickness
MIN_PHASE_SLICES = 3
MIN_ACQUISITION_SLICES = 10
# Attributes that distinguish reconstructions, even within one Series Instance UID.
RECONSTRUCTION_KEYWORDS = (
    "ConvolutionKernel",
    "ImageType",
    "CorrectedImage",
    "Units",
    "ReconstructionMethod",
    "RescaleType",
)
SERIES_KEYWORDS = ("SeriesNumber", "SeriesDescription", *RECONSTRUCTION_KEYWORDS)
# Attributes that distinguish the contrast, respiratory or cardiac phases of a CT or MR.
PHASE_KEYWORDS = (
    "AcquisitionNumber", "FrameAcquisitionNumber", "TemporalPositionIdentifier", "TemporalPositionIndex", "StackID",
    "NominalPercentageOfCardiacPhase", "NominalPercentageOfRespiratoryPhase", "NominalCardiacTriggerDelayTime",
    "TriggerTime", "EchoNumbers", "SliceThickness", "ImageComments", "ContrastBolusAgent", "AcquisitionTime",
)  # fmt: skip


@dataclass(frozen=True)
class SliceStack:
    """Parallel slices sorted from inferior to superior. `positions` are in mm along the slice normal."""

    frames: list[Frame]
    positions: Array
    plane: ImagePlane

    @classmethod
    def from_frames(cls, frames: list[Frame], plane: ImagePlane) -> SliceStack:
        positions = np.array([frame.position for frame in frames]) @ plane.superior_normal
        order = np.argsort(positions, kind="stable")
        return cls([frames[index] for index in order], positions[order], plane)

    def __add__(self, other: SliceStack) -> SliceStack:
        positions, frames = np.r_[self.positions, other.positions], self.frames + other.frames
        order = np.argsort(positions, kind="stable")
        return SliceStack([frames[index] for index in order], positions[order], self.plane)

    @cached_property
    def duplicate_positions(self) -> Array:
        """The positions that have more than one slice."""
        return self.positions[1:][np.diff(self.positions) < POSITION_TOLERANCE_MM]

    @cached_property
    def thickness(self) -> float:
        return compute_median_thickness(self.frames)

    @property
    def step(self) -> float:
        return float(np.median(np.diff(self.positions))) if len(self.positions) > 1 else self.thickness

    @property
    def is_evenly_spaced(self) -> bool:
        return bool((np.abs(np.diff(self.positions) - self.step) < 0.1 * self.step).all())

    def is_disjoint_from(self, other: SliceStack) -> bool:
        """Return whether all slices of `other` lie beyond this stack's ends or in gaps between its slices."""
        min_spacing = min(self.thickness, *(np.diff(stack.positions).min(initial=np.inf) for stack in (self, other)))
        if other.positions[0] > self.positions[-1] or other.positions[-1] < self.positions[0]:
            min_spacing = 0
        return bool(
            compute_nearest_distances(self.positions, other.positions).min()
            >= max(COVERAGE_THICKNESS_FRACTION * min_spacing, POSITION_TOLERANCE_MM)
        )

    def is_adjacent_to(self, other: SliceStack) -> bool:
        gap_mm = max(other.positions[0] - self.positions[-1], self.positions[0] - other.positions[-1])
        return bool(gap_mm <= GAP_RATIO * max(self.step, other.step))

    def find_continuation(self, other: SliceStack) -> SliceStack | None:
        """Return the slices of `other` beyond this stack, or None unless the two overlap only at their ends."""
        margin = min(self.step, other.step) / 2
        for beyond in (other.positions > self.positions[-1] + margin, other.positions < self.positions[0] - margin):
            overlap_count = np.count_nonzero(~beyond)
            if overlap_count < len(other.frames) / 2 and overlap_count * other.step < np.ptp(self.positions) / 2:
                return SliceStack(
                    [other.frames[index] for index in np.flatnonzero(beyond)], other.positions[beyond], self.plane
                )
        return None


def compute_nearest_distances(sorted_positions: Array, positions: Array) -> Array:
    """Return the distance from each of `positions` to the nearest of `sorted_positions`."""
    padded, after = np.r_[-np.inf, sorted_positions, np.inf], np.searchsorted(sorted_positions, positions)
    return np.minimum(positions - padded[after], padded[after + 1] - positions)


def remove_duplicate_slices(stack: SliceStack) -> SliceStack:
    """Remove slices that duplicate another's position, acquisition time and pixels, regardless of UID."""
    if not len(stack.duplicate_positions):
        return stack
    acquisition_sizes = {
        frame: len(group) for group in group_frames(stack.frames, _get_acquisition_number) for frame in group
    }
    unique_frames: list[Frame] = []
    starts = [0, *np.flatnonzero(np.diff(stack.positions) >= POSITION_TOLERANCE_MM) + 1, len(stack.frames)]
    for start, stop in pairwise(starts):
        # Sort so that the retained duplicate is independent of file order and belongs to the largest acquisition.
        candidates = sorted(
            stack.frames[start:stop],
            key=lambda frame: (-acquisition_sizes[frame], _get_acquisition_number(frame), *_get_sort_key(frame)),
        )
        unique_at_position: list[Frame] = []
        for frame in candidates:
            if not any(
                other.acquisition_time == frame.acquisition_time and has_same_pixels(other, frame)
                for other in unique_at_position
            ):
                unique_at_position.append(frame)
        unique_frames += unique_at_position
    return SliceStack.from_frames(unique_frames, stack.plane)


def split_acquisitions(stack: SliceStack, is_pet: bool) -> list[SliceStack]:
    """Split a series into stacks that cover the same range. Return it unsplit if no attribute separates them.

    Where consecutive acquisitions overlap at their ends, the later one's overlapping slices are dropped.
    """
    if not len(stack.duplicate_positions):
        # Two acquisitions at offset positions have no duplicates, but interleave with uneven spacing.
        acquisitions = [] if is_pet or stack.is_evenly_spaced else _split_by_attributes(stack, ["AcquisitionNumber"])
        is_split = acquisitions and all(len(part.frames) >= MIN_ACQUISITION_SLICES for part in acquisitions)
        return _concatenate_acquisitions(acquisitions) if is_split else [stack]
    series_keywords, phase_keywords = (
        [keyword for keyword in keywords if len(select_distinct_frames(stack.frames, keyword)) > 1]
        for keywords in (SERIES_KEYWORDS, PHASE_KEYWORDS)
    )
    for key in [
        *([name] for name in series_keywords + phase_keywords),
        series_keywords if is_pet else series_keywords + phase_keywords,
    ]:
        parts = _split_by_attributes(stack, key)
        if not any(len(part.duplicate_positions) for part in parts):
            stacks = _concatenate_acquisitions(parts)
            # PET bed positions form one stack. Do not split PET time frames, since none of them is the static image.
            is_time_series = is_pet and len(stacks) > 1 and set(key) <= set(phase_keywords)
            if not is_time_series and all(len(phase.frames) >= MIN_PHASE_SLICES for phase in stacks):
                return stacks
    return [stack]


def merge_stacks(candidates: list[SliceStack]) -> list[SliceStack]:
    """Merge stacks of different series that are consecutive or interleaved."""
    stacks: list[SliceStack] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.positions[0]):
        for index, stack in enumerate(stacks):
            if (
                stack.is_adjacent_to(candidate)
                and not len(stack.duplicate_positions)
                and not len(candidate.duplicate_positions)
            ):
                merged = stack + candidate if stack.is_disjoint_from(candidate) else None
                if not merged and (continuation := stack.find_continuation(candidate)):
                    merged = remove_duplicate_slices(stack + candidate)
                    merged = merged if len(merged.frames) == len(stack.frames) + len(continuation.frames) else None
                if merged:
                    stacks[index] = merged
                    break
        else:
            stacks.append(candidate)
    return stacks


def group_frames(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _split_by_attributes(stack: SliceStack, keywords: list[str]) -> list[SliceStack]:
    """Split `stack` by the values of `keywords`. Return the parts in acquisition order."""
    groups = group_frames(stack.frames, lambda frame: tuple(map(frame.get_text, keywords)))
    groups.sort(
        key=lambda group: (
            _get_acquisition_number(group[0]),
            group[0].get_text("AcquisitionTime"),
            min(map(_get_sort_key, group)),
        )
    )
    return [SliceStack.from_frames(group, stack.plane) for group in groups]


def _concatenate_acquisitions(parts: list[SliceStack]) -> list[SliceStack]:
    """Concatenate acquisitions that are consecutive along the body. One that repeats a range starts a new stack."""
    stacks: list[SliceStack] = []
    for part in parts:
        for index, stack in reversed(list(enumerate(stacks))):
            if addition := part if stack.is_disjoint_from(part) else stack.find_continuation(part):
                stacks[index] += addition
                break
        else:
            stacks.append(part)
    return stacks


def _get_acquisition_number(frame: Frame) -> float:
    return frame.get_number("AcquisitionNumber") or 0


def _get_sort_key(frame: Frame) -> tuple[float, str, int]:
    return frame.get_number("InstanceNumber") or 0, frame.instance_uid, frame.number or 0
