"""The state machine of a study pushed by C-STORE or STOW-RS, and its events."""

from dataclasses import dataclass

from workers.jobs.record import UNDELIVERED_STATES, Erasure, Job, PushState
from workers.jobs.states import delivery
from workers.jobs.states.event import JobEvent, validate_transition
from workers.settings import Settings

TRANSITIONS: dict[PushState | None, set[PushState | None]] = {"receiving": {"closed"}, "closed": {"overtaken"}}


def close_push(job: Job) -> None:
    job.push, job.stage = validate_transition(TRANSITIONS, job.push, "closed"), "queued"


class InstancesReceived(JobEvent):
    """More instances are stored, which restarts the inactivity timeout."""

    def apply(self, job: Job, settings: Settings) -> None:
        if job.push == "receiving":
            job.last_arrival = self.id


@dataclass(frozen=True)
class ReceiveTimedOut(JobEvent):
    """No instance arrived for MCIF_QUIET_SECONDS after the event `last_arrival`, so the job is queued."""

    last_arrival: str

    def apply(self, job: Job, settings: Settings) -> None:
        if job.push == "receiving" and job.last_arrival == self.last_arrival:
            close_push(job)


@dataclass(frozen=True)
class EmptyPushTimedOut(JobEvent):
    """The inactivity timeout passed with no instance stored or acknowledged, so the job is deleted."""

    def apply(self, job: Job, settings: Settings) -> None:
        if job.push == "receiving" and not job.last_arrival:
            job.erasure, job.is_deleted = Erasure(change=self.id, event="files_swept"), True


@dataclass(frozen=True)
class Superseded(JobEvent):
    """A later job has more instances of the study, so this job's deliveries to the default destinations are skipped.

    Deliveries of a reviewed job, and deliveries to other destinations, are kept.
    """

    later_job_id: str

    def apply(self, job: Job, settings: Settings) -> None:
        if job.push != "closed":
            return
        job.push = validate_transition(TRANSITIONS, job.push, "overtaken")
        for job_delivery in job.deliveries:
            is_superseded = job_delivery.destination in settings.default_deliver_to and not job.is_reviewed
            if is_superseded and job_delivery.state in UNDELIVERED_STATES:
                delivery.finish_delivery(
                    job_delivery, "skipped", f"Superseded by job {self.later_job_id}, which has more of the study."
                )
