"""Tests against public reference data with known values."""

import json
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset

from model_core.dicom.parsing.frames import list_frames
from model_core.dicom.suv.conversion import compute_suv_scale
from tests.processes import run_cli, run_cli_checked

INJECTION_KEYWORDS = (
    "RadionuclideTotalDose",
    "RadionuclideHalfLife",
    "RadiopharmaceuticalStartTime",
    "RadiopharmaceuticalStartDateTime",
)
PHILIPS_TAGS = {"SUVScaleFactor": 0x70531000, "ActivityConcentrationScaleFactor": 0x70531009}
LOSSLESS = ("BigEndian", "Deflated", "LittleEndian", "LosslessOnly", "JPEGLSLossless", "Process14", "RLE")


def extract_zip(archive, directory):
    with zipfile.ZipFile(archive) as zip_file:
        zip_file.extractall(directory)
    return directory


def test_suv_reference_objects_give_expected_suvs(real_data, tmp_path):
    objects = sorted(extract_zip(real_data / "dicom" / "suv-reference.zip", tmp_path).glob("DRO_?_?"))
    assert len(objects) == 17
    for directory in objects:
        run_cli_checked("convert", directory / "PT", "--out", directory)
        suv = sitk.ReadImage(directory / "suv.nii.gz")
        mask = sitk.Resample(
            sitk.ReadImage(directory / "mask" / "DRO_mask.nii.gz"), suv, interpolator=sitk.sitkNearestNeighbor
        )
        inside = sitk.GetArrayFromImage(suv)[sitk.GetArrayFromImage(mask) > 0]
        tolerance = 0.03 if directory.name == "DRO_2_3" else 0.01
        assert np.percentile(inside, [0, 50, 100]) == pytest.approx([0.2, 1, 4], abs=tolerance), directory.name


def test_vendor_headers_give_expected_suv_factors(real_data, tmp_path):
    expected = json.loads(
        (
            extract_zip(real_data / "dicom" / "suv-vendor-headers.zip", tmp_path) / "expected_suvbw_factor.json"
        ).read_text()
    )
    assert len(expected) == 8
    for name, factor in expected.items():
        headers = json.loads((tmp_path / f"{name}-instances.json").read_text())
        assert compute_suv_scale([list_frames(to_dataset(header))[0] for header in headers]).factors[
            0
        ] == pytest.approx(factor, rel=1e-3), name


def to_dataset(header):
    dataset, injection = Dataset(), Dataset()
    for name, value in header.items():
        if name == "PhilipsPETPrivateGroup":
            for part, number in value.items():
                dataset.add_new(PHILIPS_TAGS[part], "DS", number)
        elif name == "GEPrivatePostInjectionDateTime":
            dataset.add_new(0x0009100D, "DT", value)
        else:
            setattr(injection if name in INJECTION_KEYWORDS else dataset, name, value)
    dataset.RadiopharmaceuticalInformationSequence = [injection]
    return dataset


def test_transfer_syntaxes_decode_exactly_or_are_reported(real_data, tmp_path):
    files = sorted(extract_zip(real_data / "dicom" / "ct-syntaxes.zip", tmp_path / "in").glob("CTImage.dcm*"))
    run_cli_checked("convert", files[0], "--out", tmp_path)
    original = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "ct.nii.gz"))
    assert np.array_equal(original, sitk.GetArrayFromImage(sitk.ReadImage(files[0])))
    for file in files[1:]:
        cli_result = run_cli("convert", file, "--out", tmp_path)
        if any(kind in file.name for kind in LOSSLESS):
            assert cli_result.exit_code == 0, (file.name, cli_result.stderr)
            assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "ct.nii.gz")), original), file.name
        else:
            assert any(
                code in cli_result.stderr for code in ("lossy_ct", "lossy_image", "unsupported_transfer_syntax")
            ), (
                file.name,
                cli_result.stderr,
            )


def test_pet_with_varying_slope_and_spacing_is_converted(real_data, tmp_path):
    run_cli_checked("convert", real_data / "dicom" / "whole-body-pet.zip", "--out", tmp_path)
    suv = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "suv.nii.gz"))
    assert len(suv) >= 267
    assert 0.3 < suv[suv > 0.1].mean() < 1.5  # the whole-body mean SUV is about 1 by definition
    assert not (tmp_path / "ct.nii.gz").exists()
