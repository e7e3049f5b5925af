import io
import socket
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from model_core.outputs.artifact_names import ARTIFACTS
from tests import studies
from tests.processes import wait_until
from tests.studies import RELATED_HEADERS, ZIP_HEADERS

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=part"}
RAW_POST_PREFIX = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/zip\r\nContent-Length: "


def assert_problem(response, status, code):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json"), (
        response.text
    )
    assert (response.json()["status"], response.json()["code"]) == (status, code)


def test_upload_produces_job_and_artifacts(service):
    instances = studies.make_slab_study()
    response = service.http.post(
        "/v1/jobs", content=studies.build_multipart_related(instances), headers=RELATED_HEADERS
    )
    assert (response.status_code, response.headers["Location"]) == (202, response.json()["links"]["self"])
    job = service.wait_for_job(response.json())
    assert (job["status"], job["progress"], job["error"]) == ("succeeded", 1, None)
    assert job["study_instance_uid"] == instances[0].StudyInstanceUID
    assert job["expires_at"] > job["finished_at"]
    assert {name: service.fetch(job, name).headers["Content-Type"] for name in ARTIFACTS} == ARTIFACTS
    assert service.fetch(job, "result").json()["model"]["provider"].endswith("ExecutionProvider")
    seg = service.http.get(job["links"]["result"], headers={"Accept": "application/dicom, application/json;q=0.5"})
    assert pydicom.dcmread(io.BytesIO(seg.content)).Modality == "SEG"
    assert Image.open(io.BytesIO(service.fetch(job, "summary.png").content)).width > 1000
    assert_problem(service.http.get(f"{job['links']['self']}/artifacts/upload.zip"), 404, "artifact_not_found")


@pytest.mark.parametrize(
    ("request_options", "status", "code"),
    [
        ({"content": b"x"}, 415, "unsupported_media_type"),
        ({"content": b"", "headers": ZIP_HEADERS}, 400, "empty_upload"),
        ({"content": studies.build_zip([b"x" * 99])[:-5], "headers": ZIP_HEADERS}, 400, "invalid_zip"),
        (
            {"content": studies.build_multipart_related([b"x"])[:-6], "headers": RELATED_HEADERS},
            400,
            "truncated_upload",
        ),
        ({"content": b"--part--\r\n", "headers": RELATED_HEADERS}, 400, "empty_upload"),
        (
            {"content": b"x" * 5000 + b"\r\n--part\r\nno header\r\n\r\n", "headers": FORM_HEADERS},
            400,
            "invalid_multipart",
        ),
        ({"content": b"x", "headers": {"Content-Type": "multipart/related"}}, 400, "invalid_multipart"),
        ({"files": {"files": b"x"}, "data": {"use_pet": "false"}}, 422, "invalid_option"),
        ({"files": {"files": b"x"}, "params": {"patient_weight": 70}}, 422, "invalid_option"),
        ({"files": {"files": b"x"}, "params": {"score_threshold": "nan"}}, 422, "invalid_option"),
        ({"files": {"files": b"x"}, "params": {"deliver_to": "pacs"}}, 422, "unknown_destination"),
        ({"params": {"source": "pacs", "study_instance_uid": "1.2"}}, 422, "unknown_source"),
    ],
)
def test_invalid_request_returns_problem_document(request_options, status, code, service):
    assert_problem(service.http.post("/v1/jobs", **request_options), status, code)


def test_failed_job_has_error_and_no_result(service):
    job = service.wait_for_job(service.submit(studies.build_zip([b"not DICOM"])))
    assert (job["status"], job["error"]["code"]) == ("failed", "no_dicom")
    assert_problem(service.http.get(job["links"]["result"]), 409, "job_failed")
    assert_problem(service.http.get("/v1/jobs/unknown"), 404, "job_not_found")
    assert_problem(service.http.put("/v1/jobs"), 405, "method_not_allowed")


def test_aborted_upload_removes_scratch_files(service):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as connection:
        connection.sendall(RAW_POST_PREFIX + b"9999999\r\n\r\nPK")
        wait_until(lambda: list(service.data_dir.glob("scratch/*/*/body")))
    wait_until(lambda: not list(service.data_dir.glob("scratch/*/*/body")))


def test_oversized_upload_is_rejected_by_content_length(service):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as connection:
        connection.sendall(RAW_POST_PREFIX + b"99999999999\r\n\r\n")
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_idempotency_key_creates_one_job(service, small_zip):
    def post(content, **query):
        return service.http.post(
            "/v1/jobs", files={"files": content}, headers={"Idempotency-Key": "once"}, params=query
        )

    with ThreadPoolExecutor(4) as pool:
        assert len({response.json()["id"] for response in pool.map(post, [small_zip] * 4)}) == 1
    assert_problem(post(b"other"), 422, "idempotency_key_reused")
    assert_problem(post(small_zip, use_pet=False), 422, "idempotency_key_reused")


def test_job_list_supports_pagination_filters_and_search(service):
    instances = studies.set_attributes(
        studies.filter_modality(studies.make_slab_study(), "PT")[:1], StudyDescription="Übersicht staging"
    )
    ids = [service.wait_for_job(service.submit(studies.build_zip(instances)))["id"] for _ in range(3)][::-1]

    def get_page(**query):
        body = service.http.get("/v1/jobs", params=query).json()
        return [job["id"] for job in body["jobs"]], body["next"]

    study = {"study_instance_uid": instances[0].StudyInstanceUID}
    assert get_page(**study, limit=2) == (ids[:2], ids[1])
    assert get_page(**study, limit=2, cursor=ids[1]) == (ids[2:], None)
    assert get_page(**study, status="succeeded") == ([], None)
    assert get_page(search="STAGING", status="failed") == get_page(search="übersicht") == (ids, None)


def test_delete_job_erases_its_files(service, small_zip):
    job = service.analyse(small_zip)
    assert service.http.delete(job["links"]["self"]).status_code == 204
    assert_problem(service.http.get(job["links"]["result"]), 404, "job_not_found")
    wait_until(lambda: not (service.data_dir / "jobs" / job["id"]).exists())


def test_probes_and_metrics(service, phantom_job):
    assert service.http.get("/healthz").json()["status"] == "ok"
    assert service.http.get("/readyz").json()["workers"] == 1
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert (samples["mcif_workers",], samples["mcif_workers_cuda_fallback",]) == (1, 0)
    assert samples["mcif_stage_seconds_count", "measure"] == samples["mcif_jobs_ended_total", "succeeded"] >= 1


def test_rerun_inherits_name_and_references_original_job(service):
    job = service.submit(studies.build_zip([b"not DICOM"]), name="Müller.zip")
    assert job["name"] == "Müller.zip"
    path, idempotency_header = (
        f"{service.wait_for_job(job)['links']['self']}/rerun?use_pet=false",
        {"Idempotency-Key": job["id"]},
    )
    first, second = (service.http.post(path, headers=idempotency_header).json() for _ in range(2))
    assert (first["id"], first["rerun_of"], first["name"]) == (second["id"], job["id"], "Müller.zip")


def test_stale_review_is_rejected_and_repeated_review_is_idempotent(service, small_zip):
    job = service.analyse(small_zip)
    path, review = f"{job['links']['self']}/revisions", {"rejected": [], "based_on": 1, "comment": "Agreed."}
    for _ in range(2):
        revisions = service.http.post(path, json=review).json()["revisions"]
        assert [(revision["reviewer"], revision["comment"]) for revision in revisions] == [
            (None, None),
            ("operator", "Agreed."),
        ]
    assert_problem(service.http.post(path, json=review | {"comment": "From another tab."}), 409, "stale_revision")
    assert service.fetch(job, "result").json()["review"]["comment"] == "Agreed."
    assert service.fetch(job, "seg.dcm").headers["Content-Disposition"].endswith(f'{job["id"][-8:]}_r2_seg.dcm"')
    jobs = service.http.get("/v1/jobs", params={"reviewed": True, "status": "failed,succeeded"}).json()["jobs"]
    assert jobs[0]["id"] == job["id"]
