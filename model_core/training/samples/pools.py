"""Prepared cases, and weighted sampling of their slices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from model_core.imaging.geometry import Array, Volume
from model_core.training.samples.sample import Random

MIN_LESION_PIXELS = 4
LESION_SLICE_WEIGHT = 2  # sampling weight of a slice with a lesion, relative to one without
MIN_LESION_SLICE_FRACTION = 0.33  # minimum fraction of a dataset's samples that have a lesion, if it has any


@dataclass(frozen=True)
class PreparedCase:
    """A case resampled to the network's pixel spacing."""

    dataset_index: int  # index into RunConfig.datasets
    patient: str
    ct: Volume
    suv: Volume | None
    lesions: list[Volume]  # per class, the lesion fraction of each voxel, scaled to 0-255
    ignored: Volume | None = None  # the ignored fraction of each voxel, scaled to 0-255

    @cached_property
    def lesion_pixel_counts(self) -> Array:
        """The number of lesion pixels in each slice."""
        return np.sum([(fraction.voxels > 127).sum(axis=(1, 2)) for fraction in self.lesions], axis=0)


class SlicePool:
    """Slices to sample from. A patient's total weight is the square root of their slice count."""

    def __init__(self, slices: Iterable[tuple[PreparedCase, int]]) -> None:
        self.slices = list(slices)
        slice_counts = Counter(case.patient for case, _ in self.slices)
        self.cumulative_weights = np.cumsum([slice_counts[case.patient] ** -0.5 for case, _ in self.slices])

    def sample_slice(self, rng: Random) -> tuple[PreparedCase, int]:
        return self.slices[_sample_weighted_index(self.cumulative_weights, rng)]


class PoolMixture:
    """A weighted mixture of slice pools. Empty pools are skipped."""

    def __init__(self, weighted_pools: Iterable[tuple[SlicePool, float]]) -> None:
        nonempty_pools = [(pool, weight) for pool, weight in weighted_pools if pool.slices and weight]
        self.pools, self.cumulative_weights = (
            [pool for pool, _ in nonempty_pools],
            np.cumsum([weight for _, weight in nonempty_pools]),
        )

    @classmethod
    def from_datasets(cls, cases: list[PreparedCase], dataset_weights: Sequence[float]) -> Self:
        """Weight the datasets by `dataset_weights` or, if that is empty, by their slice counts."""
        weighted_pools = []
        for dataset_index in sorted({case.dataset_index for case in cases}):
            dataset_cases = [case for case in cases if case.dataset_index == dataset_index]
            positive_pool = build_lesion_pool(dataset_cases)
            negative_pool = SlicePool(
                (case, int(index)) for case in dataset_cases for index in np.flatnonzero(case.lesion_pixel_counts == 0)
            )
            positive_count, negative_count = len(positive_pool.slices), len(negative_pool.slices)
            weight = dataset_weights[dataset_index] if dataset_weights else positive_count + negative_count
            positive_fraction = (
                max(
                    LESION_SLICE_WEIGHT * positive_count / (LESION_SLICE_WEIGHT * positive_count + negative_count),
                    MIN_LESION_SLICE_FRACTION,
                )
                if positive_count
                else 0
            )
            weighted_pools += [
                (positive_pool, weight * positive_fraction),
                (negative_pool, weight * (1 - positive_fraction)),
            ]
        return cls(weighted_pools)

    def sample_slice(self, rng: Random) -> tuple[PreparedCase, int]:
        return self.pools[_sample_weighted_index(self.cumulative_weights, rng)].sample_slice(rng)


def build_lesion_pool(cases: Iterable[PreparedCase]) -> SlicePool:
    return SlicePool(
        (case, int(index)) for case in cases for index in np.flatnonzero(case.lesion_pixel_counts >= MIN_LESION_PIXELS)
    )


def _sample_weighted_index(cumulative_weights: Array, rng: Random) -> int:
    return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))
