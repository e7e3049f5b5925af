"""Render slices and projections in radiological orientation: anterior or superior up, the patient's right at left."""

from dataclasses import replace

import cv2
import numpy as np

from model_core.imaging.colours import Colour, get_lesion_colour
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample, resample_labels

CT_WINDOW_HU = (-1000, 400)
PET_OPACITY = 0.6
PROJECTION_MM = 3.0


def build_axial_grid(ct: Grid, centre_mm: Array, width_mm: float, pixels: int) -> Grid:
    """Return a square one-slice grid around `centre_mm`, in the plane of the nearest slice of `ct`."""
    index = int(ct.to_indices(centre_mm[None])[0, 0].clip(0, len(ct.origins) - 1))
    plane = ct.crop((slice(index, index + 1), slice(0, ct.rows), slice(0, ct.columns))).to_upright(width_mm / pixels, 0)
    centre = centre_mm + (plane.slice_positions[0] - centre_mm @ plane.normal) * plane.normal
    origin = centre - (pixels - 1) / 2 * (plane.row_step + plane.column_step)
    return replace(plane, origins=origin[None], rows=pixels, columns=pixels)


def render_fused_slice(
    ct: Volume, suv: Volume | None, view: Grid, display_max_suv: float, window: tuple[float, float] = CT_WINDOW_HU
) -> Array:
    """Return the CT with a PET overlay on the one-slice grid `view`, as uint8 RGB of shape (rows, columns, 3)."""
    grey = cv2.cvtColor(_apply_window(resample(ct, view, AIR_HU).voxels[0], window), cv2.COLOR_GRAY2RGB)
    if suv is None:
        return grey
    relative_suv = (resample(suv, view).voxels[0] / np.float32(display_max_suv)).clip(0, 1)
    pet_bgr = cv2.applyColorMap((40 + relative_suv * 190).astype(np.uint8), cv2.COLORMAP_HOT)
    opacity = PET_OPACITY * (3 * relative_suv - 0.3).clip(0, 1)
    return cv2.blendLinear(grey, cv2.cvtColor(pet_bgr, cv2.COLOR_BGR2RGB), 1 - opacity, opacity)


def _apply_window(plane: Array, window: tuple[float, float]) -> Array:
    low, high = window
    return np.asarray((plane.clip(low, high) - low) * (255 / (high - low)), np.uint8)


def draw_contours(rgb: Array, labels: Volume, view: Grid, colour: Colour | None = None) -> None:
    plane = resample_labels(labels, view).voxels[0]
    for label in np.unique(plane[plane > 0]):
        contours, _ = cv2.findContours((plane == label).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(rgb, contours, -1, colour or get_lesion_colour(int(label)), 2)


def compute_coronal_projection(
    volume: Volume, fill: float, mean: bool
) -> tuple[Array, tuple[float, float, float, float]]:
    """Return the mean or maximum intensity projection, and its extent in mm: left x, right x, top z, bottom z."""
    pixel_mm = max(PROJECTION_MM, float(volume.grid.pixel_mm.min()))
    upright = resample(volume, volume.grid.to_upright(pixel_mm, PROJECTION_MM), fill)
    x, _, z = upright.grid.get_bounding_points().T
    projected = upright.voxels.mean(axis=1) if mean else upright.voxels.max(axis=1)
    return projected[::-1], (x.min(), x.max(), z.max(), z.min())
