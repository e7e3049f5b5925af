"""The Bottleneck Transformer stage, which replaces the last stage of a ResNet."""

import torch
from torch import Tensor, nn

HEAD_COUNT = 4
MAX_OFFSET = 15  # larger offsets are clamped to this one, so any image size is supported


class RelativeSelfAttention(nn.Module):
    """Multi-head self-attention over a feature map, with learned embeddings of relative row and column offsets."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // HEAD_COUNT
        self.project = nn.Conv2d(width, 3 * width, 1, bias=False)
        self.row_codes, self.column_codes = (
            nn.Parameter(torch.randn(2 * MAX_OFFSET + 1, self.head_width) * self.head_width**-0.5) for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        batch, width, rows, columns = features.shape
        heads = self.project(features).reshape(batch, 3, HEAD_COUNT, self.head_width, rows * columns)
        query, key, value = heads.transpose(-1, -2).unbind(1)
        query = query * self.head_width**-0.5
        logits = query @ key.transpose(-1, -2) + self._compute_position_logits(query, rows, columns)
        return (logits.softmax(-1) @ value).transpose(-1, -2).reshape(batch, width, rows, columns)

    def _compute_position_logits(self, query: Tensor, rows: int, columns: int) -> Tensor:
        row = torch.arange(rows, device=query.device)[:, None].expand(rows, columns).reshape(-1)
        column = torch.arange(columns, device=query.device)[None].expand(rows, columns).reshape(-1)
        row_logits = _compute_offset_logits(query, self.row_codes, row, rows)
        column_logits = _compute_offset_logits(query, self.column_codes, column, columns)
        return (row_logits[..., :, None] + column_logits[..., None, :]).flatten(-2)


def _compute_offset_logits(query: Tensor, embeddings: Tensor, position: Tensor, length: int) -> Tensor:
    """Return (batch, heads, cells, length): each query times the embedding of its offset to every row or column."""
    offsets = torch.arange(length, device=query.device)[None] - position[:, None]
    indices = offsets.clamp(-MAX_OFFSET, MAX_OFFSET) + MAX_OFFSET
    return (query @ embeddings.T).gather(-1, indices.expand(*query.shape[:2], -1, -1))


class BotBlock(nn.Module):
    """A bottleneck block with self-attention in place of its 3 × 3 convolution."""

    def __init__(self, in_width: int, width: int, out_width: int, downsample: bool) -> None:
        super().__init__()
        last_norm = nn.BatchNorm2d(out_width)
        nn.init.zeros_(last_norm.weight)
        self.residual = nn.Sequential(
            nn.Conv2d(in_width, width, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            RelativeSelfAttention(width),
            nn.AvgPool2d(2) if downsample else nn.Identity(),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, out_width, 1, bias=False),
            last_norm,
        )
        self.shortcut = (
            nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(in_width, out_width, 1, bias=False), nn.BatchNorm2d(out_width))
            if downsample
            else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.residual(features) + self.shortcut(features))


def build_bot_stage(in_width: int, width: int, out_width: int, block_count: int) -> nn.Sequential:
    remaining_blocks = (BotBlock(out_width, width, out_width, downsample=False) for _ in range(block_count - 1))
    return nn.Sequential(BotBlock(in_width, width, out_width, downsample=True), *remaining_blocks)
