"""CIFEM, the cross-scale interactive feature enhancement module (the paper's formula 1)."""

import torch
from torch import Tensor, nn

GROUP_COUNT = 8


class ShuffleAttention(nn.Module):
    """Applies channel attention to half of each channel group and spatial attention to the rest, then shuffles."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half_group_width = width // (2 * GROUP_COUNT)
        self.weight = nn.Parameter(torch.zeros(2, half_group_width))  # rows: channel attention, spatial attention
        self.bias = nn.Parameter(torch.ones(2, half_group_width))
        is_spatial = torch.tensor([0.0, 1.0])[:, None].expand(2, half_group_width)
        self.is_spatial: Tensor
        self.register_buffer("is_spatial", _repeat_per_group(is_spatial), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        # Both gates have the form sigmoid(slope × features + offset), which avoids a split and a concatenation.
        mean = features.mean((2, 3), keepdim=True)
        centred = features - mean
        variance = (centred * centred).mean((2, 3), keepdim=True).float()
        weight, bias = _repeat_per_group(self.weight), _repeat_per_group(self.bias)
        slope = self.is_spatial * weight * torch.rsqrt(variance + 1e-5)
        offset = (1 - self.is_spatial) * weight * mean + bias
        gated = features * torch.sigmoid(centred * slope.to(mean.dtype) + offset.to(mean.dtype))
        return _shuffle_channels(gated)


def _shuffle_channels(features: Tensor) -> Tensor:
    """Interleave the two halves of the channels, preserving a channels-last memory layout."""
    return features.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(3, 4).flatten(3).permute(0, 3, 1, 2)


def _repeat_per_group(halves: Tensor) -> Tensor:
    return halves.flatten().repeat(GROUP_COUNT)[None, :, None, None]


class Cifem(nn.Module):
    def __init__(self, previous_width: int, width: int, follows_cifem: bool) -> None:
        super().__init__()
        self.match_stage = _build_projection(previous_width, width)
        self.match_cifem = _build_projection(previous_width, width) if follows_cifem else None
        self.attention = ShuffleAttention(width)
        # Start with a small scale, so that the shuffled channels do not disrupt the next stage's pretrained weights.
        self.scale = nn.Parameter(torch.full((width, 1, 1), 0.1))

    def forward(self, previous: Tensor, current: Tensor, previous_cifem: Tensor | None) -> Tensor:
        total = current + self.match_stage(previous)
        if self.match_cifem is not None:
            total = total + self.match_cifem(previous_cifem)
        return self.attention(total) * self.scale.to(total.dtype)


def _build_projection(previous_width: int, width: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(previous_width, width, 1))
