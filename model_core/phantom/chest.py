"""A synthetic chest with two nodules, for the demo and export validation. It is not a measure of accuracy."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Grid, Volume

AIR, LUNG, FAT, MUSCLE, BLOOD, LIVER, BONE = -1000, -830, -100, 45, 50, 60, 450
PET_FWHM_MM = 7.0


@dataclass(frozen=True)
class Nodule:
    centre_mm: tuple[float, float, float]
    radius_mm: float
    suv: float


NODULES = (Nodule((-78.0, 22.0, 20.0), 15.0, 10.0), Nodule((72.0, 35.0, 70.0), 9.0, 7.0))


@cache
def phantom(nodules: tuple[Nodule, ...] = NODULES) -> tuple[Volume, Volume]:
    """Return a CT in HU and a PET in SUVbw, on different grids."""
    rng = np.random.default_rng(0)
    ct_grid, pet_grid = _build_centred_grid((80, 256, 256), 3.5, 1.4), _build_centred_grid((70, 104, 104), 4.0, 4.0)
    hu, _, lungs = _draw_tissues(ct_grid, nodules)
    hu = np.where(lungs, np.maximum(hu, _draw_vessels(ct_grid, rng)), hu)
    hu = ndimage.gaussian_filter(hu, (0.3, 0.6, 0.6)) + 10 * rng.standard_normal(hu.shape, np.float32)
    suv = ndimage.gaussian_filter(_draw_tissues(pet_grid, nodules)[1], PET_FWHM_MM / 2.355 / 4.0)
    suv += 0.06 * np.sqrt(suv) * rng.standard_normal(suv.shape, np.float32)
    return Volume(np.rint(hu).astype(np.int16), ct_grid), Volume(suv.clip(0), pet_grid)


def _build_centred_grid(shape: tuple[int, int, int], step_mm: float, pixel_mm: float) -> Grid:
    affine = np.array([[0, 0, pixel_mm, 0], [0, pixel_mm, 0, 0], [step_mm, 0, 0, 0], [0, 0, 0, 1]])
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid.from_affine(affine, shape)


def _draw_tissues(grid: Grid, nodules: tuple[Nodule, ...]) -> tuple[Array, Array, Array]:
    """Return the HU, the SUV and the lung mask on `grid`. Later ellipsoids overwrite earlier ones."""
    x = (grid.origins[0, 0] + np.arange(grid.columns) * grid.pixel_mm[1])[None, None]
    y = (grid.origins[0, 1] + np.arange(grid.rows) * grid.pixel_mm[0])[None, :, None]
    z = grid.origins[:, 2, None, None]
    shapes = [  # centre, radii, HU, SUV
        ((0, 5, 0), (168, 118, 900), FAT, 0.35),
        ((0, 5, 0), (154, 104, 900), MUSCLE, 0.7),
        ((-30, 0, -150), (115, 88, 75), LIVER, 1.9),
        ((-72, 8, 5), (64, 84, 120), LUNG, 0.4),
        ((72, 8, 5), (64, 84, 120), LUNG, 0.4),
        ((2, 0, 0), (33, 100, 900), MUSCLE, 1.1),  # the mediastinum
        ((8, -25, -130), (54, 72, 190), BLOOD, 1.3),  # the heart
        ((0, 2, 120), (9, 9, 85), AIR, 0.1),
        ((0, 62, 0), (20, 18, 900), BONE, 1.2),
        ((0, -88, 20), (15, 6, 100), BONE, 1.0),
        *((nodule.centre_mm, (nodule.radius_mm,) * 3, 35, nodule.suv) for nodule in nodules),
    ]
    hu, suv = np.full(grid.shape, AIR, np.float32), np.zeros(grid.shape, np.float32)
    for (cx, cy, cz), (rx, ry, rz), density, uptake in shapes:
        inside = ((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2 <= 1 - ((z - cz) / rz) ** 2
        hu[inside], suv[inside] = density, uptake
    return hu, suv, hu == LUNG


def _draw_vessels(grid: Grid, rng: np.random.Generator) -> Array:
    """Return HU values with thin vessels that radiate from each hilum."""
    hu = np.full(grid.shape, LUNG, np.float32)
    for side in (-1, 1):
        hilum = np.array([30.0 * side, 10, 10])
        for direction in rng.normal((0.8 * side, 0, 0), (0.5, 0.8, 1.2), (45, 3)):
            distances_mm = np.arange(rng.uniform(0, 50), rng.uniform(60, 130), 1.0)
            indices = grid.to_indices(hilum + np.outer(distances_mm, direction / np.linalg.norm(direction)))
            hu[tuple(indices[grid.contains(indices)].T)] = rng.uniform(-550, -250)
    return np.stack([cv2.dilate(plane, np.ones((2, 2), np.uint8)) for plane in hu])
