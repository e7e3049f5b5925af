"""The refiner: a small 3D U-Net that scores and segments the object at a seed point in a cube of CT."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

WIDTHS = (24, 48, 96, 128)  # channels at strides 2, 4, 8 and 16
OUTPUT_WIDTH = 8
WINDOWS_HU = ((-1000, 400), (-200, 300))
SEED_SIGMA_VOXELS = 2.0
POOLING_SIGMA_VOXELS = 3.0
POOLING_STRIDE = 4
DROPOUT = 0.2


class RefinerOutput(NamedTuple):
    score_logits: Tensor  # (batch,): whether the object at the seed is a lesion
    mask_logits: Tensor  # (batch, size, size, size): the object at the seed, assuming that it is a lesion
    lesion_logits: Tensor  # as `mask_logits`, but without that assumption; an auxiliary training output


class RefinerNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_build_layer(len(WINDOWS_HU) + 2, WIDTHS[0], 2), _build_layer(WIDTHS[0], WIDTHS[0]))
        self.encoder = nn.ModuleList(
            nn.Sequential(_build_layer(narrow, wide, 2), _ResidualLayer(wide)) for narrow, wide in pairwise(WIDTHS)
        )
        self.upsamplers = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in pairwise(WIDTHS))
        self.decoder = nn.ModuleList(_ResidualLayer(width) for width in WIDTHS[:-1])
        self.output_upsampler = nn.ConvTranspose3d(WIDTHS[0], OUTPUT_WIDTH, 2, 2)
        self.image_projection = nn.Conv3d(len(WINDOWS_HU) + 2, OUTPUT_WIDTH, 1)
        self.mask_head = nn.Sequential(nn.ReLU(), nn.Conv3d(OUTPUT_WIDTH, 2, 1))
        self.score_head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(WIDTHS[1], 1))

    def forward(self, hu: Tensor, seed_index: Tensor, voxel_mm: Tensor) -> RefinerOutput:
        """Take (batch, size, size, size) `hu`, (batch, 3) fractional `seed_index` and (batch,) `voxel_mm`."""
        size = hu.shape[1]
        windows = [((hu - (low + high) / 2) * (3 / (high - low))).clamp(-1.5, 1.5) for low, high in WINDOWS_HU]
        seed = 3 * _draw_gaussian(seed_index, size, SEED_SIGMA_VOXELS)
        images = torch.stack([*windows, seed, voxel_mm.log()[:, None, None, None].expand_as(hu)], dim=1)
        levels = [self.stem(images)]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        for index in reversed(range(len(self.decoder))):
            levels[index] = self.decoder[index](levels[index] + self.upsamplers[index](levels[index + 1]))
        masks = self.mask_head(self.output_upsampler(levels[0]) + self.image_projection(images))
        weights = _draw_gaussian(
            (seed_index + 0.5) / POOLING_STRIDE - 0.5, size // POOLING_STRIDE, POOLING_SIGMA_VOXELS / POOLING_STRIDE
        )[:, None]
        pooled = (levels[1] * weights).sum((2, 3, 4)) / weights.sum((2, 3, 4))
        return RefinerOutput(self.score_head(pooled)[:, 0], masks[:, 0], masks[:, 1])


class _ResidualLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = _build_layer(width, width)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.layer(features)
        return features + residual


def _build_layer(input_width: int, output_width: int, stride: int = 1) -> nn.Sequential:
    kernel_size, padding = (3, 1) if stride == 1 else (stride, 0)
    return nn.Sequential(
        # Batch normalization cancels the bias, but the ONNX exporter mishandles a 3D convolution without one.
        nn.Conv3d(input_width, output_width, kernel_size, stride, padding),
        nn.BatchNorm3d(output_width),
        nn.ReLU(),
    )


def _draw_gaussian(centre: Tensor, size: int, sigma: float) -> Tensor:
    """Return (batch, size, size, size) Gaussians with a peak of 1 at each (batch, 3) `centre`."""
    offsets = torch.arange(size, device=centre.device) - centre[..., None]
    z, y, x = (-0.5 * (offsets / sigma) ** 2).exp().unbind(1)
    return z[:, :, None, None] * y[:, None, :, None] * x[:, None, None, :]
