"""Segment the lesion at a seed point on CT with the bundled model's refiner."""

from functools import cache
from typing import NamedTuple

import numpy as np

from model_core.errors.files import NothingToSegmentError
from model_core.imaging.geometry import Array, Volume, find_bounding_box, get_padded_bounding_box
from model_core.imaging.lungs import Lungs
from model_core.imaging.resampling import resample
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, REFINER_GRAPH_FILE
from model_core.inference.refinement.crop import CROP_SIZE, UNKNOWN_EXTENT_MM, Prompt
from model_core.inference.refinement.refiner import MASK_THRESHOLD, Refiner, select_component

MAX_PASSES = 4
SEED_TOLERANCE_MM = 4
GROWTH_RATIO = 1.4  # of the assumed extent, after a pass whose mask reached the border of its crop
MIN_TISSUE_HU = -750
MAX_LUNG_DISTANCE_MM = 10  # farther from aerated lung, an object is segmented only if it scores MIN_DISTANT_SCORE
MIN_DISTANT_SCORE = 0.3


class SeedPrediction(NamedTuple):
    mask: Volume  # on a crop of the CT grid
    is_truncated: bool
    score: float


def segment_lung_lesion(ct: Volume, lungs: Lungs, seed: Array) -> tuple[Volume, bool]:
    """Return the mask at `seed` and whether it is truncated. Raise NothingToSegmentError in air or in an organ."""
    if np.percentile(_get_values_near(ct, seed, SEED_TOLERANCE_MM / 2), 80) < MIN_TISSUE_HU:
        raise NothingToSegmentError("The CT shows only air or lung there.")
    prediction = segment_at_point(ct, seed, _load_bundled_refiner())
    is_near_lung = _get_values_near(lungs.aerated, seed, MAX_LUNG_DISTANCE_MM).any()
    if prediction is None or not (is_near_lung or prediction.score >= MIN_DISTANT_SCORE):
        raise NothingToSegmentError("No lung lesion is visible there. Give a threshold in HU, as in ct-400.")
    return prediction.mask, prediction.is_truncated


def segment_at_point(ct: Volume, seed: Array, refiner: Refiner) -> SeedPrediction | None:
    """Segment the object at `seed`. Its size is unknown at first, so each pass is framed around the previous mask."""
    prompt, result = Prompt(seed, seed, UNKNOWN_EXTENT_MM), None
    for pass_index in range(MAX_PASSES):
        score, crop = refiner.predict(ct, prompt)
        weights = np.zeros(crop.grid.shape)
        weights[get_padded_bounding_box(crop.grid, prompt.seed[None], SEED_TOLERANCE_MM)] = 1
        if (probability := select_component(crop, MASK_THRESHOLD, weights)) is None:
            break
        inside = probability.voxels > MASK_THRESHOLD
        # Planes beyond the CT repeat its end planes, and so may the mask.
        inside[~ct.grid.contains(ct.grid.to_indices(crop.grid.origins) * [1, 0, 0])] = False
        if not inside.any():
            break
        is_truncated = any(span.start == 0 or span.stop == CROP_SIZE for span in find_bounding_box(inside))
        result = probability, is_truncated, score
        if pass_index and not is_truncated:
            break
        framed = Prompt.from_mask(Volume(inside, crop.grid))
        prompt = Prompt(framed.seed, framed.centre, framed.extent_mm * (GROWTH_RATIO if is_truncated else 1))
    return result and SeedPrediction(_resample_mask(result[0], ct), *result[1:])


@cache
def _load_bundled_refiner() -> Refiner:
    return Refiner(BUNDLED_MODEL_DIRECTORY / REFINER_GRAPH_FILE)


def _resample_mask(probability: Volume, ct: Volume) -> Volume:
    probability = probability.crop(find_bounding_box(probability.voxels > 0))
    grid = ct.grid.crop(ct.grid.get_bounding_box(probability.grid.get_bounding_points()))
    return Volume(resample(probability, grid).voxels > MASK_THRESHOLD, grid)


def _get_values_near(volume: Volume, point: Array, radius_mm: float) -> Array:
    return volume.voxels[get_padded_bounding_box(volume.grid, point[None], radius_mm)]
