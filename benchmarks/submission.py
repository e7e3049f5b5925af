"""Time each submission protocol, from sending a study until its SEG is downloaded."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mcif
from benchmarks.inputs import ChunkedBody, create_client, read_peak_megabytes, time_call, wait_for_seg
from model_core.outputs.artifact_names import ARTIFACTS, SEG
from service.supervisor import MCIF_COMMAND
from service.temporary import TemporaryService
from tests import studies
from tests.processes import find_free_port

STORESCU, STORESCP = "/usr/bin/storescu", "/usr/bin/storescp"  # pynetdicom installs programs of these names on PATH
DCMTK_ENVIRONMENT = os.environ | {"TCP_NODELAY": "1"}
INTEGRATION_GUIDE = Path(__file__).parents[1] / "docs" / "integration.md"
QUIET_SECONDS = 1.0
COOLDOWN_SECONDS = 0.5
AFTER_UPLOAD, ALL_ARTIFACTS = "from the end of the upload", "until every artifact"


def create_benchmark_service(data_directory: Path, virtual_environment: Path | None = None) -> TemporaryService:
    """Return a service of this installation, or of the one in `virtual_environment`."""
    service = TemporaryService(data_directory, dicom_port=find_free_port(), quiet_seconds=QUIET_SECONDS)
    if virtual_environment:
        service.command = [str(virtual_environment / "bin" / "mcif")]
        service.environment.pop("PYTHONPATH", None)
    return service


def time_command(*arguments: object) -> float:
    """Return the wall-clock seconds of one mcif command, including start-up."""
    return time_process([*MCIF_COMMAND, *map(str, arguments)])


def time_process(command: list, **options: object) -> float:
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True, **options))


def time_storescu(directory: Path, port: int | str) -> float:
    command = [STORESCU, "--call", "MCIF", "--scan-directories", "127.0.0.1", str(port), directory]
    return time_process(command, env=DCMTK_ENVIRONMENT)


def time_discarded_c_store(directory: Path) -> float:
    """Time storescu alone, by sending to a storescp that stores nothing. No receiver can be faster."""
    command = [STORESCP, "--ignore", "--max-pdu", "131072", str(port := find_free_port())]
    with subprocess.Popen(command, env=DCMTK_ENVIRONMENT) as receiver:
        try:
            time.sleep(COOLDOWN_SECONDS)
            return time_storescu(directory, port)
        finally:
            receiver.terminate()


class SubmissionTimer:
    """Each `time_*` method returns seconds that exclude QUIET_SECONDS, once the worker is idle and the job erased."""

    def __init__(self, service: TemporaryService) -> None:
        self.service, self.http, self.job = service, create_client(service), {}

    def time_curl(self, zip_path: Path) -> dict[str, float]:
        """POST a zip as docs/integration.md does. Return the total seconds under "", and those of each stage.

        The upload ends with the response 202, when the study is on disk.
        """
        command = ["curl", "-fsS", "-H", f"Authorization: Bearer {self.service.api_key}", "-F", f"files=@{zip_path}"]
        started = time.perf_counter()
        upload_seconds = time_process([*command, f"{self.service.url}/v1/jobs"])
        seconds = self._wait_for_seg() - started
        timings = self.http.get(self.job["links"]["result"]).json()["timings_ms"]
        stages = {"": seconds, "upload": upload_seconds, AFTER_UPLOAD: seconds - upload_seconds}
        stages |= {name: milliseconds / 1000 for name, milliseconds in timings.items()}
        return stages | {ALL_ARTIFACTS: self._finish_job() - started}

    def time_python_example(self, zip_path: Path) -> float:
        """Run the first Python example of docs/integration.md in a new interpreter."""
        example = re.findall(r"```python\n(.*?)```", INTEGRATION_GUIDE.read_text(), re.DOTALL)[0]
        environment = os.environ | {"URL": self.service.url, "KEY": self.service.api_key}
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "study.zip").symlink_to(zip_path)
            return self._finish_timing(time_process([sys.executable, "-c", example], cwd=directory, env=environment))

    def time_client(self, study: Path) -> float:
        client = mcif.Client(self.service.url, self.service.api_key)
        return self._finish_timing(time_call(lambda: client.analyse(study).fetch(SEG)))

    def time_submit(self, study: Path) -> float:
        """Time `mcif submit`, which includes its start-up and the download of every artifact."""
        with tempfile.TemporaryDirectory() as directory:
            options = "--url", self.service.url, f"--api-key={self.service.api_key}", "--out", directory
            return self._finish_timing(time_command("submit", study, *options))

    def time_zip_post(self, zip_bytes: bytes) -> float:
        return self.time_post(content=ChunkedBody(zip_bytes), headers=studies.ZIP_HEADERS)

    def time_post(self, path: str = "/v1/jobs", **request: object) -> float:
        started = time.perf_counter()
        self.http.post(path, **request).raise_for_status()
        return self._finish_timing(self._wait_for_seg() - started)

    def time_stow(self, body: bytes) -> float:
        request = {"content": ChunkedBody(body), "headers": studies.RELATED_HEADERS}
        return self.time_post("/dicomweb/studies", **request) - QUIET_SECONDS

    def time_c_store(self, directory: Path) -> float:
        started = time.perf_counter()
        time_storescu(directory, self.service.environment["MCIF_DICOM_PORT"])
        return self._finish_timing(self._wait_for_seg() - started - QUIET_SECONDS)

    def read_worker_peak_megabytes(self) -> float:
        """Return the peak resident memory of the worker and its child processes so far."""
        return read_peak_megabytes(
            next(event["pid"] for event in self.service.read_events("child_started") if event["child"] == "worker")
        )

    def _wait_for_seg(self) -> float:
        """Download the SEG of the newest job, and return the `perf_counter` time at which that ended."""
        self.job = wait_for_seg(self.http, self.http.get("/v1/jobs").json()["jobs"][0]["links"]["self"])
        return time.perf_counter()

    def _finish_job(self) -> float:
        """Download the job's artifacts, and return the `perf_counter` time at which that ended. Then erase the job."""
        for name in ARTIFACTS.keys() & self.job["links"].keys():
            self.http.get(self.job["links"][name]).raise_for_status()
        finished = time.perf_counter()
        time.sleep(COOLDOWN_SECONDS)
        self.http.delete(self.job["links"]["self"]).raise_for_status()
        os.sync()
        return finished

    def _finish_timing(self, seconds: float) -> float:
        self._wait_for_seg()
        self._finish_job()
        return seconds
