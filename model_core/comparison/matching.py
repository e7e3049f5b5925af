"""Match the lesions of a follow-up study to those of its baseline."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from model_core.comparison.comparability import has_same_peak_method
from model_core.comparison.registration import IDENTITY, RigidTransform
from model_core.comparison.schemas import (
    LesionCompared,
    LesionMeasurements,
    LesionPair,
    Unpaired,
    compute_percent_change,
)
from model_core.comparison.timepoint import Timepoint
from model_core.imaging.geometry import Array
from model_core.result import Lesion

MAX_MATCH_GAP_MM = 20.0  # between two masks of one lesion; allows for breathing, which rigid registration leaves


@dataclass(frozen=True)
class LesionMatching:
    pairs: list[LesionPair]
    new: list[Unpaired]
    resolved: list[Unpaired]


@dataclass(frozen=True, eq=False)
class PositionedLesion:
    """A lesion with its voxel centres and centroid in the coordinates in which it is matched."""

    lesion: Lesion
    points: Array
    centroid_mm: Array


def list_positioned_lesions(timepoint: Timepoint, transform: RigidTransform) -> list[PositionedLesion]:
    return [
        PositionedLesion(
            lesion, transform(timepoint.get_lesion_points(lesion)), transform(np.array(lesion.centroid_mm))
        )
        for lesion in timepoint.result.lesions
    ]


def assign_lesions(before: list[PositionedLesion], after: list[PositionedLesion]) -> list[tuple[int, int]]:
    """Return the index pairs that match lesions one to one with maximum total similarity.

    A fragmented mass matches its nearest large fragment.
    """
    trees = [KDTree(lesion.points) for lesion in after]
    similarity = np.zeros((len(before), len(after)))
    for row, column in np.ndindex(similarity.shape):
        if _is_within_match_gap(before[row].points, trees[column]):
            similarity[row, column] = _compute_similarity(before[row], after[column])
    rows, columns = linear_sum_assignment(similarity, maximize=True)
    return [pair for pair in zip(rows.tolist(), columns.tolist(), strict=True) if similarity[pair]]


def match_lesions(baseline: Timepoint, follow_up: Timepoint, transform: RigidTransform) -> LesionMatching:
    before, after = baseline.result.lesions, follow_up.result.lesions
    assignments = assign_lesions(
        list_positioned_lesions(baseline, transform), list_positioned_lesions(follow_up, IDENTITY)
    )
    is_peak_comparable = has_same_peak_method(baseline.result.study, follow_up.result.study)
    pairs = [_build_pair(before[row], after[column], transform, is_peak_comparable) for row, column in assignments]
    matched_baseline_ids = {pair.baseline.id for pair in pairs}
    matched_follow_up_ids = {pair.follow_up.id for pair in pairs}
    return LesionMatching(
        pairs,
        new=[
            _build_unpaired(lesion, follow_up, baseline, transform.inverse)
            for lesion in after
            if lesion.id not in matched_follow_up_ids
        ],
        resolved=[
            _build_unpaired(lesion, baseline, follow_up, transform)
            for lesion in before
            if lesion.id not in matched_baseline_ids
        ],
    )


def _is_within_match_gap(points: Array, tree: KDTree) -> bool:
    if (points.min(axis=0) > tree.maxes + MAX_MATCH_GAP_MM).any() or (
        points.max(axis=0) < tree.mins - MAX_MATCH_GAP_MM
    ).any():
        return False
    return bool(np.isfinite(tree.query(points, distance_upper_bound=MAX_MATCH_GAP_MM)[0]).any())


def _compute_similarity(before: PositionedLesion, after: PositionedLesion) -> float:
    """Return a score in (0, 1] that decreases with centroid distance and with the difference in volume."""
    lesions = before.lesion, after.lesion
    scale_mm = (MAX_MATCH_GAP_MM + max(lesion.longest_diameter_mm for lesion in lesions)) / 2
    smaller, larger = sorted(max(lesion.volume_ml, 1e-3) for lesion in lesions)
    distance_mm = float(np.linalg.norm(before.centroid_mm - after.centroid_mm))
    return float(np.exp(-distance_mm / scale_mm) * (smaller / larger) ** (1 / 3))


def _compute_centroid_distance_mm(before: Lesion, after: Lesion, transform: RigidTransform) -> float:
    return float(np.linalg.norm(transform(np.array(before.centroid_mm)) - after.centroid_mm))


def _build_pair(before: Lesion, after: Lesion, transform: RigidTransform, is_peak_comparable: bool) -> LesionPair:
    changes = {
        name: compute_percent_change(getattr(before, name), getattr(after, name))
        for name in LesionMeasurements.model_fields
    }
    if not is_peak_comparable:
        changes |= {"suv_peak": None, "sul_peak": None}
    return LesionPair(
        baseline=LesionCompared.model_validate(dict(before)),
        follow_up=LesionCompared.model_validate(dict(after)),
        distance_mm=round(_compute_centroid_distance_mm(before, after, transform), 1),
        change_percent=LesionMeasurements.model_validate(changes),
    )


def _build_unpaired(lesion: Lesion, own: Timepoint, other: Timepoint, to_other: RigidTransform) -> Unpaired:
    site_points = to_other(own.get_lesion_points(lesion))
    site_suv_peak = other.estimate_suv_peak(site_points)
    return Unpaired(
        **dict(lesion),
        site_mm=to_other(np.array(lesion.centroid_mm)).round(1).tolist(),
        is_in_view=other.is_in_view(site_points),
        site_suv_peak=site_suv_peak,
        is_unsegmented=site_suv_peak is not None and site_suv_peak > other.result.reference.max_normal_suv,
    )
