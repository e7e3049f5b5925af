import json
import os
import sys

import pydicom
import pytest
import safetensors.torch
import torch

from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, WEIGHTS_FILE, Bundle
from model_core.training import train as training
from model_core.training.runs import Checkpoint
from tests.dicom.validity import validate_artifacts
from tests.processes import run_cli, run_cli_checked, run_command
from tests.training.datasets import write_nnunet_dataset


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_nnunet_dataset(tmp_path_factory.mktemp("set"))


def test_training_reports_dataset_exclusions(tmp_path):
    directory = write_nnunet_dataset(tmp_path / "set", ["a", "b"])
    (directory / "splits_final.json").write_text(json.dumps([{"train": ["a", "mistyped"], "val": ["b"]}]))
    assert (
        "'mistyped'" in run_cli("train", directory, "--steps", 1, "--no-pretrained", "--out", tmp_path / "run").stderr
    )


@pytest.mark.slow
def test_interrupted_run_resumes_to_same_weights(dataset_directory, tmp_path, monkeypatch):
    command = ("train", dataset_directory, "--steps", 3, "--no-pretrained", "--out")
    run_cli_checked(*command, tmp_path / "uninterrupted")
    save = Checkpoint.save

    def save_and_exit(checkpoint, directory):
        save(checkpoint, directory)
        sys.exit(9)

    with monkeypatch.context() as patch:
        patch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(Checkpoint, "save", save_and_exit)
        assert run_cli(*command, tmp_path / "interrupted").exit_code == 9
    assert Checkpoint.load(tmp_path / "interrupted").run.steps == 1
    run_cli_checked(*command, tmp_path / "interrupted")
    torch.testing.assert_close(
        *(Checkpoint.load(tmp_path / name).get_state_dict("network") for name in ("uninterrupted", "interrupted")),
        atol=1e-4,
        rtol=1e-3,
    )
    assert list((tmp_path / "interrupted" / "curves").iterdir())
    assert "invalid_run" in run_cli(*command, tmp_path / "interrupted", "--seed", 1).stderr
    fine_tune_command = (
        "train",
        dataset_directory,
        dataset_directory,
        "--init",
        tmp_path / "interrupted",
        "--steps",
        1,
        "--out",
        tmp_path / "next",
    )
    assert "invalid_option" in run_cli(*fine_tune_command, "--share", 1).stderr
    run_cli_checked(*fine_tune_command, "--share", 3, "--share", 1)
    lineage = Checkpoint.load(tmp_path / "next").run.to_training_record().list_lineage()
    assert [(run.started_from, run.steps, run.shares) for run in lineage] == [
        ("interrupted", 1, [0.75, 0.25]),
        ("random weights", 3, []),
    ]


@pytest.mark.slow
def test_fine_tune_on_two_processes_then_export_evaluate_and_serve(dataset_directory, service, small_zip, tmp_path):
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        1,
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
    )
    run_command(
        *torchrun,
        "-m",
        "service",
        "train",
        dataset_directory,
        "--init",
        "mcif-compact",
        "--steps",
        2,
        "--out",
        tmp_path / "tuned",
    )
    checkpoint = Checkpoint.load(tmp_path / "tuned")
    assert (checkpoint.run.samples, checkpoint.run.patients) == (38, 1)
    stem = "backbone.part.stem.0.weight"
    torch.testing.assert_close(
        checkpoint.get_state_dict("network")[stem],
        safetensors.torch.load_file(BUNDLED_MODEL_DIRECTORY / WEIGHTS_FILE)[stem].float(),
        atol=0.01,
        rtol=0,
    )
    os.environ["MCIF_MODELS_DIR"] = str(service.models_dir)
    assert "Scored 2 of the 2 cases" in run_cli_checked("evaluate", dataset_directory, "--out", tmp_path)
    proposal = json.loads((tmp_path / "metrics.json").read_text())["proposal"]
    run_cli_checked("export", tmp_path / "tuned", "--thresholds-from", tmp_path, "--score-threshold", 0.75)
    manifest = Bundle.open(service.models_dir / "mcif-compact-tuned").manifest
    assert manifest.precisions == ["float32", "float16", "int8"]
    assert manifest.thresholds.mask == proposal["mask_threshold"]
    assert (manifest.thresholds.smallest_mm, manifest.refiner.classes) == (5.5, ("tumor",))
    assert manifest.training.list_lineage()[1:] == Bundle.open(BUNDLED_MODEL_DIRECTORY).manifest.training.list_lineage()
    assert "Only fold 0" in run_cli_checked(
        "evaluate", dataset_directory, "--model", "mcif-compact-tuned", "--out", tmp_path
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["dice"] > 0.7
    assert metrics["score_threshold"] == 0.75
    assert service.analyse(small_zip, model="mcif-compact-tuned")["lesion_count"] == 1
    (service.models_dir / "mcif-compact-tuned").rename(tmp_path / "served")


def test_mr_model_writes_seg_referencing_mr_series(real_data, tmp_path):
    study = real_data / "dicom" / "sarcoma-mr.zip"
    run_cli_checked(
        "train",
        study,
        "--structure",
        "GTV_Mass*",
        "--fold",
        "all",
        "--preset",
        "cst-compact",
        "--no-pretrained",
        "--steps",
        1,
        "--out",
        tmp_path / "run",
    )
    run_cli_checked("export", tmp_path / "run", "--out", tmp_path / "mr")
    run_cli_checked("predict", study, "--model", tmp_path / "mr", "--out", tmp_path)
    study_used = json.loads((tmp_path / "result.json").read_text())["study"]
    assert (
        pydicom.dcmread(tmp_path / "seg.dcm").ReferencedSeriesSequence[0].SeriesInstanceUID
        == study_used["mr_series_uid"]
    )
    assert validate_artifacts(tmp_path) == []
    assert "no_ct" in run_cli("predict", study, "--out", tmp_path).stderr
