"""FROC analysis: sensitivity against false positives per study, confidence intervals and threshold selection."""

import numpy as np
from pydantic import BaseModel
from scipy import stats

from model_core.imaging.geometry import Array
from model_core.training.evaluation.matching import CaseComparison, group_by_patient

BOOTSTRAP_SAMPLE_COUNT = 2000
INTERVAL_QUANTILES = np.array([0.025, 0.975])
Interval = tuple[float, float]


class FrocPoint(BaseModel):
    threshold: float
    lesions_found: int
    false_findings: int
    sensitivity: float | None
    sensitivity_interval: Interval | None
    false_findings_per_study: float
    false_findings_interval: Interval


def collect_scores(comparisons: list[CaseComparison]) -> list[float]:
    """Return the distinct scores, at which the FROC curve changes, in descending order."""
    scores = {
        score
        for comparison in comparisons
        for score in comparison.lesion_scores + comparison.false_positive_scores
        if score >= 0
    }
    return sorted(scores, reverse=True)


def compute_froc(comparisons: list[CaseComparison], thresholds: list[float]) -> list[FrocPoint]:
    """Return one FROC point per threshold, with 95% confidence intervals.

    Each interval covers both a patient-level bootstrap interval and the exact binomial or Poisson interval. The
    bootstrap accounts for clustering within patients, but has zero width when every lesion is detected.
    """
    patients = list(group_by_patient(comparisons).values())
    true_scores = [np.array([score for case in cases for score in case.lesion_scores]) for cases in patients]
    false_scores = [np.array([score for case in cases for score in case.false_positive_scores]) for cases in patients]
    lesion_counts, study_counts = np.array(list(map(len, true_scores))), np.array(list(map(len, patients)))
    weights = sample_bootstrap_weights(len(patients))

    def compute_point(threshold: float) -> FrocPoint:
        detected_counts, false_positive_counts = (
            np.array([(scores >= threshold).sum() for scores in scores_by_patient])
            for scores_by_patient in (true_scores, false_scores)
        )
        detected_count, lesion_count, false_positive_count = (
            int(detected_counts.sum()),
            int(lesion_counts.sum()),
            int(false_positive_counts.sum()),
        )
        exact_sensitivity_interval = (
            stats.binomtest(detected_count, lesion_count).proportion_ci() if lesion_count else None
        )
        exact_rate_interval = (
            np.nan_to_num(stats.gamma.ppf(INTERVAL_QUANTILES, [false_positive_count, false_positive_count + 1]))
            / study_counts.sum()
        )
        return FrocPoint(
            threshold=threshold,
            lesions_found=detected_count,
            false_findings=false_positive_count,
            sensitivity=detected_count / lesion_count if lesion_count else None,
            sensitivity_interval=_merge_intervals(
                exact_sensitivity_interval, compute_ratio_interval(weights, detected_counts, lesion_counts)
            )
            if exact_sensitivity_interval
            else None,
            false_findings_per_study=false_positive_count / study_counts.sum(),
            false_findings_interval=_merge_intervals(
                exact_rate_interval, compute_ratio_interval(weights, false_positive_counts, study_counts)
            ),
        )

    return list(map(compute_point, thresholds))


def find_threshold(comparisons: list[CaseComparison], target_false_positive_rate: float) -> float:
    """Return the lowest threshold that meets `target_false_positive_rate` per study, midway between two scores."""
    false_positive_scores = sorted(
        (score for comparison in comparisons for score in comparison.false_positive_scores), reverse=True
    )
    allowed_count = int(target_false_positive_rate * len(comparisons) + 1e-9)
    excluded_score = false_positive_scores[allowed_count] if allowed_count < len(false_positive_scores) else 0.0
    return (
        excluded_score + min((score for score in collect_scores(comparisons) if score > excluded_score), default=1.0)
    ) / 2


def sample_bootstrap_weights(patient_count: int) -> Array:
    """Return (BOOTSTRAP_SAMPLE_COUNT, patient_count): how often each patient occurs in each bootstrap sample."""
    return (
        np.random.default_rng(0)
        .multinomial(patient_count, np.full(patient_count, 1 / patient_count), BOOTSTRAP_SAMPLE_COUNT)
        .astype(float)
    )


def compute_ratio_interval(weights: Array, counts: Array, totals: Array) -> Interval:
    """Return the 95% bootstrap interval of sum(counts) / sum(totals). Both arrays have one value per patient."""
    numerators, denominators = weights @ counts, weights @ totals
    low, high = np.quantile(numerators[denominators > 0] / denominators[denominators > 0], INTERVAL_QUANTILES)
    return float(low), float(high)


def _merge_intervals(first: Interval | Array, second: Interval) -> Interval:
    return min(float(first[0]), second[0]), max(float(first[1]), second[1])
