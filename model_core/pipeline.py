"""The pipeline from a study's files to its `Result`, with masks from a model, a file, seed points or a review."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from model_core.dicom.study import Study
from model_core.dicom.uids import generate_uid
from model_core.errors.jobs import ImagesChangedError
from model_core.imaging.geometry import Volume
from model_core.inference.bundle import GRAPH_FILES
from model_core.inference.detection import find_lesions
from model_core.inference.runtime import Model
from model_core.measurement.corrections import build_corrected_masks, summarize_changes
from model_core.measurement.lesions import (
    build_label_map,
    build_pet_label_map,
    check_pet_coverage,
    describe_pet_offsets,
    measure_lesions,
)
from model_core.measurement.model_lesions import build_model_masks
from model_core.measurement.other_uptake import find_other_uptake, get_focus_labels, get_searched_z_range_mm
from model_core.measurement.reference_regions import measure_reference_regions
from model_core.measurement.requests import Corrections, FocusLabel, MeasurementRequest
from model_core.measurement.totals import summarize_lesions
from model_core.options import Options, Region
from model_core.progress import ProgressCallback, ignore_progress
from model_core.result import (
    LEAKED_WARNING_CODE,
    OFFSET_UNCERTAIN_WARNING_CODE,
    OFFSET_WARNING_CODE,
    OVERLAP_WARNING_CODE,
    SPLIT_WARNING_CODE,
    UNCOVERED_WARNING_CODE,
    AnalysisWarning,
    Lesion,
    ModelUsed,
    Reference,
    Result,
    Review,
    StudyUsed,
)
from model_core.scan import Scan, load_dicom_scan, load_nifti_scan, load_scan_for_measurement
from model_core.segmentation.lesion_masks import LesionMask
from model_core.segmentation.mask_import import ImportedMasks, import_masks

LESION_WARNING_CODES = (
    LEAKED_WARNING_CODE, SPLIT_WARNING_CODE, OVERLAP_WARNING_CODE, UNCOVERED_WARNING_CODE, OFFSET_WARNING_CODE,
)  # fmt: skip
# Overall progress at the start and end of each stage, as a fraction of a typical study's run time.
STAGE_PROGRESS_RANGES = {"read": (0.0, 0.3), "detect": (0.3, 0.85), "measure": (0.85, 0.9), "write": (0.9, 1.0)}


@dataclass(frozen=True, eq=False)
class AnalysisOutput:
    """A result, together with the images that it was measured on."""

    scan: Scan
    labels: Volume  # label map of lesion ids, on the CT grid
    result: Result

    @classmethod
    def from_result(cls, scan: Scan, result: Result) -> AnalysisOutput:
        return cls(scan, build_label_map(result.lesions, scan.ct.grid), result)

    def with_result_fields(self, **fields: object) -> AnalysisOutput:
        """Return a copy in which `fields` replace the corresponding fields of `result`."""
        return AnalysisOutput(self.scan, self.labels, self.result.model_copy(update=fields))


class StageTimer:
    """Records the duration of each stage and reports overall progress to a callback."""

    def __init__(self, progress: ProgressCallback = ignore_progress) -> None:
        self._progress = progress
        self._start_times: dict[str, float] = {}
        self("read")

    def __call__(self, stage: str, completed_fraction: float = 0.0) -> None:
        """Report that `completed_fraction` of `stage` is done. The first call for a stage ends the previous stage."""
        self._start_times.setdefault(stage, time.perf_counter())
        start, end = STAGE_PROGRESS_RANGES[stage]
        self._progress(stage, start + completed_fraction * (end - start))

    def get_timings_ms(self) -> dict[str, float]:
        starts = list(self._start_times.values())
        ends = [*starts[1:], time.perf_counter()]
        return {
            stage: round((end - start) * 1000, 1)
            for stage, start, end in zip(self._start_times, starts, ends, strict=True)
        }


def analyse_study(study: Study, model: Model, timer: StageTimer) -> AnalysisOutput:
    scan = load_dicom_scan(study, _get_region(model, study.options), model.manifest.tracers, model.manifest.region)
    return analyse_scan(scan, model, study.options, timer)


def analyse_nifti(
    ct_path: Path, pet_path: Path | None, model: Model, options: Options, timer: StageTimer
) -> AnalysisOutput:
    pet_path, manifest = pet_path if options.use_pet else None, model.manifest
    scan = load_nifti_scan(ct_path, pet_path, _get_region(model, options), manifest.anatomy, options, manifest.region)
    return analyse_scan(scan, model, options, timer)


def analyse_scan(scan: Scan, model: Model, options: Options, timer: StageTimer) -> AnalysisOutput:
    """Detect lesions in `scan` with `model`, and measure them."""
    timer("detect")
    with ThreadPoolExecutor(1) as executor:
        reference_future = executor.submit(measure_reference_regions, scan)
        detections = find_lesions(
            scan.ct, scan.aligned_suv, scan.region, model, options.score_threshold, timer, body=scan.body
        )
    timer("measure")
    masks, reference = build_model_masks(detections, scan, model), reference_future.result()
    model_used = ModelUsed(
        name=model.name,
        version=model.manifest.version,
        sha256=model.manifest.checksums[GRAPH_FILES[model.precision]],
        precision=model.precision,
        provider=model.graph.provider,
    )
    candidates = measure_lesions(masks.subthreshold, scan, reference, first_id=len(masks.lesions) + 1)
    return build_analysis(scan, masks.lesions, reference, scan.warnings + masks.warnings).with_result_fields(
        model=model_used, candidates=candidates, timings_ms=timer.get_timings_ms()
    )


def measure_study(
    study: Study, request: MeasurementRequest, mask_path: Path | None, timer: StageTimer
) -> AnalysisOutput:
    return measure_scan(load_scan_for_measurement(study, mask_path, request.structures), request, mask_path, timer)


def measure_nifti(
    ct_path: Path,
    pet_path: Path | None,
    options: Options,
    request: MeasurementRequest,
    mask_path: Path | None,
    timer: StageTimer,
) -> AnalysisOutput:
    scan = load_nifti_scan(ct_path, pet_path if options.use_pet else None, "all", options=options)
    return measure_scan(scan, request, mask_path, timer)


def measure_scan(scan: Scan, request: MeasurementRequest, mask_path: Path | None, timer: StageTimer) -> AnalysisOutput:
    """Measure the selected structures of `mask_path`, then a lesion segmented from each seed point of `request.at`."""
    timer("measure")
    imported = import_masks(mask_path, scan, request.structures) if mask_path else ImportedMasks()
    masks, warnings = imported.masks, scan.warnings + imported.warnings
    for point in request.at:
        # Lazy import: scipy.cluster would add to the startup time of every command.
        from model_core.segmentation.seed_segmentation import segment_from_seed

        seed_mask, seed_warnings = segment_from_seed(scan, point, request.rule)
        masks.append(seed_mask)
        warnings += seed_warnings
    analysis = build_analysis(scan, masks, measure_reference_regions(scan), list(dict.fromkeys(warnings)))
    return analysis.with_result_fields(timings_ms=timer.get_timings_ms())


def restore_analysis(study: Study, result: Result) -> AnalysisOutput:
    """Reload the images of a stored `result` and rebuild its label map, without running the model."""
    study_used = result.study
    series_options = {
        "ct_series_uid": study_used.ct_series_uid or study_used.mr_series_uid,
        "pet_series_uid": study_used.pet_series_uid,
    }
    # Pin the series: the release that wrote the result may have skipped a PET or slices that this release reads.
    study.options = study.options.model_copy(update=series_options | {"use_pet": study_used.pet_series_uid is not None})
    # That release may also have accepted a PET that does not match its CT.
    scan = load_dicom_scan(study, study_used.region, tracers=None, reject_mismatch=False)
    assert scan.pair is not None
    instance_uids = [frame.instance_uid for frame in scan.pair.ct.frames]
    for lesion_slice in (lesion_slice for lesion in result.lesions for lesion_slice in lesion.slices):
        if instance_uids[lesion_slice.slice_index : lesion_slice.slice_index + 1] != [lesion_slice.sop_instance_uid]:
            raise ImagesChangedError(
                "The study's slices no longer match those that the result's masks refer to. Run the job again."
            )
    return AnalysisOutput.from_result(scan, result)


def create_revision(
    original: AnalysisOutput, corrections: Corrections, revision: int, result_uid: str, review: Review
) -> AnalysisOutput:
    """Apply `corrections` to `original` (revision 1) and remeasure every mask, so that the values match the new SEG.

    `review` supplies the predecessor, reviewer, time and comment. Its added, edited and rejected lists are set here.
    """
    scan, result = original.scan, original.result
    # A reader has decided on the masks and offsets, and the other lesion warnings are derived again.
    resolved_codes = LESION_WARNING_CODES + (() if review.device else (OFFSET_UNCERTAIN_WARNING_CODE,))
    warnings = [warning for warning in result.warnings if warning.code not in resolved_codes]
    masks = build_corrected_masks(corrections, result, scan)
    reference = measure_reference_regions(scan, corrections.liver_mm)
    return build_analysis(scan, masks, reference, warnings, corrections.focus_labels).with_result_fields(
        result_uid=result_uid,
        revision=revision,
        review=review.model_copy(update=summarize_changes(corrections, result)._asdict()),
        created_at=review.at,
        model=result.model,
        timings_ms=result.timings_ms,
    )


def remeasure_result(scan: Scan, result: Result) -> AnalysisOutput:
    """Measure the masks of `result` on `scan`, which has the same CT grid but other PET options.

    The new result has no review, since no reader has seen its values.
    """
    liver = result.reference.liver
    liver_mm = liver.centre_mm if scan.suv and liver and liver.placed_by == "reader" else None
    has_same_suvs = _get_suv_source(scan.study) == _get_suv_source(result.study)
    kept_warnings = [warning for warning in result.warnings if has_same_suvs or warning.code.startswith("outline_")]
    masks = [
        LesionMask.from_lesion(lesion, scan.ct.grid, result.is_measured_on(scan.study)) for lesion in result.lesions
    ]
    has_same_pet = scan.study.pet_series_uid == result.study.pet_series_uid
    focus_labels = get_focus_labels(result.other_uptake) if has_same_pet else []
    reference = measure_reference_regions(scan, liver_mm)
    analysis = build_analysis(scan, masks, reference, scan.warnings + kept_warnings, focus_labels)
    return analysis.with_result_fields(warnings=list(dict.fromkeys(analysis.result.warnings)))


def _get_suv_source(study: StudyUsed) -> tuple[str | None, float | None]:
    return study.pet_series_uid, study.suv.patient_weight_kg if study.suv else None


def build_analysis(
    scan: Scan,
    masks: list[LesionMask],
    reference: Reference,
    warnings: list[AnalysisWarning],
    focus_labels: Sequence[FocusLabel] = (),
) -> AnalysisOutput:
    lesions = measure_lesions(masks, scan, reference)
    labels = build_label_map(lesions, scan.ct.grid)
    pet_labels = build_pet_label_map(lesions, scan.ct.grid, scan.suv.grid) if scan.suv else labels
    result = Result(
        result_uid=generate_uid(),
        created_at=datetime.now(UTC),
        model=None,
        timings_ms={},
        warnings=warnings
        + check_pet_coverage(lesions, scan)
        + describe_pet_offsets(lesions)
        + _check_overlap(masks, lesions, labels),
        study=scan.study,
        summary=summarize_lesions(masks, lesions, scan),
        reference=reference,
        lesions=lesions,
        other_uptake=find_other_uptake(scan, pet_labels, reference.liver, focus_labels),
        other_uptake_z_range_mm=get_searched_z_range_mm(scan.suv) if scan.suv else None,
    )
    return AnalysisOutput(scan, labels, result)


def _check_overlap(masks: list[LesionMask], lesions: list[Lesion], labels: Volume) -> list[AnalysisWarning]:
    overlapping_ids: set[int] = set()
    for lesion_mask, lesion in zip(masks, lesions, strict=True):
        painted_ids = labels.voxels[lesion_mask.cropped.bounding_box][lesion_mask.cropped.mask.voxels]
        if (other_ids := painted_ids[painted_ids != lesion.id]).size:
            overlapping_ids |= {lesion.id, *np.unique(other_ids).tolist()}
    detail = (
        f"Lesions {', '.join(map(str, sorted(overlapping_ids)))} overlap. Each is measured in full, but the totals "
        "count the overlap once. The label map assigns the overlap to the smaller lesion."
    )
    return [AnalysisWarning(code=OVERLAP_WARNING_CODE, detail=detail)] if overlapping_ids else []


def _get_region(model: Model, options: Options) -> Region:
    return options.region or model.manifest.region
