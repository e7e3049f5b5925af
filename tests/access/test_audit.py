import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from service.audit_search import AuditFilter
from tests import studies
from tests.access.audit_queries import analyse_as_sender, make_patient_study, read_audit_events
from tests.processes import run_cli, run_cli_checked
from workers.audit import AuditEvent, AuditTrail
from workers.jobs.clock import get_utc_now
from workers.settings import Settings

ROUTES_WITHOUT_PATIENT_DATA = {
    "get_caller",
    "list_models",
    "list_destinations",
    "list_sources",
    "get_model_table",
    "get_phantom",
    "get_metrics",
    "start_login",
    "finish_login",
    "log_out",
    "check_health",
    "check_readiness",
}
LIVER_MM = -55, -50, -120
PATH_NAMES = {"get_artifact": "sr.dcm", "get_image": "grid.json", "get_table": "lesions.csv"}


def build_request_options(job, instances):
    """Return the httpx options that make each operation succeed on `job`, by operationId."""
    point, archive = list(studies.RIGHT_NODULE.centre_mm), studies.build_zip(instances)
    seed = {"params": {"at": ",".join(map(str, point))}}
    stow = {"content": studies.build_multipart_related(instances[:1]), "headers": studies.RELATED_HEADERS}
    comparison = {"params": {"baseline": job["id"], "follow_up": job["id"]}}
    timeline = {"params": {"job": [job["id"]] * 2}}
    return {
        "create_job": {"content": archive, "headers": studies.ZIP_HEADERS},
        "create_measurement": seed | {"files": {"files": archive}},
        "rerun_job": {"params": {"ct_series_uid": "1.2"}},  # an unknown series, so that no analysis runs
        "measure_again": {"params": seed["params"] | {"ct_series_uid": "1.2"}},
        "preview_outline": {"json": {"at_mm": point}},
        "preview_reference": {"json": {"liver_mm": LIVER_MM}},
        "create_revision": {"json": {"based_on": 1, "rejected": []}},
        "fetch_priors": {"params": {"source": "pacs"}},
        "deliver_job": {"params": {"deliver_to": "pacs"}},
        "compare_jobs": comparison,
        "get_comparison_picture": comparison,
        "get_comparison_report": comparison,
        "get_timeline": timeline,
        "get_timeline_picture": timeline,
        "get_timeline_report": timeline,
        "store_instances": stow,
        "store_study_instances": stow,
        "list_audit_events": {"params": {"patient_id": instances[0].PatientID}},
    }


def test_every_route_with_patient_data_writes_event_found_by_patient(hospital):
    job = analyse_as_sender(hospital, studies.set_attributes(studies.make_chest_study(), PatientID="EVERY-ROUTE"))
    request_options, expected_events = build_request_options(job, instances := make_patient_study("EVERY-ROUTE")), {}
    operations = [
        (method, path, operation)
        for path, path_operations in hospital.http.get("/openapi.json").json()["paths"].items()
        for method, operation in path_operations.items()
        if operation["operationId"] not in ROUTES_WITHOUT_PATIENT_DATA
    ]
    for method, path, operation in sorted(operations, key=lambda entry: entry[0] == "delete"):
        name = operation["operationId"]
        key = run_cli_checked("keys", "add", name, "--operator", "--data-dir", hospital.data_dir).strip()
        url = path.format(id=job["id"], name=PATH_NAMES.get(name), uid=instances[0].StudyInstanceUID)
        response = hospital.create_client(key).request(method, url, **request_options.get(name, {}))
        expected_events[name] = operation["x-audit-event"] if response.is_success else response.json()["code"]
        if "Location" in response.headers:
            hospital.http.get(response.headers["Location"], params={"wait": 110})
    events = read_audit_events(hospital.data_dir, "--patient-id", "EVERY-ROUTE")
    actual_events = {event["user"]: event["event"] for event in events if event["user"] in expected_events}
    assert actual_events == expected_events
    assert {event["address"] for event in events if event["user"] in expected_events} == {"127.0.0.1"}


def test_trail_of_erased_job_is_found_by_patient_and_has_no_patient_data(hospital):
    job = analyse_as_sender(hospital, make_patient_study("MRN-77421"))
    viewer = hospital.clients["viewer"]
    for _ in range(3):
        viewer.get("/v1/jobs", params={"search": "MRN-77421"})
    viewer.get(job["links"]["seg.dcm"], headers={"X-Forwarded-For": "192.0.2.1"})  # from no trusted proxy
    viewer.get(f"{job['links']['self']}/artifacts/Zzyzx")
    viewer.delete(job["links"]["self"])
    hospital.clients["sender"].delete(job["links"]["self"])
    viewer.get(job["links"]["self"])
    viewer.get("/v1/jobs", params={"patient_id": "MRN-77421"})
    events = read_audit_events(hospital.data_dir, "--patient-id", "mrn-77421")
    assert [(event["user"], event["event"], event["details"]) for event in events if "the-" in event["user"]] == [
        ("the-sender", "job_created", {"origin": "upload"}),
        ("the-viewer", "jobs_searched", {}),
        ("the-viewer", "file_read", {"file": "seg.dcm", "revision": 1}),
        ("the-viewer", "request_rejected", {"route": "get_artifact", "code": "artifact_not_found"}),
        ("the-viewer", "request_rejected", {"route": "delete_job", "code": "forbidden_role"}),
        ("the-sender", "job_erased", {}),
        ("the-viewer", "request_rejected", {"route": "get_job", "code": "job_not_found"}),
        ("the-viewer", "jobs_searched", {}),
    ]
    assert {event.get("address") for event in events} == {"127.0.0.1", None}  # None for the worker
    assert read_audit_events(hospital.data_dir, "--patient-id", "MRN-7742") == []
    stored_text = "".join(path.read_text() for path in (hospital.data_dir / "audit").iterdir()).lower()
    assert not [text for text in ("mrn-77421", "zzyzx", job["study_instance_uid"]) if text in stored_text]

    first_page = hospital.http.get("/v1/audit", params={"job": job["id"], "limit": 2}).json()
    last_page = hospital.http.get("/v1/audit", params={"job": job["id"], "cursor": first_page["next"]}).json()
    assert [event["time"] for event in first_page["events"] + last_page["events"]] == [
        event["time"] for event in events[:-1]
    ]


def test_key_changes_are_recorded_without_running_service(tmp_path):
    key = run_cli_checked("keys", "add", "ward", "--role", "viewer", "--data-dir", tmp_path).strip()
    run_cli_checked("keys", "revoke", "ward", "--data-dir", tmp_path)
    events = read_audit_events(tmp_path)
    assert [(event["event"], event["details"], event["user"][:3]) for event in events] == [
        (name, {"key": "ward", "role": "viewer"}, "os:") for name in ("key_added", "key_revoked")
    ]
    assert key not in json.dumps(events)
    assert read_audit_events(tmp_path, "--since", events[1]["time"]) == events[1:]
    assert read_audit_events(tmp_path, "--since", "2000-01-01") == events


@pytest.mark.parametrize("options", [("--since", "yesterday"), ("--patient-id", " "), ("--data-dir", "missing")])
def test_invalid_search_is_rejected(options, tmp_path):
    run_cli_checked("keys", "add", "ward")
    assert "invalid_option" in run_cli("audit", *options).stderr


def test_only_operator_is_served_while_trail_is_unwritable(hospital):
    directory = hospital.data_dir / "audit"
    assert hospital.url
    backup = directory.rename(directory.with_name("audit-backup"))
    directory.touch()
    try:
        statuses = [
            client.get("/v1/tables/studies.csv").status_code
            for client in (hospital.clients["reader"], hospital.http, hospital.create_client("guess"))
        ]
    finally:
        directory.unlink()
        backup.rename(directory)
    assert statuses == [503, 200, 401]
    assert "operator" in [entry["audit_event"].get("user") for entry in hospital.read_events("audit_write_failed")]


def test_concurrent_events_survive_an_interrupted_write_and_expire_by_day():
    settings = Settings(audit_retention_days=30)
    trail = AuditTrail(settings)
    for age_days in (31, 30, 0):
        trail.record(AuditEvent(event=f"aged {age_days}", time=get_utc_now() - timedelta(days=age_days)))
    with max(settings.audit_path.glob("*.jsonl")).open("ab") as file:
        file.write(b'{"time":"20\0\0')
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(trail.record, [AuditEvent(event="large", details={"text": "x" * 50_000})] * 8))
    trail.delete_expired_files()
    names = [event.event for _, event in AuditFilter().find_events(trail)]
    assert names == ["aged 30", "aged 0", *["large"] * 8, "audit_expired"]
