"""Routes that create, list, poll, rerun, deliver and delete jobs."""

from functools import partial
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from model_core.errors.commands import InvalidOptionError
from service.api.audit_notes import note_details, note_jobs
from service.api.dependencies import AuthorizedJob, BackendDependency, CallerDependency, find_authorized_jobs
from service.api.long_poll import wait_for_job
from service.api.problems import describe_problems
from service.api.schemas import BasedOn, Destinations, JobPage, JobQuery, JobView, NewJobQuery
from service.api.source_routes import require_source
from service.api.uploads import FORM, RELATED, ZIP, spool_request_body
from service.roles import Caller
from workers.jobs import erasure, submissions
from workers.jobs.record import Job
from workers.jobs.search import JobFilter
from workers.logs import log_event

MAX_WAIT_SECONDS = 600
BINARY_SCHEMA = {"type": "string", "format": "binary"}
FILES_SCHEMA = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": {"type": "array", "items": BINARY_SCHEMA}},
}
STUDY_BODY = {
    "description": "One study, as DICOM files or zip archives of DICOM files.",
    "content": {FORM: {"schema": FILES_SCHEMA}, ZIP: {"schema": BINARY_SCHEMA}, RELATED: {"schema": BINARY_SCHEMA}},
}

IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="Repeating a request with the same key returns the same job.")
]

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=describe_problems(401, 403, 422, 503))


@router.post(
    "",
    status_code=202,
    responses=describe_problems(400, 408, 413, 415, 429, 507),
    openapi_extra={"requestBody": STUDY_BODY},
)
async def create_job(
    options: Annotated[NewJobQuery, Query()],
    request: Request,
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Submit a study. After the 202 response it is stored durably, and the job ends with a result or an error."""
    job = await run_in_threadpool(
        submissions.build_job,
        backend,
        caller.name,
        options.to_analysis_options(),
        options.deliver_to,
        idempotency_key,
        options.name,
    )
    if options.source is None and options.study_instance_uid is None:
        async with spool_request_body(
            request, backend, (FORM, ZIP, RELATED), partial(submissions.check_capacity, backend, job)
        ) as upload:
            job = await run_in_threadpool(submissions.submit_upload, backend, job, upload)
    elif options.source is None or options.study_instance_uid is None or await anext(request.stream()) != b"":
        raise InvalidOptionError("source and study_instance_uid must both be set, and the request must have no body.")
    else:
        require_source(backend.settings, caller, options.source)
        job = await run_in_threadpool(
            submissions.submit_from_source, backend, job, options.source, options.study_instance_uid
        )
    return respond_accepted(job, response, caller)


@router.get("")
def list_jobs(
    job_filter: Annotated[JobFilter, Query()], backend: BackendDependency, caller: CallerDependency
) -> JobPage:
    jobs = list(islice(find_authorized_jobs(job_filter, backend, caller), job_filter.limit + 1))
    page = jobs[: job_filter.limit]
    note_jobs(*page)
    return JobPage(jobs=[JobView.from_job(job) for job in page], next=page[-1].id if len(jobs) > len(page) else None)


@router.get("/{id}", responses=describe_problems(404))
async def get_job(
    job: AuthorizedJob,
    request: Request,
    wait: Annotated[
        float,
        Query(
            ge=0, description=f"Long poll: wait up to this many seconds (max {MAX_WAIT_SECONDS}) for the job to end."
        ),
    ] = 0,
) -> JobView:
    return JobView.from_job(await wait_for_job(request, job, lambda job: job.has_ended, min(wait, MAX_WAIT_SECONDS)))


@router.delete("/{id}", status_code=204, responses=describe_problems(404))
async def delete_job(
    job: AuthorizedJob, request: Request, backend: BackendDependency, caller: CallerDependency
) -> None:
    """Delete the job with its images and results. An unfinished job remains listed, with the status `cancelled`."""
    await run_in_threadpool(erasure.erase_job, backend, job.id, caller.name)
    await request.app.state.preview_cache.discard_if_erased(job.id)


@router.post("/{id}/rerun", status_code=202, responses=describe_problems(404, 409, 429, 507))
def rerun_job(
    job: AuthorizedJob,
    options: Annotated[JobQuery, Query()],
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Create a new job from this job's images. Options in the request override this job's options."""
    new_job = submissions.build_job(
        backend, job.owner, options.to_analysis_options(job.options), options.deliver_to, idempotency_key
    )
    return respond_accepted(submissions.submit_rerun(backend, new_job, job), response, caller)


@router.post("/{id}/deliveries", status_code=202, responses=describe_problems(404, 409))
def deliver_job(
    job: AuthorizedJob,
    backend: BackendDependency,
    caller: CallerDependency,
    deliver_to: Annotated[Destinations, Query(default_factory=list)],
    based_on: Annotated[BasedOn, Query()] = None,
) -> JobView:
    """Send the latest revision to `deliver_to`. Without it, retry the held, failed and pending deliveries."""
    job = submissions.request_delivery(backend, job, deliver_to, based_on)
    note_details(destinations=deliver_to, revision=len(job.revisions))
    log_event("delivery_requested", job=job.id, key=caller.name)
    return JobView.from_job(job)


def respond_accepted(job: Job, response: Response, caller: Caller) -> JobView:
    note_jobs(job)
    note_details(origin=job.origin, source=job.source, destinations=[entry.destination for entry in job.deliveries])
    log_event("job_created", job=job.id, key=caller.name, origin=job.origin)
    view = JobView.from_job(job)
    response.headers["Location"] = view.links["self"]
    return view
