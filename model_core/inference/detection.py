"""Detect lesions in a CT and an optional PET, and return their masks on the CT grid."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from model_core.imaging.geometry import Array, BoundingBox, Grid, Volume, find_bounding_box
from model_core.imaging.resampling import resample
from model_core.inference.postprocessing.boundary_refinement import refine_boundary_by_hu
from model_core.inference.postprocessing.linking import LinkedDetection, Thresholds, link_detections
from model_core.inference.preprocessing import NetworkInput
from model_core.inference.refinement.candidates import refine_candidate
from model_core.inference.runtime import Model
from model_core.inference.slice_detection import Detection
from model_core.inference.slice_inference import SliceDetector, detect_in_slices
from model_core.progress import ProgressCallback, ignore_progress
from model_core.system.cores import map_in_parallel

MIN_FRACTION_IN_REGION = 0.25  # low, because a mass can extend through the chest wall
MIN_FRACTION_IN_BODY = 0.5
SUBTHRESHOLD_SCORE_FRACTION = 0.6
MAX_SUBTHRESHOLD_LESIONS = 5
MAX_SHARED_FRACTION = 0.5  # a mask that shares more of its voxels with higher-scoring ones is a duplicate


@dataclass(frozen=True)
class DetectedLesion:
    """A lesion whose `mask` is cropped to `bounding_box` of the CT grid."""

    label: int
    score: float
    bounding_box: BoundingBox
    mask: Volume
    slice_scores: Array


@dataclass(frozen=True)
class DetectedLesions:
    lesions: list[DetectedLesion]  # by descending score; masks do not overlap
    labels: Volume  # label map on the CT grid, where lesions[i] has the value i + 1
    subthreshold: list[DetectedLesion] = field(default_factory=list)  # the top scores below the threshold


@dataclass(frozen=True)
class StudyDetections:
    """A study's 2D detections, with the `region` and `body` masks that a lesion must overlap."""

    ct: Volume
    network_input: NetworkInput
    detections: list[Detection]
    region: Volume | None
    body: Volume | None

    @classmethod
    def run(
        cls,
        ct: Volume,
        suv: Volume | None,
        region: Volume | None,
        body: Volume | None,
        model: SliceDetector,
        min_score: float,
        progress: ProgressCallback = ignore_progress,
    ) -> Self:
        network_input = NetworkInput.from_volumes(ct, suv, region, model.manifest.preprocessing)
        return cls(ct, network_input, detect_in_slices(network_input, model, min_score, progress), region, body)

    def list_candidates(self, thresholds: Thresholds, min_score: float = 0.0) -> list[LinkedDetection]:
        """Return the linked detections that reach `min_score` and lie in the region and the body."""
        required_overlaps = [(self.region, MIN_FRACTION_IN_REGION), (self.body, MIN_FRACTION_IN_BODY)]

        def is_within(linked: LinkedDetection) -> bool:
            points = linked.probability.grid.to_points(np.argwhere(linked.probability.voxels > thresholds.mask))
            return all(mask.sample_nearest(points).mean() >= fraction for mask, fraction in required_overlaps if mask)

        linked_detections = link_detections(self.detections, self.network_input.grid, thresholds)
        return [linked for linked in linked_detections if linked.score >= min_score and is_within(linked)]

    def list_lesions(self, model: Model, thresholds: Thresholds, min_score: float = 0.0) -> list[LinkedDetection]:
        """Return the post-processed lesions whose final score reaches `min_score`, by descending score."""
        record, suv = model.manifest.refiner, self.network_input.suv

        def postprocess(linked: LinkedDetection) -> LinkedDetection:
            if record and model.refiner and model.manifest.classes[linked.label - 1] in record.classes:
                return refine_candidate(linked, self.ct, suv, model.refiner, record.settings, thresholds.mask)
            return refine_boundary_by_hu(linked, self.network_input.ct, thresholds) if thresholds.trimmed_mm else linked

        candidates = self.list_candidates(thresholds, record.settings.candidate_score if record else min_score)
        lesions = [linked for linked in map_in_parallel(postprocess, candidates) if linked.score >= min_score]
        return sorted(lesions, key=lambda linked: -linked.score)


def find_lesions(
    ct: Volume,
    suv: Volume | None,
    region: Volume | None,
    model: Model,
    score_threshold: float | None = None,
    progress: ProgressCallback = ignore_progress,
    body: Volume | None = None,
) -> DetectedLesions:
    """Run inference and post-processing. `score_threshold` defaults to the bundle's `thresholds.lesion`."""
    thresholds = model.manifest.thresholds
    min_score = thresholds.lesion if score_threshold is None else score_threshold
    study_detections = StudyDetections.run(ct, suv, region, body, model, min_score, progress)
    retained = study_detections.list_lesions(model, thresholds, SUBTHRESHOLD_SCORE_FRACTION * min_score)
    resampled = resample_to_ct(retained, ct.grid, thresholds.mask)
    lesions = [lesion for lesion in resampled.lesions if lesion.score >= min_score]
    subthreshold = resampled.lesions[len(lesions) :]
    for lesion in subthreshold:
        resampled.labels.voxels[lesion.bounding_box][lesion.mask.voxels] = 0
    return DetectedLesions(lesions, resampled.labels, subthreshold[:MAX_SUBTHRESHOLD_LESIONS])


def resample_to_ct(linked_detections: list[LinkedDetection], grid: Grid, mask_threshold: float) -> DetectedLesions:
    """Resample the masks to the CT `grid`. Where masks overlap, the earlier one in the list keeps the voxel."""
    labels = np.zeros(grid.shape, np.uint8 if len(linked_detections) < 256 else np.uint16)
    lesions: list[DetectedLesion] = []
    for linked in linked_detections:
        outer_box = grid.get_bounding_box(linked.probability.grid.get_bounding_points())
        if not labels[outer_box].size:
            continue
        foreground = resample(linked.probability, grid.crop(outer_box)).voxels > mask_threshold
        inside = foreground & (labels[outer_box] == 0)
        if np.count_nonzero(inside) <= (1 - MAX_SHARED_FRACTION) * np.count_nonzero(foreground):
            continue
        labels[outer_box][inside] = len(lesions) + 1
        inner_box = find_bounding_box(inside)
        slices, rows, columns = (
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(outer_box, inner_box, strict=True)
        )
        mask = Volume(inside[inner_box], grid.crop((slices, rows, columns)))
        scores = linked.interpolate_slice_scores(mask.grid)
        lesions.append(DetectedLesion(linked.label, linked.score, (slices, rows, columns), mask, scores))
    return DetectedLesions(lesions, Volume(labels, grid))
