"""The DETR detector. Queries are initialized from the top-scoring encoder cells, in place of the paper's proposals."""

import math

import torch
from scipy.optimize import linear_sum_assignment
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import MLP, box_convert, generalized_box_iou

from model_core.networks.layers import gather_rows
from model_core.networks.targets import IGNORED, Targets

HEAD_WIDTH = 32
INITIAL_BOX_PIXELS = 32
COST_WEIGHTS = {"class": 1.0, "l1": 5.0, "giou": 2.0}  # DETR's weights, for matching and for the loss
NO_OBJECT_WEIGHT = 0.3
L1_UNIT_PIXELS = 256

Prediction = tuple[Tensor, Tensor]  # (batch, n, classes + 1) logits and (batch, n, 4) boxes


def encode_positions(points: Tensor, width: int) -> Tensor:
    """Return (..., width) sinusoidal encodings of (..., 2) pixel positions, with periods of 32 to 1,024 pixels."""
    periods = 2 ** torch.linspace(5, 10, width // 4, device=points.device)
    angles = (points[..., None] * (2 * math.pi / periods)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Detr(nn.Module):
    def __init__(self, width: int, layers: tuple[int, int], queries: int, classes: int) -> None:
        super().__init__()
        heads = width // HEAD_WIDTH
        self.queries = queries
        self.encoder = nn.Sequential(*(Block(width, heads, mlp_ratio=2, init_values=0.1) for _ in range(layers[0])))
        self.decoder = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 2 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layers[1])
        )
        self.rank_codes = nn.Parameter(0.1 * torch.randn(queries, width))
        self.norm = nn.LayerNorm(width)
        self.classify = nn.ModuleList(nn.Linear(width, classes + 1) for _ in range(2))  # encoder head, decoder head
        self.locate = nn.ModuleList(MLP(width, [width, width, 4]) for _ in range(2))

    def forward(self, cells: Tensor, centres: Tensor) -> list[Prediction]:
        """Return the encoder's prediction, then one per decoder layer.

        `cells` is (batch, n, width) and already includes position encodings. `centres` is (n, 2), in pixels.
        """
        memory = self.encoder(cells)
        initial_boxes = torch.cat([centres - INITIAL_BOX_PIXELS / 2, centres + INITIAL_BOX_PIXELS / 2], dim=1)[None]
        predictions = [self._predict(0, memory, initial_boxes)]
        # Pad the scores, because the smallest image has fewer cells than there are queries.
        objectness = functional.pad(-predictions[0][0].log_softmax(2)[..., 0], (0, self.queries), value=-1.0)
        top_indices = objectness.topk(self.queries, dim=1).indices.clamp(max=cells.shape[1] - 1)
        boxes = gather_rows(predictions[0][1], top_indices).detach()
        queries = gather_rows(memory, top_indices) + self.rank_codes
        for layer in self.decoder:
            queries = layer(queries, memory)
            predictions.append(self._predict(1, queries, boxes))
        return predictions

    def _predict(self, head_index: int, tokens: Tensor, boxes: Tensor) -> Prediction:
        tokens = self.norm(tokens)
        deltas = self.locate[head_index](tokens)
        size = boxes[..., 2:] - boxes[..., :2]
        centre, size = (boxes[..., :2] + size * (0.5 + deltas[..., :2]), size * deltas[..., 2:].clamp(-3, 3).exp())
        return self.classify[head_index](tokens), torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def compute_hungarian_loss(prediction: Prediction, targets: Targets) -> Tensor:
    logits, boxes = prediction
    labels = torch.where(targets.is_ignored(boxes.detach()), IGNORED, 0)
    box_loss = 0 * boxes.sum()
    for image, (target_boxes, classes) in enumerate(map(targets.get_lesions, range(len(logits)))):
        if len(target_boxes):
            predicted_cxcywh, target_cxcywh = (
                box_convert(xyxy, "xyxy", "cxcywh") / L1_UNIT_PIXELS for xyxy in (boxes[image], target_boxes)
            )
            l1_costs = torch.cdist(predicted_cxcywh, target_cxcywh, p=1)
            giou_costs = 1 - generalized_box_iou(boxes[image], target_boxes)
            box_costs = COST_WEIGHTS["l1"] * l1_costs + COST_WEIGHTS["giou"] * giou_costs
            costs = box_costs - COST_WEIGHTS["class"] * logits[image].softmax(1)[:, classes]
            query_indices, lesion_indices = linear_sum_assignment(costs.detach().nan_to_num().cpu().numpy())
            labels[image, query_indices] = classes[lesion_indices]
            box_loss = box_loss + box_costs[query_indices, lesion_indices].sum()
    weights = torch.ones(logits.shape[2], device=logits.device)
    weights[0] = NO_OBJECT_WEIGHT
    class_loss = functional.cross_entropy(
        logits.transpose(1, 2), labels, weights, ignore_index=IGNORED, reduction="sum"
    )
    return (COST_WEIGHTS["class"] * class_loss + box_loss) / max(int((targets.labels > 0).sum()), len(logits) // 2, 1)
