"""The CST segmenter: a ViT over patches, then a mask transformer over the patch tokens and one token per class."""

from typing import Any

import timm
import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.cst.detr import encode_positions
from model_core.networks.cst.spec import CstSpec
from model_core.networks.layers import compute_cell_centres, flatten_to_tokens, reshape_to_feature_map

HEAD_WIDTH = 64
CELLS_PER_PATCH_SIDE = 4  # logits are predicted per sub-patch cell, because a lesion can be smaller than a patch


class Segmenter(nn.Module):
    def __init__(self, spec: CstSpec, in_width: int, classes: int, pretrained: bool) -> None:
        """The input has `in_width` channels: the image if `spec.vit` is set, otherwise a stride-8 feature map."""
        super().__init__()
        width, (depth, mask_depth) = spec.segmenter_width, spec.segmenter_layers
        if spec.vit:
            vit: Any = timm.create_model(spec.vit, pretrained=pretrained, in_chans=in_width)
            self.embed, self.encoder, self.stride = (
                vit.patch_embed.proj,
                vit.blocks[:depth],
                vit.patch_embed.patch_size[0],
            )
        else:
            self.embed, self.encoder, self.stride = (
                nn.Conv2d(in_width, width, 1),
                _build_transformer_blocks(width, depth),
                8,
            )
        self.class_codes = nn.Parameter(0.1 * torch.randn(1, classes + 1, width))
        self.mask_transformer = nn.Sequential(*_build_transformer_blocks(width, mask_depth), nn.LayerNorm(width))
        self.to_cells = nn.Linear(width, CELLS_PER_PATCH_SIDE**2 * HEAD_WIDTH // 4)
        self.to_class = nn.Linear(width, HEAD_WIDTH // 4)

    def forward(self, features: Tensor) -> Tensor:
        """Return (batch, classes + 1, rows, columns) logits at the image resolution."""
        patches = self.embed(features)
        position_encodings = encode_positions(compute_cell_centres(patches, self.stride), patches.shape[1])
        tokens = self.encoder(flatten_to_tokens(patches) + 0.1 * position_encodings.to(patches.dtype))
        class_token_count = self.class_codes.shape[1]
        tokens = self.mask_transformer(
            torch.cat([self.class_codes.expand(tokens.shape[0], -1, -1).to(tokens.dtype), tokens], dim=1)
        )
        cells = self.to_cells(tokens[:, class_token_count:]).reshape(tokens.shape[0], -1, HEAD_WIDTH // 4)
        scores = (cells @ self.to_class(tokens[:, :class_token_count]).transpose(1, 2)).reshape(
            tokens.shape[0], -1, CELLS_PER_PATCH_SIDE**2, class_token_count
        )
        cell_logits = functional.pixel_shuffle(
            reshape_to_feature_map(scores.transpose(2, 3).flatten(2), patches), CELLS_PER_PATCH_SIDE
        )
        return functional.interpolate(cell_logits, scale_factor=self.stride / CELLS_PER_PATCH_SIDE, mode="bilinear")


def _build_transformer_blocks(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width, width // HEAD_WIDTH, mlp_ratio=2, init_values=0.1) for _ in range(depth)))
