"""Routes that save a review as a revision, and list the lesions that reviews have rejected."""

from typing import TYPE_CHECKING

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from model_core.measurement import requests
from model_core.result import Record
from service.api.audit_notes import note_details
from service.api.dependencies import AuthorizedJob, BackendDependency, CallerDependency
from service.api.file_routes import RevisionNumber, require_revision
from service.api.previews import get_preview_cache
from service.api.problems import describe_problems
from service.api.schemas import BasedOn, JobView
from service.errors import ForbiddenRoleError
from workers.jobs import submissions
from workers.jobs.reviews import prepare_revision, read_lesion_history
from workers.logs import log_event

if TYPE_CHECKING:
    from model_core.outputs.preview import MeasurementPreview

router = APIRouter(
    prefix="/v1/jobs/{id}", tags=["jobs"], responses=describe_problems(400, 401, 403, 404, 409, 413, 422, 503, 507)
)


class NewRevision(requests.ReviewRequest):
    based_on: BasedOn = Field(None, description="The revision that was edited. It must be the latest. Default: 1.")
    deliver_to: list[str] = Field([], max_length=100)


class RejectedLesions(Record):
    lesions: list[requests.ReviewedLesion] = Field(description="`slices` is null for an unchanged mask of revision 1.")


@router.get("/rejected")
def list_rejected_lesions(
    job: AuthorizedJob, backend: BackendDependency, revision: RevisionNumber = None
) -> RejectedLesions:
    """List the lesions that are rejected in a revision, each with its last mask and kind. A review can restore them."""
    submissions.require_result(job)
    require_revision(job, revision or 1)
    first_result = submissions.read_result(backend, job.revisions[0])
    return RejectedLesions(lesions=read_lesion_history(backend, job.revisions[:revision], first_result).list_rejected())


@router.post("/revisions", status_code=202)
async def create_revision(
    job: AuthorizedJob, review: NewRevision, request: Request, backend: BackendDependency, caller: CallerDependency
) -> JobView:
    """Save a review as a new revision, which becomes the default for downloads. Earlier revisions are kept."""
    if review.focus_labels is not None and not caller.can("sign"):
        raise ForbiddenRoleError(f"The role {caller.role} may not send focus_labels. It requires reader or operator.")
    based_on = review.based_on or 1
    masks = [lesion.slices for lesion in (*(review.lesions or []), *review.rejected_lesions) if lesion.slices]

    def validate_review(preview: MeasurementPreview) -> None:
        preview.validate_masks(masks)
        if review.liver_mm:
            preview.measure_liver(review.liver_mm)

    if masks or review.liver_mm:
        await get_preview_cache(request).run(request, job, validate_review)
    draft = await run_in_threadpool(prepare_revision, backend, job, review, based_on, caller.display_name)
    if not caller.can("sign"):
        draft.reviewer, draft.device = None, caller.display_name
    job = await run_in_threadpool(submissions.add_revision, backend, job, draft, based_on, review.deliver_to)
    note_details(revision=len(job.revisions), reviewer=draft.reviewer, destinations=review.deliver_to)
    log_event("job_reviewed", job=job.id, key=caller.name, revision=len(job.revisions))
    return JobView.from_job(job)
