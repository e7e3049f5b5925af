"""Routes that download a job's result, artifacts and images."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from model_core.errors.jobs import ArtifactNotFoundError
from model_core.outputs.artifact_names import (
    ARTIFACTS,
    DICOM,
    IMAGE_TYPES,
    IMAGES,
    MASK_ARTIFACTS,
    ON_DEMAND_ARTIFACTS,
    RAW,
    RESULT,
    SEG,
    VIEWER_IMAGES,
)
from model_core.result import Result
from service.api.audit_notes import note_details
from service.api.compression import COMPRESSORS, compress_blocks
from service.api.dependencies import AuthorizedJob, BackendDependency, CallerDependency
from service.api.download_names import build_attachment_headers, format_download_name
from service.api.job_routes import BINARY_SCHEMA
from service.api.long_poll import wait_for_job
from service.api.negotiation import negotiate_encoding, negotiate_media_type
from service.api.problems import describe_problems
from service.errors import ArtifactFailedError, ArtifactNotReadyError
from service.roles import Caller
from workers.backend import Backend
from workers.jobs import submissions
from workers.jobs.record import Job
from workers.jobs.states.client_events import RevisionDownloaded
from workers.logs import log_event

ARTIFACT_TIMEOUT_SECONDS = 60  # how long a download waits for a worker to generate the file
BLOCK_BYTES = 2**20

ALL_ARTIFACTS = ARTIFACTS | ON_DEMAND_ARTIFACTS
MEDIA_TYPES = ALL_ARTIFACTS | IMAGE_TYPES

RevisionNumber = Annotated[int | None, Query(ge=1, description="Default: the latest revision.")]

router = APIRouter(prefix="/v1/jobs/{id}", tags=["results"], responses=describe_problems(401, 403, 404, 409, 422, 503))


def describe_file_response(*media_types: str) -> dict[int | str, dict[str, object]]:
    # With application/octet-stream first, generated clients return raw bytes for any of `media_types`.
    content = dict.fromkeys(("application/octet-stream", *media_types), {"schema": BINARY_SCHEMA})  # noqa: RUF024
    return {200: {"content": content | ({"application/json": {}} if "application/json" in content else {})}}


@router.get("/result", response_model=Result, responses={200: {"content": {DICOM: {"schema": BINARY_SCHEMA}}}})
async def get_result(
    job: AuthorizedJob,
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
    revision: RevisionNumber = None,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Return the result as JSON, or as a DICOM SEG if the request has `Accept: application/dicom`."""
    name = SEG if negotiate_media_type(accept, ARTIFACTS[RESULT], DICOM) == DICOM else RESULT
    response = await get_artifact(job, name, request, backend, caller, revision)
    if name == RESULT:
        response.background = None  # the review page displays this response, so it is no evidence of a saved copy
        del response.headers["Content-Disposition"]
    return response


@router.get(
    "/artifacts/{name}", response_class=StreamingResponse, responses=describe_file_response(*ALL_ARTIFACTS.values())
)
async def get_artifact(
    job: AuthorizedJob,
    name: Annotated[str, Path(description=", ".join(ALL_ARTIFACTS), examples=[SEG])],
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
    revision: RevisionNumber = None,
) -> Response:
    """Download an artifact. If a worker has not generated it yet, the request waits for up to 60 seconds."""
    submissions.require_result(job)
    if name not in job.artifact_names:
        raise ArtifactNotFoundError(f"Unknown artifact name. Choose from {', '.join(job.artifact_names)}.")
    revision = revision or len(job.revisions)
    response = await _download_file(request, backend, caller, job, revision, name)
    if name in MASK_ARTIFACTS and job.revisions[revision - 1].is_signed:
        response.background = BackgroundTask(_record_download, request, backend, job, revision)
    return response


async def _record_download(request: Request, backend: Backend, job: Job, revision: int) -> None:
    """Record the export, unless the client disconnected before the last block was sent."""
    if request.state.is_file_sent:
        await run_in_threadpool(backend.jobs.apply, job.id, RevisionDownloaded(revision))


@router.get("/images/{name}", response_class=StreamingResponse, responses=describe_file_response(*IMAGE_TYPES.values()))
async def get_image(
    job: AuthorizedJob,
    name: Annotated[str, Path(description=", ".join(IMAGE_TYPES), examples=[IMAGES[0]])],
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
    revision: Annotated[
        int, Query(ge=1, description="The revision whose lesions determine the NIfTI labels and slice range.")
    ] = 1,
) -> Response:
    """Download the analysed slices as NIfTI, or the original voxels for a viewer. They are generated on demand."""
    submissions.require_result(job)
    if name not in job.image_names:
        raise ArtifactNotFoundError(f"The job has no image with this name. Choose from {', '.join(job.image_names)}.")
    return await _download_file(request, backend, caller, job, revision if name in IMAGES else 1, name)


def require_revision(job: Job, revision: int) -> None:
    if revision > len(job.revisions):
        raise ArtifactNotFoundError(f"The job has no revision {revision}. Its revisions are 1 to {len(job.revisions)}.")


async def _download_file(
    request: Request, backend: Backend, caller: Caller, job: Job, revision: int, name: str
) -> Response:
    require_revision(job, revision)
    key = await wait_for_file_key(request, backend, job, revision, name)
    try:
        file = await run_in_threadpool(backend.store.open, key)
    except FileNotFoundError:
        raise ArtifactNotFoundError(f"{name} is no longer in the store.") from None
    note_details(file=name, revision=revision)
    log_event("file_read", job=job.id, key=caller.name, file=name, revision=revision)
    headers = build_attachment_headers(format_download_name(name, (job, revision)))
    request.state.is_file_sent = name == RESULT  # which is sent in one block
    if name == RESULT:
        return Response(await run_in_threadpool(_upgrade_result_json, file), 200, headers, MEDIA_TYPES[name])
    blocks = _iter_blocks(request, file)
    if IMAGE_TYPES.get(name) == RAW:
        headers["Vary"] = "Accept-Encoding"
        if encoding := negotiate_encoding(request.headers.get("Accept-Encoding", ""), COMPRESSORS):
            headers["Content-Encoding"], blocks = encoding, compress_blocks(blocks, encoding)
    return StreamingResponse(blocks, 200, headers, MEDIA_TYPES[name])


async def wait_for_file_key(request: Request, backend: Backend, job: Job, revision: int, name: str) -> str:
    """Return the store key of the file `name`. If it does not exist yet, request it from a worker and wait."""

    def get_file_key(job: Job) -> str | None:
        return job.revisions[revision - 1].files.get(name)

    if not get_file_key(job):
        # Request the whole group: its images are used together, and loading the study takes most of the time.
        group = next((group for group in (IMAGES, VIEWER_IMAGES) if name in group), ())
        names = [name, *(image_name for image_name in group if image_name in job.image_names)]
        job = await run_in_threadpool(submissions.request_files, backend, job, revision, names)
    job = await wait_for_job(request, job, lambda job: get_file_key(job) or job.file_error, ARTIFACT_TIMEOUT_SECONDS)
    if key := get_file_key(job):
        return key
    if job.file_error:
        raise ArtifactFailedError(f"{name} could not be generated ({job.file_error.code}). {job.file_error.detail}")
    raise ArtifactNotReadyError(f"No worker has generated {name} yet. Try again shortly.")


def _upgrade_result_json(file: BinaryIO) -> str:
    """Reserialize a stored result with the current schema, so that it has every field in the OpenAPI document."""
    with file:
        return Result.model_validate_json(file.read()).model_dump_json(indent=2) + "\n"


def _iter_blocks(request: Request, file: BinaryIO) -> Iterator[bytes]:
    with file:
        while block := file.read(BLOCK_BYTES):
            yield block
    request.state.is_file_sent = True
