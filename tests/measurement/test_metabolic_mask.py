"""A lesion's uptake is its own: it follows a PET offset, and never comes from a neighbour."""

from datetime import UTC, datetime

import numpy as np
import pytest

from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.inference.runtime import Model
from model_core.measurement.corrections import normalize_corrections
from model_core.measurement.measurements import measure_uptake
from model_core.measurement.pet_offset import estimate_pet_offset
from model_core.measurement.requests import Corrections, MeasurementRequest, ReviewedLesion
from model_core.options import Options
from model_core.outputs.artifacts import write_artifact
from model_core.outputs.preview import MeasurementPreview
from model_core.pipeline import StageTimer, analyse_scan, create_revision, measure_scan
from model_core.result import Review
from tests.generated_bundle import write_test_bundle
from tests.measurement.scans import add_spheres, make_chest_scan, make_sphere_mask, shift_pet

CLEAR_LUNG_MM = np.array([80.0, -10.0, 0.0])
UPTAKE_FIELDS = {"suv_max", "suv_max_mm", "suv_mean", "suv_peak", "mtv_ml", "tlg", "uptake_volumes"}


def add_nodules(*spheres):
    """Return the phantom's CT with solid spheres, given as (centre_mm, radius_mm), and their cropped masks."""
    ct = make_chest_scan().ct
    masks = [make_sphere_mask(ct.grid, centre_mm, radius_mm) for centre_mm, radius_mm in spheres]
    cropped_masks = [Volume(mask, ct.grid).crop(find_bounding_box(mask)) for mask in masks]
    return Volume(np.where(np.any(masks, axis=0), 35, ct.voxels), ct.grid), cropped_masks


def measure_with_offset(mask, ct, suv, other_masks=()):
    offset = estimate_pet_offset(mask, list(other_masks), ct, suv)
    return measure_uptake(mask, suv, ct.grid, offset.offset_mm)["suv_max"], offset


@pytest.mark.parametrize("offset_mm", [(0, 0, 0), (0, 0, 16), (0, 0, -16), (8, -8, 12)])
def test_small_nodule_keeps_its_uptake_at_an_offset(offset_mm):
    ct, (mask,) = add_nodules((CLEAR_LUNG_MM, 5))
    suv = add_spheres(make_chest_scan().suv, (CLEAR_LUNG_MM + offset_mm, 5, 12))
    suv_max, offset = measure_with_offset(mask, ct, suv)
    assert suv_max == suv.voxels[make_sphere_mask(suv.grid, CLEAR_LUNG_MM, 25)].max()
    assert offset.offset_mm == pytest.approx(offset_mm, abs=2)


@pytest.mark.parametrize(
    ("centre_mm", "source", "is_uncertain"),
    [
        pytest.param((80, -10, 0), ((80, -10, 16), 5, 0.4), False, id="clear lung"),
        pytest.param((-72, 8, -100), ((-60, 0, -170), 62, 6), False, id="liver dome"),
        pytest.param((62, -25, -60), ((8, -25, -60), 42, 12), False, id="heart"),
        pytest.param((44, 10, 20), ((27, 10, 20), 6, 10), True, id="mediastinal node"),
    ],
)
def test_cold_nodule_never_takes_a_neighbours_uptake(centre_mm, source, is_uncertain):
    ct, (mask,) = add_nodules((centre_mm, 5))
    suv_max, offset = measure_with_offset(mask, ct, add_spheres(make_chest_scan().suv, source))
    assert (suv_max < 1.5, offset.offset_mm, offset.doubtful_focus_mm is not None) == (True, (0, 0, 0), is_uncertain)


@pytest.mark.parametrize("offset_mm", [0, 10])
def test_cold_nodule_never_takes_another_lesions_uptake(offset_mm):
    ct, (cold, avid) = add_nodules((np.add(CLEAR_LUNG_MM, (0, 0, 22)), 5), (CLEAR_LUNG_MM, 6))
    suv = add_spheres(make_chest_scan().suv, (np.add(CLEAR_LUNG_MM, (0, 0, offset_mm)), 6, 12))
    assert measure_with_offset(cold, ct, suv, [avid])[1].offset_mm == (0, 0, 0)


@pytest.mark.parametrize("radius_mm", [8, 15, 25])
@pytest.mark.parametrize("lesion_suv", [6, 9])
def test_lesion_against_a_hotter_organ_keeps_its_own_maximum(radius_mm, lesion_suv):
    centre_mm = (50 + radius_mm - 5, -10, -40)  # the mask extends 5 mm into the organ
    ct, (mask,) = add_nodules((centre_mm, radius_mm))
    suv = add_spheres(make_chest_scan().suv, (centre_mm, radius_mm, lesion_suv), ((10, -10, -40), 40, 18))
    assert measure_uptake(mask, suv)["suv_max"] > 1.2 * lesion_suv
    assert measure_with_offset(mask, ct, suv)[0] == pytest.approx(lesion_suv, rel=0.2)


def test_necrotic_mass_against_a_hotter_organ_keeps_the_maximum_of_its_wall():
    centre_mm = (72, -10, -40)
    ct, (mask,) = add_nodules((centre_mm, 25))
    suv = add_spheres(make_chest_scan().suv, (centre_mm, 25, 7), (centre_mm, 14, 1), ((10, -10, -40), 40, 18))
    assert measure_with_offset(mask, ct, suv)[0] == pytest.approx(7, rel=0.2)


def test_faint_lesion_on_a_faint_liver_keeps_its_own_maximum():
    centre_mm = (-72, 8, -88)
    ct, (mask,) = add_nodules((centre_mm, 14))
    suv = add_spheres(make_chest_scan().suv, (centre_mm, 12, 0.8), ((-72, 8, -138), 40, 1.8))
    assert measure_with_offset(mask, ct, suv)[0] == pytest.approx(0.8, rel=0.2)


def test_mass_keeps_the_highest_of_its_own_maxima():
    ct, (mask,) = add_nodules((CLEAR_LUNG_MM, 24))
    hot_spots = ((80, 7, 0), 6, 30), ((80, -20, -8), 8, 15)
    suv = add_spheres(make_chest_scan().suv, (CLEAR_LUNG_MM, 24, 6), *hot_spots)
    assert measure_with_offset(mask, ct, suv)[0] == suv.voxels.max()


@pytest.fixture(scope="module")
def analyses(tmp_path_factory):
    """The model's analyses of the phantom, and of the phantom with its PET moved by 20 mm."""
    scan, model = make_chest_scan(), Model(write_test_bundle(tmp_path_factory.mktemp("models")))
    scans = scan, shift_pet(scan, (0, 0, 20))
    return [analyse_scan(scan, model, Options(), StageTimer()) for scan in scans]


def test_offset_pet_changes_no_measurement(analyses):
    aligned, moved = (analysis.result for analysis in analyses)
    for expected, actual in zip(aligned.lesions, moved.lesions, strict=True):
        for name in ("volume_ml", "suv_max", "tlg"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=0.1)
        assert (expected.pet_offset_mm, actual.pet_offset_mm) == ((0, 0, 0), pytest.approx((0, 0, 20), abs=2))
        assert actual.is_avid
    assert (aligned.warnings, moved.other_uptake) == ([], [])
    assert [warning.code for warning in moved.warnings] == ["pet_offset_applied"] * 2


def test_measuring_pet_labels_reproduces_the_uptake(analyses, tmp_path):
    moved = analyses[1]
    write_artifact(moved, path := tmp_path / "pet_labels.nii.gz")
    measured = measure_scan(moved.scan, MeasurementRequest(), path, StageTimer()).result
    assert [lesion.model_dump(include=UPTAKE_FIELDS) for lesion in measured.lesions] == [
        lesion.model_dump(include=UPTAKE_FIELDS) for lesion in moved.result.lesions
    ]


def test_supplied_mask_is_measured_where_it_was_drawn(analyses, tmp_path):
    write_artifact(analyses[0], path := tmp_path / "labels.nii.gz")
    lesions = measure_scan(analyses[1].scan, MeasurementRequest(), path, StageTimer()).result.lesions
    smaller = min(lesions, key=lambda lesion: lesion.volume_ml)
    assert (smaller.pet_offset_mm, smaller.is_avid) == ((0, 0, 0), False)


def review_first_lesion(analysis, latest=None, **fields):
    """Return the first lesion after a review that keeps only it, and the review's normalized corrections."""
    lesion = ReviewedLesion(tracking_uid=analysis.result.lesions[0].tracking_uid, **fields)
    corrections = normalize_corrections(
        Corrections(lesions=[lesion]), analysis.result, latest or Corrections(lesions=[])
    )
    review = Review(predecessor_uid="1.2", at=datetime.now(UTC), rejected=[])
    return create_revision(analysis, corrections, 2, "1.3", review).result.lesions[0], corrections


def test_review_keeps_the_offset_until_a_reader_overrules_it(analyses):
    moved = analyses[1]
    original = moved.result.lesions[0]
    assert review_first_lesion(moved)[0] == original
    edited, _ = review_first_lesion(moved, slices=original.slices[1:])
    assert (edited.pet_offset_mm, edited.suv_max) == (original.pet_offset_mm, original.suv_max)
    assert MeasurementPreview(moved.scan, 0, moved.result).measure(original.slices[1:]).tlg == edited.tlg
    overruled, corrections = review_first_lesion(moved, pet_offset_mm=(0, 0, 0))
    assert (overruled.pet_offset_mm, overruled.tlg < original.tlg / 2) == ((0, 0, 0), True)
    assert review_first_lesion(moved, corrections, slices=original.slices)[0] == overruled


def test_mask_redrawn_on_the_uptake_is_not_moved_again(analyses):
    moved = analyses[1]
    original, preview = moved.result.lesions[0], MeasurementPreview(moved.scan, 0, moved.result)
    redrawn, _ = preview.segment(original.suv_max_mm, None, "41%", [])
    lesion, _ = review_first_lesion(moved, slices=redrawn.slices)
    assert (lesion.pet_offset_mm, lesion.suv_max) == ((0, 0, 0), original.suv_max)
