import json

import pydicom
import pytest

from tests import studies
from tests.dicom.dicom_variants import VARIANTS, make_variant_files
from tests.dicom.validity import DICOM_ARTIFACTS, validate_artifacts
from tests.processes import run_cli
from tests.studies import RIGHT_NODULE, find_lesion_at


@pytest.fixture(scope="module")
def baseline_result(service, phantom_job):
    return service.fetch(phantom_job, "result").json()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if index % 4 else name for index, name in enumerate(VARIANTS)]
)
def test_variant_gives_expected_outcome_over_http(name, service, baseline_result):
    variant, files = VARIANTS[name], make_variant_files(name, studies.make_chest_study())
    job = service.wait_for_job(service.http.post("/v1/jobs", files=[("files", file) for file in files.items()]).json())
    if variant.error_code:
        assert job["error"]["code"] == variant.error_code
        assert variant.error_text in job["error"]["detail"]
    else:
        assert job["error"] is None
        assert_matches_baseline(service.fetch(job, "result").json(), variant, baseline_result)


def test_variant_gives_expected_outcome_in_cli(full_run, baseline_result, tmp_path):
    for name in VARIANTS if full_run else ("cd_export", "feet_first_and_prone", "no_weight"):
        variant, output_directory = VARIANTS[name], tmp_path / name
        (tmp_path / "study.zip").write_bytes(studies.build_zip(make_variant_files(name, studies.make_chest_study())))
        cli_result = run_cli("predict", tmp_path / "study.zip", "--out", output_directory)
        assert cli_result.exit_code == bool(variant.error_code), (name, cli_result.stderr)
        if variant.error_code:
            assert f"error {variant.error_code}: " in cli_result.stderr
            assert not output_directory.exists()
        else:
            assert_matches_baseline(
                json.loads((output_directory / "result.json").read_text()), variant, baseline_result
            )


def assert_matches_baseline(result, variant, baseline_result):
    assert [warning["code"] for warning in result["warnings"]] == [variant.warning] * bool(variant.warning)
    assert (len(result["study"]["skipped_series"]), result["study"]["ignored_files"]) == (
        variant.skipped_series_count,
        variant.ignored_file_count,
    )
    actual, expected = (find_lesion_at(compared, RIGHT_NODULE.centre_mm) for compared in (result, baseline_result))
    assert actual["side"] == "right"
    assert actual["centroid_mm"] == pytest.approx(expected["centroid_mm"], abs=0.2 if variant.is_exact else 1.5)
    assert actual["volume_ml"] == pytest.approx(expected["volume_ml"], rel=0.02 if variant.is_exact else 0.15)
    assert actual["suv_max"] == (pytest.approx(expected["suv_max"], rel=1e-3) if variant.has_suv else None)
    if variant.is_exact:
        assert len(result["lesions"]) == len(baseline_result["lesions"])


@pytest.mark.parametrize(
    ("name", "expected_patient_name"),
    [
        ("irregular_headers_without_preamble", "Müller^Jörg"),  # the first of the source's two values
        ("multi_frame", "Phantom^Chest"),
        ("non_square_matrix_and_pixels", "Phantom^Chest"),
        ("gantry_tilt", "Phantom^Chest"),
    ],
)
def test_irregular_sources_give_valid_objects(name, expected_patient_name, tmp_path):
    (tmp_path / "study.zip").write_bytes(studies.build_zip(make_variant_files(name, studies.make_chest_study())))
    assert run_cli("predict", tmp_path / "study.zip", "--out", tmp_path).exit_code == 0
    assert validate_artifacts(tmp_path) == []
    for artifact in DICOM_ARTIFACTS:
        assert pydicom.dcmread(tmp_path / artifact).PatientName == expected_patient_name, artifact


def test_rerun_options_recover_from_missing_weight(service, baseline_result):
    instances = studies.set_attributes(studies.make_chest_study(), PatientWeight=...)
    job = service.wait_for_job(service.submit(studies.build_zip(instances)))
    heavier_job = service.wait_for_job(
        service.http.post(f"{job['links']['self']}/rerun", params={"patient_weight_kg": 150}).json()
    )
    actual, expected = (
        find_lesion_at(compared, RIGHT_NODULE.centre_mm)
        for compared in (service.fetch(heavier_job, "result").json(), baseline_result)
    )
    assert actual["suv_max"] == pytest.approx(2 * expected["suv_max"], rel=1e-3)
    ct_only_job = service.wait_for_job(
        service.http.post(f"{job['links']['self']}/rerun", params={"use_pet": False}).json()
    )
    assert ct_only_job["warnings"] == ["ct_only"]


def test_convert_accepts_pet_with_only_localizer_ct(tmp_path):
    instances = studies.make_slab_study()
    studies.set_attributes(studies.filter_modality(instances, "CT"), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert run_cli("convert", studies.save_files(instances, tmp_path / "study"), "--out", tmp_path).exit_code == 0
    assert [path.name for path in tmp_path.glob("*.gz")] == ["suv.nii.gz"]


def test_pet_series_uid_selects_series(tmp_path):
    instances = studies.make_slab_study()
    other = studies.assign_new_series_uids(
        studies.copy_instances(studies.filter_modality(instances, "PT")), SeriesTime="120000", AcquisitionTime="120000"
    )
    directory = studies.save_files(instances + other, tmp_path / "study")
    inspection = json.loads(
        run_cli("inspect", directory, "--json", "--pet-series-uid", other[0].SeriesInstanceUID).stdout
    )
    used = {series["series_instance_uid"] for series in inspection["series"] if series["used"]}
    assert used == {instances[0].SeriesInstanceUID, other[0].SeriesInstanceUID}
    assert "series_not_found" in run_cli("inspect", directory, "--pet-series-uid", "1.2").stdout
