"""Plausibility checks of CT and SUV volumes, and the lung and body masks that they use."""

import numpy as np
import pytest

from model_core.dicom.study import open_study
from model_core.errors import McifError
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.plausibility import check_suv_plausibility
from model_core.inference.detection import StudyDetections
from model_core.inference.postprocessing.linking import Thresholds
from model_core.inference.preprocessing import NetworkInput, Preprocessing
from model_core.inference.slice_detection import Detection
from model_core.io.nifti import write_image
from model_core.options import Options
from model_core.outputs.conversion import convert_study
from model_core.phantom.chest import phantom
from model_core.scan import Scan, load_nifti_scan
from tests.dicom import small_study
from tests.dicom.dicom_variants import scale_pet
from tests.dicom.small_study import get_warning_codes, read_scan
from tests.studies import save_files, set_attributes, set_pixels


def compute_pixel_coordinates(ct):
    """Return the x and y patient coordinates of each pixel in mm."""
    y, x = np.indices(ct.grid.shape[1:]) * ct.grid.pixel_mm[0] + ct.grid.origins[0, 0]
    return x, y


@pytest.mark.parametrize(("factor", "warnings"), [(0.1, ["unusual_suv"]), (0.5, []), (2, []), (3, ["unusual_suv"])])
def test_unusual_suv_level_warns(factor, warnings):
    ct, suv = small_study.make_volumes()
    assert [
        actual.code for actual in check_suv_plausibility(Volume(suv.voxels * factor, suv.grid), ct, is_fdg=True)
    ] == warnings


def test_offset_or_uneven_pet_values_warn():
    ct, suv = small_study.make_volumes()
    slices = np.arange(len(suv.voxels))[:, None, None]
    for warning, voxels in (
        ("unusual_suv", suv.voxels + 0.5),
        ("uneven_pet", suv.voxels * np.where(slices == 20, 2, 1)),
        ("uneven_pet", suv.voxels * np.where(slices >= 20, 2, 1)),
    ):
        pet = Volume(voxels, suv.grid)
        assert [actual.code for actual in check_suv_plausibility(pet, ct, is_fdg=True)] == [warning]


def test_zero_filled_pet_slices_do_not_count_as_coverage():
    ct, pet = small_study.make_series()
    for image in pet[22:]:
        set_pixels(image, image.pixel_array * 0)
    assert get_warning_codes(read_scan(ct + pet)) == ["pet_partial_coverage"]


def test_ct_without_air_values_warns():
    ct, _ = small_study.make_series()
    assert get_warning_codes(read_scan(set_attributes(ct, RescaleIntercept=-824), use_pet=False)) == [
        "ct_only",
        "unusual_hu",
    ]


@pytest.mark.parametrize("factor", [1e-7, 1e-3, 100])
def test_implausible_suv_is_rejected_by_all_entry_points(factor, tmp_path):
    ct, pet = small_study.make_series()
    with pytest.raises(McifError, match="implausible_suv"):
        read_scan(ct + scale_pet(pet, factor))
    with (
        open_study([save_files(pet, tmp_path / "pet")], Options()) as study,
        pytest.raises(McifError, match="implausible_suv"),
    ):
        convert_study(study, tmp_path)
    hu, suv = small_study.make_volumes()
    write_image(hu, tmp_path / "ct.nii", 0)
    write_image(Volume(suv.voxels * np.float32(factor), suv.grid), tmp_path / "pet.nii", 0)
    with pytest.raises(McifError, match="implausible_suv"):
        load_nifti_scan(tmp_path / "ct.nii", tmp_path / "pet.nii", "lungs")


def test_ct_without_rescale_intercept_is_rejected(tmp_path):
    ct, pet = small_study.make_series()
    with pytest.raises(McifError, match=r"wrong_units.*\(0028,1052\)"):
        read_scan(set_attributes(ct, RescaleIntercept=...) + pet)
    hu = small_study.make_volumes()[0]
    padded = np.where(np.hypot(*compute_pixel_coordinates(hu)) > 178, -2000, hu.voxels + 1024).astype(np.int16)
    write_image(Volume(padded, hu.grid), tmp_path / "ct.nii", 0)
    with pytest.raises(McifError, match=r"wrong_units.*not HU"):
        load_nifti_scan(tmp_path / "ct.nii", None, "all")


@pytest.mark.parametrize("filling_hu", [-1000, -900, -700])
def test_air_filled_head_is_not_detected_as_lungs(filling_hu):
    grid = (ct := small_study.make_volumes()[0]).grid
    x, y = compute_pixel_coordinates(ct)
    radius = np.sqrt((x / 80) ** 2 + (y / 100) ** 2 + (grid.origins[:, 2, None, None] / 110) ** 2)
    assert segment_lungs(Volume(np.select([radius < 0.8, radius < 1], [filling_hu, 300], -1000), grid)) is None


def test_single_lung_is_detected():
    ct = small_study.make_volumes()[0]
    x, _ = compute_pixel_coordinates(ct)
    left_lung = (x > 15) & (abs(ct.voxels + 650) < 280)
    assert segment_lungs(Volume(np.where(left_lung, 20, ct.voxels), ct.grid)) is not None


def test_lung_region_includes_apex_and_excludes_throat():
    ct = phantom()[0]
    x, y = compute_pixel_coordinates(ct)
    hu = np.concatenate([ct.voxels, ct.voxels[[-1] * 25]])
    hu[-30:, np.hypot(x, y - 2) < 9] = hu[-8:, (abs(x) < 30) & (abs(y - 2) < 9)] = -1000
    hu[55:58, (abs(x) < 50) & (abs(y - 2) < 6)] = -1000  # the bronchi
    lungs = segment_lungs(Volume(hu, Grid.from_affine(ct.grid.affine, hu.shape)))
    apex, throat = np.array([[-72, 8, 120], [0, 2, 215]])[:, None]
    assert [
        lungs.aerated.sample_nearest(throat),
        lungs.region.sample_nearest(apex),
        lungs.region.sample_nearest(throat),
    ] == [True, True, False]


def test_body_mask_includes_lungs_and_limbs_and_excludes_couch():
    ct = small_study.make_volumes()[0]
    x, y = compute_pixel_coordinates(ct)
    shell = (abs(x) < 150) & (abs(y - 150) < 26) & ~((abs(x) < 147) & (abs(y - 150) < 23))
    board, arm = (abs(x) < 60) & (abs(y - 152) < 8), np.hypot(x - 140, y + 130) < 30
    hu = Volume(np.select([shell, board, arm], [100, 40, 40], ct.voxels), ct.grid)
    body = Scan(hu, None, segment_lungs(hu)).body
    assert body.sample_nearest(np.array([[-72, 8, 0], [0, 2, 120], [160, 5, 0], [140, -130, 0]])).all()
    assert not body.sample_nearest(np.array([[0, 152, 0], [100, 175, 0], [100, 150, 0], [0, -130, 0]])).any()


def test_detection_outside_body_mask_is_discarded():
    scan = small_study.read_baseline_scan()
    slices = NetworkInput.from_volumes(scan.ct, None, None, Preprocessing(pixel_mm=4))
    in_lung, in_air = slices.grid.to_indices(np.array([[-72, 8, 0], [0, -150, 0]]))
    instances = [
        Detection(int(index + step), np.array([column - 2, row - 2, column + 2, row + 2]), 0.9, 1, np.ones((8, 8), "f"))
        for index, row, column in (in_lung, in_air)
        for step in (0, 1)
    ]
    unbounded, inside = (
        StudyDetections(scan.ct, slices, instances, None, body).list_candidates(Thresholds())
        for body in (None, scan.body)
    )
    assert (len(unbounded), len(inside)) == (2, 1)
    assert inside[0].probability.sample_nearest(np.array([[-72, 8, 0]])).all()


def test_lung_model_on_whole_volume_warns():
    ct, pet = small_study.make_series()
    assert get_warning_codes(read_scan(ct + pet, region="all")) == ["beyond_lungs"]
