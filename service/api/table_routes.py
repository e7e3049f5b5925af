"""The route that exports job results as tables, in the format of `mcif batch`."""

import io
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from itertools import islice
from typing import Annotated, Literal

from anyio import from_thread
from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from model_core.outputs import tables
from model_core.outputs.artifact_names import RESULT
from model_core.result import Result
from service.api.audit_notes import note_details, note_jobs
from service.api.dependencies import BackendDependency, CallerDependency, find_authorized_jobs, get_authorized_job
from service.api.file_routes import wait_for_file_key
from service.api.job_routes import BINARY_SCHEMA
from service.api.problems import describe_problems
from service.errors import ArtifactFailedError
from workers.backend import Backend
from workers.jobs.record import Failure, Job
from workers.jobs.search import JobFilter
from workers.logs import log_event
from workers.settings import CommaSeparated

CSV, WORKBOOK = "text/csv", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
MAX_JOB_IDS = 1000

router = APIRouter(prefix="/v1/tables", tags=["cohorts"], responses=describe_problems(401, 403, 404, 409, 422, 503))


class TableFilter(JobFilter):
    job: Annotated[list[str], CommaSeparated] = Field(
        [], max_length=MAX_JOB_IDS, description="Job IDs to export. If set, the other filters are ignored."
    )
    limit: int = Field(100_000, ge=1, le=100_000)


@router.get(
    "/{name}",
    response_class=Response,
    responses={200: {"content": dict.fromkeys((CSV, WORKBOOK), {"schema": BINARY_SCHEMA})}},  # noqa: RUF024
)
def get_table(
    name: Literal["studies.csv", "lesions.csv", "tables.xlsx"],
    table_filter: Annotated[TableFilter, Query()],
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
) -> Response:
    """Export one row per job (studies.csv), one per lesion of its latest revision (lesions.csv), or both (xlsx).

    If a worker has not measured a job's latest revision yet, the request waits for up to 60 seconds.
    """
    jobs: Iterable[Job] = [get_authorized_job(job_id, backend, caller) for job_id in dict.fromkeys(table_filter.job)]
    jobs = jobs or islice(find_authorized_jobs(table_filter, backend, caller), table_filter.limit)
    entries, content = (_build_table_entry(request, backend, job) for job in jobs), io.BytesIO()
    if name == tables.WORKBOOK:
        with backend.scratch.create_directory() as scratch:
            tables.write_workbook(entries, content, scratch)
    else:
        content.writelines(tables.iter_csv_chunks(name, entries))
    note_details(file=name)
    log_event("table_read", key=caller.name, file=name)
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content.getvalue(), 200, headers, WORKBOOK if name == tables.WORKBOOK else CSV)


def get_study_identifiers(job: Job) -> dict[str, str | None]:
    """Return the study identifiers of result.json from the job record, with None for unknown values."""
    study_date = None
    with suppress(ValueError):
        study_date = date.fromisoformat(job.study.date).isoformat() if job.study else None
    patient_id = job.study.patient_id if job.study else None
    return {"patient_id": patient_id or None, "study_date": study_date, "study_instance_uid": job.study_instance_uid}


def _build_table_entry(request: Request, backend: Backend, job: Job) -> tables.TableEntry:
    """Return the entry of the job's latest revision. It is "failed" if that revision cannot be measured."""
    note_jobs(job)
    status, result, error = job.status, None, job.error
    if job.revisions:
        try:
            key = job.revisions[-1].files.get(RESULT) or from_thread.run(
                wait_for_file_key, request, backend, job, len(job.revisions), RESULT
            )
            result = Result.model_validate_json(backend.store.read(key))
        except ArtifactFailedError as file_error:
            status, error = "failed", Failure.from_error(file_error)
        except FileNotFoundError:  # the job is being erased
            status = "cancelled"
    return tables.TableEntry(
        status,
        result=result,
        error_code=error.code if error else None,
        error_detail=error.detail if error else None,
        job_id=job.id,
        **get_study_identifiers(job),
    )
