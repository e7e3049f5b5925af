"""Shrink the mask of a small, solid lesion to its edge on the CT.

The training labels oversegment, and the network learns that bias. An excess of 0.5 mm is negligible for a mass, but
adds a third to the volume of a 10 mm nodule.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Volume
from model_core.imaging.lungs import AERATED_HU
from model_core.inference.postprocessing.linking import LinkedDetection, Thresholds, compute_equivalent_diameter_mm

MAX_PROBABILITY_REDUCTION = 0.4
CORE_PERCENTILE = 90
MAX_CORE_HU = 50  # prevents a calcification from raising the threshold above soft tissue
# Solid fraction of the largest slice's interior: no refinement below the first value, full from the second.
SOLID_FRACTION_RANGE = (0.75, 0.95)


def refine_boundary_by_hu(linked: LinkedDetection, ct: Volume, thresholds: Thresholds) -> LinkedDetection:
    """Move the boundary in to the HU midpoint between the lesion and the lung. `ct` must be on the network grid.

    Cavitary and part-solid lesions are unchanged, because a cavity or a ground-glass halo belongs to the lesion. The
    effect varies continuously with size and solidity, so a small change in a lesion cannot cause a jump in its volume.
    """
    probability, grid = linked.probability.voxels, linked.probability.grid
    inside, hu = probability > thresholds.mask, ct.voxels[linked.get_bounding_box(ct.grid)]
    size_weight = np.interp(compute_equivalent_diameter_mm(inside, grid) / thresholds.trimmed_mm, [0.5, 1], [1, 0])
    if not size_weight:
        return linked
    core_hu = min(np.percentile(hu[inside], CORE_PERCENTILE), MAX_CORE_HU)
    lung_hu = hu[~inside & (hu < min(AERATED_HU, core_hu))]
    largest_slice = inside.sum(axis=(1, 2)).argmax()
    interior = ndimage.binary_erosion(ndimage.binary_fill_holes(inside[largest_slice]))
    if not (lung_hu.size and interior.any()):
        return linked
    density = np.interp(hu, [np.median(lung_hu), core_hu], [0, 1])
    is_solid = density[largest_slice][interior] > 0.5
    solidity_weight = np.interp(is_solid.mean(), SOLID_FRACTION_RANGE, [0, 1])
    max_probability = np.maximum(
        2 * thresholds.mask * density, probability - size_weight * solidity_weight * MAX_PROBABILITY_REDUCTION
    )
    return replace(linked, probability=Volume(np.minimum(probability, max_probability, dtype=np.float32), grid))
