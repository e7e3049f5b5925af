"""Anchor generation and box decoding that export to ONNX with a dynamic image size."""

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator

from model_core.networks.layers import clip_boxes, compute_cell_centres


class Anchors(AnchorGenerator):
    """torchvision's anchor generator with explicit `strides`, which torchvision would infer from the image size."""

    def __init__(self, sizes: tuple[tuple[int, ...], ...], ratios: tuple[float, ...], strides: tuple[int, ...]) -> None:
        super().__init__(sizes, (ratios,) * len(sizes))
        self.strides = strides

    def generate_for_levels(self, levels: list[Tensor]) -> Tensor:
        """Return the (anchors, 4) boxes of all pyramid `levels`, in pixels."""
        anchors = []
        for level, stride, cell_anchors in zip(levels, self.strides, self.cell_anchors, strict=True):
            centres = compute_cell_centres(level, stride).repeat(1, 2)
            anchors.append((centres[:, None] + cell_anchors.to(level.device)).flatten(0, 1))
        return torch.cat(anchors)


def decode_boxes(coder: BoxCoder, deltas: Tensor, reference_boxes: Tensor, images: Tensor) -> Tensor:
    """Apply `deltas` to `reference_boxes` and return (batch, n, 4) boxes, clipped to the image."""
    return clip_boxes(
        coder.decode_single(deltas.flatten(0, 1), reference_boxes.flatten(0, 1)).reshape(reference_boxes.shape), images
    )
