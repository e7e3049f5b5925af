"""Rescore and resegment one of the detector's candidates with the refiner."""

import numpy as np

from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.imaging.resampling import resample
from model_core.inference.postprocessing.linking import LinkedDetection
from model_core.inference.refinement.crop import Prompt
from model_core.inference.refinement.refiner import MASK_THRESHOLD, Refiner, select_component
from model_core.inference.refinement.settings import RefinerSettings


def refine_candidate(
    candidate: LinkedDetection,
    ct: Volume,
    suv: Volume | None,
    refiner: Refiner,
    settings: RefinerSettings,
    mask_threshold: float,
) -> LinkedDetection:
    """Return `candidate` with the combined score and mask of both networks, on the grid of the refiner's crop."""
    mask = Volume(candidate.probability.voxels > mask_threshold, candidate.probability.grid)
    prediction = refiner.predict(ct, Prompt.from_mask(mask))
    score = settings.combine_scores(candidate.score, prediction.score)
    if suv and suv.sample_nearest(mask.grid.to_points(np.argwhere(mask.voxels))).max() >= settings.avid_suv:
        score = max(score, candidate.score)

    grid = prediction.probability.grid
    detector_probability = resample(candidate.probability, grid).voxels
    refiner_probability = prediction.probability.voxels * (mask_threshold / MASK_THRESHOLD)
    blended = settings.mask_weight * refiner_probability + (1 - settings.mask_weight) * detector_probability
    probability = select_component(Volume(blended, grid), mask_threshold, detector_probability)
    if probability is None:
        return LinkedDetection(candidate.label, score, candidate.probability, candidate.slice_scores)
    probability = probability.crop(find_bounding_box(probability.voxels > 0))
    return LinkedDetection(candidate.label, score, probability, candidate.interpolate_slice_scores(probability.grid))
