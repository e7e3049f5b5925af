"""Review corrections, stored as differences from revision 1 so that any revision can be rebuilt from revision 1."""

from dataclasses import replace
from typing import NamedTuple

from model_core.errors.files import InvalidMaskEncodingError
from model_core.errors.jobs import UnknownLesionError
from model_core.imaging.geometry import Grid
from model_core.io.rle import are_masks_equal
from model_core.measurement.pet_offset import inherit_pet_offset
from model_core.measurement.requests import Corrections, ReviewedLesion
from model_core.result import Lesion, Point, Result
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from model_core.segmentation.threshold_rules import ThresholdRule


class ReviewChanges(NamedTuple):
    """Tracking UIDs of the lesions that differ from revision 1."""

    added: list[str]
    edited: list[str]
    rejected: list[str]


def build_rejection_corrections(first_result: Result, rejected: list[str]) -> Corrections:
    """Return the corrections that only remove the `rejected` tracking UIDs from revision 1."""
    uids = [lesion.tracking_uid for lesion in first_result.lesions]
    return Corrections(lesions=[ReviewedLesion(tracking_uid=uid) for uid in uids if uid not in rejected])


def normalize_corrections(requested: Corrections, first_result: Result, latest: Corrections) -> Corrections:
    """Fill in omitted masks from `latest`, and clear the masks that equal those of `first_result`."""
    if len({item.tracking_uid for item in requested.lesions}) < len(requested.lesions):
        raise InvalidMaskEncodingError("Two lesions have the same tracking UID.")
    originals = index_original_lesions(first_result)
    latest_by_uid = {lesion.tracking_uid: lesion for lesion in latest.lesions}
    lesions = []
    for lesion in requested.lesions:
        original, mask_source = originals.get(lesion.tracking_uid), lesion
        if lesion.slices is None:
            mask_source = latest_by_uid.get(lesion.tracking_uid, lesion)
            if original is None and mask_source.slices is None:
                raise UnknownLesionError(f"The job has no lesion {lesion.tracking_uid}. A new lesion requires slices.")
        is_original = original and (mask_source.slices is None or are_masks_equal(mask_source.slices, original.slices))
        mask_fields = {
            "slices": mask_source.slices,
            "rule": mask_source.rule and str(ThresholdRule.parse(mask_source.rule)),
        }
        offset = {"pet_offset_mm": _resolve_pet_offset(lesion, latest_by_uid.get(lesion.tracking_uid), original)}
        lesions.append(lesion.model_copy(update=(dict.fromkeys(mask_fields) if is_original else mask_fields) | offset))
    return requested.model_copy(update={"lesions": lesions})


def _resolve_pet_offset(lesion: ReviewedLesion, latest: ReviewedLesion | None, original: Lesion | None) -> Point | None:
    """Return the offset that a reader set: in this review, or in an earlier one if the mask is unchanged."""
    if lesion.pet_offset_mm or not (latest and latest.pet_offset_mm):
        return lesion.pet_offset_mm
    latest_slices = latest.slices or (original.slices if original else [])
    return latest.pet_offset_mm if not lesion.slices or are_masks_equal(lesion.slices, latest_slices) else None


def summarize_changes(corrections: Corrections, first_result: Result) -> ReviewChanges:
    original_uids = [lesion.tracking_uid for lesion in first_result.lesions]
    accepted_uids = {lesion.tracking_uid for lesion in corrections.lesions}
    return ReviewChanges(
        added=[lesion.tracking_uid for lesion in corrections.lesions if lesion.tracking_uid not in original_uids],
        edited=[
            lesion.tracking_uid
            for lesion in corrections.lesions
            if lesion.tracking_uid in original_uids and (lesion.slices or lesion.pet_offset_mm)
        ],
        rejected=sorted(set(original_uids) - accepted_uids),
    )


def build_corrected_masks(corrections: Corrections, first_result: Result, scan: Scan) -> list[LesionMask]:
    originals, masks = index_original_lesions(first_result), []
    for lesion in corrections.lesions:
        mask = _build_lesion_mask(lesion, original := originals.get(lesion.tracking_uid), scan.ct.grid)
        if original and not lesion.slices:
            is_unmoved = lesion.pet_offset_mm in (None, original.pet_offset_mm)
            geometry = original.get_geometry(is_same_pet=is_unmoved)
            masks.append(
                replace(mask, geometry=geometry, pet_offset_mm=lesion.pet_offset_mm or original.get_mask_offset())
            )
        elif lesion.pet_offset_mm:
            masks.append(replace(mask, pet_offset_mm=lesion.pet_offset_mm))
        else:
            masks.append(inherit_pet_offset(mask, first_result, scan.suv))
    return masks


def index_original_lesions(first_result: Result) -> dict[str, Lesion]:
    return {lesion.tracking_uid: lesion for lesion in (*first_result.lesions, *first_result.candidates)}


def _build_lesion_mask(lesion: ReviewedLesion, original: Lesion | None, ct_grid: Grid) -> LesionMask:
    slices = lesion.slices or (original.slices if original else [])
    mask = LesionMask(
        CroppedMask.from_rle(slices, ct_grid), kind=lesion.kind, rule=lesion.rule, tracking_uid=lesion.tracking_uid
    )
    if original is None:
        return mask
    return replace(
        mask,
        origin="edited" if lesion.slices and original.origin != "reader" else original.origin or "model",
        label=original.label,
        rule=lesion.rule if lesion.slices else original.rule,
        score=original.score,
        slice_scores={lesion_slice.slice_index: lesion_slice.score for lesion_slice in original.slices},
    )
