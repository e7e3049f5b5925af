"""The worker's side of the inference subprocess: sends it tasks, and reports its crashes and stalls as job events."""

import logging
import multiprocessing
import threading
import time
from ctypes import c_bool
from functools import partial

from model_core.errors.commands import StartFailedError
from model_core.errors.jobs import WorkerCrashedError, WorkerTimeoutError
from model_core.inference.process import InferenceProcess, RequestHandler
from workers.execution.task import Task
from workers.jobs.record import Failure
from workers.jobs.states.worker_events import AttemptFailed, LeaseRenewed, WorkerEvent
from workers.logs import log_event
from workers.settings import Settings

CRASH_ERROR = WorkerCrashedError(
    "The inference subprocess crashed on every attempt, usually because of a corrupt image or too little memory. "
    "Export the study again uncompressed, or give the worker more memory."
)
STALL_ERROR = WorkerTimeoutError("The analysis made no progress for MCIF_STALL_SECONDS, on every attempt.")
MIN_LOAD_TIMEOUT_SECONDS = 60


class TaskProcess:
    def __init__(self, settings: Settings, stop_event: threading.Event) -> None:
        """Start the subprocess and wait for the default model to load. Raise InterruptedError if stopped first."""
        # A shared-memory flag that asks the subprocess to leave its remaining artifacts for a later attempt.
        self.is_study_waiting = multiprocessing.get_context("spawn").RawValue(c_bool)
        setup = partial(_create_handler, settings, self.is_study_waiting)
        timeout_seconds = max(settings.stall_seconds, MIN_LOAD_TIMEOUT_SECONDS)
        try:
            self._process = InferenceProcess(setup, timeout_seconds, stop_event)
        except TimeoutError:
            detail = f"The model did not load within {timeout_seconds:g} seconds (MCIF_STALL_SECONDS)."
            raise StartFailedError(detail) from None
        except ChildProcessError:
            raise StartFailedError("The inference subprocess exited while loading the model.") from None
        self.provider, self.cuda_error = self._process.device_status
        if self.cuda_error:
            log_event("cuda_fallback", logging.WARNING, detail=self.cuda_error)
        self._stall_seconds = settings.stall_seconds
        self._lease, self._last_event_at = "", time.monotonic()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    def start_task(self, task: Task) -> None:
        self._lease, self._last_event_at = task.lease, time.monotonic()
        self.is_study_waiting.value = False
        self._process.send(task)

    def receive_event(self, timeout_seconds: float) -> WorkerEvent:
        """Return the subprocess's next event, AttemptFailed if it crashed or stalled, or LeaseRenewed on a timeout."""
        try:
            event = self._process.receive(timeout_seconds)
        except ChildProcessError:
            return AttemptFailed(self._lease, Failure.from_error(CRASH_ERROR))
        except TimeoutError:
            if time.monotonic() - self._last_event_at > self._stall_seconds:
                return AttemptFailed(self._lease, Failure.from_error(STALL_ERROR))
            return LeaseRenewed(self._lease)
        self._last_event_at = time.monotonic()
        return event

    def kill(self) -> None:
        self._process.kill()


def _create_handler(settings: Settings, is_study_waiting: c_bool) -> RequestHandler[Task, WorkerEvent]:
    # Imported here so that only the subprocess loads ONNX Runtime and the image libraries.
    from workers.execution.task_runner import create_handler

    return create_handler(settings, lambda: is_study_waiting.value)
