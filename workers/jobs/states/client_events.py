"""The job events that a client's request applies."""

from dataclasses import dataclass

from model_core.errors.jobs import WrongJobStateError
from model_core.options import Options
from model_core.outputs.artifact_names import list_artifact_names
from workers.jobs.record import (
    Erasure,
    Job,
    PatientQualifiers,
    Revision,
)
from workers.jobs.states import delivery, push
from workers.jobs.states.event import JobEvent
from workers.jobs.states.job import finish_job, restart_retention
from workers.settings import Settings

MAX_REVISIONS = 100


@dataclass(frozen=True)
class Reviewed(JobEvent):
    """A reviewer saves a revision, which is assigned the next revision number."""

    revision: Revision
    based_on: int | None
    destinations: list[str]

    def apply(self, job: Job, settings: Settings) -> None:
        if self._is_duplicate(job):
            return
        latest = len(job.revisions)
        if job.status != "succeeded":
            raise WrongJobStateError(f"The job is {job.status}, so there is nothing to review.")
        delivery.require_latest_revision(job, self.based_on)
        if latest >= MAX_REVISIONS:
            raise WrongJobStateError(f"A job can have at most {MAX_REVISIONS} revisions. Rerun it to continue.")
        job.revisions.append(
            self.revision.model_copy(
                update={"number": latest + 1, "requested": list_artifact_names(job.has_pet)}, deep=True
            )
        )
        restart_retention(job, settings)
        # Replace the pending deliveries too, so that rejected lesions are not sent.
        pending = [job_delivery.destination for job_delivery in job.deliveries if job_delivery.state == "pending"]
        delivery.schedule_deliveries(job, self.destinations + pending)
        delivery.request_delivery_files(job, settings)
        delivery.reset_file_attempts(job)

    def _is_duplicate(self, job: Job) -> bool:
        """Return whether this review is already stored, as after a retried transaction or HTTP request."""
        if any(revision.result_uid == self.revision.result_uid for revision in job.revisions):
            return True
        if self.based_on != len(job.revisions) - 1:
            return False
        latest = job.revisions[-1]
        generated_fields = {"number", "result_uid", "created_at", "files", "requested", "is_exported"}
        scheduled_destinations = {
            job_delivery.destination for job_delivery in job.deliveries if job_delivery.revision == latest.number
        }
        is_same = latest.model_dump(exclude=generated_fields) == self.revision.model_dump(exclude=generated_fields)
        return is_same and scheduled_destinations.issuperset(self.destinations)


@dataclass(frozen=True)
class FilesRequested(JobEvent):
    """A client requests on-demand artifacts of a revision."""

    revision: int
    names: list[str]

    def apply(self, job: Job, settings: Settings) -> None:
        revision = job.revisions[self.revision - 1]
        if not revision.files.keys() >= set(self.names):
            revision.requested = list(dict.fromkeys(revision.requested + self.names))
            delivery.reset_file_attempts(job)


@dataclass(frozen=True)
class RevisionDownloaded(JobEvent):
    """A client has received a file with the masks of a revision."""

    revision: int

    def apply(self, job: Job, settings: Settings) -> None:
        delivery.record_export(job, self.revision, settings)


@dataclass(frozen=True)
class Erased(JobEvent):
    """Deletes an ended job. Any other job is cancelled and stripped of patient data, so that clients can poll it."""

    key: str

    def apply(self, job: Job, settings: Settings) -> None:
        if job.erasure and job.erasure.change == self.id:
            return
        job.erasure, job.is_deleted = Erasure(change=self.id, event="job_erased", key=self.key), job.has_ended
        if job.is_deleted:
            return
        if job.push == "receiving":
            push.close_push(job)
        job.lease = job.waiting_for = job.given_name = job.study = job.study_instance_uid = job.fingerprint = None
        job.deliveries, job.series, job.options, job.marks = [], [], Options(), None
        job.patient_qualifiers = PatientQualifiers()
        finish_job(job, "cancelled", settings)
