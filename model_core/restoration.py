"""Measure the masks of a signed review that was archived with its study."""

from model_core.dicom.archived_review import ArchivedLesion, ArchivedReview
from model_core.dicom.segmentations.structures import list_structures
from model_core.dicom.study import Study
from model_core.errors.study import InvalidMaskError
from model_core.imaging.mask_resampling import resample_mask_parts
from model_core.measurement.other_uptake import get_focus_labels
from model_core.measurement.reference_regions import measure_reference_regions
from model_core.measurement.requests import Corrections, ReviewedLesion
from model_core.pipeline import AnalysisOutput, StageTimer, build_analysis
from model_core.result import AnalysisWarning, Lesion, is_significant_suv_ratio
from model_core.scan import Scan, load_dicom_scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask

MAX_VOLUME_DIFFERENCE = 0.02  # as a fraction of the signed volume


def measure_archived_review(study: Study, review: ArchivedReview, timer: StageTimer) -> AnalysisOutput:
    """Measure the lesions of `review` again. `study.options` must come from `review.merge_options`."""
    scan = load_dicom_scan(study, study.options.region or "all", tracers=None)
    timer("measure")
    masks = [_read_mask(review, lesion, scan) for lesion in review.lesions]
    reference = measure_reference_regions(scan, review.state.liver_mm)
    analysis = build_analysis(scan, masks, reference, scan.warnings, get_focus_labels(review.state.labelled_foci))
    warnings = _compare_with_signed_values(list(zip(review.lesions, analysis.result.lesions, strict=True)))
    return analysis.with_result_fields(warnings=analysis.result.warnings + warnings)


def build_corrections(review: ArchivedReview) -> Corrections:
    """Return the corrections that keep every lesion of `measure_archived_review` unchanged."""
    lesions = [ReviewedLesion(tracking_uid=lesion.tracking_uid, kind=lesion.kind) for lesion in review.lesions]
    focus_labels = get_focus_labels(review.state.labelled_foci)
    return Corrections(lesions=lesions, liver_mm=review.state.liver_mm, focus_labels=focus_labels)


def _read_mask(review: ArchivedReview, lesion: ArchivedLesion, scan: Scan) -> LesionMask:
    segments = (item for item in list_structures([review.seg]) if item.number == lesion.segment_number)
    if not (parts := [part for segment in segments for part in segment.read_masks([scan.ct.grid])]):
        raise InvalidMaskError(f"Segment {lesion.segment_number} of its SEG is empty.")
    resampled = resample_mask_parts(parts, scan.ct.grid, f"Segment {lesion.segment_number}")
    return LesionMask(
        CroppedMask.from_array(resampled.voxels, resampled.bounding_box, scan.ct.grid),
        origin=lesion.origin,
        label=lesion.label,
        kind=lesion.kind,
        rule=lesion.rule,
        tracking_uid=lesion.tracking_uid,
        geometry=lesion.geometry,
        pet_offset_mm=lesion.pet_offset_mm,
    )


def _compare_with_signed_values(pairs: list[tuple[ArchivedLesion, Lesion]]) -> list[AnalysisWarning]:
    differences, suv_ratios = [], []
    for archived, lesion in pairs:
        signed_ml, signed_suv = archived.signed_values["volume_ml"], archived.signed_values.get("suv_max")
        if abs(lesion.volume_ml - signed_ml) > MAX_VOLUME_DIFFERENCE * signed_ml:
            differences.append(f"lesion {lesion.id} has {lesion.volume_ml:.2f} mL for {signed_ml:.2f}")
        if signed_suv and lesion.suv_max:
            suv_ratios.append(ratio := lesion.suv_max / signed_suv)
            if is_significant_suv_ratio(ratio):
                differences.append(f"lesion {lesion.id} has SUVmax {lesion.suv_max:.2f} for {signed_suv:.2f}")
    detail = (
        f"The restored masks measure differently from the signed report: {'; '.join(differences)}. The report may "
        "have used another patient weight, or the methods of an earlier release."
    )
    # Another weight scales every lesion, whereas another method changes only some.
    is_scaled = bool(suv_ratios) and all(map(is_significant_suv_ratio, suv_ratios))
    return [AnalysisWarning(code="signed_values_differ", detail=detail, affects_suv=is_scaled)] if differences else []
