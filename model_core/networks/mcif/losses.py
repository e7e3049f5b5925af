"""Mask R-CNN losses, vectorized over the batch. torchvision's per-image loop is too slow for many small crops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, encode_boxes
from torchvision.ops import roi_align

from model_core.networks.layers import gather_rows
from model_core.networks.targets import Targets

ANCHOR_POSITIVE_IOU, ANCHOR_NEGATIVE_IOU, ROI_POSITIVE_IOU = 0.6, 0.3, 0.5
ROI_POSITIVE_FRACTION = 0.25
SMOOTH_L1_BETA = 1 / 9


class Matches(NamedTuple):
    """The assignment of (batch, n) boxes to lesions. A box that is neither positive nor negative adds no loss."""

    boxes: Tensor  # (batch, n, 4)
    lesion_indices: Tensor  # (batch, n): the lesion with the highest IoU
    is_positive: Tensor
    is_negative: Tensor

    @property
    def is_used(self) -> Tensor:
        return self.is_positive | self.is_negative

    def select_rois(self, selection: Tensor) -> Tensor:
        """Return (n, 5) RoIs, each an image index and a box, where the boolean `selection` is true."""
        return torch.cat([selection.nonzero()[:, :1].float(), self.boxes[selection]], dim=1)

    def encode_regression_targets(self, coder: BoxCoder, targets: Targets) -> Tensor:
        """Return the encoded deltas from each positive box to its matched lesion's box."""
        weights = torch.tensor(coder.weights, device=self.boxes.device)
        return encode_boxes(
            gather_rows(targets.boxes, self.lesion_indices)[self.is_positive], self.boxes[self.is_positive], weights
        )


def match_anchors(anchors: Tensor, targets: Targets) -> Matches:
    """Match `anchors` to lesions by IoU. A lesion's best anchors are positive even below ANCHOR_POSITIVE_IOU."""
    ious = _compute_iou(anchors, targets.boxes)
    best_iou, lesion_indices = ious.max(2)
    is_positive = (best_iou >= ANCHOR_POSITIVE_IOU) | ((ious == ious.amax(1, keepdim=True)) & (ious > 0)).any(2)
    return Matches(
        anchors,
        lesion_indices,
        is_positive,
        (best_iou < ANCHOR_NEGATIVE_IOU) & ~is_positive & ~targets.is_ignored(anchors),
    )


def match_proposals(proposals: Tensor, targets: Targets) -> Matches:
    best_iou, lesion_indices = _compute_iou(proposals, targets.boxes).max(2)
    is_positive, has_area = best_iou >= ROI_POSITIVE_IOU, (proposals[..., 2:] > proposals[..., :2]).all(2)
    return Matches(proposals, lesion_indices, is_positive, has_area & ~is_positive & ~targets.is_ignored(proposals))


def sample_anchors(matches: Matches, count: int) -> Matches:
    """Keep every positive and about `count` random negatives per image."""
    is_sampled = (
        torch.rand(matches.is_negative.shape, device=matches.is_negative.device) < count / matches.is_negative.shape[1]
    )
    return matches._replace(is_negative=matches.is_negative & is_sampled)


def sample_proposals(matches: Matches, count: int) -> Matches:
    """Keep `count` proposals per image: random positives first, then the negatives that the RPN ranked highest."""
    random_values = torch.rand(matches.is_positive.shape, device=matches.is_positive.device)
    is_sampled_positive = matches.is_positive & (
        (random_values + matches.is_positive).argsort(1, descending=True).argsort(1) < ROI_POSITIVE_FRACTION * count
    )
    rank_priority = torch.linspace(1, 0, random_values.shape[1], device=random_values.device)
    priority = torch.where(
        is_sampled_positive,
        2 + random_values,
        torch.where(matches.is_negative, rank_priority + 0.3 * random_values, -1),
    )
    order = priority.topk(min(count, priority.shape[1]), dim=1).indices
    sampled_fields = (
        field.gather(1, order) for field in (matches.lesion_indices, is_sampled_positive, matches.is_negative)
    )
    return Matches(gather_rows(matches.boxes, order), *sampled_fields)


def compute_rpn_losses(
    logits: Tensor, deltas: Tensor, matches: Matches, regression_targets: Tensor
) -> dict[str, Tensor]:
    """Return the objectness and box losses. `logits` is (batch, anchors) and `deltas` is (batch, anchors, 4)."""
    is_used = matches.is_used
    cross_entropy = functional.binary_cross_entropy_with_logits(
        logits[is_used], matches.is_positive[is_used].float(), reduction="sum"
    )
    return _normalize_losses(
        {
            "objectness": cross_entropy,
            "rpn_box": _compute_regression_loss(deltas[matches.is_positive], regression_targets),
        },
        len(logits[is_used]),
    )


def compute_box_losses(logits: Tensor, deltas: Tensor, labels: Tensor, regression_targets: Tensor) -> dict[str, Tensor]:
    """Return the class and box losses. A row is a sampled proposal, with label 0 if negative and 4 deltas per class."""
    is_positive = labels > 0
    loss_sums = {
        "class": functional.cross_entropy(logits, labels, reduction="sum"),
        "box": _compute_regression_loss(
            deltas.unflatten(1, (-1, 4))[is_positive, labels[is_positive]], regression_targets
        ),
    }
    return _normalize_losses(loss_sums, len(labels))


def compute_mask_loss(logits: Tensor, matches: Matches, selection: Tensor, targets: Targets) -> Tensor:
    """Return the mask loss. `logits` is (n, size, size), for the proposals in `selection` and their matched classes."""
    masks = targets.build_masks(selection.nonzero()[:, 0], matches.lesion_indices[selection])
    mask_indices = torch.arange(len(masks), device=masks.device)[:, None].float()
    target_masks, loss_weights = roi_align(
        masks, torch.cat([mask_indices, matches.boxes[selection]], dim=1), logits.shape[-1]
    ).unbind(1)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target_masks, loss_weights, reduction="sum")
    return cross_entropy / max(logits.numel(), 1)


def _compute_iou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Return the (batch, n, m) IoU of (batch, n, 4) `boxes` and (batch, m, 4) `other_boxes`."""
    a, b = boxes[:, :, None], other_boxes[:, None]
    intersection = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).relu().prod(3)
    areas = (a[..., 2:] - a[..., :2]).prod(3) + (b[..., 2:] - b[..., :2]).prod(3)
    return intersection / (areas - intersection).clamp(min=1e-6)


def _compute_regression_loss(deltas: Tensor, regression_targets: Tensor) -> Tensor:
    return functional.smooth_l1_loss(deltas, regression_targets, beta=SMOOTH_L1_BETA, reduction="sum")


def _normalize_losses(sums: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {name: total / max(count, 1) for name, total in sums.items()}
