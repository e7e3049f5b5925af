"""Batched non-maximum suppression (NMS) with fixed-size outputs."""

import torch
from torch import Tensor

# Each iteration resolves one more box in a chain of overlapping boxes. The result converges to greedy NMS.
NMS_ITERATIONS = 4


def compute_nms_keep_mask(boxes: Tensor, max_iou: float) -> Tensor:
    """Return the (batch, n) mask of the boxes that NMS keeps. `boxes` is (batch, n, 4), sorted by descending score."""
    x0, y0, x1, y1 = boxes.unbind(-1)
    intersection = _compute_overlap_length(x0, x1) * _compute_overlap_length(y0, y1)
    area = (x1 - x0) * (y1 - y0)
    rank = torch.arange(boxes.shape[1], device=boxes.device)
    overlaps = intersection > max_iou * (area[:, :, None] + area[:, None] - intersection)
    suppresses = (overlaps & (rank[:, None] < rank)).float()
    keep_mask = torch.ones_like(area)[:, None]
    for _ in range(NMS_ITERATIONS):
        keep_mask = (keep_mask @ suppresses == 0).float()
    return keep_mask[:, 0] > 0


def _compute_overlap_length(low: Tensor, high: Tensor) -> Tensor:
    return (torch.minimum(high[:, :, None], high[:, None]) - torch.maximum(low[:, :, None], low[:, None])).relu()
