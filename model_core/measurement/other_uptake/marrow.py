"""Identify diffusely active marrow, as after chemotherapy or G-CSF."""

import numpy as np

from model_core.imaging.geometry import Array
from model_core.measurement.other_uptake.anatomy import Anatomy, compute_bone_enclosure, make_directions, sample_rays

VERTEBRA_HEIGHT_MM, VERTEBRA_RADIUS_MM = 30, 24
MIN_VERTEBRA_COUNT = 6
MIN_UNIFORMITY = 0.7  # the ratio of the vertebrae's 20th percentile to their 80th; metastases spare some vertebrae
MAX_PEAK_RATIO = 1.3  # to the median vertebra's SUVmax
MIN_BONE_ENCLOSURE = 0.75


def select_marrow(anatomy: Anatomy, peak_points: Array, peak_suvs: Array) -> Array:
    """Return which maxima lie in bone and do not stand out from a uniformly active spine."""
    is_marrow = peak_suvs <= MAX_PEAK_RATIO * _measure_uniform_marrow_suv(anatomy)
    if is_marrow.any():
        enclosure = compute_bone_enclosure(anatomy.ct, peak_points[is_marrow], VERTEBRA_RADIUS_MM)
        is_marrow[is_marrow] = enclosure >= MIN_BONE_ENCLOSURE
    return is_marrow


def _measure_uniform_marrow_suv(anatomy: Anatomy) -> float:
    """Return the median SUVmax of the thoracic and lumbar vertebrae, or 0 if they differ."""
    is_trunk = (anatomy.slice_z < anatomy.apex_z) & (anatomy.slice_z > anatomy.iliac_crest_z)
    centres = anatomy.spine_points[is_trunk][:: anatomy.count_slices(VERTEBRA_HEIGHT_MM)]
    suvs = sample_rays(anatomy.suv, centres, make_directions(80), np.arange(0, VERTEBRA_RADIUS_MM + 1, 4))
    maxima = suvs.max(axis=(1, 2), initial=0)
    if np.count_nonzero(maxima) < MIN_VERTEBRA_COUNT:
        return 0.0
    low, median, high = np.percentile(maxima[maxima > 0], (20, 50, 80))
    return float(median) if low >= MIN_UNIFORMITY * high else 0.0
