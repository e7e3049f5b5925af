"""MSP-YOLACT: a single-stage detector whose masks are per-anchor linear combinations of prototype masks."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_iou

from model_core.networks.anchors import Anchors, decode_boxes
from model_core.networks.detector import Detections, Detector, MixedPrecision
from model_core.networks.layers import crop_to_boxes, gather_rows, select_detections
from model_core.networks.msp_yolact.backbone import PROTOTYPE_STRIDE, STRIDES, MspYolactBackbone
from model_core.networks.msp_yolact.modules import PredictionHead
from model_core.networks.msp_yolact.spec import MspYolactSpec
from model_core.networks.suppression import compute_nms_keep_mask
from model_core.networks.targets import Targets

MATCHER = Matcher(0.5, 0.4, allow_low_quality_matches=True)
CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))
LOSS_WEIGHTS = {"class": 1.0, "box": 1.5, "mask": 6.125}  # from the YOLACT paper
NEGATIVES_PER_POSITIVE = 3
MASKS_PER_IMAGE = 4
MAX_IOU = 0.4


class MspYolact(Detector):
    def __init__(self, spec: MspYolactSpec, channels: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = MixedPrecision(MspYolactBackbone(spec, channels, pretrained))
        self.anchors = Anchors(spec.anchor_sizes, spec.anchor_ratios, STRIDES)
        anchors_per_cell = self.anchors.num_anchors_per_location()[0]
        self.head = MixedPrecision(
            PredictionHead(spec.pyramid_width, anchors_per_cell, classes, spec.prototypes, spec.dhead)
        )

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        levels, prototypes = self.backbone(images)
        logits, deltas, coefficients = self.head(levels)
        anchors = self.anchors.generate_for_levels(levels)
        labels = torch.where(targets.is_ignored(anchors.expand(len(images), -1, -1)), -1, 0)
        # Zero terms that depend on every output, so that all weights get a gradient in a batch without lesions.
        box_loss, mask_losses = 0 * deltas.sum(), [0 * (prototypes.sum() + coefficients.sum())[None]]
        for image, (boxes, classes) in enumerate(map(targets.get_lesions, range(len(images)))):
            if not len(boxes):
                continue
            matches = MATCHER(box_iou(boxes, anchors))
            labels[image, matches == Matcher.BETWEEN_THRESHOLDS] = -1
            positives = torch.nonzero(matches >= 0)[:, 0]
            labels[image, positives] = classes[matches[positives]]
            regression_targets = CODER.encode_single(boxes[matches[positives]], anchors[positives])
            box_loss = box_loss + functional.smooth_l1_loss(
                deltas[image, positives], regression_targets, reduction="sum"
            )
            mask_anchors = positives[torch.randperm(len(positives), device=images.device)[:MASKS_PER_IMAGE]]
            masks = targets.build_masks(torch.full_like(mask_anchors, image), matches[mask_anchors])
            mask_losses.append(
                _compute_mask_losses(
                    prototypes[image], coefficients[image, mask_anchors], boxes[matches[mask_anchors]], masks
                )
            )
        positive_count = max(int((labels > 0).sum()), len(images))
        losses = {
            "class": _compute_class_loss(logits, labels, positive_count),
            "box": box_loss / positive_count,
            "mask": torch.cat(mask_losses).mean(),
        }
        return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}

    def detect(self, images: Tensor, min_score: Tensor) -> Detections:
        levels, prototypes = self.backbone(images)
        logits, deltas, coefficients = self.head(levels)
        scores, labels = logits.softmax(2)[..., 1:].max(dim=2)
        scores, order = scores.topk(self.spec.detections, dim=1)
        boxes = decode_boxes(CODER, gather_rows(deltas, order), self.anchors.generate_for_levels(levels)[order], images)
        scores = torch.where(compute_nms_keep_mask(boxes, MAX_IOU), scores, -1.0)
        image_indices, detection_indices = select_detections(scores, min_score)
        anchor_indices, boxes = order[image_indices, detection_indices], boxes[image_indices, detection_indices]
        masks = (
            crop_to_boxes(prototypes, image_indices, boxes, PROTOTYPE_STRIDE)
            * coefficients[image_indices, anchor_indices].tanh()[..., None, None]
        )
        return Detections(
            image_indices,
            boxes,
            scores[image_indices, detection_indices],
            labels[image_indices, anchor_indices] + 1,
            masks.sum(1).sigmoid(),
        )


def _compute_class_loss(logits: Tensor, labels: Tensor, positive_count: int) -> Tensor:
    """Return the cross-entropy over the positive anchors and the batch's hardest negatives."""
    anchor_losses = functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=-1, reduction="none")
    negatives = anchor_losses[labels == 0]
    hard_negatives = negatives.topk(min(NEGATIVES_PER_POSITIVE * positive_count, len(negatives))).values
    return (anchor_losses[labels > 0].sum() + hard_negatives.sum()) / positive_count


def _compute_mask_losses(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, masks: Tensor) -> Tensor:
    """Return each mask's mean binary cross-entropy inside its ground-truth box."""
    mask_indices = torch.arange(len(boxes), device=boxes.device)
    mask_logits = torch.einsum("np,phw->nhw", coefficients.tanh(), prototypes)
    logits = crop_to_boxes(mask_logits[:, None], mask_indices, boxes, PROTOTYPE_STRIDE)
    target_masks, loss_weights = crop_to_boxes(masks, mask_indices, boxes).split(1, dim=1)
    return functional.binary_cross_entropy_with_logits(logits, target_masks, loss_weights, reduction="none").mean(
        (1, 2, 3)
    )
