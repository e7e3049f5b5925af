"""Compare two timepoints: register them, match their lesions and propose a PERCIST response."""

from datetime import UTC, datetime

from model_core.comparison.comparability import check_same_patient, check_studies
from model_core.comparison.matching import LesionMatching, match_lesions
from model_core.comparison.percist import assess_follow_up
from model_core.comparison.registration import RigidTransform, register_rigid
from model_core.comparison.schemas import Alignment, Comparison, Percist, ResultCompared
from model_core.comparison.timepoint import Timepoint


def compare_timepoints(baseline: Timepoint, follow_up: Timepoint, allow_different_patients: bool = False) -> Comparison:
    caveats = list(check_same_patient(baseline.patient, follow_up.patient, allow_different_patients))
    alignment = register_rigid(baseline.overview, follow_up.overview)
    transform = RigidTransform.from_alignment(alignment)
    matching = match_lesions(baseline, follow_up, transform)
    caveats += check_studies(baseline, follow_up, alignment.correlation)
    percist = assess_follow_up(baseline, follow_up, matching, transform, caveats).to_percist()
    return build_comparison(baseline, follow_up, alignment, matching, percist)


def build_comparison(
    baseline: Timepoint, follow_up: Timepoint, alignment: Alignment, matching: LesionMatching, percist: Percist
) -> Comparison:
    return Comparison(
        created_at=datetime.now(UTC),
        baseline=describe_result(baseline),
        follow_up=describe_result(follow_up),
        alignment=alignment,
        percist=percist,
        pairs=matching.pairs,
        new=matching.new,
        gone=matching.resolved,
    )


def describe_result(timepoint: Timepoint) -> ResultCompared:
    result = timepoint.result
    return ResultCompared(**dict(result.study), **dict(result), is_reviewed=result.is_reviewed)
