"""Classify a lesion as inside or outside the lungs."""

import cv2
import numpy as np

from model_core.imaging.body import find_contours
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.lungs import Lungs
from model_core.imaging.mask_geometry import sample_mask_on_grid
from model_core.result import Site

NOTCH_RADIUS_MM = 30  # radius of the morphological closing that fills concavities at lesions and the hilum
MAX_AIRWAY_CM2 = 6  # upper bound of the cross-section of the trachea or a main bronchus
MAX_AIRWAY_OFFSET_MM = 35  # from the midline
SAMPLED_SLICES = 8
MIN_FRACTION_IN_LUNG = 0.3  # below 0.5, because a lung mass may invade the hilum or the chest wall


def classify_site(mask: Volume, lungs: Lungs) -> Site:
    """Return "lung" if at least `MIN_FRACTION_IN_LUNG` of `mask` is inside the filled lung mask, else "other"."""
    grid = lungs.aerated.grid
    slices = grid.get_bounding_box(mask.grid.get_bounding_points())[0]
    if slices.start == slices.stop:
        return "other"
    aerated = lungs.aerated.crop((slices, slice(0, grid.rows), slice(0, grid.columns)))
    box = (slice(0, len(aerated.voxels)), *aerated.grid.get_bounding_box(mask.grid.get_bounding_points())[1:])
    inside = sample_mask_on_grid(mask, aerated.grid.crop(box))
    occupied_slices = np.flatnonzero(inside.any(axis=(1, 2)))
    sampled_slices = occupied_slices[:: len(occupied_slices) // SAMPLED_SLICES + 1]
    is_sampled = np.isin(np.arange(len(inside)), sampled_slices)[:, None, None]
    lung_mask = fill_lung_mask(Volume(aerated.voxels & is_sampled, aerated.grid), lungs.midline_mm)
    in_lung = lung_mask[box][inside & is_sampled]
    return "lung" if in_lung.size and in_lung.mean() >= MIN_FRACTION_IN_LUNG else "other"


def fill_lung_mask(air: Volume, midline_mm: float) -> Array:
    """Fill the holes and concavities of `air`, on an upright grid. Filling each side apart excludes the mediastinum."""
    grid = air.grid
    midline_offsets = compute_midline_offsets_mm(grid, midline_mm)
    lung_mask = np.zeros(grid.shape, bool)
    for side in (midline_offsets < 0, midline_offsets >= 0):
        for index in np.flatnonzero(air.voxels[:, :, side].any(axis=(1, 2))):
            plane = np.ascontiguousarray(air.voxels[index][:, side], np.uint8)
            lung_mask[index][:, side] = _fill_lung_slice(plane, np.abs(midline_offsets[side]), grid.pixel_mm[0])
    return lung_mask


def compute_midline_offsets_mm(upright_grid: Grid, midline_mm: float) -> Array:
    """Return the signed distance of each column from the midline, positive towards the patient's left."""
    centre = upright_grid.get_slice_corners()[len(upright_grid.origins) // 2].mean(axis=0)
    return np.asarray(
        centre[0]
        - midline_mm
        + (np.arange(upright_grid.columns) - (upright_grid.columns - 1) / 2) * upright_grid.column_step[0]
    )


def _fill_lung_slice(air: Array, from_midline_mm: Array, pixel_mm: float) -> Array:
    contours = [
        contour
        for contour in find_contours(air)
        if cv2.contourArea(contour) * pixel_mm**2 > MAX_AIRWAY_CM2 * 100
        or from_midline_mm[contour[..., 0]].max() > MAX_AIRWAY_OFFSET_MM
    ]
    if not contours:
        return np.zeros(air.shape, bool)
    radius = NOTCH_RADIUS_MM / pixel_mm
    margin = int(radius) + 2
    lung = np.pad(cv2.drawContours(np.zeros_like(air), contours, -1, (1,), cv2.FILLED), margin)
    dilated = (cv2.distanceTransform(1 - lung, cv2.DIST_L2, cv2.DIST_MASK_5) <= radius).astype(np.uint8)
    filled = cv2.drawContours(dilated, find_contours(dilated), -1, (1,), cv2.FILLED)
    return cv2.distanceTransform(filled, cv2.DIST_L2, cv2.DIST_MASK_5)[margin:-margin, margin:-margin] > radius
