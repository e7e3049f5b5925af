"""CIF-FPN: bottom-up CIFM gates (the paper's formula 2), followed by the standard top-down FPN path."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

REDUCTION = 4


class Cifm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(width, width // REDUCTION, 1), nn.ReLU(inplace=True), nn.Conv2d(width // REDUCTION, width, 1)
        )

    def forward(self, lower: Tensor, higher: Tensor) -> Tensor:
        total = functional.avg_pool2d(lower, 2) + higher
        pooled = total.mean((2, 3), keepdim=True) + total.amax((2, 3), keepdim=True)
        return higher * (1 + torch.sigmoid(self.gate(pooled)))


class Pyramid(nn.Module):
    """Maps stages C2 to C5 to levels P2 to P6. With `gated=False` this is a standard FPN."""

    def __init__(self, stage_widths: Sequence[int], width: int, gated: bool) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(stage_width, width, 1) for stage_width in stage_widths)
        self.gates = nn.ModuleList(Cifm(width) for _ in stage_widths[1:] if gated)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in stage_widths)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        levels = [lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True)]
        for index, gate in enumerate(self.gates, start=1):
            levels[index] = gate(levels[index - 1], levels[index])
        for index in reversed(range(len(levels) - 1)):
            levels[index] = levels[index] + functional.interpolate(levels[index + 1], scale_factor=2.0)
        p6 = functional.max_pool2d(levels[-1], 1, stride=2)
        return [*(output(level) for output, level in zip(self.outputs, levels, strict=True)), p6]
