"""Executors that analyse one study of a batch, in a local subprocess or on a remote service."""

import math
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from mcif.batch.studies import StudyFiles
from mcif.client import Client, RemoteAnalysis
from mcif.models import load_model, read_manifest
from model_core.errors import McifError
from model_core.errors.cohorts import StudyCrashedError
from model_core.errors.commands import InvalidOptionError, UnknownModelError
from model_core.errors.jobs import JobNotFoundError
from model_core.inference.fingerprint import compute_model_fingerprint
from model_core.inference.process import InferenceProcess, RequestHandler
from model_core.inference.settings import ENV_PREFIX, InferenceSettings
from model_core.options import Options
from model_core.system.cores import count_usable_cores

STUDY_TIMEOUT_SECONDS = 1800
DEFAULT_CONCURRENCY = 2  # reading and writing are single-threaded, so they overlap another study's inference


class _StudyRequest(NamedTuple):
    files: StudyFiles
    options: Options
    output_directory: Path


class LocalExecutor:
    """Runs one inference subprocess per calling thread. A subprocess that crashes is replaced for the next study."""

    def __init__(self, model: str | None, concurrency: int | None) -> None:
        manifest = read_manifest(model)
        self.concurrency = concurrency or min(count_usable_cores(), DEFAULT_CONCURRENCY)
        self.model_fingerprint = compute_model_fingerprint(manifest)
        total_threads = InferenceSettings.from_environment().threads or count_usable_cores()
        self._threads_per_process = math.ceil(total_threads / self.concurrency)
        self._processes: dict[int, InferenceProcess[_StudyRequest, McifError | None]] = {}  # by thread ID
        self._stop_event = threading.Event()

    def analyse(
        self, files: StudyFiles, options: Options, output_directory: Path, scratch_directory: Path
    ) -> str | None:
        """Analyse `files` and write the artifacts to `output_directory`. Return None, as there is no job ID."""
        if self._stop_event.is_set():
            raise CancelledError
        thread_id = threading.get_ident()
        try:
            if thread_id not in self._processes:
                setup = partial(_create_handler, options.model, self._threads_per_process, scratch_directory)
                self._processes[thread_id] = InferenceProcess(setup, STUDY_TIMEOUT_SECONDS, self._stop_event)
            self._processes[thread_id].send(_StudyRequest(files, options, output_directory))
            study_error = self._processes[thread_id].receive(STUDY_TIMEOUT_SECONDS, self._stop_event)
        except (ChildProcessError, InterruptedError, TimeoutError) as error:
            if process := self._processes.pop(thread_id, None):
                process.kill()
            if self._stop_event.is_set():
                raise CancelledError from error
            raise StudyCrashedError("The analysis crashed, timed out or ran out of memory.") from error
        finally:
            # `stop` may have run before this thread's subprocess was registered.
            if self._stop_event.is_set() and (process := self._processes.pop(thread_id, None)):
                process.kill()
        if study_error:
            raise study_error
        return None

    def find_analysis(self, job_id: str) -> RemoteAnalysis | None:
        """Return None, as a local run follows no job."""
        return None

    def stop(self) -> None:
        """Kill the subprocesses. Running and later calls of `analyse` raise CancelledError."""
        self._stop_event.set()
        for process in list(self._processes.values()):
            process.kill()


class RemoteExecutor:
    """Submits studies to a service. By default `concurrency` is its worker count + 1, so uploads overlap analyses."""

    def __init__(self, client: Client, model: str | None, concurrency: int | None) -> None:
        models = client.request("GET", "/v1/models").json()["models"]
        matches = [entry for entry in models if (entry["name"] == model if model else entry["is_default"])]
        if not matches:
            names = ", ".join(entry["name"] for entry in models)
            raise UnknownModelError(f"The service has no model {model!r}. Choose from {names}.")
        self.concurrency = concurrency or client.request("GET", "/readyz").json()["workers"] + 1
        self.model_fingerprint = str([matches[0].get(name) for name in ("name", "version", "fingerprint")])
        self._client, self._is_stopped = client, False

    def analyse(
        self, files: StudyFiles, options: Options, output_directory: Path, scratch_directory: Path
    ) -> str | None:
        """Upload `files`, download the artifacts to `output_directory`, and return the job ID."""
        if files.ct:
            raise InvalidOptionError("A service accepts only DICOM. Run the batch without --url to analyse NIfTI.")
        analysis = self._client.analyse(files.dicom, progress=self._raise_if_stopped, **options.model_dump())
        analysis.save(output_directory)
        return str(analysis.job["id"])

    def find_analysis(self, job_id: str) -> RemoteAnalysis | None:
        """Return the job's latest revision, or None if the service no longer has the job."""
        try:
            return self._client.analysis(job_id)
        except JobNotFoundError:
            return None

    def stop(self) -> None:
        self._is_stopped = True

    def _raise_if_stopped(self, stage: str, fraction: float) -> None:
        if self._is_stopped:
            raise CancelledError


type StudyExecutor = LocalExecutor | RemoteExecutor


def _create_handler(
    model: str | None, thread_count: int, scratch_directory: Path
) -> RequestHandler[_StudyRequest, McifError | None]:
    """Set up the inference subprocess. This runs in the subprocess."""
    os.environ[f"{ENV_PREFIX}THREADS"] = str(thread_count)
    tempfile.tempdir = str(scratch_directory)  # if this batch is killed, the next run empties it
    for module in ("mcif.analysis", "model_core.outputs.artifacts"):
        import_module(module)  # before the subprocess freezes the garbage collector
    return RequestHandler(load_model(model).device_status, _analyse_study)


def _analyse_study(request: _StudyRequest, send: Callable[[McifError | None], None]) -> None:
    """Analyse and save one study, then send None or the error."""
    from mcif.analysis import analyse

    files, options, output_directory = request
    try:
        analyse(files.dicom, ct=files.ct, pet=files.pet, **options.model_dump()).save(output_directory)
    except McifError as error:
        send(error)
    except Exception as error:
        send(StudyCrashedError(f"The analysis failed with an unexpected {type(error).__name__}."))
    else:
        send(None)
