"""Evaluate a bundle on the validation cases of a dataset."""

from dataclasses import dataclass, replace

import numpy as np

from model_core.errors import McifError
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Array, Volume
from model_core.imaging.lungs import segment_lungs
from model_core.inference.bundle import Manifest
from model_core.inference.detection import DetectedLesions, StudyDetections, resample_to_ct
from model_core.inference.runtime import Model
from model_core.options import Options
from model_core.outputs.rendering import build_axial_grid, draw_contours, render_fused_slice
from model_core.progress import ProgressCallback, ignore_progress
from model_core.result import AnalysisWarning, StudyUsed
from model_core.scan import Scan, check_tracer_supported
from model_core.training.datasets.cases import IGNORE_LABEL, Dataset, LabelledScan, build_invalid_cases_error
from model_core.training.evaluation.coco import CocoEvaluator
from model_core.training.evaluation.matching import CaseComparison, GroundTruth
from model_core.training.evaluation.metrics import CaseScore, Metrics, ThresholdProposal, compute_metric_fields

MASK_THRESHOLDS = (0.3, 0.4, 0.5, 0.6)  # candidates for the proposed mask threshold
WORST_CASE_COUNT = 12
PREVIEW_PIXELS, PREVIEW_MIN_WIDTH_MM, PREVIEW_MAX_SUV = 320, 240, 10
GROUND_TRUTH_COLOUR, PREDICTION_COLOUR = (6, 214, 160), (199, 125, 255)
NO_LUNGS_WARNING = AnalysisWarning(
    code="searched_whole", detail="No lungs were found, so a job would reject this scan. The whole scan was analysed."
)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    worst_cases: list[tuple[CaseScore, Array]]  # each with an RGB image of the slice with the most errors
    comparisons: list[CaseComparison]


def select_default_fold(dataset: Dataset, manifest: Manifest) -> int | None:
    """Return the fold that the model's training held out of `dataset`.

    For a dataset that the model was not trained on, return 0 if it has predefined folds, otherwise None (all cases).
    """
    for run in manifest.training_records:
        if dataset.name in run.datasets:
            return run.fold
    return 0 if dataset.predefined_folds else None


def evaluate_model(
    dataset: Dataset,
    fold: int | None,
    model: Model,
    options: Options,
    target_false_positive_rate: float,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Score the validation cases of `fold`. Invalid or unlabelled cases are skipped and listed in `not_scored`.

    `target_false_positive_rate` is the number of false positives per study that the threshold proposal allows.
    """
    cases = dataset.select_validation_cases(fold)
    if not cases:
        raise InvalidDatasetError(f"Fold {fold} of {dataset.name} has no cases. Pass --fold all to score every case.")
    if dataset.anatomy != model.manifest.anatomy:
        raise InvalidDatasetError(
            f"{dataset.name} is {dataset.anatomy}, but the model expects {model.manifest.anatomy}."
        )
    scorer, label_lookup, not_scored = _CaseScorer(model, options), _build_label_lookup(dataset, model), {}
    for case_index, case in enumerate(cases):
        progress("evaluate", case_index / len(cases))
        try:
            scan = case.read()
            check_tracer_supported(scan.tracer, model.manifest.tracers)
        except McifError as error:
            not_scored[case.name] = error.detail
            continue
        labels = Volume(label_lookup[scan.labels.voxels], scan.labels.grid)
        ground_truth = GroundTruth(case.name, case.patient or case.name, labels)
        scorer.add_case(replace(scan, suv=scan.suv if options.use_pet else None, labels=labels), ground_truth)
    if len(not_scored) == len(cases):
        raise build_invalid_cases_error(not_scored)
    fields = {
        "model": model.name,
        "model_version": model.manifest.version,
        "dataset": dataset.name,
        "fold": fold,
        "cases_in_dataset": len(dataset.cases),
        "not_scored": not_scored,
        "left_out": dataset.exclusion_notes,
        "warnings": scorer.warnings,
        "lesion_labels": dataset.classes,
        "was_trained_on": any(run.has_trained_on(dataset.name, fold) for run in model.manifest.training_records),
        "used_pet": scorer.cases_with_pet > 0,
        "cases_with_pet": scorer.cases_with_pet,
        "box": scorer.coco_evaluator.compute_metrics("bbox"),
        "mask": scorer.coco_evaluator.compute_metrics("segm"),
        "proposal": ThresholdProposal.select_best(scorer.comparisons, target_false_positive_rate),
    }
    comparisons = scorer.comparisons[model.manifest.thresholds.mask]
    metric_fields = compute_metric_fields(comparisons, scorer.threshold)
    return Evaluation(Metrics.model_validate(fields | metric_fields), scorer.worst_cases, comparisons)


class _CaseScorer:
    """Runs inference once per case, as the service does, and matches the results at several mask thresholds."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.thresholds = model, model.manifest.thresholds
        self.threshold = self.thresholds.lesion if options.score_threshold is None else options.score_threshold
        self.region = options.region or model.manifest.region
        # A refiner's masks have their own threshold, so `mask` hardly changes them.
        other_thresholds = () if model.refiner else MASK_THRESHOLDS
        self.comparisons: dict[float, list[CaseComparison]] = {
            mask_threshold: [] for mask_threshold in (self.thresholds.mask, *other_thresholds)
        }
        self.coco_evaluator = CocoEvaluator()
        self.worst_cases: list[tuple[CaseScore, Array]] = []
        self.warnings: dict[str, list[AnalysisWarning]] = {}
        self.cases_with_pet = 0

    def add_case(self, labelled_scan: LabelledScan, ground_truth: GroundTruth) -> None:
        self.cases_with_pet += labelled_scan.suv is not None
        lungs = segment_lungs(labelled_scan.ct) if self.model.manifest.anatomy == "CT" else None
        if warnings := [*labelled_scan.warnings, *[NO_LUNGS_WARNING] * (self.region == "lungs" and lungs is None)]:
            self.warnings[ground_truth.case] = warnings
        scan = Scan(
            labelled_scan.ct,
            labelled_scan.suv,
            lungs,
            StudyUsed(region=self.region, anatomy=self.model.manifest.anatomy),
        )
        inference = StudyDetections.run(scan.ct, scan.suv, scan.region, scan.body, self.model, self.threshold)
        for mask_threshold, comparisons in self.comparisons.items():
            candidates = inference.list_lesions(self.model, self.thresholds.model_copy(update={"mask": mask_threshold}))
            detections = resample_to_ct(candidates, scan.ct.grid, mask_threshold)
            comparisons.append(ground_truth.match_lesions(detections.lesions))
            if mask_threshold == self.thresholds.mask:
                self.coco_evaluator.add_case(labelled_scan.labels.voxels, detections)
                self._update_worst_cases(
                    CaseScore.from_comparison(comparisons[-1], self.threshold), labelled_scan, detections
                )

    def _update_worst_cases(self, score: CaseScore, labelled_scan: LabelledScan, detections: DetectedLesions) -> None:
        def rank_case(case: CaseScore) -> tuple[int, float]:
            return case.lesions_missed + case.false_findings, -(case.dice or 0)

        is_worse = len(self.worst_cases) < WORST_CASE_COUNT or rank_case(score) > rank_case(self.worst_cases[-1][0])
        if is_worse and (score.lesions or score.false_findings):
            self.worst_cases.append((score, _render_worst_slice(labelled_scan, detections, self.threshold)))
            self.worst_cases.sort(key=lambda entry: rank_case(entry[0]), reverse=True)
            del self.worst_cases[WORST_CASE_COUNT:]


def _build_label_lookup(dataset: Dataset, model: Model) -> Array:
    """Return a lookup table from dataset labels to model labels. For a single-class model, all classes map to 1."""
    model_classes = model.manifest.classes
    if len(model_classes) > 1 and (unknown := set(dataset.classes) - set(model_classes)):
        raise InvalidDatasetError(
            f"The model has no class {min(unknown)}. Available classes: {', '.join(model_classes)}."
        )
    labels = np.arange(IGNORE_LABEL + 1, dtype=np.uint8)
    labels[1 : len(dataset.classes) + 1] = [
        model_classes.index(name) + 1 if len(model_classes) > 1 else 1 for name in dataset.classes
    ]
    return labels


def _render_worst_slice(scan: LabelledScan, detections: DetectedLesions, threshold: float) -> Array:
    reported_count = sum(lesion.score >= threshold for lesion in detections.lesions)
    labelled = scan.lesions
    predicted = (
        (detections.labels.voxels > 0)
        & (detections.labels.voxels <= reported_count)
        & (scan.labels.voxels != IGNORE_LABEL)
    )
    index = int(((labelled ^ predicted).sum(axis=(1, 2)) + (labelled | predicted).any(axis=(1, 2))).argmax())
    pixels = np.argwhere(labelled[index] | predicted[index])
    centre = (pixels.min(axis=0) + pixels.max(axis=0)) / 2
    width_mm = max(PREVIEW_MIN_WIDTH_MM, 1.2 * (np.ptp(pixels, axis=0) * scan.ct.grid.pixel_mm).max())
    view = build_axial_grid(
        scan.ct.grid, scan.ct.grid.to_points(np.array([[index, *centre]]))[0], width_mm, PREVIEW_PIXELS
    )
    rgb = render_fused_slice(scan.ct, scan.suv, view, PREVIEW_MAX_SUV)
    for mask, colour in ((labelled, GROUND_TRUTH_COLOUR), (predicted, PREDICTION_COLOUR)):
        draw_contours(rgb, Volume(mask.view(np.uint8), scan.ct.grid), view, colour)
    return rgb
