"""The bundled model on real images. These tests assert lower bounds of the metrics in docs/model-card.md."""

import json

import highdicom
import numpy as np
import pytest
from scipy import ndimage

from model_core.dicom.study import open_study
from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.mask_geometry import compute_volume_ml
from model_core.imaging.resampling import resample_labels
from model_core.inference.detection import find_lesions
from model_core.io.nifti import read_nifti
from model_core.options import Options
from model_core.scan import load_dicom_scan
from model_core.training.datasets.cases import DatasetOptions
from model_core.training.datasets.layouts import read_dataset
from tests.dicom.validity import validate_artifacts
from tests.inference.nodules import insert_nodule
from tests.processes import run_cli, run_cli_checked
from tests.studies import find_lesion_at

SUV_MAX_POSITION_MM = np.array([-39.8, -25.8, -98.6])


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_hilar_mass_is_segmented_and_measured(real_data, service, tmp_path):
    study = real_data / "dicom" / "lung-petct.zip"
    run_cli_checked("submit", study, "--url", service.url, "--model", "mcif-compact", "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    mass = find_lesion_at(result, SUV_MAX_POSITION_MM)
    assert (mass["side"], round(mass["suv_max"], 2)) == ("right", 42.22)
    assert result["study"]["suv"]["factor"] == pytest.approx(4.2111e-4, rel=1e-4)
    assert len(result["lesions"]) <= 2
    seg = highdicom.seg.segread(tmp_path / "seg.dcm").get_volume(combine_segments=True)
    assert seg.array[tuple(seg.map_reference_to_indices(SUV_MAX_POSITION_MM[None], round_output=True)[0])] == mass["id"]
    assert validate_artifacts(tmp_path) == []
    labels = read_nifti(tmp_path / "pet_labels.nii.gz").volume  # the reference was drawn on the PET
    reference = (
        resample_labels(read_nifti(real_data / "dicom" / "lung-petct-reference.nii.gz").volume, labels.grid).voxels == 2
    )
    is_below_thoracic_inlet = (labels.grid.origins[:, 2] < -60)[:, None, None]
    dice_score = compute_dice(labels.voxels == mass["id"], reference & is_below_thoracic_inlet)
    print(f"Dice {dice_score:.2f}")
    assert dice_score >= 0.72


def test_tumour_is_segmented_on_external_planning_ct(real_data, tmp_path):
    study = real_data / "dicom" / "lung-ct-rtstruct.zip"
    run_cli_checked("predict", study, "--out", tmp_path)
    labels = read_nifti(tmp_path / "labels.nii.gz").volume.voxels
    reference_labels = read_dataset(study, DatasetOptions(structures=("Tumor*", "LN*"))).cases[0].read().labels.voxels
    (tumour,) = np.unique(labels[(reference_labels == 1) & (labels > 0)])
    print(f"Dice {(dice_score := compute_dice(labels == tumour, reference_labels == 1)):.2f}")
    assert dice_score >= 0.65
    assert labels.max() - len(np.unique(labels[(reference_labels > 0) & (labels > 0)])) <= 2


@pytest.fixture(scope="module")
def scan(real_data):
    with open_study([real_data / "dicom" / "lung-petct.zip"], Options()) as study:
        return load_dicom_scan(study, "lungs", None)


def crop_region_around(scan, centre, radius_mm):
    """Return `scan.region` restricted to the slices within `radius_mm` of `centre`."""
    is_near = np.abs(scan.region.grid.origins[:, 2] - centre[2]) < radius_mm
    return Volume(scan.region.voxels & is_near[:, None, None], scan.region.grid)


@pytest.mark.slow
def test_mass_is_detected_without_pet_and_in_cropped_fov(real_data, scan, model):
    reference = resample_labels(read_nifti(real_data / "dicom" / "lung-petct-reference.nii.gz").volume, scan.ct.grid)
    mass = (reference.voxels == 2) & (scan.ct.grid.origins[:, 2] < -60)[:, None, None]
    corners = scan.ct.grid.crop(find_bounding_box(mass)).get_bounding_points()
    bounding_box = scan.ct.grid.get_bounding_box(np.array([corners.min(axis=0) - 30, corners.max(axis=0) + 30]))
    cropped_ct = scan.ct.crop(bounding_box)
    suv = scan.suv.crop(scan.suv.grid.get_bounding_box(cropped_ct.grid.get_bounding_points()))
    for detected, ground_truth, min_dice in (
        (find_lesions(scan.ct, None, scan.region, model), mass, 0.66),
        (find_lesions(cropped_ct, suv, segment_lungs(cropped_ct).region, model), mass[bounding_box], 0.68),
    ):
        dice_score = max(
            compute_dice(detected.labels.voxels == label, ground_truth) for label in range(1, len(detected.lesions) + 1)
        )
        print(f"Dice {dice_score:.2f}")
        assert dice_score >= min_dice


@pytest.mark.slow
@pytest.mark.parametrize("with_pet", [True, False])
@pytest.mark.parametrize("diameter_mm", [10, 24])
def test_solid_sphere_volume_is_unbiased(diameter_mm, with_pet, scan, model):
    rng, aerated, ratios = np.random.default_rng(1), scan.lungs.aerated, []
    interior_indices = np.argwhere(ndimage.binary_erosion(aerated.voxels, iterations=5))
    for centre in aerated.grid.to_points(rng.choice(interior_indices, 6)) + rng.uniform(-2, 2, (6, 3)):
        ct, suv = insert_nodule(scan.ct, scan.suv, centre, diameter_mm, suv_max=6)
        detected = find_lesions(
            ct, suv if with_pet else None, crop_region_around(scan, centre, diameter_mm + 12), model
        )
        label = detected.labels.sample_nearest(centre[None])[0]
        assert label > 0, f"The {diameter_mm} mm sphere at {centre} was not detected"
        lesion = detected.lesions[label - 1]
        ratios.append(1000 * compute_volume_ml(lesion.mask) / (np.pi / 6 * diameter_mm**3))
    print(f"{np.mean(ratios):.2f} times the true volume")
    assert np.mean(ratios) == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_small_avid_nodule_passes_postprocessing(scan, model):
    aerated = scan.lungs.aerated
    rng = np.random.default_rng(0)
    lung_interior = ndimage.binary_erosion(aerated.voxels)  # keeps the nodules out of the chest wall
    centres = aerated.grid.to_points(rng.choice(np.argwhere(lung_interior), 20)) + rng.uniform(-2, 2, (20, 3))
    detected_count = 0
    for centre in centres:
        ct, suv = insert_nodule(scan.ct, scan.suv, centre, diameter_mm=8, suv_max=4)
        detected = find_lesions(ct, suv, crop_region_around(scan, centre, 16), model)
        detected_count += detected.labels.sample_nearest(centre + np.r_[np.eye(3), -np.eye(3)] * 2).any()
    print(f"{detected_count} of 20 found")
    assert detected_count >= 18


@pytest.mark.slow
def test_training_on_limbs_does_not_produce_lung_model(real_data, tmp_path):
    run_cli_checked("train", real_data / "sarcoma-petct", "--init", "mcif-compact", "--steps", 1, "--out", tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["has_lungs"] is False
    assert "invalid_option" in run_cli("export", tmp_path, "--trimmed-mm", 20, "--out", tmp_path / "bundle").stderr


def test_validation_fold_meets_minimum_metrics(real_data, tmp_path):
    run_cli_checked("evaluate", real_data / "lung-ct", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["dice"] >= 0.68
    assert metrics["mask"]["ap50"] >= 0.64
    assert "FROC curve" in (tmp_path / "report.html").read_text()
