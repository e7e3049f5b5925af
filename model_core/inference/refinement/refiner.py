"""Run a bundle's refiner on a crop of CT."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume
from model_core.inference.refinement.crop import Prompt, extract_crop
from model_core.inference.sessions import create_session

MASK_THRESHOLD = 0.5


class RefinerPrediction(NamedTuple):
    score: float
    probability: Volume  # on the crop's grid


class Refiner:
    """A thread-safe ONNX Runtime session. It runs on one CPU core, also where the detector runs on a GPU."""

    def __init__(self, graph_path: Path) -> None:
        self._session = create_session(graph_path)

    def predict(self, ct: Volume, prompt: Prompt) -> RefinerPrediction:
        crop = extract_crop(ct, prompt)
        seed_index = np.linalg.solve(crop.grid.affine, np.r_[prompt.seed, 1])[:3]
        score, probability = self.run_graph(crop.voxels, seed_index, crop.grid.pixel_mm[0])
        return RefinerPrediction(score, Volume(probability, crop.grid))

    def run_graph(self, hu: Array, seed_index: Array, voxel_mm: float) -> tuple[float, Array]:
        inputs = {"hu": hu, "seed_index": seed_index, "voxel_mm": voxel_mm}
        scores, masks = self._session.run(None, {name: np.array([value], np.float32) for name, value in inputs.items()})
        return float(scores[0]), masks[0]


def select_component(probability: Volume, threshold: float, weights: Array) -> Volume | None:
    """Keep the connected component above `threshold` with the largest sum of `weights`, or return None if all are 0.

    A margin of one voxel is kept too, so that resampling interpolates the boundary correctly.
    """
    components, _ = ndimage.label(probability.voxels > threshold)
    totals = np.bincount(components.ravel(), (weights * (components > 0)).ravel())
    if not totals.any():
        return None
    inside = components == totals.argmax()
    with_margin = ndimage.maximum_filter(inside, 3) & (inside | (components == 0))
    return Volume(probability.voxels * with_margin, probability.grid)
