"""Matching of predicted lesions to a case's ground truth, and the Dice coefficient."""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.inference.detection import DetectedLesion
from model_core.measurement.measurements import compute_volume_ml
from model_core.training.datasets.cases import IGNORE_LABEL

CONNECTIVITY = ndimage.generate_binary_structure(3, 2)  # 18-connectivity, as in autoPET


@dataclass(frozen=True)
class MatchResult:
    """The result for one predicted lesion. There is none if it overlaps ignored voxels and no true lesion."""

    score: float
    predicted_ml: float  # excluding ignored voxels
    overlap_ml: float
    is_false_positive: bool


@dataclass(frozen=True)
class MaskAgreement:
    """How a ground-truth lesion's mask agrees with that of the top-scoring prediction that overlaps it."""

    score: float
    dice: float
    volume_ratio: float  # predicted over labelled


@dataclass(frozen=True)
class CaseComparison:
    """The match results of one case. Predictions of any score are included, so any threshold can be applied."""

    case: str
    patient: str
    lesion_ml: list[float]  # volume of each ground-truth lesion
    lesion_scores: list[float]  # per ground-truth lesion, the top score of an overlapping prediction, or -1
    matches: list[MatchResult]
    agreements: list[MaskAgreement] = field(default_factory=list)  # one per detected ground-truth lesion

    @property
    def false_positive_scores(self) -> list[float]:
        return [match.score for match in self.matches if match.is_false_positive]

    def select_matches(self, threshold: float) -> list[MatchResult]:
        return [match for match in self.matches if match.score >= threshold]

    def list_missed_ml(self, threshold: float) -> list[float]:
        return [ml for ml, score in zip(self.lesion_ml, self.lesion_scores, strict=True) if score < threshold]


class GroundTruth:
    """A case's labels, split into lesions by connected components."""

    def __init__(self, case: str, patient: str, labels: Volume) -> None:
        self.case, self.patient, self.labels = case, patient, labels
        self.components = np.zeros(labels.grid.shape, np.int32)
        self.lesion_ml: list[float] = []
        is_lesion = (labels.voxels > 0) & (labels.voxels != IGNORE_LABEL)
        if is_lesion.any():
            outer_box = find_bounding_box(is_lesion)  # labelling a whole thin-slice CT takes seconds
            self.components[outer_box], _ = ndimage.label(is_lesion[outer_box], CONNECTIVITY)
            components = Volume(self.components, labels.grid).crop(outer_box)
            self.lesion_ml = [
                compute_volume_ml(Volume(components.voxels[box] == number, components.grid.crop(box)))
                for number, box in enumerate(ndimage.find_objects(components.voxels), start=1)
            ]

    def match_lesions(self, lesions: list[DetectedLesion]) -> CaseComparison:
        """Match `lesions`, which are ordered by descending score."""
        best_scores, matches = np.full(len(self.lesion_ml), -1.0), []
        agreements: dict[int, MaskAgreement] = {}
        for lesion in lesions:
            labels, mask, grid = self.labels.voxels[lesion.bounding_box], lesion.mask.voxels, lesion.mask.grid
            overlap, ignored = mask & (labels == lesion.label), mask & (labels == IGNORE_LABEL)
            overlapped_indices = np.unique(self.components[lesion.bounding_box][overlap]) - 1
            best_scores[overlapped_indices] = best_scores[overlapped_indices].clip(min=lesion.score)
            if overlap.any() or not ignored.any():
                predicted_ml, overlap_ml = (
                    compute_volume_ml(Volume(mask & ~ignored, grid)),
                    compute_volume_ml(Volume(overlap, grid)),
                )
                matches.append(MatchResult(lesion.score, predicted_ml, overlap_ml, is_false_positive=not overlap.any()))
                for index in set(overlapped_indices.tolist()) - agreements.keys():
                    shared = overlap & (self.components[lesion.bounding_box] == index + 1)
                    dice = 2 * compute_volume_ml(Volume(shared, grid)) / (predicted_ml + self.lesion_ml[index])
                    agreements[index] = MaskAgreement(lesion.score, dice, predicted_ml / self.lesion_ml[index])
        return CaseComparison(
            self.case, self.patient, self.lesion_ml, best_scores.tolist(), matches, list(agreements.values())
        )


def compute_dice(comparisons: list[CaseComparison], threshold: float) -> float | None:
    """Return the Dice of the pooled `comparisons`, or None if they have no ground-truth lesion."""
    labelled_ml = sum(sum(comparison.lesion_ml) for comparison in comparisons)
    matches = [match for comparison in comparisons for match in comparison.select_matches(threshold)]
    predicted_ml = sum(match.predicted_ml for match in matches)
    overlap_ml = sum(match.overlap_ml for match in matches)
    return 2 * overlap_ml / (labelled_ml + predicted_ml) if labelled_ml else None


def group_by_patient(comparisons: list[CaseComparison]) -> dict[str, list[CaseComparison]]:
    grouped: dict[str, list[CaseComparison]] = {}
    for comparison in comparisons:
        grouped.setdefault(comparison.patient, []).append(comparison)
    return grouped


def compute_dice_by_patient(comparisons: list[CaseComparison], threshold: float) -> dict[str, float]:
    """Return the Dice of each patient who has a ground-truth lesion."""
    scores = {patient: compute_dice(cases, threshold) for patient, cases in group_by_patient(comparisons).items()}
    return {patient: score for patient, score in scores.items() if score is not None}
