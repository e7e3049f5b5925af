"""Compare a model with a baseline on the same cases, each at its own score threshold."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from model_core.imaging.geometry import Array
from model_core.training.evaluation.froc import Interval, compute_ratio_interval, sample_bootstrap_weights
from model_core.training.evaluation.metrics import CaseScore, Metrics

MIN_VERDICT_PATIENTS = 5  # a bootstrap over fewer patients gives an interval that is far too narrow
MIN_DICE_DROP = 0.05  # of a case that is listed as worse

type Verdict = Literal["better", "worse", "mixed", "undecided"]
VERDICT_TEXTS: dict[Verdict, str] = {
    "better": "is better than",
    "worse": "is worse than",
    "mixed": "is better in one metric and worse in another than",
    "undecided": "is not shown by these cases to differ from",
}


class PairedDifference(BaseModel):
    model: float
    baseline: float
    difference: float = Field(description="The model's value minus the baseline's.")
    interval: Interval | None = Field(description="The 95% bootstrap interval over patients. Null if they are too few.")

    @classmethod
    def from_patients(cls, values: Array, baseline_values: Array, totals: Array) -> Self:
        """Compare sum(values) / sum(totals) with the same ratio for the baseline. Arrays have one entry per patient."""
        value, baseline_value = values.sum() / totals.sum(), baseline_values.sum() / totals.sum()
        interval = None
        if np.count_nonzero(totals) >= MIN_VERDICT_PATIENTS:
            interval = compute_ratio_interval(sample_bootstrap_weights(len(totals)), values - baseline_values, totals)
        return cls(model=value, baseline=baseline_value, difference=value - baseline_value, interval=interval)

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is above or below zero, and otherwise 0."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


class WorseCase(BaseModel):
    model: CaseScore
    baseline: CaseScore

    def format_line(self) -> str:
        new, old = self.model, self.baseline
        dice_text = "" if new.dice is None else f"Dice {new.dice:.2f} (baseline {old.dice:.2f}), "
        return (
            f"Worse: {new.case}: {dice_text}{new.lesions_missed} missed ({old.lesions_missed}), "
            f"{new.false_findings} false positives ({old.false_findings})"
        )


class BaselineComparison(BaseModel):
    model: str = Field(description="The baseline's name.")
    model_version: str
    was_trained_on: bool
    verdict: Verdict
    differences: dict[str, PairedDifference]
    worse_cases: list[WorseCase]

    @classmethod
    def from_metrics(cls, metrics: Metrics, baseline: Metrics) -> Self:
        """Compare the cases that both models scored."""
        baseline_cases = {case.case: case for case in baseline.cases}
        pairs = [(case, baseline_cases[case.case]) for case in metrics.cases if case.case in baseline_cases]
        patients, patient_indices = np.unique([case.patient for case, _ in pairs], return_inverse=True)

        def sum_by_patient(count: Callable[[CaseScore], int]) -> list[Array]:
            return [np.bincount(patient_indices, [count(pair[side]) for pair in pairs]) for side in range(2)]

        lesion_counts = sum_by_patient(lambda case: case.lesions)[0]
        dice, baseline_dice = (
            np.array([scores.dice_by_patient.get(patient, 0) for patient in patients]) for scores in (metrics, baseline)
        )
        columns = {
            "dice": (dice, baseline_dice, (lesion_counts > 0).astype(float)),
            "lesion_sensitivity": (*sum_by_patient(lambda case: case.lesions - case.lesions_missed), lesion_counts),
            "false_findings_per_study": (
                *sum_by_patient(lambda case: case.false_findings),
                np.bincount(patient_indices),
            ),
        }
        differences = {
            name: PairedDifference.from_patients(*arrays) for name, arrays in columns.items() if arrays[-1].any()
        }
        return cls(
            model=baseline.model,
            model_version=baseline.model_version,
            was_trained_on=baseline.was_trained_on,
            verdict=_decide_verdict(differences),
            differences=differences,
            worse_cases=[WorseCase(model=new, baseline=old) for new, old in pairs if _is_worse(new, old)],
        )

    def format_summary(self, model_name: str) -> list[str]:
        lines = []
        for name, entry in self.differences.items():
            interval = "95% CI {:+.3f} to {:+.3f}".format(*entry.interval) if entry.interval else "too few patients"
            lines.append(
                f"{name}: {entry.model:.3f} against {entry.baseline:.3f}, {entry.difference:+.3f} ({interval})"
            )
        return [
            *lines,
            *(case.format_line() for case in self.worse_cases),
            *[f"{self.model} was trained on these cases, which favours it."] * self.was_trained_on,
            f"{model_name} {VERDICT_TEXTS[self.verdict]} {self.model}.",
        ]


def _decide_verdict(differences: dict[str, PairedDifference]) -> Verdict:
    gains = {entry.sign * (-1 if name == "false_findings_per_study" else 1) for name, entry in differences.items()}
    if 1 in gains:
        return "mixed" if -1 in gains else "better"
    return "worse" if -1 in gains else "undecided"


def _is_worse(case: CaseScore, baseline: CaseScore) -> bool:
    return (
        case.lesions_missed > baseline.lesions_missed
        or case.false_findings > baseline.false_findings
        or (baseline.dice or 0) - (case.dice or 0) >= MIN_DICE_DROP
    )
