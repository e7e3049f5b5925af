"""Running a batch again, after its input, its options or its output directory has changed."""

import os
import shutil

import pytest

import mcif
from tests import studies
from tests.processes import run_cli, run_cli_checked
from tests.python_api.cohorts import SEED_OPTION, Cohort, make_study, read_table

OPTIONS = "patient_id,patient_weight_kg\na,110"


@pytest.fixture
def cohort(tmp_path):
    return Cohort(tmp_path)


def test_correction_uses_study_options(cohort, tmp_path):
    study_directory = cohort.add_study("a", AccessionNumber="A-17")
    (model_row,) = cohort.run(OPTIONS)
    directory = tmp_path / "out" / model_row["folder"]

    def assert_row_is_corrected():
        (row,) = cohort.run(OPTIONS)
        assert (row["patient_weight_kg"], row["suv_max"]) == ("110.0", model_row["suv_max"])
        assert (row["model_name"], row["accession_number"], cohort.analysis_count) == ("", "A-17", 0)
        return row

    run_cli_checked("measure", study_directory, SEED_OPTION, "--out", directory)
    result = (directory / "result.json").read_bytes()
    assert "invalid_rule" in run_cli("measure", study_directory, SEED_OPTION, "--rule=41", "--out", directory).stderr
    assert (
        "another study"
        in run_cli(
            "measure", studies.save_files(make_study("b"), tmp_path / "b"), SEED_OPTION, "--out", directory
        ).stderr
    )
    assert_row_is_corrected()
    assert (directory / "result.json").read_bytes() == result

    measurement = mcif.measure(study_directory, at=studies.RIGHT_NODULE.centre_mm, patient_height_m=1.9)
    measurement.save(directory)
    row = assert_row_is_corrected()
    assert (row["patient_height_m"], assert_row_is_corrected()) == ("1.9", row)
    (lesion,) = mcif.Result.model_validate_json((directory / "result.json").read_bytes()).lesions
    assert lesion.slices == measurement.result.lesions[0].slices
    assert len(list(tmp_path.glob("out/*.earlier/*/labels.nii.gz"))) == 2

    (row,) = cohort.run(OPTIONS, score_threshold=0.5)
    assert (row["model_name"], sum("reader's segmentation" in message for message in cohort.messages)) == ("", 1)
    (row,) = cohort.run(use_pet=False)
    assert (row["lesion_count"], row["suv_max"]) == ("1", "")


def test_correction_replaces_failure_and_model_result_needs_study_options(cohort, tmp_path):
    study_directory = cohort.add_study("a")
    wrong_series = "patient_id,ct_series_uid\na,1.2.3"
    (row,) = cohort.run(wrong_series)
    assert (row["error_code"], cohort.run(wrong_series), cohort.analysis_count) == ("series_not_found", [row], 0)
    directory = tmp_path / "out" / row["folder"]
    mcif.measure(study_directory, at=studies.RIGHT_NODULE.centre_mm).save(directory)
    assert cohort.run(wrong_series)[0]["status"] == "succeeded"
    cohort.run(OPTIONS)
    run_cli_checked("predict", study_directory, "--out", directory, "--overwrite")
    assert (cohort.run(OPTIONS)[0]["patient_weight_kg"], cohort.analysis_count) == ("110.0", 1)


def test_changed_content_is_noticed_and_copied_files_are_not(cohort, tmp_path):
    study_directory = cohort.add_study("a")
    cohort.run()
    shutil.copytree(study_directory, tmp_path / "in" / "copy", copy_function=shutil.copy)
    shutil.rmtree(study_directory)
    assert (cohort.run()[0]["status"], cohort.analysis_count) == ("succeeded", 0)
    status = (path := tmp_path / "in" / "copy" / "0.dcm").stat()
    path.write_bytes(path.read_bytes()[:-2] + b"\x01\x00")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (cohort.run()[0]["status"], cohort.analysis_count) == ("succeeded", 1)


def test_only_edited_tables_are_backed_up(cohort, tmp_path):
    studies.save_files(studies.filter_modality(make_study("a"), "PT")[:2], tmp_path / "in")
    rows = cohort.run()
    assert (cohort.run(), (tmp_path / "out.earlier").exists()) == (rows, False)
    for name in ("studies.csv", "tables.xlsx"):
        (tmp_path / "out" / name).write_text("edited")
    assert (cohort.run(), read_table(tmp_path / "out", "lesions.csv")) == (rows, [])
    backups = {path.name: path.read_text() for path in tmp_path.glob("out.earlier/*/*")}
    assert backups == {"studies.csv": "edited", "tables.xlsx": "edited"}
    assert any("out.earlier" in message for message in cohort.messages)
