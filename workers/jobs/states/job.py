"""The job state machine's transitions, which the events of workers, periodic tasks and clients share."""

from workers.jobs.clock import get_time_after, get_utc_now
from workers.jobs.record import (
    Failure,
    Job,
    Status,
)
from workers.jobs.states.event import validate_transition
from workers.settings import Settings

TRANSITIONS: dict[Status, set[Status]] = {
    "queued": {"running", "cancelled"},
    "running": {"queued", "succeeded", "failed", "cancelled"},
}
MAX_JOB_BACKOFF_SECONDS = 30


def release_lease(job: Job) -> None:
    job.lease = None
    if job.status == "running":
        job.status, job.stage, job.progress = validate_transition(TRANSITIONS, job.status, "queued"), "queued", 0.0


def retry_or_fail(job: Job, failure: Failure, settings: Settings) -> None:
    if job.attempts >= settings.max_attempts:
        fail_job(job, failure, settings)
    else:
        release_lease(job)


def fail_job(job: Job, failure: Failure, settings: Settings) -> None:
    """Fail the job. If it has already succeeded, set only `file_error`."""
    job.lease = None
    if job.status == "succeeded":
        job.file_error, job.postponements = failure, 0
    else:
        job.error = failure
        finish_job(job, "failed", settings)


def finish_job(job: Job, status: Status, settings: Settings) -> None:
    job.status, job.stage, job.finished_at = validate_transition(TRANSITIONS, job.status, status), "done", get_utc_now()
    restart_retention(job, settings)


def restart_retention(job: Job, settings: Settings) -> None:
    job.expires_at, job.was_reprieved = get_time_after(settings.retention_seconds), False
