"""The Python API and the CLI are independent of the user's own modules and of the service's settings."""

import os
import sys

import pytest

import mcif
from model_core.inference.settings import ENV_PREFIX, InferenceSettings
from tests import studies
from tests.processes import require_executable, run_command
from workers.settings import Settings


@pytest.fixture
def project_directory(tmp_path):
    """A user's directory with a study, and with modules named like two of MCIF's top-level packages."""
    for name in ("service", "workers"):
        (tmp_path / f"{name}.py").write_text(f"raise RuntimeError('imported the {name}.py of the user')\n")
    studies.save_files(studies.make_slab_study(), tmp_path / "study")
    return tmp_path


def test_python_api_works_beside_user_modules(project_directory):
    script = "from mcif import *; import mcif.batch.runner; analyse('study').save('out')"
    run_command(sys.executable, "-c", script, cwd=project_directory)
    assert (project_directory / "out" / "result.json").exists()


@pytest.mark.parametrize("arguments", [("batch", "study"), ("demo",)], ids=["batch", "demo"])
def test_cli_subprocesses_work_beside_user_modules(arguments, project_directory):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run_command(require_executable("mcif"), *arguments, "--out", "out", cwd=project_directory, env=environment)
    assert len(list((project_directory / "out").rglob("result.json"))) == 1


def test_analysis_ignores_malformed_service_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("MCIF_PORT", "tcp://mcif:8000")
    monkeypatch.setenv("MCIF_DESTINATIONS", "not JSON")
    assert mcif.analyse(studies.save_files(studies.make_slab_study(), tmp_path / "study")).result.model


@pytest.mark.parametrize(("variable", "value"), [("MCIF_DEVICE", "gpu"), ("MCIF_DEVCE", "cpu")])
def test_analysis_rejects_invalid_or_misspelled_inference_setting(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(mcif.Error, match=r"invalid_settings: .*MCIF_DEVICE"):
        mcif.analyse("absent.zip")


def test_service_settings_are_not_reported_as_misspelled_inference_settings(monkeypatch):
    expected = InferenceSettings.from_environment()
    for name in Settings.model_fields.keys() - InferenceSettings.model_fields.keys():
        monkeypatch.setenv(ENV_PREFIX + name.upper(), "any")
    assert InferenceSettings.from_environment() == expected


def test_client_does_not_import_inference_libraries():
    modules = run_command(sys.executable, "-c", "import sys; from mcif import Client; print(*sys.modules)").split()
    assert not {"onnxruntime", "scipy", "service", "workers"} & set(modules)
