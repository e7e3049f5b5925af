"""Client operations on jobs: submit, rerun, review and deliver."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from model_core.errors import McifError
from model_core.errors.jobs import (
    IdempotencyKeyReusedError,
    JobCancelledError,
    JobFailedError,
    JobNotFinishedError,
    JobNotFoundError,
    UnknownDestinationError,
    WrongJobStateError,
)
from model_core.inference.bundle import Bundle
from model_core.options import Options
from model_core.outputs.artifact_names import RESULT
from model_core.result import Result
from workers.backend import Backend
from workers.jobs import erasure, indexes
from workers.jobs.record import Job, Revision, hash_strings
from workers.jobs.states.client_events import FilesRequested, Reviewed
from workers.jobs.states.delivery import DeliveryRequested, schedule_deliveries
from workers.jobs.states.event import JobEvent
from workers.storage.disk_space import check_free_space
from workers.storage.spool import Spool

UPLOAD_FILE_NAME = "upload.zip"
STORE_TIMEOUT_SECONDS = 3600


def check_capacity(backend: Backend, job: Job, pending_count: int = 0) -> None:
    """Raise if the disk or the queue is full, counting `pending_count` uploads in flight as queued.

    A repeated request with a known idempotency key always passes, since it creates no job.
    """
    if not (job.idempotency_key and backend.jobs.count(indexes.get_idempotency_index(job.idempotency_key))):
        check_free_space(backend.settings)
        backend.jobs.check_queue_capacity(pending_count)


def build_job(
    backend: Backend,
    owner: str,
    options: Options,
    deliver_to: list[str],
    idempotency_key: str | None = None,
    name: str | None = None,
) -> Job:
    """Validate the model, the destinations and the capacity, and return a job that is not stored yet."""
    if options.model:
        Bundle.open(backend.settings.catalog.find_directory(options.model))
    job = Job(id=backend.jobs.generate_id(), owner=owner, origin="upload", options=options, given_name=name)
    job.idempotency_key = hash_strings(owner, idempotency_key) if idempotency_key else None
    schedule_deliveries(job, _validate_destinations(backend, deliver_to))
    check_capacity(backend, job)
    return job


def submit_upload(backend: Backend, job: Job, upload: Spool, mask: Path | None = None) -> Job:
    content = _hash_upload(backend, job, upload, mask)

    def store_files() -> None:
        backend.store.put(job.inputs_prefix + UPLOAD_FILE_NAME, upload.path)
        if mask:
            backend.store.put(job.mask_prefix + mask.name, mask)

    return _create_job_with_files(backend, job, content, store_files)


def submit_from_source(backend: Backend, job: Job, source: str, study_uid: str) -> Job:
    job.origin, job.source, job.study_instance_uid = "source", source, study_uid
    return _create_job(backend, job, f"{source} {study_uid}", has_files=False)


def submit_rerun(backend: Backend, job: Job, earlier_job: Job, mask: Path | None = None) -> Job:
    """Submit `job` with the input files of `earlier_job`.

    If `job` has neither a model nor marks, it inherits the marks and the mask file of `earlier_job`.
    """
    if earlier_job.status not in ("succeeded", "failed"):
        raise WrongJobStateError(f"The job is {earlier_job.status}. Only a succeeded or failed job can be rerun.")
    job.source, job.study = earlier_job.source, earlier_job.study
    job.study_instance_uid = earlier_job.study_instance_uid
    job.rerun_of, job.given_name = earlier_job.id, earlier_job.given_name
    repeats_marks = earlier_job.marks is not None and job.marks is None and job.options.model is None
    if repeats_marks:
        job.marks = earlier_job.marks

    def copy_files() -> None:
        try:
            backend.store.copy_missing(earlier_job.inputs_prefix, job.inputs_prefix)
            if repeats_marks:
                backend.store.copy_missing(earlier_job.mask_prefix, job.mask_prefix)
            if mask:
                backend.store.put(job.mask_prefix + mask.name, mask)
        finally:
            if backend.jobs.get(earlier_job.id) is None:  # erased concurrently, so the copy may be partial
                raise build_not_found_error()

    return _create_job_with_files(backend, job, earlier_job.id + _hash_file(mask), copy_files)


def add_revision(backend: Backend, job: Job, draft: Revision, based_on: int | None, deliver_to: list[str]) -> Job:
    """Append `draft` as the next revision, and return the updated job."""
    return _apply_event(backend, job, Reviewed(draft, based_on, _validate_destinations(backend, deliver_to)))


def request_delivery(backend: Backend, job: Job, deliver_to: list[str], based_on: int | None = None) -> Job:
    return _apply_event(backend, job, DeliveryRequested(_validate_destinations(backend, deliver_to), based_on))


def request_files(backend: Backend, job: Job, revision: int, names: list[str]) -> Job:
    return _apply_event(backend, job, FilesRequested(revision, names))


def require_result(job: Job) -> None:
    if job.error:
        raise JobFailedError(f"The job failed with {job.error.code}: {job.error.detail}")
    if job.status != "succeeded":
        raise (JobCancelledError if job.has_ended else JobNotFinishedError)(
            f"The job is {job.status}, so it has no result."
        )


def read_result(backend: Backend, revision: Revision) -> Result:
    return Result.model_validate_json(backend.store.read(revision.files[RESULT]))


def compute_fingerprint(job: Job, content: str) -> str:
    """Hash the request's content, options and destinations, to detect reuse of an Idempotency-Key."""
    # Options added after the first release are hashed only when set, so that stored fingerprints stay valid.
    unset = {name for name in ("patient_height_m", "patient_sex") if getattr(job.options, name) is None}
    content += job.marks.model_dump_json() if job.marks else ""
    return hash_strings(
        content, job.options.model_dump_json(exclude=unset), *(delivery.destination for delivery in job.deliveries)
    )


def build_not_found_error() -> McifError:
    return JobNotFoundError("No such job exists for this API key. It may have been erased, or have expired.")


def _hash_upload(backend: Backend, job: Job, upload: Spool, mask: Path | None) -> str:
    """Return the `content` for `compute_fingerprint`, or "" if `job` has no idempotency key."""
    if not job.idempotency_key:
        return ""
    content = upload.compute_fingerprint() + _hash_file(mask)
    earlier_job = backend.jobs.get_latest(indexes.get_idempotency_index(job.idempotency_key))
    if earlier_job and earlier_job.fingerprint != compute_fingerprint(job, content):
        return _hash_file(upload.path) + _hash_file(mask)  # jobs stored by release 0.2.0 have a hash of the whole zip
    return content


def _hash_file(path: Path | None) -> str:
    if path is None:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _create_job_with_files(backend: Backend, job: Job, content: str, store_files: Callable[[], None]) -> Job:
    backend.jobs.deletions.schedule_deletion(job.id, STORE_TIMEOUT_SECONDS)
    try:
        store_files()
        created = _create_job(backend, job, content, has_files=True)
    except McifError:
        erasure.discard_files(backend, job.id)
        raise
    if created.id != job.id:
        erasure.discard_files(backend, job.id)
    return created


def _create_job(backend: Backend, job: Job, content: str, has_files: bool) -> Job:
    job.fingerprint = compute_fingerprint(job, content)
    created = backend.jobs.create(job, has_files)
    assert created is not None  # `create` returns None only for a pushed study
    if created.id != job.id and created.fingerprint != job.fingerprint:
        raise IdempotencyKeyReusedError(
            "This Idempotency-Key was already used with different files or options. Use a new key."
        )
    return created


def _apply_event(backend: Backend, job: Job, event: JobEvent) -> Job:
    if (updated_job := backend.jobs.apply(job.id, event)) is None:
        raise build_not_found_error()
    return updated_job


def _validate_destinations(backend: Backend, names: list[str]) -> list[str]:
    configured = backend.settings.destinations
    if unknown := set(names) - set(configured):
        raise UnknownDestinationError(
            f"Unknown destination {min(unknown)!r}. Configured destinations: {', '.join(configured) or 'none'}."
        )
    return names
