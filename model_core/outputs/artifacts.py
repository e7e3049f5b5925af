"""Write the artifacts of an analysis."""

import io
import zipfile
from collections.abc import Callable
from functools import wraps
from itertools import chain
from pathlib import Path
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
from PIL.Image import Image
from pydicom import Dataset

from model_core.comparison.overview import Overview
from model_core.dicom.writing import derived
from model_core.dicom.writing.encapsulated_pdf import build_encapsulated_pdf
from model_core.dicom.writing.review_state import attach_review_state
from model_core.dicom.writing.rtstruct import build_rtstruct
from model_core.dicom.writing.secondary_capture import build_captures
from model_core.dicom.writing.seg import build_seg
from model_core.dicom.writing.sr import build_sr
from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample, resample_labels
from model_core.io.label_maps import write_result_labels
from model_core.io.nifti import write_image, write_labels
from model_core.measurement.lesions import build_pet_label_map
from model_core.outputs import artifact_names as names
from model_core.outputs.report.content import ReportImages
from model_core.outputs.report.formats import render_report
from model_core.outputs.report.images import draw_report_images
from model_core.outputs.report.study import build_study_report
from model_core.outputs.report.text import format_report_text
from model_core.outputs.slice_panels import draw_fused_series
from model_core.outputs.summary import draw_summary
from model_core.outputs.viewer_images import write_key_slices, write_viewer_image
from model_core.pipeline import AnalysisOutput, StageTimer
from model_core.result import Result
from model_core.system.cores import map_in_parallel_chunks

MAX_IMAGE_VOXELS = 100e6  # a larger CT is downsampled for NIfTI export, so that a browser can load it
DOWNSAMPLED_SPACING_MM = 1.0, 2.0  # pixel spacing and slice spacing


def write_artifacts(analysis: AnalysisOutput, directory: Path, timer: StageTimer) -> Result:
    """Write all artifacts to `directory`, which must have none yet. result.json is last, and so marks completion."""
    timer("write")
    dicom_names = [name for name, media_type in names.ARTIFACTS.items() if media_type == names.DICOM]
    other_names = [
        name for name in names.list_artifact_names(analysis.result.has_pet) if name not in (*dicom_names, names.RESULT)
    ]

    def write_group(group: list[str]) -> None:
        for name in group:
            write_artifact(analysis, directory / name)

    # Building DICOM objects holds the GIL, whereas resampling and compressing the other artifacts releases it.
    map_in_parallel_chunks(write_group, [other_names, dicom_names] if analysis.scan.pair else [other_names])
    analysis = attach_timings(analysis, timer)
    write_artifact(analysis, directory / names.RESULT)
    return analysis.result


def attach_timings(analysis: AnalysisOutput, timer: StageTimer) -> AnalysisOutput:
    return analysis.with_result_fields(timings_ms=timer.get_timings_ms())


def cache_per_analysis[T](build: Callable[[AnalysisOutput], T]) -> Callable[[AnalysisOutput], T]:
    """Call `build` once per analysis, even from several threads, and keep the value while the analysis is alive."""
    values: WeakKeyDictionary[AnalysisOutput, T] = WeakKeyDictionary()
    lock = Lock()

    @wraps(build)
    def get_value(analysis: AnalysisOutput) -> T:
        with lock:
            if analysis not in values:
                values[analysis] = build(analysis)
            return values[analysis]

    return get_value


@cache_per_analysis
def get_report_images(analysis: AnalysisOutput) -> ReportImages:
    return draw_report_images(analysis.scan, analysis.labels, analysis.result)


@cache_per_analysis
def get_summary_image(analysis: AnalysisOutput) -> Image:
    return draw_summary(build_study_report(analysis.scan, analysis.result), get_report_images(analysis))


@cache_per_analysis
def get_report_pdf(analysis: AnalysisOutput) -> bytes:
    return render_report(build_study_report(analysis.scan, analysis.result), get_report_images(analysis), "pdf")


def write_artifact(analysis: AnalysisOutput, path: Path) -> None:
    """Write the artifact that `path.name` identifies."""
    if path.name == names.RESULT:
        path.write_text(analysis.result.model_dump_json(indent=2) + "\n", encoding="utf-8")
    elif path.name in (names.LABELS, names.PET_LABELS):
        _write_label_map(analysis, path)
    elif path.name == names.OVERVIEW:
        Overview.from_scan(analysis.scan, analysis.labels, analysis.result).save(path)
    elif path.name == names.SLICES:
        _write_slices(analysis, path)
    elif path.name == names.SUMMARY:
        get_summary_image(analysis).save(path, compress_level=1)
    elif path.name == names.REPORT_PDF:
        path.write_bytes(get_report_pdf(analysis))
    elif path.name == names.REPORT_TEXT:
        path.write_text(format_report_text(build_study_report(analysis.scan, analysis.result)), encoding="utf-8")
    elif path.name in names.VIEWER_IMAGES:
        write_viewer_image(analysis.scan, path)
    elif path.name == names.KEY_SLICES:
        write_key_slices(analysis.scan, analysis.result, path)
    elif path.name in names.IMAGES:
        _write_region_nifti(analysis, path)
    else:
        _build_dicom_object(analysis, path.name).save_as(path, enforce_file_format=True)


def _write_label_map(analysis: AnalysisOutput, path: Path) -> None:
    scan, labels, axis_order = analysis.scan, analysis.labels, analysis.scan.axis_order
    if path.name == names.PET_LABELS:
        assert scan.suv is not None
        labels = build_pet_label_map(analysis.result.lesions, scan.ct.grid, scan.suv.grid)
        axis_order = scan.pet_axis_order
    warning_codes = list(dict.fromkeys(warning.code for warning in analysis.result.warnings))
    write_result_labels(labels, path, axis_order, warning_codes)


def _build_dicom_object(analysis: AnalysisOutput, name: str) -> Dataset:
    pair, result = analysis.scan.pair, analysis.result
    assert pair is not None
    if name == names.SEG:
        return build_seg(pair.ct, result)
    if name == names.SR:
        report = build_sr(pair.ct, pair.pet.series if pair.pet else None, result)
        return attach_review_state(report, result, analysis.scan.options)
    if name == names.RTSTRUCT:
        return build_rtstruct(pair.ct, result)
    if name == names.REPORT_DICOM:
        return build_encapsulated_pdf(pair.ct, get_report_pdf(analysis), result)
    return next(build_captures(pair.ct, [(np.asarray(get_summary_image(analysis)), None)], result, derived.CAPTURE))


def _write_slices(analysis: AnalysisOutput, path: Path) -> None:
    """Write a zip of one Secondary Capture series: the summary image, followed by the fused slices."""
    scan, result = analysis.scan, analysis.result
    assert scan.pair is not None
    summary = np.asarray(get_summary_image(analysis)), None
    images = chain([summary], draw_fused_series(scan, analysis.labels, result))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for capture in build_captures(scan.pair.ct, images, result, derived.SLICES):
            capture.save_as(file := io.BytesIO(), enforce_file_format=True)
            archive.writestr(f"{capture.InstanceNumber:04}.dcm", file.getvalue())


def _write_region_nifti(analysis: AnalysisOutput, path: Path) -> None:
    scan = analysis.scan
    region_grid = scan.region.grid.crop(find_bounding_box(scan.region.voxels)) if scan.region else scan.ct.grid
    # Include the lesions' boxes, because a mass can extend beyond the region.
    boxes = np.reshape([lesion.box_mm for lesion in analysis.result.lesions], (-1, 3))
    points = np.concatenate([region_grid.get_bounding_points(), boxes])

    def crop_slices(volume: Volume) -> Volume:
        grid = volume.grid
        return volume.crop((grid.get_bounding_box(points)[0], slice(0, grid.rows), slice(0, grid.columns)))

    if path.name == names.SUV_IMAGE:
        assert scan.suv is not None
        return write_image(crop_slices(scan.suv), path, 0)
    ct, labels = crop_slices(scan.ct), crop_slices(analysis.labels)
    downsampled_grid = ct.grid.to_upright(*DOWNSAMPLED_SPACING_MM) if ct.voxels.size > MAX_IMAGE_VOXELS else None
    if path.name == names.LESION_IMAGE:
        return write_labels(resample_labels(labels, downsampled_grid) if downsampled_grid else labels, path)
    if downsampled_grid:
        ct = Volume(resample(ct, downsampled_grid, AIR_HU).voxels.astype(np.int16), downsampled_grid)
    return write_image(ct, path, AIR_HU)
