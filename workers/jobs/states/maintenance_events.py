"""The job events that periodic tasks apply."""

from dataclasses import dataclass

from model_core.errors.jobs import WorkerLostError
from workers.jobs.clock import get_time_after, get_utc_now
from workers.jobs.record import (
    Erasure,
    Failure,
    Job,
    Lease,
)
from workers.jobs.states.event import JobEvent
from workers.jobs.states.job import MAX_JOB_BACKOFF_SECONDS, retry_or_fail
from workers.settings import Settings

RETENTION_GRACE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class LeaseExpired(JobEvent):
    """The lease was not renewed for MCIF_LEASE_SECONDS, so its worker is presumed dead."""

    token: str
    renewal: str
    requeues_at_front = True

    def apply(self, job: Job, settings: Settings) -> None:
        if job.lease == Lease(token=self.token, renewal=self.renewal):
            error = WorkerLostError(
                "The worker died on every attempt. Its machine may have too little memory for this study."
            )
            retry_or_fail(job, Failure.from_error(error), settings)


def compute_backoff_seconds(job: Job) -> float:
    """Return the exponential backoff before a deferred job is retried."""
    return float(min(2 ** min(job.postponements, 10), MAX_JOB_BACKOFF_SECONDS))


@dataclass(frozen=True)
class Resumed(JobEvent):
    """The backoff has elapsed. Ignored if the job has been deferred again since, which changes `postponements`."""

    postponements: int

    def apply(self, job: Job, settings: Settings) -> None:
        if job.postponements == self.postponements:
            job.waiting_for = None


def get_retention_grace_seconds(settings: Settings) -> float:
    return min(RETENTION_GRACE_SECONDS, settings.retention_seconds)


class RetentionExtended(JobEvent):
    """After downtime, extends a job's retention to the end of the grace period, at most once."""

    def apply(self, job: Job, settings: Settings) -> None:
        grace_end = get_time_after(get_retention_grace_seconds(settings))
        if job.expires_at and job.expires_at < grace_end and not job.was_reprieved:
            job.expires_at, job.was_reprieved = grace_end, True


class RetentionExpired(JobEvent):
    def apply(self, job: Job, settings: Settings) -> None:
        if not (job.can_expire and job.expires_at and job.expires_at <= get_utc_now()):
            return
        if job.has_unexported_review:
            job.expires_at = None  # until the review is exported
        else:
            job.erasure, job.is_deleted = Erasure(change=self.id, event="job_expired"), True
