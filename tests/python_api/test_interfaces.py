"""The CLI, the Python API and the HTTP routes for measurement and comparison, tested on the phantom."""

import csv
import io
import json
import os
import re
import sys

import numpy as np
import pytest
from PIL import Image

import mcif
from mcif import models
from model_core.imaging.geometry import Volume
from model_core.io.nifti import write_image, write_labels
from model_core.result import TABLE_HEADINGS
from service.cli.console import show_table
from tests import processes, studies
from tests.measurement.scans import make_chest_scan, make_grid
from tests.processes import ROOT, run_cli_checked, run_command
from tests.python_api import follow_ups
from tests.reports.pdf_files import extract_pages

PATIENT_ATTRIBUTES = {"PatientSex": "F", "PatientSize": 1.7}
NODULE_MM = studies.RIGHT_NODULE.centre_mm


@pytest.fixture(scope="module")
def dicom_directory(tmp_path_factory):
    """A baseline study, and a follow-up with half the lesion uptake, translated 40 mm and rotated 5 degrees."""
    directory, before = (
        tmp_path_factory.mktemp("guide") / "dicom",
        studies.set_attributes(studies.make_chest_study(), **PATIENT_ATTRIBUTES),
    )
    after = follow_ups.make_follow_up(before)
    for nodule in studies.NODULES:
        follow_ups.transform_values_in_sphere(
            studies.filter_modality(after, "PT"), nodule.centre_mm, 25, lambda values: values / 2
        )
    studies.save_files(before, directory / "before")
    studies.save_files(follow_ups.apply_rigid_transform(after, (0, 0, 5), (0, 24, 32)), directory / "after")
    return directory


@pytest.fixture(scope="module")
def jobs(service, dicom_directory):
    return [mcif.Client(service.url).analyse(dicom_directory / name) for name in ("before", "after")]


def assert_partial_response(comparison):
    assert (comparison["percist"]["response"], len(comparison["pairs"])) == ("PMR", 2)
    assert comparison["percist"]["sul_peak_change_percent"] == pytest.approx(-50, abs=1)


def test_research_guide_examples_run(dicom_directory):
    guide, directory = (ROOT / "docs" / "research.md").read_text(), dicom_directory.parent
    ((_, *arguments),) = map(str.split, re.findall(r"```bash\n(.*?)```", guide, re.DOTALL))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run_command(sys.executable, "-m", "service", *arguments, cwd=directory, env=environment)
    (directory / "study.zip").write_bytes(studies.build_zip(studies.make_slab_study()))
    code = "\n".join(
        [*re.findall(r"```python\n(.*?)```", guide, re.DOTALL), "import sys; print('torch' in sys.modules)"]
    )
    output = run_command(sys.executable, "-c", code, cwd=directory, env=environment)
    assert re.search(r"MCIF-PHANTOM PMR -(49|50)\.\d+\n[\d.]+\npath_not_found\nFalse\n$", output)
    assert Image.open(directory / "lesions.png").size
    assert (directory / "model" / "seg.dcm").exists()


def test_cli_compares_downloaded_result_with_local_measurement(jobs, dicom_directory, tmp_path):
    jobs[1].save(tmp_path / "after")
    seed_options = [f"--at={','.join(map(str, nodule.centre_mm))}" for nodule in studies.NODULES]
    run_cli_checked("measure", dicom_directory / "before", *seed_options, "--out", tmp_path / "before")
    assert "PMR" in run_cli_checked("compare", tmp_path / "before", tmp_path / "after", "--out", tmp_path / "change")
    assert_partial_response(json.loads((tmp_path / "change" / "comparison.json").read_text()))
    assert Image.open(tmp_path / "change" / "comparison.png").width == 1280
    failed = processes.run_cli("compare", tmp_path / "before", dicom_directory, "--out", tmp_path / "change")
    assert "invalid_result" in failed.stderr
    assert_partial_response(json.loads((tmp_path / "change" / "comparison.json").read_text()))


def test_cli_and_service_follow_three_studies(service, jobs, dicom_directory, tmp_path):
    directories = [job.save(tmp_path / name) for job, name in zip(jobs, ("first", "second"), strict=True)]
    result_path = jobs[0].save(tmp_path / "third") / "result.json"
    result_path.write_text(result_path.read_text().replace(f'"{jobs[0].result.study.study_date}"', '"2030-01-01"'))
    output = run_cli_checked("compare", tmp_path / "third", *directories, "--out", tmp_path / "change")
    timeline = json.loads((tmp_path / "change" / "timeline.json").read_text())
    assert [study["percist"]["response"] for study in timeline["studies"]] == [None, "PMR", "PMD"]
    assert (len(timeline["lesions"]), "proposal: PMD" in output) == (2, True)
    assert json.loads((tmp_path / "change" / "comparison.json").read_text())["percist"]["response"] == "PMD"
    assert Image.open(tmp_path / "change" / "timeline.png").width == 1280
    assert "(PMD)" in extract_pages((tmp_path / "change" / "timeline.pdf").read_bytes())[0]
    mcif.compare(*directories).save(tmp_path / "change")
    assert not list((tmp_path / "change").glob("timeline.*"))

    query = {"job": [job.job["id"] for job in reversed(jobs)]}
    _, follow_up = service.http.get("/v1/timelines", params=query).json()["studies"]
    assert (follow_up["input_index"], follow_up["percist"]) == (0, timeline["studies"][1]["percist"])
    assert "(PMR)" in extract_pages(service.http.get("/v1/timelines/report", params=query).content)[0]
    pair_query = {"baseline": query["job"][1], "follow_up": query["job"][0], "format": "txt"}
    text = service.http.get("/v1/comparisons/report", params=pair_query).text
    assert "Patient: Phantom, Chest" in text and text == (tmp_path / "change" / "comparison.txt").read_text()
    for invalid_query in (query | {"revision": 1}, {"job": query["job"] * 11}, {"job": query["job"][0]}):
        assert service.http.get("/v1/timelines", params=invalid_query).status_code == 422


def test_lesions_match_without_pet(dicom_directory):
    baseline = mcif.measure(dicom_directory / "before", at=NODULE_MM, use_pet=False)
    change = mcif.compare(baseline, mcif.analyse(dicom_directory / "after", use_pet=False))
    assert [(pair.follow_up.side, pair.distance_mm < 3) for pair in change.pairs] == [("right", True)]
    assert (change.percist.response, change.percist.caveats[0].code) == (None, "no_pet")
    assert change._repr_png_()[1:4] == baseline._repr_png_()[1:4] == b"PNG"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({}, "invalid_option"),
        ({"mask": "mine.nii", "rule": "suv4"}, "invalid_option"),
        ({"at": NODULE_MM, "structure": 2}, "invalid_option"),
        ({"at": NODULE_MM, "rule": "41"}, "invalid_rule"),
    ],
)
def test_invalid_measurement_arguments_are_rejected_before_reading_study(arguments, code):
    with pytest.raises(mcif.Error) as raised:
        mcif.measure("absent.zip", **arguments)
    assert raised.value.code == code


def test_mask_beyond_ct_extent_is_cropped_with_warning(tmp_path):
    cube = Volume(np.ones((10, 10, 10), np.uint8), make_grid((10, 10, 10), (2, 2, 2), (0, 0, 131)))
    write_image(make_chest_scan().ct, tmp_path / "ct.nii", 0)
    write_labels(cube, tmp_path / "cube.nii")
    result = mcif.measure(ct=tmp_path / "ct.nii", mask=tmp_path / "cube.nii", structure=np.uint8(1)).result
    assert result.lesions[0].volume_ml == pytest.approx(4, rel=0.1)
    assert "outline_cut_off" in [warning.code for warning in result.warnings]


def test_terminal_table_shows_whole_structure_name(capsys):
    name = "Lymphknoten_rechts_paratracheal_" * 3
    show_table(TABLE_HEADINGS, [("1", "left", *["123.45"] * 7, name)])
    assert capsys.readouterr().out.split()[-8:] == [*["123.45"] * 7, name]


def test_model_is_cached(shipped_model_settings):
    assert models.load_model(None) is models.load_model("mcif-compact")


def test_service_compares_two_jobs_of_same_patient(service, jobs):
    query = {"baseline": jobs[0].job["id"], "follow_up": jobs[1].job["id"]}
    assert_partial_response(service.http.get("/v1/comparisons", params=query).json())
    assert service.http.get("/v1/comparisons/picture", params=query).content[1:4] == b"PNG"
    query["follow_up"] = service.analyse(
        studies.build_zip(studies.set_attributes(studies.make_slab_study(), PatientID="other"))
    )["id"]
    assert service.http.get("/v1/comparisons", params=query).json()["code"] == "different_patients"
    assert service.http.get("/v1/comparisons", params=query | {"allow_different_patients": True}).is_success


def test_service_exports_job_tables(service, jobs):
    def fetch_rows(name, **query):
        return list(csv.DictReader(io.StringIO(service.http.get(f"/v1/tables/{name}", params=query).text)))

    ids = [analysis.job["id"] for analysis in jobs]
    assert [(row["job_id"], row["lesion_count"]) for row in fetch_rows("studies.csv", job=ids)] == [
        (id, "2") for id in ids
    ]
    lesions = fetch_rows("lesions.csv", study_instance_uid=jobs[0].job["study_instance_uid"])
    assert [float(row["tlg"]) for row in lesions] == [lesion.tlg for lesion in jobs[0].result.lesions]
    assert service.http.get("/v1/tables/tables.xlsx").content[:2] == b"PK"
    assert service.http.get("/v1/tables/studies.csv", params={"job": "0" * 32}).status_code == 404
