"""Routes that create measurement jobs, which use a mask file or seed points instead of a model."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field, ValidationError
from starlette.concurrency import run_in_threadpool

from model_core.errors.commands import InvalidOptionError
from model_core.measurement.requests import MAX_SEED_POINTS, MeasurementRequest, RuleName
from model_core.options import Options
from service.api.dependencies import AuthorizedJob, BackendDependency, CallerDependency
from service.api.job_routes import BINARY_SCHEMA, FILES_SCHEMA, IdempotencyKey, respond_accepted
from service.api.problems import describe_problems
from service.api.schemas import JobQuery, JobView
from service.api.uploads import FORM, spool_request_body
from workers.backend import Backend
from workers.jobs import submissions
from workers.jobs.record import Job
from workers.storage.mask_spool import MaskSpool

MODEL_OPTIONS = {"model", "score_threshold", "region"}
MASK_SCHEMA = {
    "mask": BINARY_SCHEMA | {"description": "NIfTI or NRRD, identified by file extension, or DICOM SEG or RTSTRUCT."}
}

router = APIRouter(
    prefix="/v1", tags=["jobs"], responses=describe_problems(400, 401, 403, 408, 413, 415, 422, 429, 503, 507)
)


class MeasurementQuery(JobQuery):
    at: list[str] = Field([], max_length=MAX_SEED_POINTS, description="A seed point X,Y,Z in LPS millimetres.")
    rule: RuleName | None = Field(None, description="The threshold rule. Default: 41% with a PET, otherwise ct.")
    structure: list[str] = Field(
        [], max_length=100, description="A name pattern that selects structures of the mask file. Default: all."
    )

    def to_measurement_request(self) -> MeasurementRequest:
        if model_options := MODEL_OPTIONS & self.model_fields_set:
            raise InvalidOptionError(f"{min(model_options)} does not apply, because a measurement job runs no model.")
        try:
            return MeasurementRequest.model_validate(
                {"at": [point.split(",") for point in self.at], "rule": self.rule, "structures": self.structure}
            )
        except ValidationError:
            raise InvalidOptionError("at must be three numbers in millimetres, such as at=-39.8,-25.8,-98.6.") from None


def _describe_form_body(schema: dict[str, object]) -> dict[str, object]:
    return {"requestBody": {"content": {FORM: {"schema": schema}}}}


@router.post(
    "/measurements",
    status_code=202,
    openapi_extra=_describe_form_body(
        FILES_SCHEMA | {"properties": {"files": {"type": "array", "items": BINARY_SCHEMA}} | MASK_SCHEMA}
    ),
)
async def create_measurement(
    options: Annotated[MeasurementQuery, Query()],
    request: Request,
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Submit a study (`files`) with a `mask` file or seed points. The job produces the usual result and artifacts."""
    job = await run_in_threadpool(_build_measurement_job, backend, caller.name, options, None, idempotency_key)
    check_capacity = partial(submissions.check_capacity, backend, job)
    async with spool_request_body(request, backend, (FORM,), check_capacity, MaskSpool) as upload:
        assert isinstance(upload, MaskSpool)
        if not upload.has_study:
            raise InvalidOptionError("The form has no study. Send it in the field 'files'.")
        options.to_measurement_request().check_consistency(has_mask=upload.mask is not None)
        job = await run_in_threadpool(submissions.submit_upload, backend, job, upload, upload.mask)
    return respond_accepted(job, response, caller)


@router.post(
    "/jobs/{id}/measurements",
    status_code=202,
    responses=describe_problems(404, 409),
    openapi_extra=_describe_form_body({"type": "object", "properties": MASK_SCHEMA}),
)
async def measure_again(
    job: AuthorizedJob,
    options: Annotated[MeasurementQuery, Query()],
    request: Request,
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Create a job that measures a `mask` file or seed points on this job's images. Seed points need no body."""
    new_job = await run_in_threadpool(_build_measurement_job, backend, job.owner, options, job.options, idempotency_key)
    if "content-type" not in request.headers and await anext(request.stream()) == b"":
        options.to_measurement_request().check_consistency(has_mask=False)
        return respond_accepted(
            await run_in_threadpool(submissions.submit_rerun, backend, new_job, job), response, caller
        )
    check_capacity = partial(submissions.check_capacity, backend, new_job)
    async with spool_request_body(request, backend, (FORM,), check_capacity, MaskSpool) as upload:
        assert isinstance(upload, MaskSpool)
        if upload.has_study:
            raise InvalidOptionError("This route reuses the job's images, so the form may have only the field 'mask'.")
        options.to_measurement_request().check_consistency(has_mask=upload.mask is not None)
        new_job = await run_in_threadpool(submissions.submit_rerun, backend, new_job, job, upload.mask)
    return respond_accepted(new_job, response, caller)


def _build_measurement_job(
    backend: Backend, owner: str, query: MeasurementQuery, base_options: Options | None, idempotency_key: str | None
) -> Job:
    marks = query.to_measurement_request()
    options = query.to_analysis_options(base_options).model_copy(update=dict.fromkeys(MODEL_OPTIONS))
    job = submissions.build_job(backend, owner, options, query.deliver_to, idempotency_key)
    job.marks = marks
    return job
