import json
import shutil
from unittest import mock

import pytest

from model_core.errors.commands import CudaUnavailableError
from model_core.inference import runtime
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, FORMAT_VERSION, Bundle
from model_core.system.cores import count_gpus
from tests import studies
from tests.generated_bundle import BUNDLE_NAME
from tests.processes import Service, run_cli
from tests.studies import ZIP_HEADERS


@pytest.fixture
def models_directory(service):
    yield service.models_dir
    for directory in set(service.models_dir.iterdir()) - {service.models_dir / BUNDLE_NAME}:
        shutil.rmtree(directory)


def test_bundled_model_is_valid_and_under_25_mb():
    assert Bundle.open(BUNDLED_MODEL_DIRECTORY).manifest.training.fold == 0
    assert sum(path.stat().st_size for path in BUNDLED_MODEL_DIRECTORY.iterdir()) < 25e6


def test_listed_metrics_name_their_datasets(service):
    validation = service.http.get("/v1/models").json()["models"][0]["validation"]
    assert [entry["dataset"] for entry in validation] == ["lidc-chests", "whole-chests", "lung-ct", "lung-nodules"]


def test_bundle_in_models_directory_is_listed_and_selectable(service, models_directory, small_zip):
    shutil.copytree(BUNDLED_MODEL_DIRECTORY, models_directory / "ours")
    names = [entry["name"] for entry in service.http.get("/v1/models").json()["models"]]
    assert names == ["mcif-compact", "ours", BUNDLE_NAME]
    assert service.fetch(service.analyse(small_zip, model="ours"), "result").json()["model"]["name"] == "ours"
    assert (
        service.http.post(
            "/v1/jobs", params={"model": str(BUNDLED_MODEL_DIRECTORY)}, content=small_zip, headers=ZIP_HEADERS
        ).json()["code"]
        == "unknown_model"
    )


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("manifest.json", "model_too_new"),
        ("weights.safetensors", "model_corrupt"),
        ("model.int8.onnx", "model_corrupt"),
        ("refiner.safetensors", "model_corrupt"),
    ],
)
def test_invalid_bundle_is_rejected_with_its_name(file, code, service, models_directory, small_zip):
    shutil.copytree(BUNDLED_MODEL_DIRECTORY, models_directory / "bad")
    (models_directory / "bad" / file).write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    problem = service.http.post("/v1/jobs", params={"model": "bad"}, content=small_zip, headers=ZIP_HEADERS).json()
    assert (problem["code"], "bad" in problem["detail"]) == (code, True)
    assert service.http.get("/v1/models").json()["models"][1]["error"]["code"] == code


@pytest.mark.skipif(count_gpus() > 0, reason="this machine has a GPU")
def test_cuda_device_without_gpu_reports_cuda_unavailable(tmp_path, monkeypatch):
    with Service(tmp_path / "data", device="cuda") as service:
        assert service.process.wait() == 1
    assert "cuda_unavailable" in service.log_path.read_text()
    monkeypatch.setenv("MCIF_DEVICE", "cuda")
    assert (
        "cuda_unavailable"
        in run_cli(
            "predict", studies.save_files(studies.make_slab_study(), tmp_path / "study"), "--out", tmp_path
        ).stderr
    )


def test_gpu_that_fails_on_first_batch_is_not_used(monkeypatch):
    class GraphFailingOnFirstRun(runtime.OnnxGraph):
        def __init__(self, path, on_cuda=False):
            super().__init__(path)
            if on_cuda:
                self.provider, self.detect = runtime.CUDA, mock.Mock(side_effect=RuntimeError())

    monkeypatch.setattr(runtime, "OnnxGraph", GraphFailingOnFirstRun)
    monkeypatch.setattr(runtime, "count_gpus", lambda: 1)
    provider, cuda_error = runtime.Model(BUNDLED_MODEL_DIRECTORY).device_status
    assert (provider, "Cause: " in cuda_error) == (runtime.CPU, True)
    with pytest.raises(CudaUnavailableError):
        runtime.Model(BUNDLED_MODEL_DIRECTORY, "cuda")
