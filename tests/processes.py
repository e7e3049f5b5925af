"""Run the service, the CLI and external programs from tests."""

import io
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest

from service import private_redis
from service.cli.main import main
from service.temporary import TemporaryService
from tests.generated_bundle import BUNDLE_NAME, write_test_bundle
from tests.studies import ZIP_HEADERS

ROOT = Path(__file__).parent.parent


class Service(TemporaryService):
    """A temporary service with an HTTP client and access to its child processes. It serves the generated bundle."""

    def __init__(self, data_dir, **settings):
        self.models_dir = write_test_bundle(data_dir.with_name(f"{data_dir.name}-models")).parent
        super().__init__(data_dir, **{"models_dir": self.models_dir, "default_model": BUNDLE_NAME} | settings)

    @cached_property
    def http(self):
        return self.create_client(self.api_key)

    def create_client(self, key, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        no_keepalive = httpx.Limits(max_keepalive_connections=0)  # an idle TLS connection would delay shutdown
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, limits=no_keepalive, **options
        )

    def submit(self, archive, **options):
        response = self.http.post("/v1/jobs", content=archive, headers=ZIP_HEADERS, params=options)
        assert response.status_code == 202, response.text
        return response.json()

    def wait_for_job(self, job):
        job = self.http.get(f"/v1/jobs/{job['id']}", params={"wait": 110}).json()
        assert job["finished_at"], job
        return job

    def analyse(self, archive, **options):
        job = self.wait_for_job(self.submit(archive, **options))
        assert job["status"] == "succeeded", job["error"]
        return job

    def get_job(self, job):
        return self.http.get(f"/v1/jobs/{job['id']}").json()

    def find_jobs(self, instances):
        return self.http.get("/v1/jobs", params={"study_instance_uid": instances[0].StudyInstanceUID}).json()["jobs"]

    def fetch(self, job, name, **query):
        return self.http.get(job["links"][name], params=query).raise_for_status()

    def get_child_process(self, name):
        """Return the supervisor's most recently started child called `name`: "api", "worker" or "redis"."""
        assert self.url  # waits until the service is ready
        pids = [event["pid"] for event in self.read_events("child_started") if event["child"] == name]
        return psutil.Process(pids[-1])

    @contextmanager
    def pause_worker(self):
        (worker := self.get_child_process("worker")).suspend()
        try:
            yield
        finally:
            worker.resume()

    def find_inference_process(self):
        children = self.get_child_process("worker").children()
        return next((process for process in children if "--multiprocessing-fork" in process.cmdline()), None)


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    """Run the `mcif` command in this process and capture its output."""
    stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["mcif", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as exit_request:
            exit_code = exit_request.code or 0
    return CliResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli_checked(*arguments):
    """Run the `mcif` command, assert that it exits with 0, and return its stdout."""
    cli_result = run_cli(*arguments)
    assert cli_result.exit_code == 0, cli_result.stderr
    return cli_result.stdout


def require_executable(name, search_path=None):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail it in CI."""
    if path := shutil.which(
        name, path=search_path or os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    ):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def run_command(*command, **options):
    completed = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=False, **options
    )
    assert completed.returncode == 0, completed.stdout[-4000:] + completed.stderr[-4000:]
    return completed.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy value. Connection errors and missing processes count as false."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, ConnectionError, psutil.NoSuchProcess):
            if value := condition():
                return value
        time.sleep(0.03)
    return pytest.fail(f"The condition was still false after {timeout_seconds} seconds.")


@contextmanager
def run_in_background(*command, **options):
    process = subprocess.Popen(
        list(map(str, command)), **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_shared_redis(directory, port):
    command = private_redis.build_command(directory, "redis.sock")
    with run_in_background(*command, "--port", port, "--bind", "127.0.0.1"):
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield f"redis://127.0.0.1:{port}"
