import json

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon
from pycocotools import mask as coco_mask

from model_core.dicom.writing.rtstruct import trace_contours
from model_core.phantom.chest import NODULES, Nodule
from tests import studies
from tests.dicom.validity import DICOM_ARTIFACTS, SR_MEASUREMENT_FIELDS, read_report, validate_artifacts
from tests.processes import require_executable, run_cli_checked, run_command


@pytest.fixture(scope="module")
def study():
    """A phantom study with two lesions on the same slices."""
    return studies.make_chest_study((*NODULES, Nodule((80, 10, 20), 11, 8)))


@pytest.fixture(scope="module")
def output_directory(study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("objects")
    run_cli_checked("predict", studies.save_files(study, directory / "study"), "--out", directory)
    return directory


@pytest.fixture(scope="module")
def result(output_directory):
    return json.loads((output_directory / "result.json").read_text())


def test_phantom_objects_are_valid_and_identify_equipment(output_directory, study):
    assert validate_artifacts(output_directory) == []
    for name in DICOM_ARTIFACTS:
        written = pydicom.dcmread(output_directory / name)
        assert (written.PatientID, written.StudyInstanceUID) == (study[0].PatientID, study[0].StudyInstanceUID)
        assert written.ContributingEquipmentSequence[0].DeviceUID
        assert "not reviewed, revision 1 (research" in written.SeriesDescription
        assert written.SeriesDate and written.SeriesTime


@pytest.mark.parametrize("options", [("--use-pet", "false"), ("--score-threshold", "1")])
def test_objects_are_valid_without_pet_or_lesions(options, output_directory, tmp_path):
    run_cli_checked("predict", output_directory / "study", "--out", tmp_path, *options)
    assert validate_artifacts(tmp_path) == []
    if "--score-threshold" in options:
        seg = highdicom.seg.segread(tmp_path / "seg.dcm")
        assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["No finding"]
        assert not seg.pixel_array.any()
        assert "No lesion found." in str(pydicom.dcmread(tmp_path / "sr.dcm"))


def test_dcmqi_reads_the_seg_back_to_the_label_map(output_directory, result, tmp_path):
    run_command(
        require_executable("segimage2itkimage"),
        "--inputDICOM",
        output_directory / "seg.dcm",
        "--outputDirectory",
        tmp_path,
        "-t",
        "nifti",
        "--mergeSegments",
    )
    labels = sitk.ReadImage(output_directory / "labels.nii.gz")
    parts = [
        sitk.Resample(sitk.ReadImage(path), labels, interpolator=sitk.sitkNearestNeighbor)
        for path in tmp_path.glob("*.nii.gz")
    ]
    assert np.array_equal(sum(map(sitk.GetArrayFromImage, parts)), sitk.GetArrayFromImage(labels))
    assert sitk.GetArrayFromImage(labels).max() == len(result["lesions"]) >= 2


def test_dcmqi_reads_the_sr_back_to_the_result(output_directory, result, tmp_path):
    seg = pydicom.dcmread(output_directory / "seg.dcm")
    for (group, measurements), lesion in zip(
        read_report(output_directory / "sr.dcm", tmp_path), result["lesions"], strict=True
    ):
        assert (group["TrackingUniqueIdentifier"], group["ReferencedSegment"]) == (lesion["tracking_uid"], lesion["id"])
        assert group["segmentationSOPInstanceUID"] == seg.SOPInstanceUID
        assert measurements == {
            name: lesion[name] for name in SR_MEASUREMENT_FIELDS.values() if lesion[name] is not None
        }


def test_slice_masks_match_seg_frames_of_referenced_instances(output_directory, result):
    seg = highdicom.seg.segread(output_directory / "seg.dcm")
    for lesion in result["lesions"]:
        planes = seg.get_pixels_by_source_instance(
            [lesion_slice["sop_instance_uid"] for lesion_slice in lesion["slices"]], segment_numbers=[lesion["id"]]
        )
        assert np.array_equal(
            planes[..., 0], [coco_mask.decode(lesion_slice["mask"]) for lesion_slice in lesion["slices"]]
        )


def test_contour_extents_match_lesion_bounding_boxes(output_directory, result):
    for roi, lesion in zip(
        pydicom.dcmread(output_directory / "rtstruct.dcm").ROIContourSequence, result["lesions"], strict=True
    ):
        values = [value for contour in roi.ContourSequence for value in contour.ContourData]
        points = np.array(values, float).reshape(-1, 3)
        assert max(len(str(value)) for value in values) <= 16
        assert [*points.min(axis=0)[:2], *points.max(axis=0)[:2]] == pytest.approx(
            np.take(lesion["box_mm"], [0, 1, 3, 4]), abs=0.01
        )


@given(arrays(bool, (7, 9)))
def test_contours_enclose_exactly_the_mask_pixels(mask):
    centres = np.argwhere(np.ones_like(mask)) + np.array([0.013, 0.007])
    inside = np.zeros(mask.size, bool)
    for polygon in trace_contours(mask):
        y, x = polygon.T
        assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) >= 1
        inside ^= Polygon(polygon).contains_points(centres)
    assert np.array_equal(inside.reshape(mask.shape), mask)
