"""The five modules added to YOLACT. Only GLFEM is fully published; docs/networks.md lists our design choices."""

import torch
from timm.layers import SqueezeExcite
from timm.models.vision_transformer import Attention
from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.layers import build_conv_block, flatten_to_tokens, reshape_to_feature_map

HEAD_COUNT = 4
REDUCTION = 4


class PooledAttention(nn.Module):
    """Self-attention over average-pooled `block` × `block` cells, because its cost is quadratic in the token count."""

    def __init__(self, width: int, block: int) -> None:
        super().__init__()
        self.block, self.norm, self.attention = block, nn.LayerNorm(width), Attention(width, HEAD_COUNT)

    def forward(self, features: Tensor) -> Tensor:
        blocks = functional.avg_pool2d(features, self.block)
        attended = reshape_to_feature_map(self.attention(self.norm(flatten_to_tokens(blocks))), blocks)
        return features + functional.interpolate(attended, scale_factor=float(self.block))


class Mfm(nn.Module):
    """Multi-mode feature mixer: adds each modality, normalized and self-attended, with a learned weight."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.sides = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), PooledAttention(width, 32 // stride)) for _ in range(2)
        )
        self.weights = nn.Parameter(torch.full((2, width, 1, 1), 0.1))

    def forward(self, fused: Tensor, ct: Tensor, pet: Tensor) -> Tensor:
        for side, weight, features in zip(self.sides, self.weights, (ct, pet), strict=True):
            fused = fused + weight.to(fused.dtype) * side(features)
        return fused


class Sffm(nn.Module):
    """Strengthened feature fusion: concatenation with the upsampled level, channel attention, a 1 × 1 convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(SqueezeExcite(2 * width, 1 / REDUCTION), build_conv_block(2 * width, width, 1))

    def forward(self, level: Tensor, upsampled: Tensor) -> Tensor:
        return level + upsampled + self.mix(torch.cat([level, upsampled], dim=1))


class Mff(nn.Module):
    """Multi-scale feature fusion: three parallel dilated convolutions on the top pyramid level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(build_conv_block(width, width // 2, dilation=dilation) for dilation in (1, 2, 3))
        self.mix = build_conv_block(3 * (width // 2), width, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.mix(torch.cat([scale(features) for scale in self.scales], dim=1))


class Glfem(nn.Module):
    """Global and local feature enhancement (the paper's table 1). Its two branches each have half the channels."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        half = width // 2
        self.attended = nn.Sequential(PooledAttention(width, 32 // stride), nn.Conv2d(width, half, 1))
        self.depthwise = nn.Conv2d(half, half, 3, padding=1, groups=half)
        self.locals = nn.ModuleList(
            nn.Sequential(
                build_conv_block(half, half // 2, 1), nn.Conv2d(half // 2, half, 1, bias=False), nn.BatchNorm2d(half)
            )
            for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        plain = self.attended(features)
        pairs = zip(self.locals, (plain, self.depthwise(plain)), strict=True)
        return features + torch.cat([half.mean((2, 3), keepdim=True) + local(half) for local, half in pairs], dim=1)


class PredictionHead(nn.Module):
    """Predicts class logits, box deltas and mask coefficients. `parallel` gives classification a separate tower."""

    def __init__(self, width: int, anchors: int, classes: int, prototypes: int, parallel: bool) -> None:
        super().__init__()
        self.anchors = anchors
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)) for _ in range(1 + parallel)
        )
        self.outputs = nn.ModuleList(
            nn.Conv2d(width, anchors * size, 3, padding=1) for size in (classes + 1, 4, prototypes)
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return logits, deltas and coefficients, each (batch, anchors of all levels, values per anchor)."""
        level_outputs = []
        for level in levels:
            towers = [tower(level) for tower in self.towers]
            maps = (
                output(tower) for output, tower in zip(self.outputs, (towers[0], towers[-1], towers[-1]), strict=True)
            )
            level_outputs.append(
                [
                    flatten_to_tokens(output_map).reshape(level.shape[0], -1, output_map.shape[1] // self.anchors)
                    for output_map in maps
                ]
            )
        return [torch.cat(parts, dim=1) for parts in zip(*level_outputs, strict=True)]
