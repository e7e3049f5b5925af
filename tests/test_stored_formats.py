"""Data that a release stored must load without loss in every later release.

Add files to tests/stored for new formats. Never modify an existing one.
"""

import io
import json
import tarfile
from contextlib import ExitStack, nullcontext

import pydicom
import pytest
from pynetdicom import AE, AllStoragePresentationContexts, evt

from model_core.dicom.study import open_study
from model_core.errors.jobs import ImagesChangedError
from model_core.inference.bundle import Manifest
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.pipeline import StageTimer, measure_study, restore_analysis
from model_core.result import Result
from tests import studies
from tests.generated_bundle import write_test_bundle
from tests.processes import ROOT, Service, wait_until
from workers.jobs.record import Job
from workers.jobs.submissions import compute_fingerprint

STORED_DIRECTORY = ROOT / "tests" / "stored"
ENDED_JOBS = ("succeeded", "reviewed", "held")
MODEL_CLASSES = {"job": Job, "result": Result, "manifest": Manifest}


def contains_subset(actual, expected):
    if isinstance(expected, dict):
        return all(name in actual and contains_subset(actual[name], value) for name, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_subset, actual, expected, strict=False))
    return actual == expected


def migrate_job_record(job):
    """Apply the expected migration to a job record of the first release: `quiet_at` and `images` have moved."""
    assert (job.pop("quiet_at") is not None) == (job["stage"] == "receiving")
    if images := job.pop("images"):
        job["revisions"][0]["files"] |= images
    return job


@pytest.mark.parametrize("kind", MODEL_CLASSES)
def test_released_formats_load_without_data_loss(kind):
    paths = sorted(STORED_DIRECTORY.glob(f"{kind}-*.json"))
    assert paths
    for path in paths:
        loaded = MODEL_CLASSES[kind].model_validate_json(path.read_bytes()).model_dump(mode="json")
        stored = json.loads(path.read_bytes())
        assert contains_subset(loaded, migrate_job_record(stored) if kind == "job" else stored)


def test_request_fingerprint_is_stable_across_releases():
    job = Job.model_validate_json((STORED_DIRECTORY / "job-1.json").read_bytes())
    job.deliveries = []  # the stored delivery was requested after submission, so it is not in the fingerprint
    assert compute_fingerprint(job, "") == job.fingerprint


def test_result_is_restored_on_its_source_images(tmp_path):
    """The first release skipped gzipped files and slices with differently rounded spacing, which are now read."""

    def save_and_open(name, instances):
        return open_study([studies.save_files(instances, tmp_path / name)], Options())

    all_instances = studies.make_slab_study()
    ct = sorted(studies.filter_modality(all_instances, "CT"), key=studies.get_z)
    for name, instances in (("ct", ct), ("part", ct[1:])):
        with save_and_open(name, instances) as study:
            request = MeasurementRequest(at=[studies.RIGHT_NODULE.centre_mm])
            result = measure_study(study, request, None, StageTimer()).result
        with (
            save_and_open("whole", all_instances) as study,
            pytest.raises(ImagesChangedError) if name == "part" else nullcontext(),
        ):
            assert restore_analysis(study, result).scan.suv is None


def test_first_release_data_directory_opens_without_data_loss(tmp_path):
    """data-1.tar.xz is a data directory of the first release, and data-1.json has that release's API responses for it.

    The bundle in the archive is from the same release, with its weights set to zero so that it compresses well.
    """
    with tarfile.open(STORED_DIRECTORY / "data-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((STORED_DIRECTORY / "data-1.json").read_bytes())
    jobs, received = stored["jobs"], []
    segs = {name: next(tmp_path.glob(f"data/jobs/{jobs[name]['id']}/*/1-seg.dcm")).read_bytes() for name in ENDED_JOBS}
    pacs = AE("PACS")
    pacs.supported_contexts = AllStoragePresentationContexts
    store_handler = (evt.EVT_C_STORE, lambda event: received.append(event.request.AffectedSOPInstanceUID) or 0)
    port = pacs.start_server(("127.0.0.1", 0), block=False, evt_handlers=[store_handler]).server_address[1]
    settings = {"destinations": {"pacs": {"type": "c-store", "host": "127.0.0.1", "port": port, "ae_title": "PACS"}}}
    settings["models_dir"] = write_test_bundle(tmp_path / "data" / "models").parent
    with ExitStack() as stack:
        stack.callback(pacs.shutdown)
        service = Service(tmp_path / "data", api_key=None, quiet_seconds=1, lease_seconds=2, **settings)
        stack.enter_context(service)
        service.http = service.create_client(stored["keys"]["ward"])
        assert service.create_client(None).get("/v1/jobs").status_code == 401
        assert len(service.create_client(stored["keys"]["admin"]).get("/v1/jobs").json()["jobs"]) == len(jobs)
        for name in ENDED_JOBS:
            # The retention grace period changes expires_at, and the pending delivery now succeeds.
            unchanged = {
                field: value for field, value in jobs[name].items() if field not in ("expires_at", "deliveries")
            }
            assert contains_subset(service.get_job(jobs[name]), unchanged)
            assert service.fetch(jobs[name], "seg.dcm", revision=1).content == segs[name]
        assert service.get_job(jobs["held"])["deliveries"] == jobs["held"]["deliveries"]
        for name in ("running", "queued", "receiving", "queued_for_site"):
            job = service.wait_for_job(jobs[name])
            assert (job["error"], job["lesion_count"] == 1 or name == "queued_for_site") == (None, True), name
        assert service.fetch(job, "result").json()["model"]["name"] == "site"

        job = service.get_job(jobs["reviewed"])
        assert service.fetch(job, "result").json()["other_uptake"] == []
        for name in job["links"]:
            assert service.fetch(job, name).content
        review = {"rejected": [], "based_on": 2, "deliver_to": ["pacs"]}
        assert service.http.post(f"{job['links']['self']}/revisions", json=review).json()["lesion_count"] == 1
        for delivered_job in (job, jobs["succeeded"]):
            wait_until(lambda: service.get_job(delivered_job)["deliveries"][-1]["state"] == "delivered")  # noqa: B023
            seg = pydicom.dcmread(io.BytesIO(service.fetch(delivered_job, "seg.dcm").content))
            assert seg.SOPInstanceUID in received


def test_second_release_reviews_open_and_can_be_revised(tmp_path):
    """data-2.tar.xz is a data directory of release 0.2.0, and data-2.json has that release's API responses for it.

    Revision 2 splits the lesion into a node and a metastasis. Revision 3 rejects the latter, and 4 the former.
    """
    with tarfile.open(STORED_DIRECTORY / "data-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((STORED_DIRECTORY / "data-2.json").read_bytes())
    job, split_lesions = stored["reviewed"], stored["results"][1]["lesions"]
    with Service(tmp_path / "data", api_key=None) as service:
        service.http = service.create_client(stored["key"])
        assert contains_subset(service.get_job(job), job)
        for number, result in enumerate(stored["results"], start=1):
            assert contains_subset(service.fetch(job, "result", revision=number).json(), result)
        assert "Lesion 2 (metastasis, " in service.fetch(service.get_job(job), "report.txt", revision=2).text
        assert service.wait_for_job(stored["queued"])["lesion_count"] == 1

        rejected = service.http.get(f"{job['links']['self']}/rejected").json()["lesions"]
        assert [lesion["kind"] for lesion in rejected] == ["node", "metastasis"]
        review = {"based_on": 4, "lesions": [{"tracking_uid": lesion["tracking_uid"]} for lesion in rejected]}
        service.http.post(f"{job['links']['self']}/revisions", json=review).raise_for_status()
        for name in ("tracking_uid", "kind", "slices", "volume_ml"):
            restored = service.fetch(job, "result").json()["lesions"]
            assert [lesion[name] for lesion in restored] == [lesion[name] for lesion in split_lesions]
