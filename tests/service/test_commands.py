import os
import sys

import pytest

from model_core import __version__
from tests import studies
from tests.processes import find_free_port, run_cli, run_cli_checked, run_command


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["predict", "absent", "--out", "out"], "path_not_found"),
        (["predict", "--out", "out"], "invalid_option"),
        (["predict", ".", "--out", "out", "--patient_weight_kg", "0"], "invalid_option"),
        (["predict", ".", "--out", "out", "--model", "absent"], "unknown_model"),
        (["measure", ".", "--at", "1,2", "--out", "out"], "invalid_option"),
        (["measure", ".", "--at", "1,2,3", "--patient-sex", "x", "--out", "out"], "invalid_option"),
        (["batch", ".", "--out", "out"], "no_dicom"),
        (["compare", ".", ".", "--out", "out"], "invalid_result"),
        (["convert", ".", "--out", "out"], "no_dicom"),
        (["export", "."], "invalid_run"),
        (["train", ".", "--out", "out", "--preset", "absent"], "unknown_preset"),
        (["worker"], "invalid_settings"),
    ],
)
def test_cli_error_is_one_line_with_code(arguments, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli_result = run_cli(*arguments)
    assert (cli_result.exit_code, len(cli_result.stderr.splitlines())) == (1, 1)
    assert cli_result.stderr.startswith(f"error {code}: ")


@pytest.mark.parametrize(
    ("variable", "value", "expected_text"),
    [
        ("MCIF_RETENTION_HOUR", "1", "MCIF_RETENTION_HOURS?"),
        ("MCIF_DESTINATIONS", "{", "JSON"),
        ("MCIF_DESTINATIONS", '{"a": {"type": "webhook", "url": "http://localhost", "secret": "hunter2"}}', "secret"),
        ("MCIF_DEFAULT_DELIVER_TO", "pacs", "pacs"),
    ],
)
def test_invalid_setting_error_names_variable_but_not_value(variable, value, expected_text):
    os.environ[variable] = value
    output = run_cli("doctor").stderr
    assert "invalid_settings" in output
    assert expected_text in output
    assert "hunter2" not in output


def test_doctor_names_setting_to_correct():
    assert "FAIL" not in run_cli_checked("doctor")
    os.environ["MCIF_REDIS_URL"] = f"redis://127.0.0.1:{find_free_port()}"
    cli_result = run_cli("doctor")
    assert (cli_result.exit_code, "MCIF_REDIS_URL" in cli_result.stdout) == (1, True)


def test_doctor_fails_on_unusable_gpu(monkeypatch):
    monkeypatch.setattr("service.doctor.count_gpus", lambda: 1)
    monkeypatch.setattr("model_core.inference.runtime.count_gpus", lambda: 0)
    cli_result = run_cli("doctor")
    assert (cli_result.exit_code, "CUDA" in cli_result.stdout) == (1, True)


def test_submit_reports_job_failure_and_unreachable_service(service, tmp_path):
    study_directory = studies.save_files(studies.filter_modality(studies.make_slab_study(), "PT"), tmp_path / "study")
    assert "error no_ct: " in run_cli("submit", study_directory, "--url", service.url, "--out", tmp_path).stderr
    assert (
        "service_unreachable"
        in run_cli("submit", study_directory, "--url", f"http://127.0.0.1:{find_free_port()}", "--out", tmp_path).stderr
    )


def test_inspect_escapes_series_description(tmp_path):
    study_directory = studies.save_files(
        studies.set_attributes(studies.make_slab_study(), SeriesDescription="[bold]\x1b[2Jchest"), tmp_path
    )
    output = run_cli_checked("inspect", study_directory)
    assert "[bold]" in output
    assert "\x1b" not in output


def test_version_option_prints_version():
    assert run_cli_checked("--version") == f"mcif {__version__}\n"


def test_output_directory_keeps_no_previous_patient_and_failure_changes_nothing(tmp_path):
    output_directory, seed_option = tmp_path / "out", f"--at={','.join(map(str, studies.RIGHT_NODULE.centre_mm))}"
    first, second = (
        studies.save_files(studies.set_attributes(studies.make_slab_study(), PatientID=name), tmp_path / name)
        for name in "ab"
    )
    run_cli_checked("convert", first, "--out", output_directory)
    assert "out.earlier" in run_cli("measure", second, seed_option, "--out", output_directory).stderr
    assert ((output_directory / "ct.nii.gz").exists(), (output_directory / "result.json").exists()) == (False, True)
    contents = {path: path.read_bytes() for path in output_directory.iterdir()}
    assert "invalid_rule" in run_cli("measure", second, seed_option, "--rule", "41", "--out", output_directory).stderr
    assert "output_exists" in run_cli("predict", second, "--out", output_directory).stderr
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == contents
    run_cli_checked("predict", second, "--out", output_directory, "--overwrite")
    assert {"ct.nii.gz", "result.json"} < {path.name for path in tmp_path.glob("out.earlier/*/*")}


def test_cli_import_loads_no_large_library():
    loaded = run_command(sys.executable, "-c", "import sys, service.cli.main; print(*sys.modules)").split()
    assert not {"numpy", "pydantic", "torch", "fastapi", "redis"} & set(loaded)
