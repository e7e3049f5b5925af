"""Mask R-CNN's RPN and RoI heads on the MCIF backbone."""

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.rpn import RPNHead, concat_box_prediction_layers

from model_core.networks.anchors import Anchors, decode_boxes
from model_core.networks.detector import Detections, Detector, MixedPrecision
from model_core.networks.layers import gather_rows, select_detections
from model_core.networks.mcif import losses
from model_core.networks.mcif.backbone import STRIDES, McifBackbone
from model_core.networks.mcif.dense import DenseHead
from model_core.networks.mcif.roi_heads import IMAGE_KEY, RoiHeads
from model_core.networks.mcif.spec import McifSpec
from model_core.networks.suppression import compute_nms_keep_mask
from model_core.networks.targets import Targets

RPN_CODER, ROI_CODER = BoxCoder((1.0, 1.0, 1.0, 1.0)), BoxCoder((10.0, 10.0, 5.0, 5.0))
PROPOSAL_MAX_IOU, DETECTION_MAX_IOU = 0.6, 0.4
CANDIDATES_PER_PROPOSAL = 4
TRAINING_ANCHORS = 256
ROIS_PER_MASK = 8
BOX_JITTER_STDS = (0.03, 0.1)  # jittered ground-truth boxes are added as proposals; these are fractions of the box size


class McifMaskRcnn(Detector):
    def __init__(self, spec: McifSpec, channels: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = MixedPrecision(McifBackbone(spec, channels, pretrained))
        self.anchors = Anchors(spec.anchor_sizes, spec.anchor_ratios, STRIDES)
        rpn_head = RPNHead(spec.pyramid_width, self.anchors.num_anchors_per_location()[0])
        self.rpn = nn.ModuleDict({"head": MixedPrecision(rpn_head)})  # matches torchvision's state dict keys
        self.roi_heads = RoiHeads(spec, channels, classes)
        self.dense_head = DenseHead(spec.pyramid_width) if spec.dense_loss else None

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        levels = self.backbone(images)
        logits, deltas, anchors = self._run_rpn(levels)
        matches = losses.sample_anchors(losses.match_anchors(anchors, targets), TRAINING_ANCHORS)
        named_losses = losses.compute_rpn_losses(
            logits, deltas, matches, matches.encode_regression_targets(RPN_CODER, targets)
        )
        with torch.no_grad():
            proposals = self._propose_boxes(images, logits, deltas, anchors, self.spec.training_proposals)
            box_sizes = (targets.boxes[..., 2:] - targets.boxes[..., :2]).repeat(1, 1, 2)
            jittered_boxes = [
                targets.boxes + box_sizes * jitter_std * torch.randn_like(box_sizes) for jitter_std in BOX_JITTER_STDS
            ]
            matches = losses.match_proposals(torch.cat([proposals, *jittered_boxes], dim=1), targets)
        matches = losses.sample_proposals(matches, self.spec.training_rois)
        named_losses |= self.compute_roi_losses(self._collect_roi_features(images, levels), matches, targets)
        return named_losses | (self.dense_head(levels[0], targets) if self.dense_head else {})

    def compute_roi_losses(
        self, features: dict[str, Tensor], matches: losses.Matches, targets: Targets
    ) -> dict[str, Tensor]:
        """Return the RoI heads' losses. To save time, only each image's first few positives have a mask loss."""
        heads, labels = self.roi_heads, targets.labels.gather(1, matches.lesion_indices) * matches.is_positive
        logits, deltas = heads.predict_boxes(features, matches.select_rois(matches.is_used))
        named_losses = losses.compute_box_losses(
            logits, deltas, labels[matches.is_used], matches.encode_regression_targets(ROI_CODER, targets)
        )
        has_mask_loss = matches.is_positive & (
            matches.is_positive.cumsum(1) <= self.spec.training_rois // ROIS_PER_MASK
        )
        mask_logits = heads.predict_masks(features, matches.select_rois(has_mask_loss), labels[has_mask_loss])
        return named_losses | {"mask": losses.compute_mask_loss(mask_logits, matches, has_mask_loss, targets)}

    def detect(self, images: Tensor, min_score: Tensor) -> Detections:
        levels = self.backbone(images)
        features = self._collect_roi_features(images, levels)
        proposals = self._propose_boxes(images, *self._run_rpn(levels), self.spec.proposals)
        boxes, scores, labels = self._classify_proposals(features, proposals)
        image_indices, detection_indices = select_detections(scores, min_score)
        boxes, scores, labels = (
            boxes[image_indices, detection_indices],
            scores[image_indices, detection_indices],
            labels[image_indices, detection_indices],
        )
        masks = self.roi_heads.predict_masks(
            features, torch.cat([image_indices[:, None].float(), boxes], dim=1), labels
        )
        return Detections(image_indices, boxes, scores, labels, masks.sigmoid())

    def _collect_roi_features(self, images: Tensor, levels: list[Tensor]) -> dict[str, Tensor]:
        roi_levels = {str(index): level for index, level in enumerate(levels[: self.spec.roi_levels])}
        return roi_levels | {IMAGE_KEY: images}

    def _run_rpn(self, levels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the RPN's (batch, anchors) logits, (batch, anchors, 4) deltas and (batch, anchors, 4) anchors."""
        batch_size = levels[0].shape[0]
        logits, deltas = concat_box_prediction_layers(*self.rpn["head"](levels))
        anchors = self.anchors.generate_for_levels(levels).expand(batch_size, -1, -1)
        return logits.reshape(batch_size, -1), deltas.reshape(batch_size, -1, 4), anchors

    def _propose_boxes(self, images: Tensor, logits: Tensor, deltas: Tensor, anchors: Tensor, count: int) -> Tensor:
        """Return the top (batch, count, 4) proposals by descending score, with NMS-suppressed boxes ranked last."""
        # Even the smallest image, 32 × 32, has more than 64 anchor locations.
        candidate_count = min(CANDIDATES_PER_PROPOSAL * count, 64 * self.anchors.num_anchors_per_location()[0])
        logits, order = logits.topk(candidate_count, dim=1)
        boxes = decode_boxes(RPN_CODER, gather_rows(deltas, order), gather_rows(anchors, order), images)
        ranking = torch.where(compute_nms_keep_mask(boxes, PROPOSAL_MAX_IOU), logits, logits - 1000)
        return gather_rows(boxes, ranking.topk(min(count, candidate_count), dim=1).indices)

    def _classify_proposals(self, features: dict[str, Tensor], proposals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes, scores and labels for each proposal's top class. A box suppressed by NMS has score -1."""
        batch_size, count, _ = proposals.shape
        image_indices = torch.arange(batch_size, device=proposals.device)[:, None, None].expand(batch_size, count, 1)
        rois = torch.cat([image_indices.float(), proposals], dim=2).flatten(0, 1)
        logits, deltas = self.roi_heads.predict_boxes(features, rois)
        probabilities = logits.softmax(1)[:, 1:].reshape(batch_size, count, -1)
        # The score sums over the classes, so that doubt between two of them does not hide a lesion.
        scores, labels = probabilities.sum(dim=2), probabilities.argmax(dim=2) + 1
        deltas = deltas.reshape(batch_size, count, -1, 4).gather(2, labels[..., None, None].expand(-1, -1, 1, 4))
        boxes = decode_boxes(ROI_CODER, deltas[:, :, 0], proposals, features[IMAGE_KEY])
        scores, order = scores.topk(count, dim=1)
        boxes = gather_rows(boxes, order)
        return (
            boxes,
            torch.where(compute_nms_keep_mask(boxes, DETECTION_MAX_IOU), scores, -1.0),
            labels.gather(1, order),
        )
