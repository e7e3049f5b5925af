"""The interface that every network implements for training and export."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from model_core.networks.targets import Targets


class Detections(NamedTuple):
    """The detections of a batch, one per row. Boxes are x0, y0, x1, y1, with pixel centres at integers.

    The field names are part of the ONNX output names.
    """

    images: Tensor  # (n,): index of the image in the batch
    boxes: Tensor  # (n, 4)
    scores: Tensor  # (n,)
    labels: Tensor  # (n,): class labels, starting at 1
    masks: Tensor  # (n, size, size): probabilities on a grid that spans the box


class Detector(nn.Module, ABC):
    @abstractmethod
    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the training losses by name, for (batch, channels, rows, columns) `images`."""

    @abstractmethod
    def detect(self, images: Tensor, min_score: Tensor) -> Detections:
        """Return the detections that score at least `min_score`.

        The batch's top-scoring detection is always included, so no tensor is empty. An implementation must export to
        ONNX with a dynamic batch size and image size.
        """


class MixedPrecision(nn.Module):
    """Runs `part` under bfloat16 autocast during training, if the hardware supports it, and returns float32.

    Autocast over a whole detector would also round the box coordinates, by a pixel or more.
    """

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, *inputs: Any) -> Any:
        if not self.training:
            return self.part(*inputs)
        device = next(self.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)):
            return tree_map_only(Tensor, Tensor.float, self.part(*inputs))


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())
