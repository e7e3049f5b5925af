"""Layers and tensor operations shared by the networks."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

MASK_SIZE = 28


def build_resnet_stages(name: str, channels: int, pretrained: bool) -> tuple[nn.Module, list[nn.Module], list[int]]:
    """Return the stem, the four stages (strides 4 to 32), and the output channel counts of all five."""
    resnet: Any = timm.create_model(name, pretrained=pretrained, in_chans=channels)
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1)
    stages = [nn.Sequential(resnet.maxpool, resnet.layer1), resnet.layer2, resnet.layer3, resnet.layer4]
    return stem, stages, [stage["num_chs"] for stage in resnet.feature_info]


def build_conv_block(in_width: int, width: int, kernel: int = 3, **options: Any) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_width, width, kernel, padding=options.get("dilation", 1) * (kernel // 2), bias=False, **options
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def compute_cell_centres(features: Tensor, stride: int) -> Tensor:
    """Return the (rows × columns, 2) x and y pixel coordinates of the cells of a feature map."""
    rows, columns = (torch.arange(size, device=features.device) * stride for size in features.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], -1).reshape(-1, 2).float()


def flatten_to_tokens(features: Tensor) -> Tensor:
    """Reshape (batch, width, rows, columns) to (batch, rows × columns, width)."""
    return features.flatten(2).transpose(1, 2)


def reshape_to_feature_map(tokens: Tensor, reference_map: Tensor) -> Tensor:
    return tokens.transpose(1, 2).reshape(reference_map.shape[0], -1, reference_map.shape[2], reference_map.shape[3])


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select (batch, k, width) rows from (batch, n, width) `values` by (batch, k) `indices`."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def clip_boxes(boxes: Tensor, images: Tensor) -> Tensor:
    rows, columns = (torch.scalar_tensor(size, device=boxes.device) for size in images.shape[2:])
    return torch.minimum(boxes.relu(), torch.stack([columns, rows, columns, rows]))


def select_detections(scores: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the (batch, n) `scores` that reach `min_score`, always including the batch maximum."""
    image_indices, detection_indices = torch.nonzero(scores >= torch.minimum(min_score, scores.max())).unbind(1)
    torch._check(image_indices.shape[0] > 0)
    return image_indices, detection_indices


def crop_to_boxes(feature_maps: Tensor, image_indices: Tensor, boxes: Tensor, stride: int = 1) -> Tensor:
    """Crop `feature_maps` to `boxes` with RoIAlign and return (n, width, MASK_SIZE, MASK_SIZE)."""
    rois = torch.cat([image_indices[:, None].float(), boxes], dim=1)
    return roi_align(feature_maps.contiguous(), rois, MASK_SIZE, 1 / stride, sampling_ratio=1)


def select_label_channel(feature_maps: Tensor, labels: Tensor) -> Tensor:
    """Select channel `labels[i]` of each of the (n, channels, size, size) `feature_maps`. Return (n, size, size)."""
    return feature_maps.gather(1, labels[:, None, None, None].expand(-1, 1, *feature_maps.shape[2:]))[:, 0]
