"""Run the network over a study's slices, with striding and cropping to reduce the work on a CPU."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import Protocol

import numpy as np

from model_core.imaging.geometry import Array
from model_core.inference.bundle import Manifest
from model_core.inference.postprocessing.linking import (
    MAX_LINK_SLICES,
    compute_inference_stride,
    count_hysteresis_slices,
)
from model_core.inference.preprocessing import NetworkInput, SliceCrop
from model_core.inference.slice_detection import Detection
from model_core.progress import ProgressCallback, ignore_progress
from model_core.system.cores import map_in_parallel

CROP_EDGE_PIXELS = 2  # a box within this distance of a crop's edge may be truncated
# The region extends 16 mm beyond the lungs. With a refiner, the first pass skips this much of that margin.
FIRST_PASS_INSET_MM = 12


class DetectorGraph(Protocol):
    batch_size: int
    requires_fixed_shape: bool

    def detect(self, images: Array, min_score: float, slice_indices: list[int]) -> list[Detection]: ...


class SliceDetector(Protocol):
    """A loaded `Model` or, during training, a PyTorch network."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def graph(self) -> DetectorGraph: ...


def detect_in_slices(
    network_input: NetworkInput, model: SliceDetector, min_score: float, progress: ProgressCallback = ignore_progress
) -> list[Detection]:
    """Return the 2D detections, ordered by slice, of all lesions that could reach `min_score`.

    Such a lesion spans several slices, so a CPU first runs strided slices and then the neighbours of each confident
    detection. A slice whose crop truncates a detection is rerun uncropped. A GPU runs every slice uncropped.
    """
    thresholds, slice_count = model.manifest.thresholds, len(network_input.grid.origins)
    neighbour_radius = max(MAX_LINK_SLICES, count_hysteresis_slices(network_input.grid, thresholds))
    detections_by_slice: dict[int, list[Detection]] = {}
    if model.graph.requires_fixed_shape:
        pending = dict.fromkeys(range(slice_count), network_input.full_crop)
    else:
        stride = compute_inference_stride(min_score, network_input.grid, thresholds)
        pending = {
            index: network_input.compute_crop(index)
            for index in range(0, slice_count, stride)
            if not model.manifest.refiner or network_input.is_inside_region(index, FIRST_PASS_INSET_MM)
        }
    while pending:
        for batch_detections in map_in_parallel(
            lambda batch: _detect_batch(network_input, model, batch), _group_batches(pending, model)
        ):
            detections_by_slice |= batch_detections
            progress("detect", len(detections_by_slice) / slice_count)
        confident = {
            index: [detection for detection in detections_by_slice[index] if detection.score >= thresholds.instance]
            for index in pending
        }
        neighbours = {
            index + step
            for index in pending
            if confident[index]
            for step in range(-neighbour_radius, neighbour_radius + 1)
        }
        truncated = [
            index
            for index, crop in pending.items()
            if any(_is_truncated(detection, crop, network_input) for detection in confident[index])
        ]
        pending = {
            index: network_input.compute_crop(index)
            for index in sorted(neighbours.intersection(range(slice_count)) - detections_by_slice.keys())
        }
        pending |= dict.fromkeys(truncated, network_input.full_crop)
    return [detection for index in sorted(detections_by_slice) for detection in detections_by_slice[index]]


def _group_batches(crops: dict[int, SliceCrop], model: SliceDetector) -> Iterator[dict[int, SliceCrop]]:
    """Yield batches of equally sized crops, largest first so that the threads finish at about the same time."""
    by_size = defaultdict(list)
    for index, crop in crops.items():
        by_size[crop.rows, crop.columns].append((index, crop))
    for size in sorted(by_size, reverse=True):
        yield from map(dict, batched(by_size[size], model.graph.batch_size, strict=False))


def _detect_batch(
    network_input: NetworkInput, model: SliceDetector, crops: dict[int, SliceCrop]
) -> dict[int, list[Detection]]:
    thresholds = model.manifest.thresholds
    images = np.stack([network_input.build_image(index, crop) for index, crop in crops.items()])
    detections_by_slice: dict[int, list[Detection]] = {index: [] for index in crops}
    for detection in model.graph.detect(images, min(thresholds.instance, thresholds.follow), list(crops)):
        crop = crops[detection.slice_index]
        detections_by_slice[detection.slice_index].append(
            replace(detection, box=detection.box + [crop.left, crop.top] * 2)
        )
    return detections_by_slice


def _is_truncated(detection: Detection, crop: SliceCrop, network_input: NetworkInput) -> bool:
    """Return whether the detection's box touches an edge of `crop` that is not also an edge of the slice."""
    edges = np.array([crop.left, crop.top, crop.left + crop.columns, crop.top + crop.rows])
    is_inner = edges != [0, 0, network_input.grid.columns, network_input.grid.rows]
    return bool((is_inner & (np.abs(detection.box - edges) <= CROP_EDGE_PIXELS)).any())
