"""Convert a review request into a revision, and store the reviewer's corrections."""

from model_core.dicom.uids import generate_uid
from model_core.errors.jobs import ArtifactNotFoundError
from model_core.measurement.corrections import build_rejection_corrections, summarize_changes
from model_core.measurement.lesion_history import LesionHistory
from model_core.measurement.requests import Corrections, ReviewRequest
from model_core.result import Result
from workers.backend import Backend
from workers.jobs import erasure, submissions
from workers.jobs.clock import get_utc_now
from workers.jobs.record import Job, Revision, hash_strings


def read_corrections(backend: Backend, revision: Revision, first_result: Result) -> Corrections:
    """Return the revision's corrections. A revision that only rejects lesions has no corrections file."""
    if revision.corrections is None:
        return build_rejection_corrections(first_result, revision.rejected)
    try:
        return Corrections.model_validate_json(backend.store.read(revision.corrections))
    except FileNotFoundError:
        raise ArtifactNotFoundError(f"The masks of revision {revision.number} are no longer in the store.") from None


def read_lesion_history(backend: Backend, revisions: list[Revision], first_result: Result) -> LesionHistory:
    return LesionHistory(first_result, [read_corrections(backend, revision, first_result) for revision in revisions])


def prepare_revision(backend: Backend, job: Job, review: ReviewRequest, based_on: int, reviewer: str) -> Revision:
    """Store the review's corrections, and return an unnumbered revision for `submissions.add_revision`."""
    submissions.require_result(job)
    first_result = submissions.read_result(backend, job.revisions[0])
    history = read_lesion_history(backend, job.revisions[:based_on], first_result)
    corrections = history.apply_review(review)
    changes = summarize_changes(corrections, first_result)
    return Revision(
        number=0,
        result_uid=generate_uid(),
        created_at=get_utc_now(),
        lesion_count=len(corrections.lesions),
        reviewer=reviewer,
        comment=review.comment,
        changes=history.compare(corrections),
        corrections=None
        if corrections == build_rejection_corrections(first_result, changes.rejected)
        else store_corrections(backend, job, corrections),
        **changes._asdict(),
    )


def store_corrections(backend: Backend, job: Job, corrections: Corrections) -> str:
    """Store `corrections` and return the key. It is content-addressed, so that a repeated request is detected."""
    text = corrections.model_dump_json()
    key = f"{job.prefix}corrections/{hash_strings(text)}.json"
    with backend.scratch.create_directory() as directory:
        (directory / "corrections").write_text(text, encoding="utf-8")
        backend.store.put(key, directory / "corrections")
    erasure.discard_files_if_erased(backend, job.id, backend.jobs.get(job.id))
    return key
