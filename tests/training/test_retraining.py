"""Fine-tuning must keep what the parent model knows, and an evaluation must say whether it helped."""

import json
from types import SimpleNamespace

import pytest
import torch

from model_core.imaging.geometry import Volume
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, Bundle
from model_core.inference.preprocessing import NetworkInput
from model_core.io.nifti import write_labels
from model_core.training.classes import map_class_labels, match_parent_classes, merge_classes, remap_class_weights
from model_core.training.evaluation.baseline import BaselineComparison
from model_core.training.evaluation.metrics import CaseScore
from model_core.training.initialization import InitialCheckpoint
from model_core.training.presets import find_preset
from model_core.training.runs import Checkpoint
from tests.generated_bundle import write_test_bundle
from tests.processes import run_cli, run_cli_checked
from tests.training.datasets import make_labelled_slab, write_nnunet_dataset


@pytest.mark.parametrize(
    ("dataset_classes", "parent_classes", "classes", "parent_labels", "dataset_labels"),
    [
        (["node tumor"], "tumor", "tumor node", [1, None], [[2, 1]]),
        (["node"], "tumor", "tumor node", [1, None], [[-1, 1]]),
        (["tumor"], "node tumor", "node tumor", [1, 2], [[-1, 1]]),
        (["GTV", "lesion"], "tumor", "GTV", [1], [[1], [1]]),
        (["GTVp GTVn"], "tumor", "GTVp GTVn", [1, None], [[1, 2]]),
        (["node", "GTV"], "tumor", "node GTV", [None, 1], [[1, -1], [-1, 1]]),
        (["GTV", ""], "tumor", "GTV", [1], [[1], [-1]]),
    ],
)
def test_classes_continue_those_of_parent(dataset_classes, parent_classes, classes, parent_labels, dataset_labels):
    datasets = [SimpleNamespace(classes=tuple(names.split())) for names in dataset_classes]
    merged = merge_classes(datasets, tuple(parent_classes.split()))
    assert merged == tuple(classes.split())
    assert match_parent_classes(merged, tuple(parent_classes.split())) == parent_labels
    assert [map_class_labels(merged, dataset) for dataset in datasets] == dataset_labels


@pytest.mark.parametrize("preset_name", ["mcif-compact", "msp-yolact-compact", "cst-compact"])
def test_every_output_layer_is_transferred_to_more_classes(preset_name):
    preset = find_preset(preset_name)
    with torch.device("meta"):
        parent, child = preset.build_network(2).state_dict(), preset.build_network(3).state_dict()
    weights = remap_class_weights(parent, 2, [2, None, 1])
    assert {name: weights[name].shape for name in child} == {name: tensor.shape for name, tensor in child.items()}


def test_new_class_leaves_detections_unchanged():
    parent = InitialCheckpoint.open(BUNDLED_MODEL_DIRECTORY)
    ct, suv, _ = make_labelled_slab()
    image = NetworkInput.from_volumes(ct, suv, None, parent.preset.preprocessing).build_image(7)
    detections = []
    for parent_labels in ([1], [None, 1]):
        network = parent.preset.build_network(len(parent_labels)).eval()
        network.load_state_dict(remap_class_weights(parent.weights, 1, parent_labels))
        with torch.no_grad():
            detections.append(network.detect(torch.from_numpy(image[None]), torch.tensor(0.5)))
    before, after = detections
    assert (before.labels.tolist(), after.labels.tolist()) == ([1], [2])
    torch.testing.assert_close(after._replace(labels=before.labels), before, atol=0.005, rtol=0)


def test_run_inherits_from_parent_and_reports_what_fold_holds_out(tmp_path):
    directory = write_nnunet_dataset(tmp_path / "set", ["a", "b"])
    labels = make_labelled_slab()[2]
    write_labels(Volume(2 * labels.voxels, labels.grid), directory / "labelsTr" / "a.nii")
    write_labels(Volume(0 * labels.voxels, labels.grid), directory / "imagesTr" / "b_0001.nii")
    description = {"channel_names": {"0": "CT", "1": "SUV"}, "labels": {"background": 0, "tumor": 1, "node": 2}}
    (directory / "dataset.json").write_text(json.dumps(description))
    notes = run_cli("train", directory, "--init", "mcif-compact", "--steps", 1, "--out", tmp_path / "run").stderr
    assert "No training case has the class node" in notes
    assert "Fold 0 holds out every case with PET" in notes
    run, parent = Checkpoint.load(tmp_path / "run").run, Bundle.open(BUNDLED_MODEL_DIRECTORY).manifest
    assert (run.classes, run.thresholds, run.refiner) == (("tumor", "node"), parent.thresholds, parent.refiner)
    # With one patient, the weights are trained, but the batch norm statistics are not.
    weights = Checkpoint.load(tmp_path / "run").get_state_dict("network")
    changed_names = {
        name.rpartition(".")[2]
        for name, tensor in InitialCheckpoint.open(BUNDLED_MODEL_DIRECTORY).weights.items()
        if tensor.shape == weights[name].shape and not torch.equal(tensor.to(weights[name].dtype), weights[name])
    }
    assert "weight" in changed_names and not {"running_mean", "running_var"} & changed_names


@pytest.mark.parametrize(
    "options", [("--steps", 0), ("--hold-out", "set"), ("--hold-out", "other:1"), ("--hold-out", "set:1")]
)
def test_invalid_training_options_are_rejected(options, tmp_path):
    result = run_cli("train", write_nnunet_dataset(tmp_path / "set"), *options, "--out", tmp_path / "run")
    assert ("leaves no training cases" if "set:1" in options else "invalid_option") in result.stderr


def make_metrics(dice_scores, false_positive_count):
    cases = [
        CaseScore(
            case=f"case{index}",
            patient=str(index),
            dice=dice,
            lesions=1,
            lesions_missed=int(not dice),
            false_findings=false_positive_count,
        )
        for index, dice in enumerate(dice_scores)
    ]
    dice_by_patient = {case.patient: case.dice for case in cases}
    return SimpleNamespace(
        model="old", model_version="1", was_trained_on=False, cases=cases, dice_by_patient=dice_by_patient
    )


@pytest.mark.parametrize(
    ("dice_scores", "false_positive_count", "verdict", "worse_count"),
    [
        ([0.8] * 6, 1, "better", 0),
        ([0.7] * 6, 0, "better", 0),
        ([0.7] * 6, 2, "worse", 6),
        ([0.8] * 6, 2, "mixed", 6),
        ([0.8] * 5 + [0], 1, "undecided", 1),
        ([0.8] * 2, 0, "undecided", 0),
    ],
)
def test_verdict_follows_paired_intervals(dice_scores, false_positive_count, verdict, worse_count):
    comparison = BaselineComparison.from_metrics(
        make_metrics(dice_scores, false_positive_count), make_metrics([0.7] * 6, 1)
    )
    assert (comparison.verdict, len(comparison.worse_cases)) == (verdict, worse_count)
    assert comparison.differences["dice"].difference == pytest.approx(sum(dice_scores) / len(dice_scores) - 0.7)


def test_evaluation_lists_worse_cases_and_records_its_dataset(tmp_path):
    dataset, bundle = write_nnunet_dataset(tmp_path / "set", ["a"]), write_test_bundle(tmp_path)
    options = ("--model", bundle, "--baseline", bundle, "--score-threshold", 1, "--record", "--out", tmp_path / "out")
    assert "Worse: a: Dice 0.00" in run_cli_checked("evaluate", dataset, *options)
    baseline = json.loads((tmp_path / "out" / "metrics.json").read_text())["baseline"]
    assert baseline["differences"]["lesion_sensitivity"]["difference"] == -1
    assert "Worse: a" in (tmp_path / "out" / "report.html").read_text()
    assert [(entry.dataset, entry.studies) for entry in Bundle.open(bundle).manifest.validation] == [("set", 1)]
