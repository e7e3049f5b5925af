"""The phantom study at half resolution, read in-process. For DICOM reader tests that compare voxels without a model."""

import io
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from model_core.dicom.study import open_study
from model_core.imaging.geometry import Volume
from model_core.options import Options
from model_core.phantom.chest import phantom
from model_core.phantom.study import study_instances
from model_core.scan import load_dicom_scan
from tests.studies import build_zip, encode_instance, filter_modality

STEP_MM = 7.0  # CT slice spacing; the CT has 40 slices of 128 × 128 pixels


@cache
def make_volumes():
    def resample_to_half_resolution(volume):
        grid, voxels = volume.grid, volume.voxels[::2, ::2, ::2]
        grid = replace(grid, origins=grid.origins[::2], row_step=2 * grid.row_step, column_step=2 * grid.column_step)
        return Volume(
            voxels, replace(grid, rows=voxels.shape[1], columns=voxels.shape[2], thickness=2 * grid.thickness)
        )

    return tuple(map(resample_to_half_resolution, phantom()))


@cache
def _encode_study():
    return [encode_instance(instance) for instance in study_instances(*make_volumes())]


def make_series():
    """Return new (CT instances, PET instances), each ordered inferior to superior."""
    instances = [pydicom.dcmread(io.BytesIO(file)) for file in _encode_study()]
    return filter_modality(instances, "CT"), filter_modality(instances, "PT")


def read_scan(files, region="lungs", **options):
    """Read a scan from datasets or encoded files, and assert that each image is used, duplicate or skipped."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "study.zip").write_bytes(build_zip(files))
        with open_study([path], Options(**options)) as study:
            scan = load_dicom_scan(study, region, ("FDG",), model_region="lungs")
    study_info = scan.study
    skipped_count = sum(series.images for series in study_info.skipped_series)
    assert study_info.images_received == study_info.images_used + study_info.repeated_images + skipped_count
    return scan


@cache
def read_baseline_scan():
    return read_scan(_encode_study())


def get_warning_codes(scan):
    return [warning.code for warning in scan.warnings]


def has_baseline_volumes(scan):
    """Return whether the CT and SUV volumes of `scan` match the baseline in geometry and values."""
    if scan.suv is None:
        return False
    for actual, expected, tolerance in (
        (scan.ct, read_baseline_scan().ct, 0),
        (scan.suv, read_baseline_scan().suv, 0.01),
    ):
        if actual.grid.shape != expected.grid.shape:
            return False
        if not np.allclose(actual.grid.get_slice_corners(), expected.grid.get_slice_corners(), rtol=0, atol=0.3):
            return False
        if not np.allclose(actual.voxels, expected.voxels, rtol=tolerance, atol=1e-4):
            return False
    return True


def get_injection_items(pet):
    return [instance.RadiopharmaceuticalInformationSequence[0] for instance in pet]


def set_raw_value(instances, keyword, vr, value):
    """Set an element to raw bytes, bypassing pydicom's validation."""
    value += b" " * (len(value) % 2)
    for instance in instances:
        instance[keyword] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    return instances
