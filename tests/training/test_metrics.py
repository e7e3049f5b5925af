import numpy as np
import pytest

from model_core.imaging.geometry import Grid, Volume
from model_core.inference.detection import resample_to_ct
from model_core.inference.postprocessing.linking import LinkedDetection
from model_core.training.datasets.cases import IGNORE_LABEL
from model_core.training.evaluation.coco import CocoEvaluator
from model_core.training.evaluation.froc import compute_froc, find_threshold
from model_core.training.evaluation.matching import GroundTruth
from model_core.training.evaluation.metrics import ThresholdProposal, compute_metric_fields

GRID = Grid.from_affine(
    np.array([[0, 0, 10, 0], [0, 10, 0, 0], [10, 0, 0, 0], [0, 0, 0, 1]]), (2, 40, 40)
)  # 1 mL voxels


def make_block(offset, rows=4):
    voxels = np.zeros(GRID.shape, np.float32)
    voxels[:, offset : offset + rows, offset : offset + 4] = 1
    return voxels


def compare_predictions(predictions, ignored=0, patient="patient"):
    labels = Volume((make_block(2) + make_block(20) + IGNORE_LABEL * ignored).astype(np.uint8), GRID)
    candidates = [LinkedDetection(1, score, Volume(voxels, GRID), np.full(2, score)) for score, voxels in predictions]
    detections = resample_to_ct(candidates, GRID, 0.5)
    (coco_evaluator := CocoEvaluator()).add_case(labels.voxels, detections)
    return GroundTruth("case", patient, labels).match_lesions(detections.lesions), coco_evaluator


def score_predictions(*predictions, ignored=0):
    comparison, coco_evaluator = compare_predictions(predictions, ignored)
    return compute_metric_fields([comparison], threshold=0.5) | {
        "mask": coco_evaluator.compute_metrics("segm"),
        "box": coco_evaluator.compute_metrics("bbox"),
    }


def test_perfect_predictions_score_one():
    metrics = score_predictions((0.9, make_block(2)), (0.8, make_block(20)))
    assert [
        metrics["dice"],
        metrics["lesion_sensitivity"],
        metrics["mask"]["ap"],
        metrics["box"]["ar10"],
    ] == pytest.approx([1] * 4)
    assert (metrics["false_findings_per_study"], metrics["box"]["ar1"]) == (0, 0.5)


def test_metrics_with_partial_false_positive_and_subthreshold_predictions():
    metrics = score_predictions((0.9, make_block(2, rows=3)), (0.8, make_block(10, rows=1)), (0.2, make_block(20)))
    assert metrics["dice"] == pytest.approx(2 * 24 / (64 + 24 + 8))
    assert [
        metrics[name]
        for name in ("lesion_sensitivity", "false_findings_per_study", "false_positive_ml", "false_negative_ml")
    ] == pytest.approx([0.5, 1, 8, 32])
    assert [(point.sensitivity, point.false_findings_per_study) for point in metrics["froc"]] == [
        (0.5, 0),
        (0.5, 1),
        (1, 1),
    ]
    assert metrics["mask"]["ap50"] == pytest.approx((51 + 50 * 2 / 3) / 101)


def test_no_predictions_score_zero():
    assert (score_predictions()["dice"], score_predictions()["mask"]["ap50"]) == (0, 0)


def test_predictions_on_ignored_voxels_are_not_scored():
    adjacent = make_block(2, rows=7) - make_block(2)
    metrics = score_predictions(
        (0.95, make_block(10, rows=6)),
        (0.9, make_block(2) + adjacent),
        (0.8, make_block(20)),
        ignored=make_block(10) + adjacent,
    )
    assert [metrics["dice"], metrics["mask"]["ap"], metrics["lesions"], metrics["false_findings"]] == pytest.approx(
        [1, 1, 2, 0]
    )


def test_perfect_sensitivity_has_nonzero_interval_width():
    cases = [
        compare_predictions([(0.9, make_block(2)), (0.9, make_block(20))], patient=str(number))[0]
        for number in range(5)
    ]
    (point,) = compute_froc(cases, [0.5])
    assert point.sensitivity_interval == pytest.approx((0.025**0.1, 1))
    assert point.false_findings_interval == pytest.approx((0, -np.log(0.025) / 5))


def test_false_positives_clustered_in_one_patient_widen_interval():
    false_positives = [(0.9, make_block(offset, rows=1)) for offset in (8, 10, 12, 14, 16, 26, 28, 30, 32, 34)]
    clustered = [
        compare_predictions(false_positives if number == 0 else [], patient=str(number))[0] for number in range(10)
    ]
    spread = [compare_predictions(false_positives[:1], patient=str(number))[0] for number in range(10)]
    assert compute_froc(clustered, [0.5])[0].false_findings_interval == (0, 3)
    assert compute_froc(spread, [0.5])[0].false_findings_interval == pytest.approx((0.48, 1.84), abs=0.01)


@pytest.mark.parametrize(("rate", "threshold"), [(0, 0.85), (0.9, 0.85), (1, 0.5), (2, 0.2)])
def test_proposed_threshold_maximizes_sensitivity_at_target_rate(rate, threshold):
    comparison, _ = compare_predictions(
        [(0.9, make_block(2)), (0.8, make_block(10)), (0.6, make_block(20)), (0.4, make_block(30))]
    )
    assert find_threshold([comparison], rate) == pytest.approx(threshold)


def test_mask_threshold_with_best_dice_is_proposed():
    masks_by_threshold = {0.4: make_block(2, rows=6), 0.5: make_block(2), 0.6: make_block(2, rows=2)}
    comparisons = {
        mask_threshold: [compare_predictions([(0.9, voxels)])[0]]
        for mask_threshold, voxels in masks_by_threshold.items()
    }
    assert ThresholdProposal.select_best(comparisons, target_false_positive_rate=0).mask_threshold == 0.5
