"""COCO box and mask metrics. An instance is a 2D connected component of a lesion in one slice."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from model_core.imaging.geometry import Array
from model_core.inference.detection import DetectedLesions
from model_core.training.datasets.cases import IGNORE_LABEL

STAT_INDICES = {"ap": 0, "ap50": 1, "ap_small": 3, "ar1": 6, "ar10": 7}  # indices into COCOeval.stats
Annotation = dict[str, Any]


class CocoEvaluator:
    """Accumulates the ground-truth and predicted instances of every slice, one case at a time."""

    def __init__(self) -> None:
        self._ground_truth: list[list[Annotation]] = []
        self._predictions: list[list[Annotation]] = []

    def add_case(self, labels: Array, detections: DetectedLesions) -> None:
        for index, (plane, lesion_numbers) in enumerate(zip(labels, detections.labels.voxels, strict=True)):
            classes = np.unique(plane[(plane > 0) & (plane != IGNORE_LABEL)]).tolist()
            self._ground_truth.append(
                [
                    _build_annotation(component, label)
                    for label in classes
                    for component in _split_components(plane == label)
                ]
            )
            self._predictions.append([])
            for number in np.unique(lesion_numbers[lesion_numbers > 0]).tolist():
                lesion = detections.lesions[number - 1]
                score = float(lesion.slice_scores[index - lesion.bounding_box[0].start]) * lesion.score
                self._predictions[-1] += [
                    _build_annotation(component & (plane != IGNORE_LABEL), lesion.label) | {"score": score}
                    for component in _split_components(lesion_numbers == number)
                    if lesion.label in plane[component] or IGNORE_LABEL not in plane[component]
                ]

    def compute_metrics(self, iou_type: str) -> dict[str, float | None]:
        """Return the AP and AR values for `iou_type`, "bbox" or "segm". An undefined metric is None."""
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            ground_truth = _build_coco_dataset(self._ground_truth)
            evaluator = COCOeval(ground_truth, _build_coco_dataset(self._predictions), iou_type)
            if ground_truth.anns:
                evaluator.evaluate()
                evaluator.accumulate()
                evaluator.summarize()
        return {
            name: float(evaluator.stats[stat_index]) if ground_truth.anns and evaluator.stats[stat_index] >= 0 else None
            for name, stat_index in STAT_INDICES.items()
        }


def _split_components(mask: Array) -> list[Array]:
    components, count = ndimage.label(mask, np.ones((3, 3)))
    return [components == component for component in range(1, count + 1)]


def _build_annotation(mask: Array, label: int) -> Annotation:
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    box, area = coco_mask.toBbox(rle).tolist(), float(coco_mask.area(rle))
    return {"category_id": label, "segmentation": rle, "bbox": box, "area": area, "iscrowd": 0}


def _build_coco_dataset(slices: list[list[Annotation]]) -> COCO:
    annotations = [
        annotation | {"image_id": image}
        for image, slice_annotations in enumerate(slices)
        for annotation in slice_annotations
    ]
    coco = COCO()
    coco.dataset = {
        # The image size is unused, because each RLE mask stores its own.
        "images": [{"id": image, "height": 0, "width": 0} for image in range(len(slices))],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, start=1)],
        "categories": [{"id": label} for label in {annotation["category_id"] for annotation in annotations}],
    }
    coco.createIndex()
    return coco
