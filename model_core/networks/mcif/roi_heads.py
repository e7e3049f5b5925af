"""Mask R-CNN RoI heads that export with a dynamic batch and image size. An RoI is an image index and a box."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import box_area, roi_align

from model_core.networks.detector import MixedPrecision
from model_core.networks.layers import select_label_channel
from model_core.networks.mcif.backbone import STRIDES
from model_core.networks.mcif.spec import McifSpec

IMAGE_KEY = "image"  # key of the input images in the dict of pyramid levels
P3_MIN_BOX_PIXELS = 56  # boxes of at least this size are pooled from P3; each doubling selects the next level
BOX_POOL_SIZE = 7
MASK_POOL_SIZE = 14  # doubled by the mask predictor


class RoiHeads(nn.Module):
    def __init__(self, spec: McifSpec, channels: int, classes: int) -> None:
        super().__init__()
        self.spec = spec
        self.box_head = MixedPrecision(TwoMLPHead(spec.pyramid_width * BOX_POOL_SIZE**2, spec.box_head_width))
        self.box_predictor = FastRCNNPredictor(spec.box_head_width, classes + 1)
        mask_input_width, width = spec.pyramid_width + 4 * channels * spec.mask_sees_image, spec.mask_head_layers[-1]
        mask_head = MaskRCNNHeads(mask_input_width, spec.mask_head_layers, dilation=1)
        self.mask_predictor = MixedPrecision(nn.Sequential(mask_head, MaskRCNNPredictor(width, width, classes + 1)))

    def predict_boxes(self, features: dict[str, Tensor], rois: Tensor) -> tuple[Tensor, Tensor]:
        """Return each RoI's class logits (background first) and its four box deltas per class."""
        return self.box_predictor(self.box_head(self._pool_rois(features, rois, BOX_POOL_SIZE)))

    def predict_masks(self, features: dict[str, Tensor], rois: Tensor, labels: Tensor) -> Tensor:
        """Return (n, size, size) mask logits, each for the RoI's class in `labels`."""
        pooled = self._pool_rois(features, rois, MASK_POOL_SIZE)
        if self.spec.mask_sees_image:
            pixels = _align_rois(features[IMAGE_KEY], rois, 2 * MASK_POOL_SIZE, 1)
            subsampled_planes = [pixels[:, :, row::2, column::2] for row in range(2) for column in range(2)]
            pooled = torch.cat([pooled, *subsampled_planes], dim=1)
        return select_label_channel(self.mask_predictor(pooled), labels)

    def _pool_rois(self, features: dict[str, Tensor], rois: Tensor, output_size: int) -> Tensor:
        align = align_rois_by_lookup if self.training else _align_rois
        pooled = align(features["0"], rois, output_size, STRIDES[0])
        for level in range(1, self.spec.roi_levels):
            is_large = box_area(rois[:, 1:]) >= (P3_MIN_BOX_PIXELS * 2 ** (level - 1)) ** 2
            coarser = align(features[str(level)], rois, output_size, STRIDES[level])
            pooled = torch.where(is_large[:, None, None, None], coarser, pooled)
        return pooled


def _align_rois(level: Tensor, rois: Tensor, output_size: int, stride: int) -> Tensor:
    return roi_align(level.contiguous(), rois, output_size, 1 / stride, sampling_ratio=1)


def align_rois_by_lookup(level: Tensor, rois: Tensor, output_size: int, stride: int) -> Tensor:
    """Compute RoIAlign as a bilinear lookup of four cells. torchvision's backward pass is slow on a CPU."""
    _, width, rows, columns = level.shape
    start, size = rois[:, 1:3, None] / stride, ((rois[:, 3:] - rois[:, 1:3])[..., None] / stride).clamp(min=1)
    max_coordinates = torch.tensor([[columns - 1], [rows - 1]], device=rois.device)
    points = (
        (start + size * (torch.arange(output_size, device=rois.device) + 0.5) / output_size)
        .relu()
        .minimum(max_coordinates)
    )
    x, y = torch.stack([points.floor(), points.ceil()], dim=3).long().unbind(1)  # each (n, output_size, 2)
    x_weights, y_weights = torch.stack([1 - points.frac(), points.frac()], dim=3).unbind(1)
    cell_indices = (rois[:, :1, None].long() * rows + y)[:, :, None, :, None] * columns + x[:, None, :, None]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
    table = level.permute(0, 2, 3, 1).reshape(-1, width)
    pooled = functional.embedding_bag(
        cell_indices.reshape(-1, 4), table, mode="sum", per_sample_weights=weights.reshape(-1, 4)
    )
    return pooled.reshape(-1, output_size, output_size, width).permute(0, 3, 1, 2)
