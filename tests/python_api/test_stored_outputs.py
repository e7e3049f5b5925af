"""outputs-2.tar.xz holds what release 0.2.0 wrote: a batch of two studies in `out`, and their comparison in `change`.

The second study was corrected with `mcif measure`. The summary images are omitted, to save space.
"""

import json
import os
import tarfile

import pytest

import mcif
from model_core.comparison.schemas import Comparison
from tests import studies
from tests.processes import run_cli, run_cli_checked
from tests.python_api.cohorts import Cohort, make_study, read_table
from tests.test_stored_formats import STORED_DIRECTORY, contains_subset


def write_stored_studies(directory):
    for number in (1, 2):
        study = make_study(
            "a", StudyInstanceUID=f"1.2.{number}", StudyDate=f"20250{number}01", PatientSize=1.7, PatientSex="F"
        )
        studies.save_files(study, directory / str(number))


@pytest.fixture
def study_directories(tmp_path):
    with tarfile.open(STORED_DIRECTORY / "outputs-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for manifest in tmp_path.rglob(".mcif.json"):  # tar rounds the modification times that the manifest records
        signatures = json.loads(manifest.read_text())["files"]
        for path in manifest.parent.glob("[!.]*"):
            os.utime(path, ns=(signatures[path.name][1],) * 2)
    return [tmp_path / "out" / row["folder"] for row in read_table(tmp_path / "out")]


def test_stored_results_and_comparison_open_whole(study_directories, tmp_path):
    stored_files = [(mcif.Result, directory / "result.json") for directory in study_directories]
    for model_class, path in (*stored_files, (Comparison, tmp_path / "change" / "comparison.json")):
        loaded = model_class.model_validate_json(path.read_bytes()).model_dump(mode="json")
        assert contains_subset(loaded, json.loads(path.read_bytes()))
    run_cli_checked("compare", *study_directories, "--out", tmp_path / "change")
    assert len(json.loads((tmp_path / "change" / "comparison.json").read_text())["pairs"]) == 1
    assert not (tmp_path / "change.earlier").exists()


def test_stored_batch_resumes_and_keeps_correction(study_directories, tmp_path):
    write_stored_studies(tmp_path / "in")
    corrected_files = {path: path.read_bytes() for path in study_directories[1].iterdir()}
    stored_rows, cohort = read_table(tmp_path / "out"), Cohort(tmp_path)
    assert "output_exists" in run_cli("predict", tmp_path / "in" / "2", "--out", study_directories[1]).stderr
    rows = cohort.run()
    assert ([row["status"] for row in rows], cohort.analysis_count) == (["succeeded"] * 2, 1)
    assert (stored_rows[1] | {"source": str(tmp_path / "in" / "2")}).items() <= rows[1].items()
    assert {path: path.read_bytes() for path in study_directories[1].iterdir()} == corrected_files
    (backup_directory,) = (tmp_path / "out.earlier").iterdir()  # that release did not record whether tables are edited
    assert (read_table(backup_directory), list(tmp_path.glob("out/*.earlier"))) == (stored_rows, [])
