from types import SimpleNamespace

import numpy as np
import pytest

from model_core.errors.files import NothingToSegmentError
from model_core.imaging.geometry import Grid, Volume, compute_voxel_centres
from model_core.imaging.lungs import segment_lungs
from model_core.inference.detection import resample_to_ct
from model_core.inference.postprocessing.linking import LinkedDetection
from model_core.inference.refinement.candidates import refine_candidate
from model_core.inference.refinement.crop import Prompt, extract_crop
from model_core.inference.refinement.refiner import RefinerPrediction
from model_core.inference.refinement.seed_points import segment_lung_lesion
from model_core.inference.refinement.settings import RefinerSettings
from model_core.phantom.chest import phantom

GRID = Grid.from_affine(np.array([[0, 0, 1, 0], [0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]]), (20, 40, 40))


def make_cube(score, first_column=10):
    probability = np.zeros(GRID.shape, np.float32)
    probability[5:10, 10:20, first_column : first_column + 10] = 1
    return LinkedDetection(1, score, Volume(probability, GRID), np.full(20, score))


@pytest.mark.parametrize("slice_count", [1, 20])
@pytest.mark.parametrize("direction", [1, -1])
def test_crop_is_upright_and_repeats_end_planes(slice_count, direction):
    affine = np.array([[0, 0, direction, 0], [0, 1, 0, 0], [0.6 * direction, 0, 0, 0], [0, 0, 0, 1]])
    grid = Grid.from_affine(affine, (slice_count, 80, 80))
    points = compute_voxel_centres(grid)
    centre = points.mean(axis=(0, 1, 2))
    crop = extract_crop(Volume(points @ [1, 2, 3], grid), Prompt(centre, centre, 10))
    expected_points = compute_voxel_centres(crop.grid)
    expected_points[..., 2] = expected_points[..., 2].clip(points[..., 2].min(), points[..., 2].max())
    assert crop.voxels == pytest.approx(expected_points @ [1, 2, 3], abs=1)
    assert crop.grid.affine[:3, :3] == pytest.approx(np.eye(3)[::-1])


@pytest.mark.parametrize(("suv", "is_rejected"), [(None, True), (1, True), (3, False)])
def test_refiner_cannot_reject_avid_candidate(suv, is_rejected):
    ct = Volume(np.zeros(GRID.shape), GRID)

    def predict_nothing(ct, prompt):
        return RefinerPrediction(0.0, extract_crop(ct, prompt))

    pet = suv and Volume(np.full(GRID.shape, suv), GRID)
    refined = refine_candidate(
        make_cube(0.9), ct, pet, SimpleNamespace(predict=predict_nothing), RefinerSettings(), 0.5
    )
    assert refined.score < 0.5 if is_rejected else refined.score == 0.9
    assert resample_to_ct([refined], GRID, 0.5).labels.voxels.sum() == 500


@pytest.mark.parametrize(("first_column", "lesion_count"), [(12, 1), (18, 2)])
def test_duplicate_mask_leaves_no_remnant(first_column, lesion_count):
    assert len(resample_to_ct([make_cube(0.9), make_cube(0.8, first_column)], GRID, 0.5).lesions) == lesion_count


@pytest.mark.parametrize(("seed", "message"), [((0, 2, 100), "only air"), ((0, -30, -60), "No lung lesion")])
def test_seed_in_airway_or_heart_is_rejected(seed, message):
    ct = phantom()[0]
    with pytest.raises(NothingToSegmentError, match=message):
        segment_lung_lesion(ct, segment_lungs(ct), np.array(seed, float))
