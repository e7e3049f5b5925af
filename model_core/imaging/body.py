"""CT downsampling and body segmentation."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np

from model_core.imaging.geometry import Array, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample
from model_core.system.cores import map_in_parallel_chunks

COARSE_VOXEL_MM = 4.0
MIN_TISSUE_HU = -250  # below fat, and above the thin shell of the scanner table after downsampling
SOFT_TISSUE_HU = (-150, 100)
MIN_SOFT_TISSUE_FRACTION = 0.4  # of a component's area; excludes table rails and cables
MIN_LIMB_RADIUS_MM = 12  # excludes the table's plastic boards


def downsample_ct(ct: Volume) -> Volume:
    """Resample `ct` to an upright grid with a spacing of about `COARSE_VOXEL_MM`, for fast organ localisation."""
    return resample(_subsample(ct), ct.grid.to_upright(COARSE_VOXEL_MM, COARSE_VOXEL_MM), AIR_HU)


def segment_body(coarse_ct: Volume, aerated: Array | None = None) -> Volume:
    """Return the body mask, including limbs, on the grid of `coarse_ct`.

    `aerated` is the lung air mask. It counts as body, since a thin chest wall or a truncated FOV may not enclose it.
    """
    lungs = np.zeros(coarse_ct.grid.shape, bool) if aerated is None else aerated
    planes = map_in_parallel_chunks(
        lambda index: _segment_body_slice(coarse_ct.voxels[index], lungs[index]), range(len(lungs))
    )
    return Volume(np.stack(planes), coarse_ct.grid)


def _segment_body_slice(hu: Array, lung: Array) -> Array:
    tissue = ((hu > MIN_TISSUE_HU) | (cv2.dilate(lung.astype(np.uint8), make_disc_kernel(1)) > 0)).astype(np.uint8)
    count, components = cv2.connectedComponents(cv2.morphologyEx(tissue, cv2.MORPH_OPEN, np.ones((3, 3))))
    is_soft = lung | ((hu > SOFT_TISSUE_HU[0]) & (hu < SOFT_TISSUE_HU[1]))
    is_interior = cv2.erode(tissue, make_disc_kernel(MIN_LIMB_RADIUS_MM / COARSE_VOXEL_MM)).view(bool)
    limbs = np.zeros(hu.shape, bool)
    for component in (components == label for label in range(1, count)):
        if not (component & is_interior).any():
            continue
        if np.count_nonzero(component & is_soft) > MIN_SOFT_TISSUE_FRACTION * np.count_nonzero(component):
            limbs |= component
    # Dilate by one voxel to restore the skin that the morphological opening removed.
    body = cv2.dilate(limbs.view(np.uint8), make_disc_kernel(1))
    return cv2.drawContours(body, find_contours(body), -1, (1,), cv2.FILLED) > 0


def _subsample(ct: Volume) -> Volume:
    """Stride `ct` to a spacing of at most half of `COARSE_VOXEL_MM`, which speeds up the resampling that follows."""
    grid = ct.grid
    slice_stride, pixel_stride = (
        max(1, int(COARSE_VOXEL_MM / 2 / mm.max())) for mm in (grid.slab_thicknesses, grid.pixel_mm)
    )
    voxels = ct.voxels[::slice_stride, ::pixel_stride, ::pixel_stride]
    grid = replace(
        grid, origins=grid.origins[::slice_stride], end_face_points=np.outer(grid.slab_boundaries[[0, -1]], grid.normal)
    )
    grid = replace(grid, row_step=grid.row_step * pixel_stride, column_step=grid.column_step * pixel_stride)
    return Volume(voxels, replace(grid, rows=voxels.shape[1], columns=voxels.shape[2]))


@cache
def make_disc_kernel(radius: float) -> Array:
    size = 2 * round(radius) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))


def find_contours(mask: Array) -> list[Array]:
    return list(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0])
