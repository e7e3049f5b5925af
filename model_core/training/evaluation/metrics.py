"""The schema of metrics.json, and the computation of its values from case comparisons."""

from collections import defaultdict
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from model_core.inference.bundle import Validation
from model_core.result import AnalysisWarning
from model_core.training.evaluation.froc import (
    FrocPoint,
    Interval,
    collect_scores,
    compute_froc,
    compute_ratio_interval,
    find_threshold,
    sample_bootstrap_weights,
)
from model_core.training.evaluation.matching import (
    CaseComparison,
    compute_dice,
    compute_dice_by_patient,
    group_by_patient,
)

MAX_FROC_POINTS = 300
MIN_DICE_IMPROVEMENT = 0.005
TRAINING_OVERLAP_NOTE = (
    "The model was trained on a dataset of this name without holding these cases out, so the metrics are optimistic."
)


class CaseScore(BaseModel):
    case: str
    patient: str
    dice: float | None
    lesions: int
    lesions_missed: int
    false_findings: int

    @classmethod
    def from_comparison(cls, comparison: CaseComparison, threshold: float) -> Self:
        return cls(
            case=comparison.case,
            patient=comparison.patient,
            dice=compute_dice([comparison], threshold),
            lesions=len(comparison.lesion_ml),
            lesions_missed=len(comparison.list_missed_ml(threshold)),
            false_findings=sum(match.is_false_positive for match in comparison.select_matches(threshold)),
        )


class ThresholdProposal(BaseModel):
    """Thresholds tuned on the evaluated cases. The metrics here are therefore optimistic."""

    wanted_false_findings_per_study: float
    score_threshold: float = Field(ge=0, le=1)
    mask_threshold: float = Field(gt=0, lt=1)
    dice: float | None
    lesion_sensitivity: float | None
    false_findings_per_study: float

    @classmethod
    def select_best(
        cls, by_mask_threshold: dict[float, list[CaseComparison]], target_false_positive_rate: float
    ) -> Self:
        """Use the first mask threshold (the model's) unless another improves Dice by over MIN_DICE_IMPROVEMENT."""
        proposals = [
            cls._evaluate_mask_threshold(mask, comparisons, target_false_positive_rate)
            for mask, comparisons in by_mask_threshold.items()
        ]
        best = max(proposals, key=lambda proposal: proposal.dice or 0)
        return best if (best.dice or 0) > (proposals[0].dice or 0) + MIN_DICE_IMPROVEMENT else proposals[0]

    @classmethod
    def _evaluate_mask_threshold(
        cls, mask_threshold: float, comparisons: list[CaseComparison], target_false_positive_rate: float
    ) -> Self:
        threshold = find_threshold(comparisons, target_false_positive_rate)
        (point,), dice_scores = (
            compute_froc(comparisons, [threshold]),
            list(compute_dice_by_patient(comparisons, threshold).values()),
        )
        return cls(
            wanted_false_findings_per_study=target_false_positive_rate,
            score_threshold=threshold,
            mask_threshold=mask_threshold,
            dice=float(np.mean(dice_scores)) if dice_scores else None,
            lesion_sensitivity=point.sensitivity,
            false_findings_per_study=point.false_findings_per_study,
        )


class Metrics(BaseModel):
    model: str
    model_version: str
    dataset: str
    fold: int | None
    cases_in_dataset: int
    not_scored: dict[str, str] = Field(description="The error message of each selected case that could not be scored.")
    left_out: list[str] = Field(description="Messages about files and names that were not read as cases.")
    warnings: dict[str, list[AnalysisWarning]] = Field(description="The warnings of scored cases, by case name.")
    lesion_labels: list[str] = Field(description="The labels or structures that counted as lesions.")
    was_trained_on: bool = Field(
        description="Whether the model was trained on a dataset of this name without holding these cases out."
    )
    used_pet: bool
    cases_with_pet: int
    score_threshold: float
    patients: int
    studies: int
    lesions: int
    lesions_found: int
    false_findings: int
    dice: float | None = Field(description="The mean over the patients who have a labelled lesion.")
    dice_interval: Interval | None = Field(description="The 95% bootstrap interval over those patients.")
    lesion_sensitivity: float | None
    lesion_sensitivity_interval: Interval | None
    false_findings_per_study: float
    false_findings_interval: Interval
    false_positive_ml: float
    false_negative_ml: float
    box: dict[str, float | None]
    mask: dict[str, float | None]
    proposal: ThresholdProposal
    dice_by_patient: dict[str, float]
    cases: list[CaseScore]
    froc: list[FrocPoint]

    def get_summary_metrics(self) -> dict[str, float]:
        names = {"dice", "lesion_sensitivity", "false_findings_per_study", "false_positive_ml", "false_negative_ml"}
        values = self.model_dump(include=names)
        for name in ("dice", "lesion_sensitivity", "false_findings"):
            values |= dict(zip((f"{name}_low", f"{name}_high"), getattr(self, f"{name}_interval") or (), strict=False))
        values |= {
            f"{iou_type}_{name}": value
            for iou_type in ("box", "mask")
            for name, value in getattr(self, iou_type).items()
        }
        return {name: round(value, 4) for name, value in sorted(values.items()) if value is not None}

    def to_validation(self) -> Validation:
        return Validation(
            dataset=self.dataset,
            folds=None if self.fold is None else [self.fold],
            studies=self.studies,
            lesions=self.lesions,
            metrics=self.get_summary_metrics(),
        )

    def format_summary(self) -> list[str]:
        """Return sentences that summarize the scored and skipped cases, the results and the proposed thresholds."""
        fold_note = "" if self.fold is None else f" Only fold {self.fold} was selected; --fold all scores every case."
        proposal = self.proposal
        return [
            f"Scored {self.studies} of the {self.cases_in_dataset} cases of {self.dataset}, from {self.patients} "
            f"patients, {self.cases_with_pet} of the cases with PET.{fold_note}",
            *self.left_out,
            *(f"Not scored: {case}: {cause}" for case, cause in self.not_scored.items()),
            *self._format_warnings(),
            *[TRAINING_OVERLAP_NOTE] * self.was_trained_on,
            f"These labels counted as lesions: {', '.join(self.lesion_labels) or 'none'}. --structure selects others.",
            f"At a score threshold of {self.score_threshold:g}, the model detected {self.lesions_found} of "
            f"{self.lesions} lesions, with {self.false_findings} false positives.",
            f"For at most {proposal.wanted_false_findings_per_study:g} false positives per study, these cases suggest "
            f"a score threshold of {proposal.score_threshold:.3f} and a mask threshold of {proposal.mask_threshold:g}.",
        ]

    def _format_warnings(self) -> list[str]:
        details_by_code = defaultdict(list)
        for case, warnings in self.warnings.items():
            for warning in warnings:
                details_by_code[warning.code].append(f"{case}: {warning.detail}")
        return [
            f"Warning {code}, in {len(details)} of the cases, such as {details[0]}"
            for code, details in details_by_code.items()
        ]


def compute_metric_fields(comparisons: list[CaseComparison], threshold: float) -> dict[str, object]:
    dice_scores = compute_dice_by_patient(comparisons, threshold)
    values, scores = np.array(list(dice_scores.values())), collect_scores(comparisons)
    operating_point, *curve = compute_froc(comparisons, [threshold, *scores[:: len(scores) // MAX_FROC_POINTS + 1]])
    false_positive_ml = [
        sum(match.predicted_ml for match in case.select_matches(threshold) if match.is_false_positive)
        for case in comparisons
    ]
    return {
        "score_threshold": threshold,
        "patients": len(group_by_patient(comparisons)),
        "studies": len(comparisons),
        "lesions": sum(len(comparison.lesion_ml) for comparison in comparisons),
        "lesions_found": operating_point.lesions_found,
        "false_findings": operating_point.false_findings,
        "dice": values.mean() if dice_scores else None,
        "dice_interval": compute_ratio_interval(
            sample_bootstrap_weights(len(dice_scores)), values, np.ones(len(dice_scores))
        )
        if dice_scores
        else None,
        "lesion_sensitivity": operating_point.sensitivity,
        "lesion_sensitivity_interval": operating_point.sensitivity_interval,
        "false_findings_per_study": operating_point.false_findings_per_study,
        "false_findings_interval": operating_point.false_findings_interval,
        "false_positive_ml": np.mean(false_positive_ml),
        "false_negative_ml": np.mean([sum(comparison.list_missed_ml(threshold)) for comparison in comparisons]),
        "dice_by_patient": dice_scores,
        "cases": [CaseScore.from_comparison(comparison, threshold) for comparison in comparisons],
        "froc": curve,
    }
