import os
import re
import socket
import ssl
import sys

import pytest
import trustme

from service import local_users
from tests import studies
from tests.processes import Service, require_executable, run_cli, run_cli_checked, run_command
from tests.studies import RELATED_HEADERS, ZIP_HEADERS


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_cross_origin_request_is_forbidden_without_api_key(headers, service, small_zip):
    assert service.http.get("/v1/jobs", headers=headers).status_code == 403
    assert (
        service.http.post("/v1/jobs", content=small_zip, headers=headers | ZIP_HEADERS).json()["code"]
        == "forbidden_origin"
    )


@pytest.mark.parametrize(
    "query_uid", [local_users._query_netlink, local_users._read_proc_net_tcp, local_users._query_lsof]
)
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_socket_owner_is_reported_only_while_open(query_uid, family):
    """The kernel reports a closed socket as root's, which would authorize any client that disconnects at once."""
    require_executable("lsof")
    with socket.create_server(("127.0.0.1" if family == socket.AF_INET else "::1", 0), family=family) as server:
        with socket.create_connection(server.getsockname()[:2]) as client:
            addresses = client.getsockname()[:2], server.getsockname()[:2]
            assert query_uid(*addresses) == os.geteuid()
        with server.accept()[0]:
            assert query_uid(*addresses) is None


def test_non_loopback_host_requires_api_key():
    cli_result = run_cli("serve", "--host", "0.0.0.0")
    assert (cli_result.exit_code, "api_key_required" in cli_result.stderr) == (1, True)


def test_each_key_sees_only_its_own_jobs_over_tls(tmp_path, small_zip):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    authority.configure_trust(tls_context := ssl.create_default_context())
    data_dir_option = ("--data-dir", tmp_path / "data")
    keys = [
        run_cli_checked("keys", "add", *name, *data_dir_option).strip()
        for name in (["ward"], ["lab"], ["admin", "--operator"])
    ]
    with Service(tmp_path / "data", api_key=None, tls_cert_file=tmp_path / "tls.pem", workers=0) as service:
        clinic, lab, admin, unknown_client = (
            service.create_client(key, verify=tls_context) for key in (*keys, "guess")
        )
        job = clinic.post("/v1/jobs", content=small_zip, headers=ZIP_HEADERS).json()["links"]["self"]
        assert [len(client.get("/v1/jobs").json()["jobs"]) for client in (clinic, lab, admin)] == [1, 0, 1]
        assert [client.get(job).status_code for client in (clinic, lab, admin, unknown_client)] == [200, 404, 200, 401]
        for path, operations in unknown_client.get("/openapi.json").json()["paths"].items():
            for method in operations.keys() if not path.startswith(("/healthz", "/readyz", "/auth/")) else ():
                url = path.replace("/v1/jobs/{id}", job).format(name="seg.dcm", uid="1.2")
                assert unknown_client.request(method, url).status_code == 401, path
                assert "{id}" not in path or lab.request(method, url).json()["code"] == "job_not_found", path
        for name in ("ward", "lab", "admin"):
            run_cli_checked("keys", "revoke", name, *data_dir_option)
        assert [clinic.get(job).status_code, service.create_client(None, verify=tls_context).get(job).status_code] == [
            401,
            401,
        ]
        assert all(path.stat().st_mode & 0o077 == 0 for path in (service.data_dir, *service.data_dir.glob("jobs/**/*")))
    assert not any(key.encode() in path.read_bytes() for key in keys for path in tmp_path.rglob("*") if path.is_file())


def test_logs_and_metrics_record_access_without_patient_identifiers(service):
    identifiers = {
        "PatientName": "Zzyzx^Quill",
        "PatientID": "MRN-77421",
        "SeriesDescription": "Zzyzx scan",
        "AccessionNumber": "ACC-5150",
    }
    instances = studies.set_attributes(studies.make_slab_study(), **identifiers)
    job = service.analyse(studies.build_zip({f"Zzyzx/{number}": instance for number, instance in enumerate(instances)}))
    service.fetch(job, "sr.dcm")
    service.wait_for_job(service.submit(studies.build_zip({"Zzyzx.dcm": studies.encode_instance(instances[0])[:400]})))
    service.http.post(
        f"/dicomweb/studies/{instances[0].StudyInstanceUID}",
        content=studies.build_multipart_related([*instances, b"Zzyzx"]),
        headers=RELATED_HEADERS,
    )
    service.http.get("/v1/jobs", params={"search": "MRN-77421"})
    service.http.delete(job["links"]["self"])
    output = service.log_path.read_text() + service.http.get("/metrics").text
    assert not [
        identifier
        for identifier in ("Zzyzx", "MRN-77421", "ACC-5150", instances[0].StudyInstanceUID)
        if identifier in output
    ]
    for name in ("job_created", "file_read", "job_erased"):
        assert [event["key"] for event in service.read_events(name) if event["job"] == job["id"]] == ["operator"]


def test_demo_connects_only_to_its_own_service(tmp_path):
    strace_options = ("-f", "--seccomp-bpf", "-e", "trace=connect,sendmmsg", "-o", tmp_path / "calls")
    output = run_command(
        require_executable("strace"), *strace_options, sys.executable, "-m", "service", "demo", "--out", tmp_path
    )
    assert "2 lesions found" in output
    (socket_address,) = set(re.findall(r"sa_family=AF_INET6?,[^}]*", (tmp_path / "calls").read_text()))
    assert '"127.0.0.1"' in socket_address
