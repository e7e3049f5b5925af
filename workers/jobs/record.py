"""The job record. Field names are the JSON keys stored in Redis. State transitions are in `states`."""

import hashlib
import secrets
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from model_core.errors import McifError
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.outputs.artifact_names import (
    ARTIFACTS,
    IMAGE_TYPES,
    IMAGES,
    KEY_SLICES,
    ON_DEMAND_ARTIFACTS,
    RESULT,
    SUV_IMAGE,
    SUV_VOXELS,
    list_artifact_names,
)
from model_core.result import RevisionChanges
from workers.jobs.clock import get_utc_now

OPERATOR = "operator"  # the owner of jobs submitted by C-STORE, with MCIF_API_KEY, or without authentication
ID_PATTERN = r"^[0-9a-f]{32}$"
TIME_DIGITS = 14  # hex digits of the timestamp in microseconds that starts a job id; the rest is random
JOBS_PREFIX = "jobs/"
MAX_LABEL_LENGTH = 64

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Origin = Literal["upload", "stow-rs", "c-store", "source"]
DeliveryState = Literal["pending", "held", "delivered", "failed", "skipped"]
PushState = Literal["receiving", "closed", "overtaken"]

FIRST_RELEASE_ARTIFACTS = [RESULT, "seg.dcm", "sr.dcm", "rtstruct.dcm", "labels.nii.gz", "summary.png", "summary.dcm"]
UNDELIVERED_STATES = ("pending", "held", "failed")


def generate_job_id(newest_id: str = "0") -> str:
    """Return an id that sorts after `newest_id`, even if the wall clock has stepped back."""
    microseconds = max(int(get_utc_now().timestamp() * 1e6), int(newest_id[:TIME_DIGITS], 16) + 1)
    return f"{microseconds:0{TIME_DIGITS}x}{secrets.token_hex(9)}"


def hash_strings(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Failure(BaseModel):
    code: str = Field(examples=["no_lungs"])
    detail: str = Field(examples=["No lungs are in view on the CT. Send a chest study."])

    @classmethod
    def from_error(cls, error: McifError) -> Self:
        return cls(code=error.code, detail=error.detail)


class StudyLabel(BaseModel):
    """The attributes that identify a study in job lists."""

    patient_id: str
    date: str = Field(examples=["20250101"])
    description: str
    accession_number: str = ""


class PatientQualifiers(BaseModel):
    """The attributes that distinguish two patients with the same patient ID. Empty if unknown."""

    patient_id_issuer: str = ""
    birth_date: str = ""


class ModelLabel(BaseModel):
    name: str
    version: str


class SeriesLabel(BaseModel):
    series_instance_uid: str
    modality: str = Field(examples=["CT"])
    description: str
    images: int
    is_usable: bool


class Delivery(BaseModel):
    destination: str = Field(examples=["pacs"])
    revision: int = 1
    state: DeliveryState = Field(
        "pending", description="held: sent only on an explicit request. skipped: there is nothing to send."
    )
    attempts: int = 0
    next_attempt_at: datetime | None = Field(default_factory=get_utc_now)
    delivered_at: datetime | None = None
    detail: str | None = Field(None, description="The reason why it has not been delivered.")


class RevisionFacts(BaseModel):
    number: int = Field(description="Revision 1 is the unreviewed result.")
    result_uid: str
    created_at: datetime
    lesion_count: int
    rejected: list[str] = Field([], description="Tracking UIDs of the lesions of revision 1 that were rejected.")
    added: list[str] = Field([], description="Tracking UIDs of the lesions that are not in revision 1.")
    edited: list[str] = Field([], description="Tracking UIDs of the lesions whose mask was edited.")
    reviewer: str | None = Field(None, description="The person who signed it. Null for a device's edit.")
    device: str | None = Field(None, description="The sender that made it. A device's edit is not verified.")
    comment: str | None = None
    changes: RevisionChanges | None = Field(None, description="The author's own changes. Null before release 0.3.0.")

    @property
    def is_signed(self) -> bool:
        return self.number > 1 and self.device is None


class Revision(RevisionFacts):
    corrections: str | None = None  # store key of the reviewer's corrections file
    is_exported: bool = False  # whether its masks were downloaded, or delivered to a DICOM destination
    files: dict[str, str] = {}  # artifact name -> store key
    requested: list[str] = list(ARTIFACTS)  # artifacts to write: the defaults, plus any requested later

    @property
    def missing_file_names(self) -> list[str]:
        """Requested artifacts that are not stored yet. The result and the images come first: the viewer needs them."""
        missing = (name for name in self.requested if name not in self.files)
        return sorted(missing, key=lambda name: (name != RESULT, name not in IMAGE_TYPES))


class Lease(BaseModel):
    """A worker's exclusive claim on a job. `token` is also part of the store keys that the attempt writes."""

    token: str
    renewal: str = ""  # id of the event that last renewed the lease


class Erasure(BaseModel):
    """The reason for deleting a job's files, for the audit log."""

    change: str  # id of the JobEvent that erased the job
    event: Literal["job_erased", "job_expired", "files_swept"]  # name of the audit event
    key: str | None = None  # name of the API key that requested the erasure


class Job(BaseModel):
    format_version: Literal[1] = 1
    id: str = Field(default_factory=generate_job_id)
    owner: str
    origin: Origin
    options: Options = Options()
    marks: MeasurementRequest | None = None  # if set, measured instead of inference; a mask file is under mask_prefix
    status: Status = "queued"
    stage: str = "queued"
    progress: float = 0.0
    error: Failure | None = None
    created_at: datetime = Field(default_factory=get_utc_now)
    started_at: datetime | None = None
    finished_at: datetime | None = None

    given_name: str | None = None
    study_instance_uid: str | None = None
    study: StudyLabel | None = None
    patient_qualifiers: PatientQualifiers = PatientQualifiers()
    series: list[SeriesLabel] = []
    source: str | None = None  # name of the DICOMweb source to fetch the study from
    is_prior: bool = False  # an earlier study of another job's patient, whose signed review is restored if it has one
    restored_from: str | None = None  # SOP Instance UID of the archived SR that revision 2 was restored from
    rerun_of: str | None = None
    idempotency_key: str | None = None  # hash of the owner and the Idempotency-Key header
    fingerprint: str | None = None  # hash of the request, to detect reuse of the idempotency key

    push: PushState | None = None
    last_arrival: str = ""  # id of the last InstancesReceived event
    earlier_job: str | None = None  # id of the job with the previously pushed instances of this study
    analysed_images: str | None = None  # hash of the pushed instances that the analysis used

    attempts: int = 0  # for the current task: the analysis, or writing missing artifacts
    lease: Lease | None = None
    waiting_for: Failure | None = None  # the outage for which the job is deferred
    postponements: int = 0  # number of Deferred events, which sets the backoff

    model: ModelLabel | None = None  # the model that made revision 1; not recorded before release 0.3.0
    has_pet: bool = False
    warnings: list[str] = []
    timings_ms: dict[str, float] = {}
    revisions: list[Revision] = []
    file_error: Failure | None = None  # why writing the missing artifacts failed

    deliveries: list[Delivery] = []
    delivery_request: str | None = None  # id of the last DeliveryRequested event
    turns: dict[str, str] = {}  # delivery leases: destination -> token of the send in flight

    expires_at: datetime | None = None
    was_reprieved: bool = False  # whether the retention grace period has been used
    erasure: Erasure | None = None
    is_deleted: bool = Field(False, exclude=True)  # not stored: makes the repository delete the record

    @model_validator(mode="before")
    @classmethod
    def _migrate_first_release(cls, stored: Any) -> Any:
        """Upgrade a record of the first release, which had a top-level `images` field and no `requested` lists."""
        if "images" not in stored:
            return stored
        for revision in stored["revisions"]:
            revision["requested"] = list(FIRST_RELEASE_ARTIFACTS)
        if stored["images"] is not None:
            first = stored["revisions"][0]
            first["files"] |= stored["images"]
            first["requested"] += [name for name in IMAGES if stored["has_pet"] or name != SUV_IMAGE]
        return stored

    @model_validator(mode="before")
    @classmethod
    def _migrate_exports(cls, stored: Any) -> Any:
        """Before release 0.3.0, only `deliveries` recorded that a revision had left the service."""
        for revision in stored.get("revisions", []):
            if isinstance(revision, dict) and "is_exported" not in revision:
                delivered = (entry["revision"] for entry in stored["deliveries"] if entry["state"] == "delivered")
                revision["is_exported"] = revision["number"] in delivered
        return stored

    @model_validator(mode="after")
    def _initialize_push_state(self) -> Self:
        if self.push is None and self.origin in ("stow-rs", "c-store"):
            self.push = "receiving" if self.stage == "receiving" else "closed"
        return self

    @property
    def name(self) -> str:
        return self.given_name or (self.study.patient_id if self.study else "") or self.short_id

    @property
    def short_id(self) -> str:
        return self.id[-8:]

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def is_reviewed(self) -> bool:
        """Whether a person signed any revision."""
        return any(revision.is_signed for revision in self.revisions)

    @property
    def is_signed(self) -> bool:
        """Whether a person signed the latest revision."""
        return bool(self.revisions) and self.revisions[-1].is_signed

    @property
    def has_unexported_review(self) -> bool:
        """Whether the service holds the only copy of the latest signed revision."""
        signed_revisions = [revision for revision in self.revisions if revision.is_signed]
        return bool(signed_revisions) and not signed_revisions[-1].is_exported

    @property
    def prefix(self) -> str:
        return get_job_prefix(self.id)

    @property
    def inputs_prefix(self) -> str:
        return get_inputs_prefix(self.id)

    @property
    def mask_prefix(self) -> str:
        return f"{self.prefix}mask/"

    @property
    def artifact_names(self) -> list[str]:
        return [*list_artifact_names(self.has_pet), *ON_DEMAND_ARTIFACTS]

    @property
    def image_names(self) -> list[str]:
        absent_names = [] if self.has_pet else [SUV_IMAGE, SUV_VOXELS]
        if not any(KEY_SLICES in revision.requested for revision in self.revisions[:1]):  # before release 0.3.0
            absent_names.append(KEY_SLICES)
        return [name for name in IMAGE_TYPES if name not in absent_names]

    def list_missing_files(self) -> list[tuple[Revision, str]]:
        """Return the (revision, artifact name) pairs that a worker must still write, latest revision first."""
        if self.status != "succeeded" or self.file_error:
            return []
        return [(revision, name) for revision in reversed(self.revisions) for name in revision.missing_file_names]

    @property
    def awaits_worker(self) -> bool:
        has_work = (self.status == "queued" and self.push != "receiving") or bool(self.list_missing_files())
        return has_work and self.lease is None and self.waiting_for is None

    @property
    def is_undelivered(self) -> bool:
        return any(delivery.state in UNDELIVERED_STATES for delivery in self.deliveries)

    @property
    def can_expire(self) -> bool:
        """A pending or failed delivery prevents expiry. A held one does not."""
        return self.has_ended and not any(delivery.state in ("pending", "failed") for delivery in self.deliveries)

    def get_sendable_delivery(self, destination: str) -> Delivery | None:
        """Return the pending delivery to `destination`, or None while the job or its artifacts are unfinished."""
        unfinished = {revision.number for revision, name in self.list_missing_files() if name not in IMAGE_TYPES}
        pending = (
            delivery
            for delivery in self.deliveries
            if (delivery.destination, delivery.state) == (destination, "pending")
        )
        return next((delivery for delivery in pending if self.has_ended and delivery.revision not in unfinished), None)

    def has_lease(self, token: str) -> bool:
        return self.lease is not None and self.lease.token == token


def get_job_prefix(job_id: str) -> str:
    """Return the store key prefix of all the job's files."""
    return f"{JOBS_PREFIX}{job_id}/"


def get_inputs_prefix(job_id: str) -> str:
    return f"{get_job_prefix(job_id)}in/"
