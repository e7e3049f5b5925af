"""Generate a training sample: select a slice, insert lesions and distractors, simulate a PET, and augment."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Array
from model_core.inference.preprocessing import NEAR_PLANE_COUNT, Preprocessing, compute_slab, compute_slabs
from model_core.options import AnatomicalModality
from model_core.training.samples import augment
from model_core.training.samples.adjacent_slices import synthesize_adjacent_slices
from model_core.training.samples.distractors import add_distractor
from model_core.training.samples.paste import paste_lesion
from model_core.training.samples.pools import PoolMixture, PreparedCase, build_lesion_pool
from model_core.training.samples.sample import AnatomyMasks, Random, Sample, sample_pixel
from model_core.training.samples.simulate_pet import simulate_pet
from model_core.training.samples.sites import sample_central_site, sample_lung_site
from model_core.training.samples.synthetic_lesions import synthesize_diaphragm_dome, synthesize_lesion

# Each probability is conditional on the step being applicable to the sample.
HARD_NEGATIVE_PROBABILITY = 0.12
NO_FAR_PLANES_PROBABILITY = 0.15  # makes the network robust to volumes with few slices
SYNTHETIC_ADJACENT_SLICES_PROBABILITY = 0.7
DISTRACTOR_PROBABILITY = 0.25
DIAPHRAGM_DOME_PROBABILITY = 0.04
SIMULATED_PET_PROBABILITY = 0.36
REAL_PET_PROBABILITY = 0.85
BODY_EDGE_PROBABILITY = 0.04
NARROW_FOV_PROBABILITY = 0.12
SINGLE_SLICE_DONOR_PROBABILITY = 0.25
MAX_SLAB_MM = 5.0


@dataclass(frozen=True)
class InsertionProbabilities:
    """The probabilities that control lesion insertion into a slice."""

    counts: tuple[float, ...]  # of inserting 0, 1, 2 and 3 lesions
    central: float  # that the first lesion is at a hilum
    synthetic_central: float  # that a central lesion is synthesized rather than pasted from another case
    synthetic_in_lung: float


CT_INSERTION_PROBABILITIES = InsertionProbabilities(
    (0.45, 0.33, 0.15, 0.07), central=0.4, synthetic_central=0.45, synthetic_in_lung=0.3
)
PET_INSERTION_PROBABILITIES = InsertionProbabilities(
    (0.4, 0.36, 0.17, 0.07), central=0.42, synthetic_central=0.55, synthetic_in_lung=0.4
)


class SampleGenerator:
    def __init__(
        self,
        cases: list[PreparedCase],
        dataset_weights: Sequence[float],
        preprocessing: Preprocessing,
        anatomy: AnatomicalModality,
    ) -> None:
        if not build_lesion_pool(cases).slices:
            raise InvalidDatasetError("No training case has a labelled lesion.")
        self.cases, self.preprocessing, self.is_ct = cases, preprocessing, anatomy == "CT"
        self.slice_sampler = PoolMixture.from_datasets(cases, dataset_weights)
        volume_cases, single_slice_cases = (
            [case for case in cases if (len(case.ct.voxels) == 1) == is_single_slice]
            for is_single_slice in (False, True)
        )
        self.donor_sampler = PoolMixture(
            [
                (build_lesion_pool(volume_cases), 1 - SINGLE_SLICE_DONOR_PROBABILITY),
                (build_lesion_pool(single_slice_cases), SINGLE_SLICE_DONOR_PROBABILITY),
            ]
        )
        self.hard_negatives: Array = np.zeros((0, 4), int)  # case, slice, row and column of locations to oversample

    def generate_sample(self, size: tuple[int, int], rng: Random) -> Sample:
        sample, hard_negative = self._sample_slice(rng)
        masks = AnatomyMasks.from_slice(sample.hu[1], sample.pixel_mm)
        if np.array_equal(sample.hu[0], sample.hu[2]) and rng.random() < SYNTHETIC_ADJACENT_SLICES_PROBABILITY:
            synthesize_adjacent_slices(sample, masks, rng)
        if sample.suv is not None:
            sample.suv = sample.suv * rng.uniform(0.8, 1.25) if rng.random() < REAL_PET_PROBABILITY else None
        elif self.is_ct:
            with_pet = rng.random() < SIMULATED_PET_PROBABILITY
            if not masks.is_below_chest:
                self._insert_into_lungs(
                    sample, masks, PET_INSERTION_PROBABILITIES if with_pet else CT_INSERTION_PROBABILITIES, rng
                )
            sample.suv = simulate_pet(sample, masks, rng) if with_pet else None
        sample = augment.crop_randomly(sample, _choose_crop_centre(sample, masks, hard_negative, size, rng), size, rng)
        sample.hu = (
            augment.augment_ct_intensity(sample.hu, rng) if self.is_ct else augment.augment_mr_intensity(sample.hu, rng)
        )
        return augment.crop_field_of_view(sample, rng) if rng.random() < NARROW_FOV_PROBABILITY else sample

    def extract_sample(
        self, case: PreparedCase, slice_index: int, width_mm: float, plane_count: int | None = None
    ) -> Sample:
        """Return an unaugmented sample with slabs of `width_mm`, limited to the first `plane_count` planes if given."""
        slice_position = case.ct.grid.slice_positions[slice_index]
        heights = self.preprocessing.get_plane_offsets(case.ct.grid, slice_position)[:plane_count]
        return Sample(
            compute_slabs(case.ct, slice_position, heights, width_mm),
            heights,
            np.stack(
                [
                    compute_slabs(fraction, slice_position, heights[:NEAR_PLANE_COUNT], width_mm)
                    for fraction in case.lesions
                ]
            )
            / 255,
            compute_slab(case.ignored, slice_position, width_mm) / 255
            if case.ignored
            else np.zeros(case.ct.grid.shape[1:], np.float32),
            compute_slab(case.suv, slice_position, width_mm) if case.suv else None,
            self.preprocessing.pixel_mm,
        )

    def _sample_slice(self, rng: Random) -> tuple[Sample, Array | None]:
        """Return a random slice and, if it was selected as a hard negative, that (row, column)."""
        pixel = None
        # Lower the probability when there are few hard negatives, to avoid overfitting to them.
        if rng.random() < min(HARD_NEGATIVE_PROBABILITY, len(self.hard_negatives) / 1000):
            hard_negative = rng.choice(self.hard_negatives)
            case, slice_index, pixel = self.cases[hard_negative[0]], hard_negative[1], hard_negative[2:]
        else:
            case, slice_index = self.slice_sampler.sample_slice(rng)
        plane_count = NEAR_PLANE_COUNT if rng.random() < NO_FAR_PLANES_PROBABILITY else None
        return self.extract_sample(case, slice_index, rng.triangular(0, 2, MAX_SLAB_MM), plane_count), pixel

    def _insert_into_lungs(
        self, sample: Sample, masks: AnatomyMasks, probabilities: InsertionProbabilities, rng: Random
    ) -> None:
        if rng.random() < DISTRACTOR_PROBABILITY and masks.lung.any():
            add_distractor(sample, masks, rng)
        if rng.random() < DIAPHRAGM_DOME_PROBABILITY and not sample.lesions.any():
            synthesize_diaphragm_dome(sample, masks, rng)
            return
        for lesion_index in range(rng.choice(len(probabilities.counts), p=probabilities.counts)):
            is_central = lesion_index == 0 and rng.random() < probabilities.central
            if (site := (sample_central_site if is_central else sample_lung_site)(sample, masks, rng)) is None:
                continue
            # A synthetic lesion has no class, so it is used only with single-class datasets.
            if len(sample.lesions) == 1 and rng.random() < (
                probabilities.synthetic_central if is_central else probabilities.synthetic_in_lung
            ):
                synthesize_lesion(site, rng)
            else:
                paste_lesion(site, *self.donor_sampler.sample_slice(rng), rng)


def _choose_crop_centre(
    sample: Sample, masks: AnatomyMasks, hard_negative: Array | None, size: tuple[int, int], rng: Random
) -> Array:
    """Return a random (row, column) near the body centre, shifted to keep the hard negative or a lesion in the crop."""
    if hard_negative is None and rng.random() < BODY_EDGE_PROBABILITY:
        return rng.random(2) ** [0.4, 1] * sample.ignored.shape  # biased towards the bottom rows, where the couch is
    x, y, width, height = cv2.boundingRect((masks.body | ~masks.body.any()).astype(np.uint8))
    max_offset = (np.array([height, width]) * 0.9 - size).clip(24) / 2
    centre = np.array([y + height / 2, x + width / 2]) + rng.uniform(-max_offset, max_offset)
    lesion_pixel = sample_pixel(sample.lesions[:, 1].sum(axis=0) > 0.5, rng) if rng.random() < 0.8 else None
    if (focus_pixel := lesion_pixel if hard_negative is None else hard_negative) is None:
        return centre
    return centre.clip(focus_pixel - 0.28 * np.array(size), focus_pixel + 0.28 * np.array(size))
