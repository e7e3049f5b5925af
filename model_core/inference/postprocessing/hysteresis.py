"""Hysteresis thresholding across slices, which recovers the low-confidence slices at the ends of a lesion."""

from collections import defaultdict

import numpy as np

from model_core.imaging.geometry import Array
from model_core.inference.slice_detection import Detection

MIN_BOX_IOU = 0.3  # between boxes in adjacent slices


def apply_hysteresis(detections: list[Detection], high_threshold: float, max_slice_count: int) -> list[Detection]:
    """Return the detections that reach `high_threshold`, and those that extend them by up to `max_slice_count`."""
    accepted: dict[int, list[Detection]] = defaultdict(list)
    low_confidence: list[Detection] = []
    for detection in detections:
        (accepted[detection.slice_index] if detection.score >= high_threshold else low_confidence).append(detection)

    def is_continuation(detection: Detection) -> bool:
        below, same_slice, above = (
            max(
                (_compute_iou(detection.box, other.box) for other in accepted[index] if other.label == detection.label),
                default=0,
            )
            for index in range(detection.slice_index - 1, detection.slice_index + 2)
        )
        return max(below, above) >= MIN_BOX_IOU and not same_slice

    for _ in range(max_slice_count):
        # Evaluate all before accepting any, so that each iteration extends a lesion by exactly one slice.
        decisions = [(detection, is_continuation(detection)) for detection in low_confidence]
        low_confidence = []
        for detection, is_accepted in decisions:
            (accepted[detection.slice_index] if is_accepted else low_confidence).append(detection)
    return [detection for slice_detections in accepted.values() for detection in slice_detections]


def _compute_iou(first: Array, second: Array) -> float:
    low, high = np.maximum(first, second), np.minimum(first, second)
    intersection = _compute_area(np.r_[low[:2], high[2:]])
    return intersection and intersection / (_compute_area(first) + _compute_area(second) - intersection)


def _compute_area(box: Array) -> float:
    x0, y0, x1, y1 = map(float, box)
    return max(x1 - x0, 0) * max(y1 - y0, 0)
