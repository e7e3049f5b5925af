"""Request and response models of the HTTP API."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field

from model_core.inference.bundle import Validation
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.result import Record
from workers.jobs.record import Delivery, Failure, Job, Origin, RevisionFacts, SeriesLabel, Status, StudyLabel
from workers.settings import CommaSeparated

UID_PATTERN = r"^[0-9]+(\.[0-9]+)*$"

Destinations = Annotated[
    list[str], CommaSeparated, Field(max_length=100, description="Destination names, from `GET /v1/destinations`.")
]
BasedOn = Annotated[
    int | None, Field(ge=1, description="The revision that the caller last read. If a newer one exists, returns 409.")
]


class JobQuery(Options):
    deliver_to: Destinations = []

    def to_analysis_options(self, base: Options | None = None) -> Options:
        overrides = self.model_dump(include=self.model_fields_set & set(Options.model_fields))
        return (base or Options()).model_copy(update=overrides)


class NewJobQuery(JobQuery):
    name: str | None = Field(
        None, max_length=200, description="The job's display name, such as the upload's file name."
    )
    source: str | None = Field(None, description="A DICOMweb source to fetch the study from, instead of a body.")
    study_instance_uid: str | None = Field(None, max_length=64, pattern=UID_PATTERN, description="The study to fetch.")


class JobView(Record):
    model_config = ConfigDict(title="Job")

    id: str = Field(examples=["0657d3f1c2a9b04e7d21f6a8c3b95e10"])
    name: str = Field(description="The submitted name. Defaults to the patient ID, then to the end of the job ID.")
    status: Status
    stage: str = Field(
        description="receiving, queued, fetch, read, detect, measure, write or done.", examples=["detect"]
    )
    progress: float = Field(description="From 0 to 1.", examples=[0.6])
    error: Failure | None
    waiting_for: Failure | None = Field(description="The outage that has caused the job to be deferred.")
    origin: Origin
    rerun_of: str | None = Field(description="The ID of the job whose images this job reuses.")
    restored_from: str | None = Field(description="The UID of the archived SR from which revision 2 was restored.")
    options: Options
    marks: MeasurementRequest | None = Field(
        description="The mask structures or seed points of a measurement job. Null for a job that runs a model."
    )
    study_instance_uid: str | None = Field(description="For an upload, null until a worker has read the study.")
    study: StudyLabel | None
    series: list[SeriesLabel] = Field(description="The study's CT and PET series. Empty until a worker has read them.")
    lesion_count: int | None = Field(description="The number of lesions in the latest revision.")
    warnings: list[str] = Field(description="The codes of the result's warnings.")
    reviewed: bool = Field(description="Whether a person signed the latest revision.")
    revisions: list[RevisionFacts]
    deliveries: list[Delivery]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = Field(
        description="When the job is erased, unless a delivery is pending or failed, or a review is unexported."
    )
    links: dict[str, str] = Field(description="URL paths of `self`, `result` and, after success, each artifact.")

    @classmethod
    def from_job(cls, job: Job) -> Self:
        path = f"/v1/jobs/{job.id}"
        links = {"self": path, "result": f"{path}/result"}
        if job.revisions:
            links |= {name: f"{path}/artifacts/{name}" for name in job.artifact_names}
            links |= {name: f"{path}/images/{name}" for name in job.image_names}
        lesion_count = job.revisions[-1].lesion_count if job.revisions else None
        derived_fields = {"links": links, "lesion_count": lesion_count, "name": job.name, "reviewed": job.is_signed}
        return cls.model_validate(job.model_dump() | derived_fields)


class JobPage(Record):
    jobs: list[JobView] = Field(description="Newest first.")
    next: str | None = Field(description="The `cursor` value for the next page. Null on the last page.")


class ModelView(Record):
    name: str = Field(examples=["mcif-compact"])
    is_default: bool
    error: Failure | None = Field(None, description="Why the bundle cannot be used.")
    version: str | None = None
    fingerprint: str | None = Field(None, description="Changes with the weights, the thresholds or the MCIF release.")
    preset: str | None = None
    modalities: list[str] = []
    classes: list[str] = []
    metrics: dict[str, float] = Field({}, description="The metrics of the first entry of `validation`.")
    validation: list[Validation] = Field([], description="The metrics on each validation dataset.")


class ModelList(Record):
    models: list[ModelView]


class DestinationList(Record):
    destinations: list[str]


class Health(Record):
    status: Literal["ok"] = "ok"
    key_required: bool
    has_single_sign_on: bool = Field(description="Whether a browser can sign in at `/auth/login`.")


class Readiness(Record):
    status: Literal["ok"] = "ok"
    workers: int
    providers: list[str] = Field(examples=[["CPUExecutionProvider"]])
