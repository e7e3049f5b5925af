"""Locate the PERCIST reference sphere in the right lobe of the liver."""

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume, find_bounding_box, get_spacing_mm
from model_core.imaging.lung_site import compute_midline_offsets_mm
from model_core.imaging.lungs import Lungs
from model_core.imaging.resampling import resample

LIVER_RADIUS_MM = 15.0
LIVER_HU_RANGE = (5, 180)  # from fatty to contrast-enhanced liver
MIN_RIGHT_LOBE_OFFSET_MM = 40  # to the right of the midline; excludes the heart and the spine
SEARCH_BELOW_DOME_MM = 110
MAX_UPTAKE_DEVIATION_FRACTION = 0.3  # from the liver's median SUV; excludes metastases, cysts and other organs
SUFFICIENT_CLEARANCE_MM = 28  # clearance is the distance to the boundary of the liver mask
MIN_CROSS_SECTION_CM2 = 45
LIVER_TO_WALL_RATIO_RANGE = (1.5, 12)  # SUV ratio to the chest wall; muscle and fluid are lower, tumours higher


def find_liver_centre(ct: Volume, lungs: Lungs, suv: Volume) -> Array | None:
    """Return a point deep inside the homogeneous soft tissue below the right lung, or None if there is none.

    `ct` must be on the grid of `lungs`.
    """
    spacing, is_right = get_spacing_mm(ct.grid), compute_midline_offsets_mm(ct.grid, lungs.midline_mm) < 0
    is_lobe_column = compute_midline_offsets_mm(ct.grid, lungs.midline_mm) < -MIN_RIGHT_LOBE_OFFSET_MM
    lung = lungs.aerated.voxels & is_lobe_column
    areas = lung.sum(axis=(1, 2))
    if not areas.any():
        return None
    # The liver dome is the first slice below the lung's widest one in which the lung area has halved.
    widest_index = int(areas.argmax())
    narrow_indices = np.flatnonzero(areas[:widest_index] < areas[widest_index] / 2)
    if not narrow_indices.size:
        return None
    _, rows, columns = find_bounding_box(lung)
    dome_index = int(narrow_indices[-1])
    slices = slice(max(dome_index - round(SEARCH_BELOW_DOME_MM / spacing[0]), 0), dome_index + 1)
    box = slices, rows, slice(columns.start, int(is_right.sum()))
    hu = ndimage.uniform_filter(ct.voxels[box], (1, 2, 2))
    grid, is_soft_tissue = ct.grid.crop(box), (hu > LIVER_HU_RANGE[0]) & (hu < LIVER_HU_RANGE[1])
    uptake = ndimage.uniform_filter(resample(suv, grid).voxels, 3, mode="nearest")
    is_interior = ndimage.minimum_filter(is_soft_tissue, 5) & is_lobe_column[box[2]] & (uptake > 0)
    if not is_interior.any():
        return None
    median_suv = float(np.median(uptake[is_interior]))
    wall_ratio = median_suv / _measure_chest_wall_suv(ct, lungs, suv, widest_index)
    if not LIVER_TO_WALL_RATIO_RANGE[0] <= wall_ratio <= LIVER_TO_WALL_RATIO_RANGE[1]:
        return None
    liver = is_soft_tissue & (np.abs(uptake - median_suv) <= MAX_UPTAKE_DEVIATION_FRACTION * median_suv)
    sections = liver.sum(axis=(1, 2))
    is_below_dome = (sections * spacing[1:].prod() / 100 >= MIN_CROSS_SECTION_CM2) & (sections > areas[slices])
    clearance = ndimage.distance_transform_edt(np.pad(liver, 1), spacing)[1:-1, 1:-1, 1:-1] - spacing.min() / 2
    clearance *= is_lobe_column[box[2]] & is_below_dome[:, None, None]
    if clearance.max() < LIVER_RADIUS_MM:
        return None
    # The centroid of the high-clearance voxels is robust to noise, so it is reproducible across a patient's studies.
    candidates = np.argwhere(clearance >= max(min(0.9 * clearance.max(), SUFFICIENT_CLEARANCE_MM), LIVER_RADIUS_MM))
    return grid.to_points(candidates[[np.linalg.norm(candidates - candidates.mean(axis=0), axis=1).argmin()]])[0]


def _measure_chest_wall_suv(ct: Volume, lungs: Lungs, suv: Volume, index: int) -> float:
    """Return the median SUV of the fat, muscle and bone around the lungs in slice `index`."""
    is_wall = (ct.voxels[index] > -150) & ~lungs.region.voxels[index]
    values = suv.sample_nearest(ct.grid.to_points(np.insert(np.argwhere(is_wall), 0, index, axis=1)))
    return float(np.median(values[values > 0])) if (values > 0).any() else np.inf
