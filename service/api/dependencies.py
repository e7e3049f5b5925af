"""FastAPI dependencies: the backend, the authenticated caller, and the jobs that the caller may access."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, Path, Request

from service.api.audit_notes import note_jobs
from service.roles import Caller
from workers.backend import Backend
from workers.jobs.record import Job
from workers.jobs.search import JobFilter
from workers.jobs.submissions import build_not_found_error


async def _get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller  # set by `authorize_request`
    return caller


BackendDependency = Annotated[Backend, Depends(_get_backend)]
CallerDependency = Annotated[Caller, Depends(_get_caller)]


def get_authorized_job(
    job_id: Annotated[str, Path(alias="id")], backend: BackendDependency, caller: CallerDependency
) -> Job:
    """Return the job if the caller may access it, and add it to the audit event."""
    job = backend.jobs.get(job_id)
    if job is None or _get_owner_filter(caller) not in (None, job.owner):
        raise build_not_found_error()
    note_jobs(job)
    return job


def find_authorized_jobs(job_filter: JobFilter, backend: Backend, caller: Caller) -> Iterator[Job]:
    """Yield the matching jobs that the caller may access. Those that are returned must be passed to `note_jobs`."""
    return job_filter.find_jobs(backend.jobs, _get_owner_filter(caller))


def _get_owner_filter(caller: Caller) -> str | None:
    return None if caller.can("read_all") else caller.name


AuthorizedJob = Annotated[Job, Depends(get_authorized_job)]
