"""The refiner's training volumes, held in one tensor so that a whole batch is resampled at once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_core.imaging.geometry import Array

MIN_HU, HU_STEP = -1024, 6  # 8-bit encoding of the CT
FULL_FRACTION, IGNORED_FRACTION = 254, 255  # 8-bit encoding of the labels

# Locations to centre samples on. A `donor` is a lesion that can be pasted, and a `site` is lung to paste it into.
type AnchorKind = Literal["lesion", "donor", "site", "false_positive", "background"]


@dataclass(frozen=True)
class RefinerCase:
    """A case on an upright, regular grid."""

    dataset_index: int
    patient: str
    ct: Array  # uint8: (HU - MIN_HU) / HU_STEP
    labels: Array  # uint8: the lesion fraction, from 0 to FULL_FRACTION, or IGNORED_FRACTION
    spacing_mm: Array  # (3,)
    anchors: dict[AnchorKind, Array]  # (n, 5): slice, row and column index, extent in mm, sampling weight


class Anchors(NamedTuple):
    case_indices: Array  # (n,)
    voxel_indices: Array  # (n, 3)
    extents_mm: Array  # (n,)


class ResampledCrops(NamedTuple):
    hu: Tensor
    fraction: Tensor  # of each voxel that is lesion
    is_labelled: Tensor  # false for ignored voxels and beyond the first and last slices


class Corpus:
    def __init__(self, cases: Sequence[RefinerCase], dataset_weights: Sequence[float], device: torch.device) -> None:
        """An empty `dataset_weights` weights all datasets equally."""
        self.device, self.spacings_mm = device, np.array([case.spacing_mm for case in cases])
        self._ct = torch.cat([torch.tensor(case.ct, device=device).flatten() for case in cases])
        self._labels = torch.cat([torch.tensor(case.labels, device=device).flatten() for case in cases])
        self._shapes = np.array([case.ct.shape for case in cases])
        self._offsets = np.r_[0, self._shapes.prod(axis=1).cumsum()]
        self._anchor_tables = {
            kind: _build_anchor_table(cases, kind, dataset_weights)
            for kind in {kind for case in cases for kind, anchors in case.anchors.items() if len(anchors)}
        }

    def has_anchors(self, kind: AnchorKind) -> bool:
        return kind in self._anchor_tables

    def sample_anchors(self, kinds: Sequence[AnchorKind], rng: np.random.Generator) -> Anchors:
        """Return one random anchor for each of `kinds`."""
        tables = [self._anchor_tables[kind] for kind in kinds]
        rows = np.array([table[cumulative.searchsorted(rng.random() * cumulative[-1])] for table, cumulative in tables])
        return Anchors(rows[:, 0].astype(int), rows[:, 1:4], rows[:, 4])

    def resample(self, anchors: Anchors, offsets_mm: Tensor) -> ResampledCrops:
        """Interpolate each anchor's case at (n, 3, ...) `offsets_mm` from it. End slices repeat beyond the volume."""
        shapes, spacings_mm, centres = (
            self.to_tensor(values)[..., None, None, None]
            for values in (
                self._shapes[anchors.case_indices],
                self.spacings_mm[anchors.case_indices],
                anchors.voxel_indices,
            )
        )
        points = centres + offsets_mm / spacings_mm
        is_within = (points - (shapes - 1) / 2).abs() <= shapes / 2
        points = points.relu().minimum(shapes - 1)
        strides = torch.stack([shapes[:, 1] * shapes[:, 2], shapes[:, 2], torch.ones_like(shapes[:, 2])], dim=1).long()
        corners = points.floor().long() * strides, points.ceil().long() * strides
        weights = 1 - points.frac(), points.frac()
        starts = torch.tensor(self._offsets[anchors.case_indices], device=self.device)[:, None, None, None]
        ct, fraction, ignored = torch.zeros(3, *points[:, 0].shape, device=self.device)
        for z, y, x in product(range(2), repeat=3):
            indices = starts + corners[z][:, 0] + corners[y][:, 1] + corners[x][:, 2]
            weight, labels = weights[z][:, 0] * weights[y][:, 1] * weights[x][:, 2], self._labels[indices]
            ct.addcmul_(weight, self._ct[indices])
            fraction.addcmul_(weight, labels * (labels != IGNORED_FRACTION))
            ignored.addcmul_(weight, labels == IGNORED_FRACTION)
        is_in_fov = is_within[:, 1] & is_within[:, 2]
        return ResampledCrops(
            MIN_HU + HU_STEP * ct * is_in_fov, fraction * is_in_fov / FULL_FRACTION, is_within[:, 0] & (ignored < 0.1)
        )

    def to_tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self.device, non_blocking=True)


def _build_anchor_table(
    cases: Sequence[RefinerCase], kind: AnchorKind, dataset_weights: Sequence[float]
) -> tuple[Array, Array]:
    """Return the (n, 5) case index, voxel index and extent of all anchors of `kind`, and their cumulative weights."""
    table = np.concatenate([np.insert(case.anchors[kind], 0, index, axis=1) for index, case in enumerate(cases)])
    datasets = np.array([cases[int(index)].dataset_index for index in table[:, 0]])
    weights = table[:, 5] / np.bincount(datasets, table[:, 5])[datasets]
    weights *= np.array(dataset_weights)[datasets] if dataset_weights else 1
    if kind in ("lesion", "donor"):
        # Lesions are few, so a dataset's weight also grows with their number. Otherwise the network memorizes them.
        counts = Counter(datasets.tolist())
        weights *= np.sqrt([counts[dataset] for dataset in datasets.tolist()])
    return table[:, :5], weights.cumsum()
