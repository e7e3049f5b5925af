import io
import json

import pydicom
import pytest

from service.api.route_rules import ROUTE_RULES
from tests.access.audit_queries import analyse_as_sender, make_patient_study, read_audit_events
from tests.processes import ROOT, run_cli, run_cli_checked

PUBLIC = {None, "sender", "viewer", "reader", "operator"}
ALL_ROLES = PUBLIC - {None}
WRITERS = ALL_ROLES - {"viewer"}
EXPECTED_ROLES = {
    "create_job": WRITERS,
    "list_jobs": ALL_ROLES,
    "get_job": ALL_ROLES,
    "delete_job": {"sender", "operator"},
    "rerun_job": WRITERS,
    "fetch_priors": WRITERS,
    "deliver_job": WRITERS,
    "create_measurement": WRITERS,
    "measure_again": WRITERS,
    "preview_outline": WRITERS,
    "preview_reference": WRITERS,
    "create_revision": WRITERS,
    "list_rejected_lesions": ALL_ROLES,
    "get_result": ALL_ROLES,
    "get_artifact": ALL_ROLES,
    "get_image": ALL_ROLES,
    "compare_jobs": ALL_ROLES,
    "get_comparison_picture": ALL_ROLES,
    "get_comparison_report": ALL_ROLES,
    "get_timeline": ALL_ROLES,
    "get_timeline_picture": ALL_ROLES,
    "get_timeline_report": ALL_ROLES,
    "get_table": ALL_ROLES,
    "store_instances": WRITERS,
    "store_study_instances": WRITERS,
    "list_audit_events": {"operator"},
    "get_caller": ALL_ROLES,
    "list_models": ALL_ROLES,
    "list_destinations": ALL_ROLES,
    "list_sources": ALL_ROLES,
    "get_model_table": ALL_ROLES,
    "get_phantom": ALL_ROLES,
    "get_metrics": ALL_ROLES,
    "start_login": PUBLIC,
    "finish_login": PUBLIC,
    "log_out": PUBLIC,
    "check_health": PUBLIC,
    "check_readiness": PUBLIC,
}


def test_every_route_enforces_its_rule_for_every_role(hospital):
    clients, allowed_roles = hospital.clients | {None: hospital.create_client(None)}, {}
    for path, operations in hospital.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            url = path.format(id="0" * 32, name="studies.csv", uid="1.2")
            statuses = {role: client.request(method, url).status_code for role, client in clients.items()}
            allowed = {role for role, status in statuses.items() if status != (403 if role else 401)}
            assert allowed == set(operation.get("x-roles", PUBLIC)), (path, statuses)
            assert max(statuses.values()) < 500, (path, statuses)
            allowed_roles[operation["operationId"]] = allowed
    assert allowed_roles == EXPECTED_ROLES
    assert allowed_roles.keys() == ROUTE_RULES.keys()


def test_sender_sees_only_its_own_jobs(hospital, small_zip):
    job = hospital.analyse(small_zip)
    for role, client in hospital.clients.items():
        visibility = [
            client.get(job["links"]["result"]).is_success,
            job["id"] in client.get("/v1/jobs").text,
            job["id"] in client.get("/v1/tables/studies.csv").text,
            client.get("/v1/tables/studies.csv", params={"job": job["id"]}).is_success,
        ]
        assert visibility == [role != "sender"] * 4, role


def test_only_a_reader_labels_a_focus(hospital):
    job = analyse_as_sender(hospital, make_patient_study("FOCUS"))
    (lesion,) = hospital.fetch(job, "result").json()["lesions"]
    url, rejection = f"{job['links']['self']}/revisions", {"rejected": [lesion["tracking_uid"]]}
    review = rejection | {"focus_labels": [{"suv_max_mm": lesion["suv_max_mm"], "physiological": "other"}]}
    assert hospital.clients["sender"].post(url, json=review).json()["code"] == "forbidden_role"
    hospital.clients["reader"].post(url, json=review).raise_for_status()
    hospital.clients["sender"].post(url, json=rejection | {"based_on": 2, "comment": "Edited"}).raise_for_status()
    result = hospital.fetch(job, "result").json()
    focus = result["other_uptake"][-1]
    assert (result["revision"], focus["physiological"], focus["labelled_by"]) == (3, "other", "reader")
    hospital.clients["operator"].delete(job["links"]["self"]).raise_for_status()  # other tests export all reviews


def test_only_a_person_verifies_a_report_or_labels_a_case(hospital, tmp_path):
    job = analyse_as_sender(hospital, make_patient_study("SIGNED"))
    (lesion,) = hospital.fetch(job, "result").json()["lesions"]
    export_command = ("dataset", "--url", hospital.url, "--api-key", hospital.keys["sender"], "--out", tmp_path / "set")

    def save_revision(role, based_on, rejected):
        review = {"based_on": based_on, "rejected": rejected}
        saved_job = hospital.clients[role].post(f"{job['links']['self']}/revisions", json=review).json()
        return saved_job, pydicom.dcmread(io.BytesIO(hospital.fetch(job, "sr.dcm").content))

    edited_job, report = save_revision("sender", 1, [])
    revision = edited_job["revisions"][-1]
    assert (edited_job["reviewed"], revision["reviewer"], revision["device"]) == (False, None, "the-sender")
    assert (report.VerificationFlag, "not reviewed" in report.SeriesDescription) == ("UNVERIFIED", True)
    assert "Person Observer" not in str(report)
    assert job["id"] in hospital.http.get("/v1/jobs", params={"reviewed": False}).text
    assert "nothing_reviewed" in run_cli(*export_command).stderr

    signed_job, report = save_revision("reader", 2, [])
    assert (signed_job["reviewed"], report.VerificationFlag) == (True, "VERIFIED")
    assert report.VerifyingObserverSequence[0].VerifyingObserverName.family_name == "the-reader"

    edited_job, report = save_revision("sender", 3, [lesion["tracking_uid"]])
    assert (edited_job["reviewed"], report.VerificationFlag) == (False, "UNVERIFIED")
    run_cli_checked(*export_command)
    assert len(json.loads((tmp_path / "set" / "dataset.json").read_text())["labels"]) == 2  # the signed lesion


def test_expired_key_is_rejected_and_audited(hospital):
    def add_key(name, days):
        key = run_cli_checked("keys", "add", name, "--expires-days", days, "--data-dir", hospital.data_dir)
        return hospital.create_client(key.strip())

    assert add_key("locum", 1).get("/v1/caller").json()["role"] == "sender"
    response = add_key("departed", 0).get("/v1/caller")
    assert (response.status_code, "has expired" in response.json()["detail"]) == (401, True)
    assert "departed (sender, expired 20" in run_cli_checked("keys", "list", "--data-dir", hospital.data_dir)
    (event,) = read_audit_events(hospital.data_dir, "--user", "departed")
    assert (event["event"], event["details"]["code"]) == ("request_rejected", "unauthorized")


@pytest.mark.parametrize("options", [("--role", "viewer", "--operator"), ("--role", "admin"), ("--expires-days", "-1")])
def test_invalid_key_options_create_no_key(options, tmp_path):
    assert run_cli("keys", "add", "ward", *options, "--data-dir", tmp_path).exit_code
    assert not (tmp_path / "keys.json").exists()


@pytest.mark.parametrize("release", [1, 2])
def test_stored_keys_keep_working_as_sender_and_operator(release, hospital):
    """keys-N.json has the key file that release 0.N wrote, and the keys that it printed."""
    stored = json.loads((ROOT / "tests" / "stored" / f"keys-{release}.json").read_bytes())
    keys_path = hospital.data_dir / "keys.json"
    current_keys = keys_path.read_bytes()
    keys_path.write_text(json.dumps(stored["file"]))
    try:
        for name in ("before-rewrite", "after-rewrite"):
            roles = {
                key_name: hospital.create_client(key).get("/v1/caller").json()["role"]
                for key_name, key in stored["keys"].items()
            }
            assert roles == {"ward": "sender", "admin": "operator"}
            run_cli_checked("keys", "add", name, "--data-dir", hospital.data_dir)
    finally:
        keys_path.write_bytes(current_keys)
