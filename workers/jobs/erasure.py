"""Erase jobs and their files on request or when retention ends, and garbage-collect orphaned files.

One transaction erases the record and marks the files for deletion, so an interrupted erasure is resumed later.
The erasure is logged only after the files are deleted.
"""

import re
from collections.abc import Callable, Iterable

from model_core.errors.jobs import StoreUnavailableError
from workers.backend import Backend
from workers.jobs import indexes
from workers.jobs.clock import get_utc_now
from workers.jobs.record import ID_PATTERN, JOBS_PREFIX, Job, get_job_prefix
from workers.jobs.repository import JobRepository
from workers.jobs.states.client_events import Erased
from workers.jobs.states.maintenance_events import RetentionExpired, RetentionExtended, get_retention_grace_seconds
from workers.logs import log_event
from workers.storage.store import Store

MIN_DOWNTIME_SECONDS = 3600


def erase_job(backend: Backend, job_id: str, key_name: str) -> None:
    backend.jobs.apply(job_id, Erased(key_name))
    try:
        delete_marked_files(backend, job_id)
    except OSError as error:
        log_event("erasure_delayed", error=error, job=job_id, key=key_name)
        raise StoreUnavailableError(
            "The job is erased, but its files could not be deleted yet. Their deletion is retried automatically."
        ) from error


def discard_files(backend: Backend, job_id: str) -> None:
    """Delete the files under `job_id`, unless a job that is not cancelled owns them."""
    backend.jobs.mark_files_for_deletion(job_id)
    delete_marked_files(backend, job_id)


def discard_files_if_erased(backend: Backend, job_id: str, job: Job | None) -> None:
    """Delete the files just written under `job_id` if `job`, read after the write, shows a concurrent erasure."""
    if job is None or job.status == "cancelled":
        discard_files(backend, job_id)


def delete_marked_files(backend: Backend, job_id: str) -> None:
    """Delete the job's files and log the erasure, if they are marked for deletion."""
    if erasure := backend.jobs.deletions.get_erasure(job_id):
        had_files = backend.store.erase(get_job_prefix(job_id))
        if had_files or erasure.event != "files_swept":
            log_event(erasure.event, job=job_id, **erasure.model_dump(include={"key"}, exclude_none=True))
        backend.jobs.deletions.mark_deleted(job_id)


def expire_jobs(backend: Backend) -> None:
    """Erase the jobs whose retention has ended. After a restore, downtime or a clock jump, add a grace period first."""
    jobs, started_at = backend.jobs, get_utc_now().timestamp()
    grace_seconds = get_retention_grace_seconds(backend.settings)
    if jobs.deletions.get_seconds_since_retention_check() > min(MIN_DOWNTIME_SECONDS, grace_seconds):
        for job_id in jobs.get_ids(indexes.UNDELIVERED):
            jobs.schedule_expiry(job_id)
        for job in jobs.list_by_score(indexes.EXPIRY, max_score=get_utc_now().timestamp() + grace_seconds):
            jobs.apply(job.id, RetentionExtended())
    jobs.deletions.record_retention_check(started_at)

    def expire_job(job_id: str) -> None:
        job = jobs.get(job_id)
        if job and jobs.apply(job_id, RetentionExpired()) is None:
            backend.audit.record_worker_event("job_expired", backend.audit.build_job_subject(job))
        delete_marked_files(backend, job_id)

    apply_to_jobs((job.id for job in jobs.list_by_score(indexes.EXPIRY, max_score=started_at)), expire_job)


def collect_garbage(backend: Backend) -> None:
    """Delete the orphaned files that are overdue, and complete interrupted erasures."""
    apply_to_jobs(
        backend.jobs.deletions.list_overdue_ids(),
        lambda job_id: backend.jobs.mark_files_for_deletion(job_id, is_overdue=True),
    )
    apply_to_jobs(backend.jobs.deletions.list_marked_ids(), lambda job_id: delete_marked_files(backend, job_id))


def schedule_orphan_deletion(backend: Backend) -> None:
    """Schedule files without a job record for deletion after one retention period, in case Redis is restored."""
    for job_id in find_orphans(backend.jobs, backend.store):
        backend.jobs.deletions.schedule_deletion(job_id, backend.settings.retention_seconds)


def find_orphans(jobs: JobRepository, store: Store) -> set[str]:
    """Return the job ids that have files in `store` but no record in Redis."""
    stored_ids = {name for name in store.list_directories(JOBS_PREFIX) if re.fullmatch(ID_PATTERN, name)}
    return stored_ids - jobs.get_ids(indexes.get_listing_index(None, None))


def apply_to_jobs(job_ids: Iterable[str], action: Callable[[str], object]) -> None:
    """Call `action` for every job id, continuing after an OSError. Raise the first such error at the end."""
    errors = []
    for job_id in job_ids:
        try:
            action(job_id)
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]
