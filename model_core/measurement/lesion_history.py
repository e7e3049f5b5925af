"""The last state of every lesion that a job's revisions have had. Each revision is derived from its predecessor."""

import math
from collections.abc import Iterable, Sequence

from model_core.errors.files import InvalidMaskEncodingError
from model_core.errors.jobs import UnknownLesionError
from model_core.io.rle import are_masks_equal, find_overlapping_pairs
from model_core.measurement.corrections import index_original_lesions, normalize_corrections
from model_core.measurement.requests import Corrections, ReviewedLesion, ReviewRequest
from model_core.result import MaskSlice, Point, Result, RevisionChanges

POSITION_TOLERANCE_MM = 1e-3  # a result rounds the liver's centre, and clients send that value back


class LesionHistory:
    """The lesions of revisions 1 to n, by tracking UID. `revisions` has the corrections of each, in order."""

    def __init__(self, first_result: Result, revisions: list[Corrections]) -> None:
        self._first_result, self._predecessor = first_result, revisions[-1]
        self._originals = index_original_lesions(first_result)
        self._lesions = _index_by_uid(
            lesion for corrections in revisions for lesion in (*corrections.rejected_lesions, *corrections.lesions)
        )
        self._accepted = _index_by_uid(self._predecessor.lesions)

    def list_rejected(self) -> list[ReviewedLesion]:
        """Return the last state of each lesion that revision n lacks."""
        return [lesion for uid, lesion in self._lesions.items() if uid not in self._accepted]

    def apply_review(self, review: ReviewRequest) -> Corrections:
        """Return the corrections of the next revision. What `review` omits keeps its last value."""
        rejected_uids = {*(review.rejected or []), *_index_by_uid(review.rejected_lesions)}
        if review.lesions is None:
            if unknown_uids := set(review.rejected or []) - self._lesions.keys():
                raise UnknownLesionError(f"The job has no lesion with the tracking UID {min(unknown_uids)}.")
            uids = dict.fromkeys([*(lesion.tracking_uid for lesion in self._first_result.lesions), *self._accepted])
            lesions = [self._lesions[uid] for uid in uids if uid not in rejected_uids]
        elif conflicting_uids := rejected_uids & _index_by_uid(review.lesions).keys():
            raise InvalidMaskEncodingError(f"Lesion {min(conflicting_uids)} is both accepted and rejected.")
        else:
            lesions = self._complete_lesions(review.lesions)
        self._check_overlap(lesions)
        return Corrections(
            lesions=lesions,
            rejected_lesions=self._complete_lesions(review.rejected_lesions),
            liver_mm=review.liver_mm if "liver_mm" in review.model_fields_set else self._predecessor.liver_mm,
            focus_labels=self._predecessor.focus_labels if review.focus_labels is None else review.focus_labels,
        )

    def compare(self, successor: Corrections) -> RevisionChanges:
        """Return what `successor` changes in revision n."""
        accepted = _index_by_uid(successor.lesions)
        pairs = [(self._lesions[uid], lesion) for uid, lesion in accepted.items() if uid in self._lesions]
        return RevisionChanges(
            added=[uid for uid in accepted if uid not in self._lesions],
            restored=[uid for uid in accepted if uid in self._lesions and uid not in self._accepted],
            edited=[new.tracking_uid for old, new in pairs if not self._have_same_geometry(old, new)],
            relabelled=[new.tracking_uid for old, new in pairs if old.kind != new.kind],
            rejected=[uid for uid in self._accepted if uid not in accepted],
            liver_moved=not _are_positions_equal(successor.liver_mm, self._predecessor.liver_mm),
            relabelled_focus_count=len(
                {label.suv_max_mm for label in {*successor.focus_labels} ^ {*self._predecessor.focus_labels}}
            ),
        )

    def _complete_lesions(self, requested: list[ReviewedLesion]) -> list[ReviewedLesion]:
        """Fill in each omitted mask and kind from the lesion's last state."""
        lesions = [
            lesion.model_copy(update={"kind": last.kind})
            if "kind" not in lesion.model_fields_set and (last := self._lesions.get(lesion.tracking_uid))
            else lesion
            for lesion in requested
        ]
        last_states = Corrections(lesions=list(self._lesions.values()))
        return normalize_corrections(Corrections(lesions=lesions), self._first_result, last_states).lesions

    def _check_overlap(self, lesions: list[ReviewedLesion]) -> None:
        """Raise if two lesions share a voxel, unless they already did, as the structures of a mask file may."""
        if pairs := find_overlapping_pairs(self._get_masks(lesions)):
            pairs -= find_overlapping_pairs(self._get_masks(self._predecessor.lesions))
            pairs -= find_overlapping_pairs({uid: lesion.slices for uid, lesion in self._originals.items()})
        if pairs:
            first, second = min(pairs)
            raise InvalidMaskEncodingError(
                f"Lesions {first} and {second} overlap. Remove the shared voxels from one of them, or reject it."
            )

    def _have_same_geometry(self, first: ReviewedLesion, second: ReviewedLesion) -> bool:
        are_equal = are_masks_equal(self._get_mask(first), self._get_mask(second))
        return are_equal and first.pet_offset_mm == second.pet_offset_mm

    def _get_masks(self, lesions: list[ReviewedLesion]) -> dict[str, Sequence[MaskSlice]]:
        return {lesion.tracking_uid: self._get_mask(lesion) for lesion in lesions}

    def _get_mask(self, lesion: ReviewedLesion) -> Sequence[MaskSlice]:
        return lesion.slices or self._originals[lesion.tracking_uid].slices


def _are_positions_equal(first: Point | None, second: Point | None) -> bool:
    return math.dist(first, second) < POSITION_TOLERANCE_MM if first and second else first == second


def _index_by_uid(lesions: Iterable[ReviewedLesion]) -> dict[str, ReviewedLesion]:
    return {lesion.tracking_uid: lesion for lesion in lesions}
