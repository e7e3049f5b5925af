"""Soak test of one service on loopback. Usage: python -m benchmarks.soak [MINUTES]

Each round sends one small study, rotating through POST, STOW-RS, C-STORE and WADO-RS, and opens long polls and stalled
connections. Results are delivered to a mock PACS and a mock webhook that hang on every third call. The exit status is
1 if a job is lost, is not delivered, or has another study's result.
"""

import fcntl
import itertools
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
from pydicom import Dataset
from pynetdicom import AE, evt

from tests import studies
from tests.pacs.fakes import TRUNCATED_PDU, open_association, serve_dicom_peer, serve_http_peer
from tests.processes import Service, find_free_port

ROUND_SECONDS = 30
TIMEOUT_SECONDS = 10  # the service's idle timeout: shorter than a round, so stalled connections do not accumulate
POLL_COUNT = 20
SETTLE_SECONDS = 300
PROTOCOLS = ("POST", "STOW-RS", "C-STORE", "WADO-RS")


class UnreliablePeers:
    """A PACS, a webhook and a source, each of which fails on every third call."""

    def __init__(self, stack: ExitStack) -> None:
        self.archive: dict[str, bytes] = {}
        self.stored: dict[str, set[str]] = defaultdict(set)  # modalities, by study
        self._calls: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        port = stack.enter_context(serve_dicom_peer((evt.EVT_C_STORE, self._handle_store)))
        (hook, _), (source, _) = (
            stack.enter_context(serve_http_peer(handler)) for handler in (self._handle_webhook, self._handle_retrieve)
        )
        self.settings = {
            "sources": {"archive": {"url": source}},
            "destinations": {
                "pacs": {"type": "c-store", "host": "127.0.0.1", "port": port, "ae_title": "PACS"},
                "ris": {"type": "webhook", "url": hook, "secret": "a secret for the soak"},
            },
            "default_deliver_to": "pacs,ris",
        }

    def _is_failing(self, peer: str) -> bool:
        return next(self._calls[peer]) % 3 == 0

    def _handle_store(self, event: evt.Event) -> int:
        if self._is_failing("pacs"):
            time.sleep(2 * TIMEOUT_SECONDS)
            return 0xA700
        self.stored[event.dataset.StudyInstanceUID].add(event.dataset.Modality)
        return 0

    def _handle_webhook(self, _: object) -> tuple[int, str, bytes]:
        time.sleep(2 * TIMEOUT_SECONDS * self._is_failing("ris"))
        return 200, "text/plain", b""

    def _handle_retrieve(self, request) -> tuple[int, str, bytes]:
        if self._is_failing("archive"):
            return 503, "text/plain", b""
        return 200, studies.RELATED_HEADERS["Content-Type"], self.archive[request.path.rpartition("/")[2]]


def send_study(service: Service, peers: UnreliablePeers, protocol: str, instances: list[Dataset]) -> str:
    """Send `instances` by `protocol`, and return the URL path of the resulting job."""
    uid, query = instances[0].StudyInstanceUID, {"deliver_to": "pacs,ris"}
    if protocol == "C-STORE":
        sender = AE("PACS")
        for sop_class in {instance.SOPClassUID for instance in instances}:
            sender.add_requested_context(sop_class, instances[0].file_meta.TransferSyntaxUID)
        association = sender.associate("127.0.0.1", get_dicom_port(service), ae_title="MCIF")
        assert [association.send_c_store(instance).Status for instance in instances] == [0] * len(instances)
        association.release()
        return service.find_jobs(instances)[0]["links"]["self"]
    if protocol == "POST":
        response = service.http.post(
            "/v1/jobs", content=studies.build_zip(instances), headers=studies.ZIP_HEADERS, params=query
        )
    elif protocol == "STOW-RS":
        response = service.http.post(
            "/dicomweb/studies", content=studies.build_multipart_related(instances), headers=studies.RELATED_HEADERS
        )
    else:
        peers.archive[uid] = studies.build_multipart_related(instances)
        response = service.http.post("/v1/jobs", params=query | {"source": "archive", "study_instance_uid": uid})
    return response.raise_for_status().headers["Location"]


def open_stalled_connections(service: Service, job: str) -> list[socket.socket]:
    """Open long polls and incomplete requests, close half of the polls, and return the sockets that remain open."""

    def open_connection(text: str) -> socket.socket:
        client_socket = socket.create_connection(("127.0.0.1", service.http.base_url.port))
        client_socket.sendall(text.encode())
        return client_socket

    headers = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {service.api_key}\r\n"
    polls = [open_connection(f"GET {job}?wait=600 {headers}\r\n") for _ in range(POLL_COUNT)]
    time.sleep(0.2)
    for poll in polls[::2]:
        poll.close()
    (sender := open_association(get_dicom_port(service))).sendall(TRUNCATED_PDU)
    return [
        *polls[1::2],
        sender,
        socket.create_connection(("127.0.0.1", get_dicom_port(service))),
        open_connection(f"GET /v1/jobs {headers}"),
        open_connection(f"POST /v1/jobs {headers}Content-Type: application/zip\r\nContent-Length: 9999\r\n\r\nPK"),
    ]


def move_to_high_descriptor(connection: socket.socket) -> socket.socket:
    """Duplicate `connection` to a file descriptor of at least 1,024, because pynetdicom can only use lower ones."""
    with connection:
        return socket.socket(fileno=fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, 1024))


def get_dicom_port(service: Service) -> int:
    return int(service.environment["MCIF_DICOM_PORT"])


def measure_resource_usage(service: Service) -> dict[str, tuple[float, int, int]]:
    """Return each process's resident memory in MB, file descriptor count and thread count."""
    processes = {name: service.get_child_process(name) for name in ("api", "worker", "redis")} | {
        "inference": service.find_inference_process()
    }
    return {
        name: (process.memory_info().rss / 1e6, process.num_fds(), process.num_threads())
        for name, process in processes.items()
    }


def find_job_problem(service: Service, peers: UnreliablePeers, path: str, uid: str) -> str | None:
    job = service.http.get(path).json()
    if job["status"] != "succeeded":
        return f"is {job['status']}"
    if service.fetch(job, "result").json()["study"]["study_instance_uid"] != uid or job["lesion_count"] != 1:
        return "has a wrong result"
    if [delivery["state"] for delivery in job["deliveries"]] != ["delivered"] * 2 or peers.stored[uid] != {"SEG", "SR"}:
        return "is not delivered"
    return None


def print_report(service: Service, samples: list[dict[str, tuple[float, int, int]]], seconds: float) -> None:
    print("Medians of each quarter of the run")
    for name, (column, unit) in itertools.product(samples[0], enumerate(("MB", "descriptors", "threads"))):
        quarters = np.array_split([item[name][column] for item in samples], 4)
        print(f"  {name:10}{unit:12}", *(f"{np.median(quarter):6.0f}" for quarter in quarters))
    processes = psutil.Process(service.process.pid).children(recursive=True)
    cpu_fraction = sum(sum(item.cpu_times()[:2]) for item in processes) / seconds
    restart_count = len(list(service.read_events("child_died")))
    print(f"The service used {cpu_fraction:.1%} of a core, and restarted {restart_count} processes")


def run_soak_test(minutes: float, directory: Path, stack: ExitStack) -> bool:
    peers, started = UnreliablePeers(stack), time.monotonic()
    timeouts = {"peer_timeout_seconds": TIMEOUT_SECONDS, "sender_timeout_seconds": TIMEOUT_SECONDS}
    settings = peers.settings | timeouts | {"deliver_partial_studies": True, "quiet_seconds": 5}
    service = stack.enter_context(Service(directory / "data", dicom_port=find_free_port(), **settings))
    jobs, samples, stalled_sockets = {}, [], []
    for number, protocol in zip(range(round(minutes * 60 / ROUND_SECONDS)), itertools.cycle(PROTOCOLS)):
        instances = studies.make_slab_study()
        jobs[path := send_study(service, peers, protocol, instances)] = instances[0].StudyInstanceUID
        stalled_sockets += [
            stack.enter_context(closing(move_to_high_descriptor(stalled_socket)))
            for stalled_socket in open_stalled_connections(service, path)
        ]
        service.http.get(path, params={"wait": ROUND_SECONDS / 2}).raise_for_status()
        time.sleep(max(started + (number + 1) * ROUND_SECONDS - time.monotonic(), 0))
        samples.append(measure_resource_usage(service))
        print(number + 1, protocol, service.http.get("/readyz").status_code, samples[-1], file=sys.stderr)
    problems, deadline = dict.fromkeys(jobs, "was not checked"), time.monotonic() + SETTLE_SECONDS
    while problems and time.monotonic() < deadline:
        time.sleep(2)
        problems = {
            path: problem for path in problems if (problem := find_job_problem(service, peers, path, jobs[path]))
        }
    print_report(service, samples, time.monotonic() - started)
    job_count = len(service.http.get("/v1/jobs", params={"limit": 1000}).json()["jobs"])
    print(f"{len(jobs)} studies created {job_count} jobs, with {len(stalled_sockets)} stalled connections")
    print(
        f"{len(problems)} were lost, wrong or undelivered", *(f"{path} {problem}" for path, problem in problems.items())
    )
    return not problems


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as resources:
        sys.exit(not run_soak_test(float(sys.argv[1]) if sys.argv[1:] else 60, Path(temporary_directory), resources))
