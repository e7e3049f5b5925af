"""Training batches. Each is determined by the seed, step and rank, so a resumed run gets the same batches."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import torch

from model_core.imaging.geometry import Array
from model_core.imaging.lungs import make_disc_kernel
from model_core.networks.targets import IGNORED, Targets
from model_core.training.samples.generator import SampleGenerator
from model_core.training.samples.pools import MIN_LESION_PIXELS
from model_core.training.samples.sample import Sample

CALIBRATION_PIXELS = 2_000_000
BOX_MARGIN_PIXELS = 1.5  # gives the mask head context around the lesion, so a tight box does not truncate the mask
IGNORED_MARGIN_PIXELS = 2  # dilation of ignored regions, to cover the box margin


class BatchDataset(torch.utils.data.Dataset[tuple[torch.Tensor, Targets]]):
    """Batches cycle through `crops`. `batch_size` applies to crops[0]; other sizes get a similar pixel count."""

    def __init__(
        self, generator: SampleGenerator, crops: tuple[tuple[int, int], ...], batch_size: int, seed: int
    ) -> None:
        self.generator, self.crops, self.batch_size, self.seed = generator, crops, batch_size, seed

    def __getitem__(self, key: tuple[int, int, int]) -> tuple[torch.Tensor, Targets]:
        """Return one process's part of a step's batch. `key` is (step, rank, world_size)."""
        step, rank, world_size = key
        rng, crops = np.random.default_rng([self.seed, step, rank]), self.crops
        size = crops[step % len(crops)]
        sample_count = self.batch_size * np.clip(math.prod(crops[0]) / math.prod(size), 0.5, 2)
        # PyTorch's threads are idle here. Each sample has its own RNG, so the result is independent of thread order.
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            samples = list(
                executor.map(
                    partial(self.generator.generate_sample, size), rng.spawn(math.ceil(sample_count / world_size))
                )
            )
        return self.encode_images(samples), build_targets(samples)

    def generate_calibration_images(self) -> torch.Tensor:
        rng, size = np.random.default_rng(self.seed), max(self.crops)
        return self.encode_images(
            [self.generator.generate_sample(size, rng) for _ in range(CALIBRATION_PIXELS // math.prod(size))]
        )

    def encode_images(self, samples: list[Sample]) -> torch.Tensor:
        encode = self.generator.preprocessing.encode
        return torch.from_numpy(np.stack([encode(sample.hu, sample.heights_mm, sample.suv) for sample in samples]))


def build_targets(samples: list[Sample]) -> Targets:
    lesions = [list(_iter_lesion_masks(sample))[: IGNORED - 1] for sample in samples]
    max_lesion_count = max(1, *map(len, lesions))
    boxes, labels = (
        np.zeros((len(samples), max_lesion_count, 4), np.float32),
        np.zeros((len(samples), max_lesion_count), np.int64),
    )
    instances = np.stack(
        [
            cv2.dilate((sample.ignored > 0.25) * np.uint8(IGNORED), make_disc_kernel(IGNORED_MARGIN_PIXELS))
            for sample in samples
        ]
    )
    margin = 0.5 + BOX_MARGIN_PIXELS
    for image_index, image_lesions in enumerate(lesions):
        for lesion_index, (label, mask) in enumerate(image_lesions):
            x, y, width, height = cv2.boundingRect(mask)
            boxes[image_index, lesion_index] = x - margin, y - margin, x + width - 1 + margin, y + height - 1 + margin
            labels[image_index, lesion_index], instances[image_index][mask > 0] = label, lesion_index + 1
    return Targets(*map(torch.from_numpy, (boxes.clip(0), labels, instances)))


def _iter_lesion_masks(sample: Sample) -> Iterator[tuple[int, Array]]:
    """Yield the class label and mask of each lesion in the sample's middle slice."""
    for label, fraction in enumerate(sample.lesions[:, 1], start=1):
        inside = (fraction > 0.5).astype(np.uint8)
        # Dilate first, so that nearly touching fragments form one lesion with one box.
        component_count, components = cv2.connectedComponents(cv2.dilate(inside, make_disc_kernel(1)))
        masks = (inside & (components == component) for component in range(1, component_count))
        yield from ((label, mask) for mask in masks if np.count_nonzero(mask) >= MIN_LESION_PIXELS)
