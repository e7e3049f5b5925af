"""One 2D detection: the network's output for one object in one slice."""

from dataclasses import dataclass

from model_core.imaging.geometry import Array


@dataclass(frozen=True)
class Detection:
    slice_index: int
    box: Array  # x0, y0, x1, y1, with pixel centres at integers
    score: float
    label: int
    mask: Array  # foreground probabilities on a grid that spans `box`
