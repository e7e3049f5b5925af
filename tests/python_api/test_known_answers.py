"""Real images through the CLI, the Python API and HTTP. The expected values were computed with SimpleITK."""

import io
import json
import zipfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import mcif
from tests import studies
from tests.processes import run_cli_checked
from tests.python_api import follow_ups

MASS_MM, INLET_MM, CLEAR_LUNG_MM = (-39.8, -25.8, -98.6), (-11.7, -39.8, 19.2), (75.0, 10.0, -70.0)


@pytest.fixture(scope="module")
def study(real_data):
    return real_data / "dicom" / "lung-petct.zip"


@pytest.fixture(scope="module")
def mask(real_data, tmp_path_factory):
    """The largest connected component of label 2 in the reference mask."""
    labels = sitk.ReadImage(real_data / "dicom" / "lung-petct-reference.nii.gz")
    path = tmp_path_factory.mktemp("mask") / "mass.nii.gz"
    sitk.WriteImage(sitk.RelabelComponent(sitk.ConnectedComponent(labels == 2)) == 1, path)
    return path


@pytest.fixture(scope="module")
def baseline(study):
    return mcif.analyse(study, model="mcif-compact")


@pytest.fixture(scope="module")
def job(service, study):
    return mcif.Client(service.url).analyse(study, model="mcif-compact")


def assert_mass_measurements(result):
    (lesion,) = result["lesions"]
    assert lesion["volume_ml"] == pytest.approx(115.9, rel=0.01)
    assert lesion["suv_max"] == pytest.approx(42.22, abs=0.01)
    volumes = {item["rule"]: item["mtv_ml"] for item in lesion["uptake_volumes"]}
    assert volumes == pytest.approx({"41%": 13.72, "50%": 8.12, "suv2.5": 80.77, "suv4": 62.95}, abs=0.01)
    assert 1.6 <= result["reference"]["liver"]["suv_mean"] <= 2.05


def test_cli_measures_mask(study, mask, tmp_path):
    run_cli_checked("measure", study, "--mask", mask, "--out", tmp_path)
    assert_mass_measurements(json.loads((tmp_path / "result.json").read_text()))


def test_python_api_measures_mask_and_seed_point(study, mask):
    assert_mass_measurements(mcif.measure(study, mask=mask).result.model_dump())
    (focus,) = mcif.measure(study, at=INLET_MM, rule="suv4").result.lesions
    assert (focus.suv_max, focus.volume_ml) == (pytest.approx(13.36, abs=0.01), pytest.approx(20, rel=0.15))


def test_service_measures_mask(service, study, mask):
    assert_mass_measurements(mcif.Client(service.url).measure(study, mask=mask).result.model_dump())


def test_result_includes_thoracic_inlet_focus(baseline, job):
    for result in (baseline.result, job.result):
        positions_mm = [item.suv_max_mm for item in (*result.lesions, *result.other_uptake)]
        assert np.linalg.norm(np.subtract(positions_mm, INLET_MM), axis=1).min() < 1


@pytest.fixture(scope="module")
def instances(study):
    with zipfile.ZipFile(study) as archive:
        return [pydicom.dcmread(io.BytesIO(archive.read(name))) for name in archive.namelist() if "NAC" not in name]


def reduce_uptake(instances):
    follow_ups.transform_values_in_sphere(
        studies.filter_modality(instances, "PT"), MASS_MM, 60, lambda values: values / 2
    )
    return instances


def reduce_uptake_and_move(instances):
    return follow_ups.apply_rigid_transform(reduce_uptake(instances), (3, 0, 4), (24, 0, 32))


def insert_nodule(instances):
    follow_ups.transform_values_in_sphere(
        studies.filter_modality(instances, "CT"), CLEAR_LUNG_MM, 10, lambda hu: 30 + (hu - np.median(hu)) / 8
    )
    follow_ups.transform_values_in_sphere(
        studies.filter_modality(instances, "PT"), CLEAR_LUNG_MM, 10, lambda values: 8 / 4.2111e-4
    )
    return instances


def extend_uptake_time(instances):
    return follow_ups.extend_uptake_time(instances, 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "response", "change", "new_count"),
    [
        (reduce_uptake, "PMR", -50, 0),
        (reduce_uptake_and_move, "PMR", -50, 0),
        (insert_nodule, "PMD", 0, 1),
        (extend_uptake_time, None, 21, 0),
    ],
)
def test_edited_follow_up_has_expected_response(
    instances, baseline, edit, response, change, new_count, full_run, tmp_path
):
    if edit in (reduce_uptake, extend_uptake_time) and not full_run:
        pytest.skip("covered by the other cases; run with --full")
    directory = studies.save_files(edit(follow_ups.make_follow_up(instances)), tmp_path)
    comparison = mcif.compare(baseline, mcif.analyse(directory, model="mcif-compact"))
    assert (comparison.percist.response, comparison.percist.sul_peak_change_percent) == (
        response,
        pytest.approx(change, abs=1),
    )
    mass = max(comparison.pairs, key=lambda pair: pair.baseline.suv_max)
    assert (mass.baseline.suv_max, mass.distance_mm < 5) == (pytest.approx(42.22, abs=0.01), True)
    # Ignore small non-avid detections, whose scores can fall on either side of the model's threshold.
    assert sum(lesion.suv_max > 2.5 for lesion in (*comparison.new, *comparison.gone)) == new_count
    assert ("uptake_times_differ" in [caveat.code for caveat in comparison.percist.caveats]) == (response is None)
