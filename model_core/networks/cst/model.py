"""CST: the detector predicts boxes, the segmenter predicts masks, and the slice gate scales the scores."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.cst.autoencoder import Autoencoder
from model_core.networks.cst.detr import Detr, Prediction, compute_hungarian_loss, encode_positions
from model_core.networks.cst.segmenter import Segmenter
from model_core.networks.cst.spec import CstSpec
from model_core.networks.detector import Detections, Detector, MixedPrecision
from model_core.networks.layers import (
    build_conv_block,
    build_resnet_stages,
    clip_boxes,
    compute_cell_centres,
    crop_to_boxes,
    flatten_to_tokens,
    select_detections,
    select_label_channel,
)
from model_core.networks.targets import IGNORED, Targets

# The segmenter's weight is high because few pixels are lesion pixels.
LOSS_WEIGHTS = {"detector": 0.5, "segmenter": 20.0, "autoencoder": 1.0, "gate": 1.0}


class CstBackbone(nn.Module):
    """A ResNet that returns the detector's feature map, and a stride-8 map for a segmenter without a ViT."""

    def __init__(self, spec: CstSpec, channels: int, pretrained: bool) -> None:
        super().__init__()
        stem, stages, widths = build_resnet_stages(spec.resnet, channels, pretrained)
        self.fine, self.coarse = (nn.Sequential(stem, *stages[:2]), nn.Sequential(*stages[2 : spec.resnet_stages]))
        self.to_cells = build_conv_block(widths[spec.resnet_stages], spec.detector_width, 1)
        self.patch_width = widths[2] + spec.detector_width

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(images)
        return self.to_cells(self.coarse(fine)), fine


class Cst(Detector):
    def __init__(self, spec: CstSpec, channels: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.spec, self.stride = spec, 2 ** (spec.resnet_stages + 1)
        features = CstBackbone(spec, channels, pretrained)
        self.features = MixedPrecision(features)
        self.autoencoder = Autoencoder(channels, spec.autoencoder_width, self.stride)
        self.to_position = nn.Linear(spec.autoencoder_width, spec.detector_width)
        self.gate = nn.Conv2d(spec.autoencoder_width + spec.detector_width, 1, 1) if spec.slice_gate else None
        self.detr = Detr(spec.detector_width, spec.detector_layers, spec.queries, classes)
        self.segmenter = MixedPrecision(
            Segmenter(spec, channels if spec.vit else features.patch_width, classes, pretrained)
        )

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        predictions, pixel_logits, embedding, gate_logits = self._run_branches(images)
        target_classes = targets.classes
        losses = {
            "detector": torch.stack([compute_hungarian_loss(prediction, targets) for prediction in predictions]).sum(),
            "segmenter": functional.cross_entropy(
                pixel_logits, target_classes, ignore_index=IGNORED, reduction="none"
            ).mean(),
            "autoencoder": self.autoencoder.compute_reconstruction_loss(embedding, images),
        }
        if gate_logits is not None:
            has_lesion = targets.labels.any(1)
            is_known = has_lesion | ~target_classes.flatten(1).any(1)
            losses["gate"] = functional.binary_cross_entropy_with_logits(
                gate_logits, has_lesion.float(), is_known.float()
            )
        return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}

    def detect(self, images: Tensor, min_score: Tensor) -> Detections:
        predictions, pixel_logits, _, gate_logits = self._run_branches(images)
        logits, boxes = predictions[-1]
        scores, labels = logits.softmax(2)[..., 1:].max(dim=2)
        if gate_logits is not None:
            scores = (scores * gate_logits.sigmoid()[:, None]).sqrt()
        image_indices, detection_indices = select_detections(scores, min_score)
        boxes, labels = (
            clip_boxes(boxes, images)[image_indices, detection_indices],
            labels[image_indices, detection_indices] + 1,
        )
        return Detections(
            image_indices,
            boxes,
            scores[image_indices, detection_indices],
            labels,
            select_label_channel(crop_to_boxes(pixel_logits, image_indices, boxes).softmax(1), labels),
        )

    def _run_branches(self, images: Tensor) -> tuple[list[Prediction], Tensor, Tensor, Tensor | None]:
        (cells, fine), embedding = self.features(images), self.autoencoder(images)
        centres = compute_cell_centres(cells, self.stride)
        positions = encode_positions(centres, cells.shape[1]) + self.to_position(flatten_to_tokens(embedding))
        predictions = self.detr(flatten_to_tokens(cells) + 0.3 * positions, centres)
        patches = (
            images
            if self.spec.vit
            else torch.cat([fine, functional.interpolate(cells, scale_factor=self.stride / 8)], dim=1)
        )
        gate_logits = self.gate(torch.cat([embedding, cells], dim=1)).amax((1, 2, 3)) if self.gate else None
        return predictions, self.segmenter(patches), embedding, gate_logits
