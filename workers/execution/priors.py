"""The analysis of an earlier study from a source: restore its signed review, or else run the model."""

from model_core.dicom.archived_review import ArchivedReview, find_archived_review
from model_core.dicom.study import Study
from model_core.dicom.uids import generate_uid
from model_core.errors import McifError
from model_core.inference.runtime import Model
from model_core.outputs.artifact_names import list_artifact_names
from model_core.pipeline import AnalysisOutput, StageTimer, analyse_study
from model_core.restoration import build_corrections, measure_archived_review
from model_core.result import AnalysisWarning
from workers.backend import Backend
from workers.jobs.record import Job, Revision
from workers.jobs.reviews import store_corrections
from workers.jobs.states.worker_events import RestoredReview


def analyse_prior(
    backend: Backend, job: Job, study: Study, model: Model, timer: StageTimer
) -> tuple[AnalysisOutput, RestoredReview | None]:
    """Return the analysis for revision 1 and, if it measures a signed review's masks, that review as revision 2."""
    warnings = []
    try:
        if review := find_archived_review(study):
            options = review.merge_options(job.options)
            analysis = measure_archived_review(study.with_options(options), review, timer)
            return analysis, RestoredReview(
                _build_revision(backend, job, review, analysis.result.has_pet), options, review.report_uid
            )
    except McifError as error:
        detail = f"The study has a signed review that could not be restored, so the model was run. {error.detail}"
        warnings.append(AnalysisWarning(code="review_not_restored", detail=detail))
    analysis = analyse_study(study, model, timer)
    return analysis.with_result_fields(warnings=analysis.result.warnings + warnings), None


def _build_revision(backend: Backend, job: Job, review: ArchivedReview, has_pet: bool) -> Revision:
    return Revision(
        is_exported=True,
        requested=list_artifact_names(has_pet),
        number=2,
        result_uid=generate_uid(),
        created_at=review.signed_at,
        lesion_count=len(review.lesions),
        reviewer=review.reviewer,
        comment=review.comment,
        corrections=store_corrections(backend, job, build_corrections(review)),
    )
