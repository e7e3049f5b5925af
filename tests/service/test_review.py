import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor, wait

import highdicom
import numpy as np
import pydicom
import pytest

from model_core.outputs.artifact_names import ARTIFACTS
from model_core.training.datasets.cases import DatasetOptions
from model_core.training.datasets.layouts import read_dataset
from tests import studies
from tests.dicom.validity import DICOM_ARTIFACTS, validate_artifacts
from tests.processes import Service, run_cli_checked, wait_until

LIVER_MM = -60, -46, -128  # below the slice range that the model analyses


def reject_lesions(service, job, *lesions, based_on=None):
    review = {"rejected": [lesion["tracking_uid"] for lesion in lesions], "based_on": based_on}
    return service.http.post(f"{job['links']['self']}/revisions", json=review)


def test_review_creates_revision_and_preserves_original(service, phantom_zip, tmp_path):
    job = service.analyse(phantom_zip)
    original_artifacts = {name: service.fetch(job, name).content for name in ARTIFACTS}
    first = json.loads(original_artifacts["result.json"])
    assert reject_lesions(service, job, first["lesions"][0]).json()["lesion_count"] == 1
    for name in ARTIFACTS:
        (tmp_path / name).write_bytes(service.fetch(job, name).content)
        assert service.fetch(job, name, revision=1).content == original_artifacts[name]
    second = json.loads((tmp_path / "result.json").read_text())
    assert second["lesions"] == [first["lesions"][1] | {"id": 1}]
    assert (second["revision"], second["review"]["predecessor_uid"]) == (2, first["result_uid"])
    assert second["summary"]["total_tlg"] == first["lesions"][1]["tlg"]
    assert validate_artifacts(tmp_path) == []
    for name in DICOM_ARTIFACTS:
        old, new = pydicom.dcmread(io.BytesIO(original_artifacts[name])), pydicom.dcmread(tmp_path / name)
        assert old.SOPInstanceUID != new.SOPInstanceUID
        assert new.RelatedSeriesSequence[0].SeriesInstanceUID == old.SeriesInstanceUID != new.SeriesInstanceUID
    sources = [part["sop_instance_uid"] for part in second["lesions"][0]["slices"]]
    old, new = (
        highdicom.seg.segread(seg_file).get_pixels_by_source_instance(sources)
        for seg_file in (io.BytesIO(original_artifacts["seg.dcm"]), tmp_path / "seg.dcm")
    )
    assert np.array_equal(old[..., 1:], new)
    assert reject_lesions(service, job, first["lesions"][1]).json()["code"] == "stale_revision"
    assert reject_lesions(service, job, based_on=2).json()["lesion_count"] == 2
    assert reject_lesions(service, job, {"tracking_uid": "1.2"}).json()["code"] == "unknown_lesion"


def test_table_includes_revision_that_was_just_signed(service, small_zip):
    job = service.analyse(small_zip)
    with ThreadPoolExecutor(1) as executor, service.pause_worker():
        reject_lesions(service, job).raise_for_status()
        response = executor.submit(service.http.get, "/v1/tables/lesions.csv", params={"job": job["id"]})
        assert not wait([response], timeout=0.3).done
        service.get_child_process("worker").resume()
        (row,) = csv.DictReader(response.result().text.splitlines())
    assert row["revision"] == "2"


@pytest.mark.slow
def test_reviewed_jobs_export_as_dataset_without_patient_identifiers(tmp_path):
    with Service(tmp_path / "data") as service:
        with_pet = service.analyse(studies.build_zip(studies.make_chest_study()))
        ct_only, _unreviewed = (
            service.analyse(studies.build_zip(studies.make_slab_study()), use_pet=False) for _ in range(2)
        )
        accepted, rejected = service.fetch(with_pet, "result").json()["lesions"]
        preview = service.http.post(f"{with_pet['links']['self']}/outlines", json={"at_mm": LIVER_MM, "rule": "95%"})
        added = {name: preview.json()["lesion"][name] for name in ("tracking_uid", "slices")} | {"kind": "metastasis"}
        edited = {"tracking_uid": accepted["tracking_uid"], "slices": accepted["slices"][2:]}
        service.http.post(f"{with_pet['links']['self']}/revisions", json={"lesions": [edited, added]})
        saved_lesions = service.fetch(with_pet, "result").json()["lesions"]
        reject_lesions(service, ct_only)
        assert "mcif_reviews_unexported 2.0" in service.http.get("/metrics").text
        service.fetch(with_pet, "seg.dcm")
        wait_until(lambda: "mcif_reviews_unexported 1.0" in service.http.get("/metrics").text)
        run_cli_checked("dataset", "--url", service.url, "--api-key", service.api_key, "--out", tmp_path / "set")
    dataset = read_dataset(tmp_path / "set", DatasetOptions())
    first, second = (case.read() for case in dataset.cases)
    assert first.labels.sample_nearest(np.array([accepted["centroid_mm"], rejected["centroid_mm"]])).tolist() == [1, 0]
    volumes = np.bincount(first.labels.voxels.ravel())[1:] * first.labels.grid.voxel_ml[0]
    assert volumes == pytest.approx([lesion["volume_ml"] for lesion in saved_lesions], abs=1e-3)
    assert first.suv.voxels.max() == pytest.approx(max(accepted["suv_max"], rejected["suv_max"]), rel=1e-3)
    assert second.suv is None
    assert {case.patient for case in dataset.cases} == {"patient0001"}
    assert "PHANTOM" not in str(list((tmp_path / "set").rglob("*"))) + (tmp_path / "set" / "dataset.json").read_text()
