"""Routes that compare jobs of one patient."""

import io
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from starlette.concurrency import run_in_threadpool

from model_core.comparison.schemas import Comparison
from model_core.comparison.timeline_schemas import MAX_TIMELINE_STUDIES, Timeline
from model_core.errors.commands import InvalidOptionError
from model_core.errors.jobs import ArtifactNotFoundError
from model_core.outputs.artifact_names import OVERVIEW, REPORT_MEDIA_TYPES, RESULT, ReportFormat
from model_core.result import Result
from service.api.dependencies import BackendDependency, CallerDependency, get_authorized_job
from service.api.download_names import build_attachment_headers, format_download_name
from service.api.file_routes import describe_file_response, wait_for_file_key
from service.api.job_routes import BINARY_SCHEMA
from service.api.problems import describe_problems
from service.api.table_routes import get_study_identifiers
from service.roles import Caller
from workers.backend import Backend
from workers.jobs import submissions
from workers.jobs.record import Job
from workers.logs import log_event

if TYPE_CHECKING:
    from model_core.comparison.timeline import TimepointLoader
    from model_core.comparison.timepoint import Timepoint

PNG = "image/png"
PNG_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {PNG: {"schema": BINARY_SCHEMA}}}}
REPORT_RESPONSES = describe_file_response(*REPORT_MEDIA_TYPES.values())

_comparison_limiter = CapacityLimiter(1)  # a comparison uses a CPU core for about a second

router = APIRouter(prefix="/v1", tags=["cohorts"], responses=describe_problems(401, 403, 404, 409, 422, 503))


class StoredRevision(NamedTuple):
    """One revision of a job, with the store keys of its result and overview files."""

    job: Job
    number: int
    result_key: str
    overview_key: str


class PatientQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    allow_different_patients: bool = Field(
        False, description="Compare the jobs even if they are not identified as one patient's."
    )


class ComparisonQuery(PatientQuery):
    baseline: str = Field(description="The job ID of the earlier study.")
    follow_up: str = Field(description="The job ID of the later study.")
    baseline_revision: int | None = Field(None, ge=1, description="Default: the latest revision.")
    follow_up_revision: int | None = Field(None, ge=1, description="Default: the latest revision.")

    def list_requested_revisions(self) -> list[tuple[str, int | None]]:
        return [(self.baseline, self.baseline_revision), (self.follow_up, self.follow_up_revision)]


class TimelineQuery(PatientQuery):
    job: list[str] = Field(min_length=2, max_length=MAX_TIMELINE_STUDIES, description="The job IDs, in any order.")
    revision: list[PositiveInt] = Field([], description="One for each job, in the same order. Default: the latest.")

    def list_requested_revisions(self) -> list[tuple[str, int | None]]:
        if self.revision and len(self.revision) != len(self.job):
            raise InvalidOptionError(
                f"Expected one revision for each of {len(self.job)} jobs, got {len(self.revision)}."
            )
        return list(zip_longest(self.job, self.revision))


class ComparisonReportQuery(ComparisonQuery):
    format: ReportFormat = "pdf"


class TimelineReportQuery(TimelineQuery):
    format: ReportFormat = "pdf"


@router.get("/comparisons")
async def compare_jobs(
    query: Annotated[ComparisonQuery, Query()],
    request: Request,
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
) -> Comparison:
    """Match the lesions of two jobs, and return their changes and a proposed PERCIST response. Nothing is stored."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    response.headers.update(_build_download_headers("comparison.json", revisions))
    return (await to_thread.run_sync(_compare_revisions, backend, revisions, query, limiter=_comparison_limiter))[2]


@router.get("/comparisons/picture", response_class=Response, responses=PNG_RESPONSES)
async def get_comparison_picture(
    query: Annotated[ComparisonQuery, Query()], request: Request, backend: BackendDependency, caller: CallerDependency
) -> Response:
    """Render both studies side by side as a PNG, registered and with the same scale."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    return Response(
        await to_thread.run_sync(_render_comparison, backend, revisions, query, limiter=_comparison_limiter),
        headers=_build_download_headers("comparison.png", revisions),
        media_type=PNG,
    )


@router.get("/comparisons/report", response_class=Response, responses=REPORT_RESPONSES)
async def get_comparison_report(
    query: Annotated[ComparisonReportQuery, Query()],
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
) -> Response:
    """Return the comparison's report, as a PDF or as text."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    return Response(
        await to_thread.run_sync(_render_comparison_report, backend, revisions, query, limiter=_comparison_limiter),
        headers=_build_download_headers(f"comparison.{query.format}", revisions),
        media_type=REPORT_MEDIA_TYPES[query.format],
    )


@router.get("/timelines")
async def get_timeline(
    query: Annotated[TimelineQuery, Query()],
    request: Request,
    response: Response,
    backend: BackendDependency,
    caller: CallerDependency,
) -> Timeline:
    """Track the lesions of several jobs, and judge each study against the baseline and the nadir. Nothing is stored."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    response.headers.update(_build_download_headers("timeline.json", [revisions[0], revisions[-1]]))
    return await to_thread.run_sync(_build_timeline, backend, revisions, query, limiter=_comparison_limiter)


@router.get("/timelines/picture", response_class=Response, responses=PNG_RESPONSES)
async def get_timeline_picture(
    query: Annotated[TimelineQuery, Query()], request: Request, backend: BackendDependency, caller: CallerDependency
) -> Response:
    """Render each study's projection and response, and a chart of each lesion's course, as a PNG."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    return Response(
        await to_thread.run_sync(_render_timeline, backend, revisions, query, limiter=_comparison_limiter),
        headers=_build_download_headers("timeline.png", [revisions[0], revisions[-1]]),
        media_type=PNG,
    )


@router.get("/timelines/report", response_class=Response, responses=REPORT_RESPONSES)
async def get_timeline_report(
    query: Annotated[TimelineReportQuery, Query()],
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
) -> Response:
    """Return the timeline's report, as a PDF or as text."""
    revisions = await _resolve_revisions(query, request, backend, caller)
    return Response(
        await to_thread.run_sync(_render_timeline_report, backend, revisions, query, limiter=_comparison_limiter),
        headers=_build_download_headers(f"timeline.{query.format}", [revisions[0], revisions[-1]]),
        media_type=REPORT_MEDIA_TYPES[query.format],
    )


def _build_download_headers(name: str, revisions: list[StoredRevision]) -> dict[str, str]:
    return build_attachment_headers(format_download_name(name, *((stored.job, stored.number) for stored in revisions)))


async def _resolve_revisions(
    query: ComparisonQuery | TimelineQuery, request: Request, backend: Backend, caller: Caller
) -> list[StoredRevision]:
    revisions = []
    for job_id, requested_revision in query.list_requested_revisions():
        job = await run_in_threadpool(get_authorized_job, job_id, backend, caller)
        submissions.require_result(job)
        if (revision := requested_revision or len(job.revisions)) > len(job.revisions):
            raise ArtifactNotFoundError(
                f"Job {job.id} has no revision {revision}. Its revisions are 1 to {len(job.revisions)}."
            )
        result_key, overview_key = [
            await wait_for_file_key(request, backend, job, revision, name) for name in (RESULT, OVERVIEW)
        ]
        revisions.append(StoredRevision(job, revision, result_key, overview_key))
        log_event("job_compared", job=job.id, key=caller.name, revision=revision)
    return revisions


def _compare_revisions(
    backend: Backend, revisions: list[StoredRevision], query: ComparisonQuery
) -> tuple[Timepoint, Timepoint, Comparison]:
    from model_core.comparison.pipeline import compare_timepoints

    baseline, follow_up = (_load_timepoint(backend, revision) for revision in revisions)
    return baseline, follow_up, compare_timepoints(baseline, follow_up, query.allow_different_patients)


def _render_comparison(backend: Backend, revisions: list[StoredRevision], query: ComparisonQuery) -> bytes:
    from model_core.outputs.comparison_image import draw_comparison
    from model_core.outputs.png import encode_png

    return encode_png(draw_comparison(*_compare_revisions(backend, revisions, query)))


def _render_comparison_report(backend: Backend, revisions: list[StoredRevision], query: ComparisonReportQuery) -> bytes:
    from model_core.outputs.report.comparison import build_comparison_report
    from model_core.outputs.report.formats import render_report

    return render_report(*build_comparison_report(*_compare_revisions(backend, revisions, query)), query.format)


def _build_timeline(backend: Backend, revisions: list[StoredRevision], query: TimelineQuery) -> Timeline:
    from model_core.comparison.timeline import build_timeline

    return build_timeline(_list_loaders(backend, revisions), query.allow_different_patients)


def _render_timeline(backend: Backend, revisions: list[StoredRevision], query: TimelineQuery) -> bytes:
    from model_core.outputs.png import encode_png
    from model_core.outputs.timeline_image import draw_timeline

    return encode_png(draw_timeline(_build_timeline(backend, revisions, query), _list_loaders(backend, revisions)))


def _render_timeline_report(backend: Backend, revisions: list[StoredRevision], query: TimelineReportQuery) -> bytes:
    from model_core.outputs.report.formats import render_report
    from model_core.outputs.report.timeline import build_timeline_report

    timeline = _build_timeline(backend, revisions, query)
    return render_report(*build_timeline_report(timeline, _list_loaders(backend, revisions)), query.format)


def _list_loaders(backend: Backend, revisions: list[StoredRevision]) -> list[TimepointLoader]:
    return [partial(_load_timepoint, backend, revision) for revision in revisions]


def _load_timepoint(backend: Backend, revision: StoredRevision) -> Timepoint:
    from model_core.comparison.overview import Overview
    from model_core.comparison.timepoint import Timepoint

    try:
        result = Result.model_validate_json(backend.store.read(revision.result_key))
        overview = Overview.load(io.BytesIO(backend.store.read(revision.overview_key)))
    except FileNotFoundError:
        raise ArtifactNotFoundError(f"The files of job {revision.job.id} are no longer in the store.") from None
    # Results from release 0.2 have no patient ID or study date, so take them from the job record.
    study = result.study.model_copy(update=get_study_identifiers(revision.job))
    return Timepoint(result.model_copy(update={"study": study}), overview)
