"""The images decide whether a PET is aligned with its CT."""

import numpy as np
import pytest

from model_core.dicom.study import open_study
from model_core.errors import McifError
from model_core.imaging.alignment import measure_alignment
from model_core.imaging.geometry import Volume
from model_core.imaging.mask_geometry import compute_centroid_mm, shift_volume
from model_core.io.nifti import write_image
from model_core.options import Options
from model_core.outputs.conversion import convert_study
from model_core.pipeline import build_analysis, restore_analysis
from model_core.result import Reference
from model_core.scan import load_dicom_scan, load_nifti_scan
from tests.dicom import small_study
from tests.dicom.small_study import get_warning_codes, has_baseline_volumes, read_scan
from tests.studies import assign_new_series_uids, copy_instances, save_files, set_attributes, set_pixels


def shift_instances(instances, offset_mm):
    for instance in instances:
        instance.ImagePositionPatient = np.add(instance.ImagePositionPatient, offset_mm).round(3).tolist()
    return instances


def mirror_instances(instances):
    for instance in instances:
        set_pixels(instance, instance.pixel_array[:, ::-1])
    return instances


MISPLACEMENTS = {
    "beside": lambda pet: shift_instances(pet, (60, 0, 0)),
    "above": lambda pet: shift_instances(pet, (0, 0, 60)),
    "mirrored": mirror_instances,
}


@pytest.mark.parametrize("uid", [..., "0.0", "1.2.3"])
def test_matching_images_need_no_shared_frame_of_reference(uid):
    ct, pet = small_study.make_series()
    scan = read_scan(set_attributes(ct, AcquisitionTime="060000") + set_attributes(pet, FrameOfReferenceUID=uid))
    assert (has_baseline_volumes(scan), scan.warnings) == (True, [])
    assert scan.study.pet_alignment.model_dump() == {"source": "images", "offset_mm": (0, 0, 0)}


@pytest.mark.parametrize("offset_mm", [(0, 0, -20), (0, 0, 20), (12, -10, 10)])
def test_offset_is_measured(offset_mm):
    ct, pet = small_study.make_series()
    scan = read_scan(ct + shift_instances(pet, offset_mm))
    assert scan.study.pet_alignment.source == "frame_of_reference"
    assert "pet_misplaced" not in get_warning_codes(scan)
    assert scan.study.pet_alignment.offset_mm == pytest.approx(offset_mm, abs=3.5)


@pytest.mark.parametrize("name", MISPLACEMENTS)
def test_misplaced_pet_is_doubted_with_equal_uids_and_otherwise_rejected(name, tmp_path):
    ct, pet = small_study.make_series()
    scan = read_scan(ct + MISPLACEMENTS[name](pet))
    assert [warning.code for warning in scan.warnings if warning.affects_suv] == ["pet_misplaced"]
    assert scan.study.pet_alignment.offset_mm is None
    with pytest.raises(McifError, match="frames_of_reference_differ"):
        read_scan(ct + set_attributes(pet, FrameOfReferenceUID=...))
    directory = save_files(ct + set_attributes(pet, FrameOfReferenceUID="1.2.3"), tmp_path / "study")
    with open_study([directory], Options()) as study, pytest.raises(McifError, match="frames_of_reference_differ"):
        convert_study(study, tmp_path)


def test_stored_result_of_a_misplaced_pet_is_restored(tmp_path):
    ct, pet = small_study.make_series()
    scan = read_scan(ct + MISPLACEMENTS["above"](pet))
    result = build_analysis(scan, [], Reference(), []).result
    directory = save_files(ct + set_attributes(pet, FrameOfReferenceUID=...), tmp_path)
    with open_study([directory], Options()) as study:
        assert "pet_misplaced" in get_warning_codes(restore_analysis(study, result).scan)


def test_ct_that_matches_the_pet_is_selected():
    ct, pet = small_study.make_series()
    other_ct = assign_new_series_uids(shift_instances(copy_instances(ct), (60, 0, 0)), FrameOfReferenceUID="1.2.4")
    set_attributes(ct, AcquisitionTime="060000", FrameOfReferenceUID="1.2.3")
    assert has_baseline_volumes(read_scan(other_ct + ct + pet))


def test_pet_without_anatomy_needs_headers_that_register_it():
    ct, pet = small_study.make_series()
    for image in set_attributes(pet, FrameOfReferenceUID=..., RescaleSlope=1):
        set_pixels(image, np.full(image.pixel_array.shape, 2500))
    assert "registration_unstated" in get_warning_codes(read_scan(ct + pet))
    with pytest.raises(McifError, match=r"frames_of_reference_differ.*too little anatomy"):
        read_scan(set_attributes(ct, AcquisitionTime="060000") + pet)


@pytest.mark.parametrize(("offset_mm", "warning_codes"), [((15, 0, 0), []), ((60, 0, 0), ["pet_misplaced"])])
def test_nifti_input_is_checked(offset_mm, warning_codes, tmp_path):
    ct, suv = small_study.make_volumes()
    write_image(ct, tmp_path / "ct.nii", 0)
    write_image(shift_volume(suv, np.array(offset_mm)), tmp_path / "pet.nii", 0)
    scan = load_nifti_scan(tmp_path / "ct.nii", tmp_path / "pet.nii", "all")
    assert get_warning_codes(scan) == warning_codes
    assert scan.study.pet_alignment.offset_mm == (None if warning_codes else pytest.approx(offset_mm, abs=3.5))


def test_real_pet_matches_only_its_own_ct(real_data, full_run):
    if not full_run:
        pytest.skip("reads three real studies; run with --full")
    scans = []
    for name in ("lung-petct", "lung-baseline", "lung-follow-up"):
        with open_study([real_data / "dicom" / f"{name}.zip"], Options()) as study:
            scans.append(scan := load_dicom_scan(study, "lungs", None))
        for offset_mm in np.r_[[[0, 0, 0]], 20 * np.eye(3), -20 * np.eye(3)]:
            alignment = measure_alignment(scan.ct, scan.lungs, shift_volume(scan.suv, offset_mm))
            assert (alignment.mismatch, alignment.offset_mm) == (None, pytest.approx(offset_mm, abs=3))
        for axis in range(3):
            assert measure_alignment(
                scan.ct, scan.lungs, Volume(np.flip(scan.suv.voxels, axis), scan.suv.grid)
            ).mismatch
    for scan, other in (scans[:2], scans[1::-1]):
        offset_mm = compute_centroid_mm(scan.lungs.aerated) - compute_centroid_mm(other.lungs.aerated)
        assert measure_alignment(scan.ct, scan.lungs, shift_volume(other.suv, offset_mm)).mismatch
