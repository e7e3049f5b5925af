"""Timeouts and limits that keep a client from holding connections, upload slots or memory indefinitely."""

import os
import resource
import socket
import struct
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid
from pynetdicom import AE

from tests import studies
from tests.pacs.fakes import TRUNCATED_PDU, open_association, read_until_closed
from tests.processes import Service, find_free_port, require_executable, run_cli_checked, run_command, wait_until
from workers.jobs.connection import connect_redis

MB = 10**6
UPLOAD_HEAD = "POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/zip\r\nContent-Length: {}\r\n"


def create_api_service(tmp_path_factory, **settings):
    data_directory = tmp_path_factory.mktemp("senders") / "data"
    return Service(data_directory, api_key=None, workers=0, dicom_port=find_free_port(), **settings)


@pytest.fixture(scope="module")
def short_timeout_api(tmp_path_factory):
    with create_api_service(tmp_path_factory, sender_timeout_seconds=1) as service:
        assert service.url
        yield service


@pytest.fixture(scope="module")
def api_service(tmp_path_factory):
    """An API started with the common soft limit of 1,024 open files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
    with create_api_service(tmp_path_factory, max_queued_jobs=10, max_upload_bytes=20 * MB) as service:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))
        assert service.url
        yield service


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def queued_job_path(api_service, small_zip):
    path = api_service.submit(small_zip)["links"]["self"]
    yield path
    api_service.http.delete(path)


def get_dicom_port(service):
    return int(service.environment["MCIF_DICOM_PORT"])


def send_raw_request(service, text, body=b""):
    connection = socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=60)
    connection.sendall(text.encode() + body)
    return connection


def start_long_poll(service, job_path):
    return send_raw_request(
        service, f"GET {job_path}?wait=600 HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    )


def filter_readable(connections):
    def is_readable(connection):
        connection.setblocking(False)
        try:
            return bool(connection.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return False
        finally:
            connection.settimeout(60)

    return list(filter(is_readable, connections))


def send_c_store(service, instance, syntaxes=None):
    """Return the C-STORE status and the negotiated transfer syntax. With `syntaxes`, only negotiate."""
    sender = AE("PACS")
    sender.add_requested_context(instance.SOPClassUID, syntaxes or instance.file_meta.TransferSyntaxUID)
    association = sender.associate("127.0.0.1", get_dicom_port(service), ae_title="MCIF")
    negotiated_syntax = association.accepted_contexts[0].transfer_syntax[0]
    get_status = association.send_c_store(instance).get("Status") if syntaxes is None else None
    association.release()
    return get_status, negotiated_syntax


def get_readiness_code(service):
    return service.http.get("/readyz").json()["code"]


def test_readiness_reports_saturated_dicom_listener(api_service, stack):
    for _ in range(32):
        stack.enter_context(open_association(get_dicom_port(api_service))).sendall(TRUNCATED_PDU)
    assert get_readiness_code(api_service) == "listener_unavailable"
    with pytest.raises(ConnectionRefusedError):
        open_association(get_dicom_port(api_service))
    stack.close()
    wait_until(lambda: get_readiness_code(api_service) == "no_worker")


def test_idle_clients_are_disconnected(short_timeout_api):
    senders = [socket.create_connection(("127.0.0.1", get_dicom_port(short_timeout_api)), timeout=20)]
    for partial_pdu in (b"", TRUNCATED_PDU[:3], TRUNCATED_PDU):
        senders.append(wait_until(lambda: open_association(get_dicom_port(short_timeout_api))))
        senders[-1].settimeout(20)
        senders[-1].sendall(partial_pdu)
    senders += [send_raw_request(short_timeout_api, text) for text in ("", "GET /healthz HTTP/1.1\r\nHo")]
    review = "POST /v1/jobs/1/revisions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
    bodies = [send_raw_request(short_timeout_api, text) for text in (UPLOAD_HEAD.format(99) + "\r\nPK", review)]
    for sender in senders:
        read_until_closed(sender)  # raises TimeoutError if the service keeps the connection open
    assert [b"upload_stalled" in read_until_closed(connection) for connection in bodies] == [True, True]


def test_clients_below_minimum_rate_are_disconnected(short_timeout_api):
    (dicom := wait_until(lambda: open_association(get_dicom_port(short_timeout_api)))).sendall(
        struct.pack(">BxL", 4, 10**6)
    )
    open_senders = {
        dicom,
        send_raw_request(short_timeout_api, "GET / HTTP/1.1\r\nX: "),
        send_raw_request(short_timeout_api, UPLOAD_HEAD.format(10**6) + "\r\n"),
    }

    def send_one_byte():
        for sender in list(open_senders):
            try:
                sender.send(b"x")
            except ConnectionError:
                open_senders.remove(sender)
                sender.close()
        return not open_senders

    wait_until(send_one_byte, timeout_seconds=25)


def test_client_that_stops_reading_is_disconnected(short_timeout_api):
    request = "GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with send_raw_request(short_timeout_api, request * 20) as reader:
        assert b" 200 " in reader.recv(100)
        port, api = reader.getsockname()[1], short_timeout_api.get_child_process("api")
        wait_until(lambda: all(connection.raddr[1:] != (port,) for connection in api.net_connections("tcp")))


def test_oversized_pdu_or_header_closes_connection(api_service):
    (dicom := open_association(get_dicom_port(api_service))).sendall(struct.pack(">BxL", 4, 2**31))
    for connection in (dicom, send_raw_request(api_service, "GET / HTTP/1.1\r\nX: ")):
        with connection, pytest.raises(ConnectionError):
            connection.sendall(b"x" * 50 * MB)


def test_long_polls_do_not_block_listeners_and_end_on_disconnect(api_service, queued_job_path, stack):
    polls = [stack.enter_context(start_long_poll(api_service, queued_job_path)) for _ in range(1040)]
    wait_until(lambda: len(filter_readable(polls)) == 40)  # the oldest polls are evicted
    assert b'"status":"queued"' in read_until_closed(filter_readable(polls)[0])
    assert api_service.http.get("/healthz").is_success
    instance = studies.make_slab_study()[0]
    assert send_c_store(api_service, instance)[0] == 0
    api_service.http.delete(api_service.find_jobs([instance])[0]["links"]["self"])

    def count_redis_reads():
        return redis.info("commandstats")["cmdstat_get"]["calls"]

    def count_redis_reads_during(seconds):
        before = count_redis_reads()
        time.sleep(seconds)
        return count_redis_reads() - before

    redis = stack.enter_context(connect_redis(f"unix://{api_service.data_dir / 'redis.sock'}"))
    assert count_redis_reads_during(1.2) < 100
    for connection in polls:
        connection.close()
    wait_until(lambda: api_service.get_child_process("api").num_fds() < 200)
    wait_until(lambda: count_redis_reads_during(0.3) == 0)
    before = count_redis_reads()
    api_service.http.delete(queued_job_path)  # any remaining poll would read the job again
    assert count_redis_reads_during(0.2) == 0
    assert count_redis_reads() - before < 100


def test_in_flight_uploads_count_against_queue_limit(api_service, small_zip, stack):
    head = UPLOAD_HEAD.format(len(small_zip)) + "Connection: close\r\n\r\n"
    uploads = [stack.enter_context(send_raw_request(api_service, head, small_zip[:1000])) for _ in range(200)]
    wait_until(lambda: len(filter_readable(uploads)) >= 190)
    rejected = filter_readable(uploads)
    assert {connection.recv(12) for connection in rejected} == {b"HTTP/1.1 429"}
    for upload in set(uploads) - set(rejected):
        upload.sendall(small_zip[1000:])
        assert read_until_closed(upload).startswith(b"HTTP/1.1 202")
    jobs = api_service.http.get("/v1/jobs", params={"status": "queued"}).json()["jobs"]
    for job in jobs:
        api_service.http.delete(job["links"]["self"])
    assert len(jobs) == 10


def test_concurrent_uploads_are_limited_in_count_and_memory(api_service, stack):
    head = UPLOAD_HEAD.format(2 * MB).replace("/v1/jobs", "/dicomweb/studies")
    head = head.replace("application/zip", "multipart/related; boundary=b") + "\r\n--b\r\n\r\n"
    api = api_service.get_child_process("api")
    before = api.memory_info().rss
    uploads = [stack.enter_context(send_raw_request(api_service, head, bytes(MB))) for _ in range(130)]
    wait_until(lambda: len(filter_readable(uploads)) == 2)
    assert b"too_many_uploads" in filter_readable(uploads)[0].recv(2**16)
    assert api.memory_info().rss - before < 70 * MB
    stack.close()
    wait_until(lambda: not list(api_service.data_dir.glob("scratch/*/*/body")))


def make_blank_instance(side_pixels, syntax):
    instance = studies.make_slab_study()[0]
    studies.set_pixels(instance, np.zeros((side_pixels, side_pixels), np.int16))
    instance.file_meta.TransferSyntaxUID = syntax
    return instance


def test_oversized_instance_is_discarded(api_service):
    assert send_c_store(api_service, make_blank_instance(4000, uid.ExplicitVRLittleEndian))[0] == 0xA700
    wait_until(lambda: not list(api_service.data_dir.glob("scratch/*/tmp*.dcm")))


def test_size_limit_applies_to_inflated_size_in_bounded_memory(api_service):
    def post_stow(*instances):
        return api_service.http.post(
            "/dicomweb/studies", content=studies.build_multipart_related(instances), headers=studies.RELATED_HEADERS
        )

    def read_peak_rss_bytes():
        return 1000 * int((api / "status").read_text().partition("VmHWM:")[2].split()[0])

    deflated, api = uid.DeflatedExplicitVRLittleEndian, Path(f"/proc/{api_service.get_child_process('api').pid}")
    oversized, within_limit = (
        make_blank_instance(8000, deflated),
        studies.encode_instance(make_blank_instance(2500, deflated)),
    )  # 128 MB and 12.5 MB
    (api / "clear_refs").write_text("5")  # resets the peak RSS
    before = read_peak_rss_bytes()
    assert (post_stow(oversized).status_code, send_c_store(api_service, oversized)[0]) == (413, 0xA700)
    assert post_stow(within_limit, within_limit).status_code == 413
    assert api_service.http.delete(post_stow(within_limit).headers["Location"]).status_code == 204
    assert read_peak_rss_bytes() - before < 50 * MB


def test_lossless_syntax_is_preferred_to_earlier_lossy_one(api_service):
    proposed = [uid.JPEGExtended12Bit, uid.ExplicitVRLittleEndian]
    assert send_c_store(api_service, studies.make_slab_study()[0], proposed)[1] == uid.ExplicitVRLittleEndian


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_keyless_service_rejects_other_local_users(api_service, queued_job_path):
    def run_as_other_user(*command):
        return subprocess.run(command, user="nobody", cwd="/", capture_output=True, text=True, check=False)

    def get_status(path, *options):
        curl = require_executable("curl", "/usr/bin"), "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"
        return int(run_as_other_user(*curl, *options, api_service.url + path).stdout)

    assert [
        get_status(path)
        for path in ("/v1/jobs", queued_job_path, f"{queued_job_path}/result", f"{queued_job_path}/images/ct.nii.gz")
    ] == [403] * 4
    assert [get_status(path, "-d", "") for path in ("/v1/jobs", "/dicomweb/studies", f"{queued_job_path}/rerun")] == [
        403
    ] * 3
    assert get_status(queued_job_path, "-X", "DELETE") == 403
    with socket.create_connection(("127.0.0.1", api_service.http.base_url.port)) as owner_connection:
        assert (
            get_status(queued_job_path, "-H", f"X-Forwarded-For: 127.0.0.1:{owner_connection.getsockname()[1]}") == 403
        )
    assert [get_status(path) for path in ("/healthz", "/metrics", "/")] == [200] * 3
    echo_command = (
        require_executable("echoscu", "/usr/bin"),
        "-aec",
        "MCIF",
        "127.0.0.1",
        str(get_dicom_port(api_service)),
    )
    assert run_as_other_user(*echo_command).returncode != 0
    assert list(api_service.read_events("dicom_user_refused"))
    run_command(*echo_command)
    assert api_service.http.get(queued_job_path).json()["status"] == "queued"
    key = run_cli_checked("keys", "add", "other", "--operator", "--data-dir", api_service.data_dir).strip()
    try:
        assert get_status(queued_job_path, "-H", f"Authorization: Bearer {key}") == 200
        assert run_as_other_user(*echo_command).returncode != 0
    finally:
        (api_service.data_dir / "keys.json").unlink()
