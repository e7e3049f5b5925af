"""The worker: consumes the queue, and renews a job's lease and updates its record while the subprocess runs it."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from model_core.errors.jobs import AnalysisError
from workers.backend import Backend
from workers.execution.maintenance import start_periodic_task, start_periodic_tasks
from workers.execution.task import Task
from workers.execution.task_process import TaskProcess
from workers.jobs import counters, erasure
from workers.jobs.connection import JobsUnavailableError
from workers.jobs.job_queue import QueueConsumer
from workers.jobs.record import Failure, Job
from workers.jobs.states.event import JobEvent
from workers.jobs.states.worker_events import AttemptFailed, Claimed, FailureEvent, WorkerEvent
from workers.logs import log_event
from workers.storage.ownership import StoreOwnership

POLL_INTERVAL_SECONDS = 0.5  # bounds the delay before a cancellation is detected
REDIS_RETRY_SECONDS = 0.5
INTERNAL_ERROR = AnalysisError(
    "The worker had an internal error on every attempt. Search its log for the job ID to find the traceback."
)


class Worker:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.settings = backend, backend.settings
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.stop_event = threading.Event()
        self.task_process: TaskProcess | None = None  # None while the model loads
        assert self.settings.redis_url is not None
        self._consumer = QueueConsumer(self.settings.redis_url.get_secret_value(), self.process_job)

    def run_until_stopped(self) -> None:
        """Process jobs until SIGINT or SIGTERM. The current job is completed first."""
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._stop)
        ownership = StoreOwnership(self.backend.jobs.redis, self.backend.store)
        with suppress(JobsUnavailableError, OSError):  # the claim is repeated before each scan for orphaned files
            ownership.claim(self.backend.scratch.path)
        start_periodic_tasks(self.backend, ownership, self.stop_event)
        heartbeat_thread = start_periodic_task(self._send_heartbeat, counters.HEARTBEAT_SECONDS, self.stop_event)
        try:
            with suppress(InterruptedError):
                log_event("worker_started", worker=self.name, provider=self._ensure_task_process().provider)
            while not self.stop_event.is_set():
                self._consumer.consume_messages()
                self.stop_event.wait(REDIS_RETRY_SECONDS)
        finally:
            self.stop_event.set()
            heartbeat_thread.join()
            self._kill_task_process()
            with suppress(JobsUnavailableError):
                counters.remove_worker(self.backend.jobs.redis, self.name)
        log_event("worker_stopped", worker=self.name)

    def process_job(self, job_id: str) -> None:
        """Handle one queue message. Exceptions are logged here, because RQ would discard them."""
        with _log_exceptions("work_failed", job=job_id):
            self._run_attempt(self._ensure_task_process(), job_id)
        with _log_exceptions("worker_broken", worker=self.name):
            if not self.stop_event.is_set():
                self._ensure_task_process()

    def _run_attempt(self, task_process: TaskProcess, job_id: str) -> None:
        job = self._apply_event(job_id, claim := Claimed())
        if job is None or not job.has_lease(claim.id):
            return
        log_event("work_started", job=job_id, status=job.status, attempt=job.attempts)
        final_event: WorkerEvent | None = None
        try:
            task_process.start_task(
                Task(job, claim.id, self.backend.jobs.get_content_hashes(job_id) if job.push else {})
            )
            final_event = self._forward_events(task_process, job_id, claim.id)
        except Exception:
            self._apply_event(job_id, AttemptFailed(claim.id, Failure.from_error(INTERNAL_ERROR)))
            raise
        finally:
            # If its final event was not read, the subprocess would send this job's events during the next job.
            if final_event is None or isinstance(final_event, AttemptFailed):
                self._kill_task_process()
        job = self.backend.jobs.get(job_id)
        error_code = final_event.failure.code if isinstance(final_event, FailureEvent) else None
        log_event("work_ended", job=job_id, status=job.status if job else "erased", code=error_code)
        erasure.discard_files_if_erased(self.backend, job_id, job)

    def _forward_events(self, task_process: TaskProcess, job_id: str, lease: str) -> WorkerEvent | None:
        """Apply the subprocess's events to the job. Return the final event, or None if the lease was lost first."""
        lease_lost_at = None
        while True:
            event = task_process.receive_event(POLL_INTERVAL_SECONDS)
            job = self._apply_event(job_id, event)
            if event.is_final:
                return event
            if job is None or not job.has_lease(lease):
                lease_lost_at = lease_lost_at or time.monotonic()
                # Allow a grace period: waiting for a nearly finished task is faster than restarting the subprocess.
                if time.monotonic() - lease_lost_at > POLL_INTERVAL_SECONDS:
                    return None
            elif job.has_ended:
                with suppress(JobsUnavailableError):
                    task_process.is_study_waiting.value = self.backend.jobs.queue.studies.count > 0

    def _apply_event(self, job_id: str, event: JobEvent) -> Job | None:
        """Apply `event` to the job, retrying while Redis is unavailable so that completed work is not lost."""
        while True:
            try:
                return self.backend.jobs.apply(job_id, event)
            except JobsUnavailableError:
                if self.stop_event.wait(REDIS_RETRY_SECONDS):
                    raise

    def _ensure_task_process(self) -> TaskProcess:
        if self.task_process is None or not self.task_process.is_alive:
            self._kill_task_process()
            try:
                self.task_process = TaskProcess(self.settings, self.stop_event)
            except Exception:
                self._stop()  # a worker without a model must not take jobs; its supervisor restarts it
                raise
        return self.task_process

    def _kill_task_process(self) -> None:
        if task_process := self.task_process:
            self.task_process = None
            task_process.kill()

    def _stop(self, *_: object) -> None:
        self.stop_event.set()
        self._consumer.stop()

    def _send_heartbeat(self) -> None:
        if task_process := self.task_process:
            redis = self.backend.jobs.redis
            counters.record_heartbeat(redis, self.name, task_process.provider, bool(task_process.cuda_error))


@contextmanager
def _log_exceptions(event: str, **fields: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_event(event, logging.ERROR, error, **fields)
