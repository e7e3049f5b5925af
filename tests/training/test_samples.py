"""Slice sampling, target construction, hard negative mining and field-of-view augmentation."""

import numpy as np
import pytest
import torch

from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.inference.preprocessing import NetworkInput, Preprocessing
from model_core.networks.detector import Detections
from model_core.networks.targets import IGNORED
from model_core.progress import ignore_progress
from model_core.training.presets import COMPACT_RECIPE
from model_core.training.samples.augment import crop_field_of_view
from model_core.training.samples.batches import BatchDataset, build_targets
from model_core.training.samples.generator import SampleGenerator
from model_core.training.samples.hard_negative_mining import mine_hard_negatives
from model_core.training.samples.pools import PoolMixture, PreparedCase
from model_core.training.samples.sample import Sample

PREPROCESSING = Preprocessing(pixel_mm=2, far_context_mm=15)


def make_case(dataset_index, slice_count, lesion_slice_count):
    """Return a case with a top-left lesion and a bottom-right ignored region. Density grows by 100 HU per slice."""
    grid = Grid.from_affine(np.array([[0, 0, 2, 0], [0, 2, 0, 0], [5, 0, 0, 0], [0, 0, 0, 1]]), (slice_count, 64, 64))
    lesion, ignored = np.zeros((2, *grid.shape), np.uint8)
    lesion[:lesion_slice_count, 8:16, 8:16] = ignored[:, 50:54, 50:54] = 255
    hu = np.broadcast_to(np.arange(slice_count, dtype=np.int16)[:, None, None] * 100 - 900, grid.shape)
    return PreparedCase(
        dataset_index, str(dataset_index), Volume(hu, grid), None, [Volume(lesion, grid)], Volume(ignored, grid)
    )


@pytest.mark.parametrize(
    ("dataset_weights", "expected"), [([], [0.1, 0.6, 0.3]), ([0.5, 0.25, 0.25], [0.5, 0.25, 0.25])]
)
def test_datasets_are_sampled_by_weight_or_size(dataset_weights, expected):
    mixture, rng = (
        PoolMixture.from_datasets([make_case(0, 10, 10), make_case(1, 60, 1), make_case(2, 30, 0)], dataset_weights),
        np.random.default_rng(0),
    )
    sampled = [mixture.sample_slice(rng) for _ in range(4000)]
    assert np.bincount([case.dataset_index for case, _ in sampled]) / len(sampled) == pytest.approx(expected, abs=0.025)
    assert np.mean([index == 0 for case, index in sampled if case.dataset_index == 1]) == pytest.approx(0.33, abs=0.04)


@pytest.mark.parametrize(("index", "far_hu"), [(5, [-700, -100]), (1, [None, -500]), (9, [-300, None])])
def test_training_and_inference_use_same_far_planes_with_zeros_outside_volume(index, far_hu):
    stack = make_case(0, 11, 1)
    batches = BatchDataset(SampleGenerator([stack], [], PREPROCESSING, "CT"), COMPACT_RECIPE.crops, 16, seed=0)
    training_image = batches.encode_images([batches.generator.extract_sample(stack, index, width_mm=5)])[0].numpy()
    assert training_image == pytest.approx(
        NetworkInput.from_volumes(stack.ct, None, None, PREPROCESSING).build_image(index), abs=1e-4
    )
    assert training_image[4:6, 30, 30] == pytest.approx(
        [0 if hu is None else (hu + 300) * 3 / 1400 for hu in far_hu], abs=1e-4
    )


def test_ignored_region_is_neither_lesion_nor_background():
    stack = make_case(0, 3, 3)
    targets = build_targets([SampleGenerator([stack], [], PREPROCESSING, "CT").extract_sample(stack, 1, width_mm=5)])
    assert targets.boxes.tolist() == [[[6, 6, 17, 17]]]
    assert targets.classes[0, [10, 30, 52], [10, 30, 52]].tolist() == [1, 0, IGNORED]


def test_hard_negatives_are_unlabelled_detections_in_multislice_cases():
    class StubDetector(torch.nn.Linear):
        def detect(self, images, min_score):
            boxes = torch.tensor([[8.0, 8, 16, 16], [48, 48, 56, 56], [40, 20, 44, 28], [20, 40, 30, 50]])
            return Detections(None, boxes, torch.tensor([0.9, 0.9, 0.9, 0.01]), None, None)

    batches = BatchDataset(
        SampleGenerator([make_case(0, 1, 1), make_case(0, 3, 3)], [], PREPROCESSING, "CT"),
        COMPACT_RECIPE.crops,
        16,
        seed=0,
    )
    hard_negatives = mine_hard_negatives(StubDetector(1, 1), batches, 100, ignore_progress)
    assert sorted(hard_negatives.tolist()) == [[1, index, 24, 42] for index in range(3)]


def test_fov_crop_keeps_lesion_and_fills_outside_with_air():
    lesions = np.zeros((1, 3, 160, 160), np.float32)
    lesions[..., 100:106, 30:36] = 1
    ones = np.ones((160, 160), np.float32)
    sample = Sample(np.zeros((3, 160, 160), np.float32), np.array([-4, 0, 4]), lesions, 0 * ones, ones, 1.6)
    for seed in range(10):
        cropped = crop_field_of_view(sample, np.random.default_rng(seed))
        assert np.array_equal(cropped.lesions, lesions)
        assert 0.5 < np.mean(cropped.hu == AIR_HU) < 1
        assert np.array_equal(cropped.suv == 0, cropped.hu[1] == AIR_HU)
