"""The job events that a worker applies."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from model_core.options import Options
from workers.jobs.clock import get_utc_now
from workers.jobs.record import (
    Failure,
    Job,
    Lease,
    ModelLabel,
    PatientQualifiers,
    Revision,
    SeriesLabel,
    StudyLabel,
)
from workers.jobs.states import delivery
from workers.jobs.states.event import JobEvent, validate_transition
from workers.jobs.states.job import (
    MAX_JOB_BACKOFF_SECONDS,
    TRANSITIONS,
    fail_job,
    finish_job,
    release_lease,
    retry_or_fail,
)
from workers.settings import Settings

STALLED_TRANSFER_WARNINGS = {"ct_only", "pet_partial_coverage", "lungs_cut_off"}


class Claimed(JobEvent):
    """A worker claims a job that awaits one. The event id becomes the lease token."""

    def apply(self, job: Job, settings: Settings) -> None:
        if not job.awaits_worker:
            return
        job.lease = Lease(token=self.id, renewal=self.id)
        job.attempts += 1
        if job.status == "queued":
            job.status = validate_transition(TRANSITIONS, job.status, "running")
            job.stage, job.started_at = "read", get_utc_now()


@dataclass(frozen=True)
class WorkerEvent(JobEvent):
    """An event that also renews the worker's lease. Ignored unless `lease` is the job's current lease token."""

    lease: str
    is_final: ClassVar[bool] = False  # whether the event ends the attempt

    def apply(self, job: Job, settings: Settings) -> None:
        if job.has_lease(self.lease):
            job.lease = Lease(token=self.lease, renewal=self.id)
            self._update_job(job, settings)

    @abstractmethod
    def _update_job(self, job: Job, settings: Settings) -> None: ...


class LeaseRenewed(WorkerEvent):
    def _update_job(self, job: Job, settings: Settings) -> None:
        """Do nothing: `apply` has already renewed the lease."""


@dataclass(frozen=True)
class Progressed(WorkerEvent):
    stage: str
    fraction: float

    def _update_job(self, job: Job, settings: Settings) -> None:
        if job.status == "running":
            job.stage, job.progress = self.stage, round(self.fraction, 3)


@dataclass(frozen=True)
class StudyMetadataRead(WorkerEvent):
    study_uid: str
    label: StudyLabel
    series: list[SeriesLabel]
    patient_qualifiers: PatientQualifiers = field(default_factory=PatientQualifiers)

    def _update_job(self, job: Job, settings: Settings) -> None:
        job.study_instance_uid = job.study_instance_uid or self.study_uid
        job.study, job.series, job.patient_qualifiers = self.label, self.series, self.patient_qualifiers


@dataclass(frozen=True)
class RestoredReview:
    """A signed review from an archive. `options` reproduce its measurements."""

    revision: Revision
    options: Options
    report_uid: str


@dataclass(frozen=True)
class Succeeded(WorkerEvent):
    """The result and the SEG are stored. The worker keeps its lease while it writes the other artifacts."""

    revision: Revision
    has_pet: bool
    warnings: list[str]
    timings_ms: dict[str, float]
    analysed_images: str | None = None
    suv_warning_codes: tuple[str, ...] = ()  # the codes of the warnings that have `affects_suv` set
    model: ModelLabel | None = None
    restored: RestoredReview | None = None

    def _update_job(self, job: Job, settings: Settings) -> None:
        if job.status != "running":
            return
        job.revisions, job.progress = [self.revision.model_copy(deep=True)], 1.0
        job.has_pet, job.warnings, job.timings_ms = self.has_pet, self.warnings, self.timings_ms
        job.analysed_images, job.model = self.analysed_images, self.model
        if self.restored:
            job.revisions.append(self.restored.revision.model_copy(deep=True))
            job.options, job.restored_from = self.restored.options, self.restored.report_uid
        finish_job(job, "succeeded", settings)
        if hold_reason := self._get_hold_reason(job, settings):
            for job_delivery in job.deliveries:
                if job_delivery.state == "pending":
                    delivery.finish_delivery(job_delivery, "held", hold_reason)
        delivery.request_delivery_files(job, settings)

    def _get_hold_reason(self, job: Job, settings: Settings) -> str | None:
        if warning_codes := ", ".join(dict.fromkeys(self.suv_warning_codes)):
            return f"The SUVs may be wrong by over 10% ({warning_codes}). Check the warnings, then request delivery."
        warning_codes = ", ".join(sorted(STALLED_TRANSFER_WARNINGS.intersection(self.warnings)))
        if job.push and warning_codes and not settings.deliver_partial_studies:
            return f"The transfer may have stalled ({warning_codes}). Send the remaining images, or request delivery."
        return None


@dataclass(frozen=True)
class ArtifactStored(WorkerEvent):
    revision: int
    name: str
    key: str

    def _update_job(self, job: Job, settings: Settings) -> None:
        job.revisions[self.revision - 1].files[self.name] = self.key


class AttemptFinished(WorkerEvent):
    """The attempt ended without an error. If artifacts are still missing, the job is queued again."""

    is_final = True

    def _update_job(self, job: Job, settings: Settings) -> None:
        job.attempts = job.postponements = 0
        release_lease(job)


@dataclass(frozen=True)
class FailureEvent(WorkerEvent):
    failure: Failure
    is_final = True


class FailedPermanently(FailureEvent):
    """A deterministic error, such as an unusable study. The job is not retried."""

    def _update_job(self, job: Job, settings: Settings) -> None:
        fail_job(job, self.failure, settings)


class AttemptFailed(FailureEvent):
    """The task subprocess crashed or timed out. The job is retried up to MCIF_MAX_ATTEMPTS."""

    def _update_job(self, job: Job, settings: Settings) -> None:
        retry_or_fail(job, self.failure, settings)


class Deferred(FailureEvent):
    """The disk is full, or a peer or model is unavailable.

    The job is retried with backoff and without using an attempt, until the outage outlasts the retention period.
    """

    def _update_job(self, job: Job, settings: Settings) -> None:
        if job.postponements * MAX_JOB_BACKOFF_SECONDS > settings.retention_seconds:
            return fail_job(job, self.failure, settings)
        job.attempts -= 1
        job.postponements += 1
        job.waiting_for = self.failure
        return release_lease(job)
