"""Ground-truth targets for a batch of training images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = 255  # value in Targets.instances of a pixel that is neither lesion nor background
MAX_IGNORED_FRACTION = 0.15  # a box with a larger fraction of ignored pixels is not used as a negative


class Targets(NamedTuple):
    """Per-image lesions, padded to the same count. A padding entry has label 0 and an all-zero box."""

    boxes: Tensor  # (batch, lesions, 4): x0, y0, x1, y1, with pixel centres at integers
    labels: Tensor  # (batch, lesions): class labels, starting at 1
    instances: Tensor  # (batch, rows, columns): lesion index + 1, 0 for background, or IGNORED

    def to(self, device: torch.device) -> Targets:
        return Targets(*(tensor.to(device) for tensor in self))

    @property
    def classes(self) -> Tensor:
        """The (batch, rows, columns) class label of each pixel: 0 for background, or IGNORED."""
        lookup_table = functional.pad(self.labels, (1, IGNORED - self.labels.shape[1]))
        lookup_table[:, IGNORED] = IGNORED
        return lookup_table.gather(1, self.instances.flatten(1).long()).view_as(self.instances)

    def get_lesions(self, image_index: int) -> tuple[Tensor, Tensor]:
        """Return the boxes and labels of one image, without the trailing padding."""
        is_lesion = self.labels[image_index] > 0
        return self.boxes[image_index][is_lesion], self.labels[image_index][is_lesion]

    def build_masks(self, image_indices: Tensor, lesion_indices: Tensor) -> Tensor:
        """Return (n, 2, rows, columns): each lesion's mask, and the loss weights, which are 0 at ignored pixels."""
        instances = self.instances[image_indices]
        return torch.stack([instances == lesion_indices[:, None, None] + 1, instances != IGNORED], dim=1).float()

    def is_ignored(self, boxes: Tensor) -> Tensor:
        """Return the (batch, n) mask of the (batch, n, 4) `boxes` with more than MAX_IGNORED_FRACTION ignored."""
        rows, columns = self.instances.shape[1:]
        summed_area_table = functional.pad((self.instances == IGNORED).cumsum(1).cumsum(2), (1, 0, 1, 0)).flatten(1)
        corners = boxes.ceil().long().relu().minimum(torch.tensor([columns, rows] * 2, device=boxes.device))
        x0, y0, x1, y1 = corners.unbind(2)
        top_left, top_right, bottom_left, bottom_right = (
            summed_area_table.gather(1, y * (columns + 1) + x) for y in (y0, y1) for x in (x0, x1)
        )
        return top_left - top_right - bottom_left + bottom_right > MAX_IGNORED_FRACTION * (x1 - x0) * (y1 - y0)
