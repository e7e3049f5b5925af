"""Routes that list the DICOMweb sources, and fetch a patient's earlier studies from one."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from model_core.errors.jobs import UnknownSourceError
from model_core.result import Record
from service.api.audit_notes import note_details, note_jobs
from service.api.dependencies import AuthorizedJob, BackendDependency, CallerDependency
from service.api.problems import describe_problems
from service.api.schemas import JobView
from service.roles import Caller
from workers.delivery import priors
from workers.logs import log_event
from workers.settings import Settings


class SourceList(Record):
    sources: list[str]


class PriorList(Record):
    jobs: list[JobView] = Field(description="One job for each earlier study, oldest study first.")


router = APIRouter(prefix="/v1", tags=["jobs"], responses=describe_problems(401, 403, 503))


@router.get("/sources")
def list_sources(backend: BackendDependency, caller: CallerDependency) -> SourceList:
    """List the source names that the caller may pass as `source`."""
    return SourceList(sources=list_allowed_sources(backend.settings, caller))


@router.post("/jobs/{id}/priors", status_code=202, responses=describe_problems(404, 409, 422, 429, 507))
def fetch_priors(
    job: AuthorizedJob,
    source: Annotated[str, Query(max_length=64, description="A name from `GET /v1/sources`.")],
    backend: BackendDependency,
    caller: CallerDependency,
) -> PriorList:
    """Find the patient's earlier PET/CT studies by QIDO-RS, and start a job for each that has none.

    If a study contains a review that MCIF signed, its job restores that review. Otherwise it runs the model.
    """
    require_source(backend.settings, caller, source)
    note_details(source=source)
    views = []
    for match in priors.find_prior_studies(backend, job, source):
        note_jobs(prior := priors.submit_prior(backend, job, source, match, caller.name, caller.can("read_all")))
        log_event("prior_requested", job=prior.id, key=caller.name)
        views.append(JobView.from_job(prior))
    return PriorList(jobs=views)


def list_allowed_sources(settings: Settings, caller: Caller) -> list[str]:
    return [
        name
        for name, source in settings.sources.items()
        if caller.can("submit") and (caller.is_operator or caller.name in source.keys or caller.role in source.roles)
    ]


def require_source(settings: Settings, caller: Caller, source: str) -> None:
    if source not in (allowed := list_allowed_sources(settings, caller)):
        raise UnknownSourceError(
            f"Source {source!r} is not available to this caller. Available sources: {', '.join(allowed) or 'none'}."
        )
