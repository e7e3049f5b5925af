"""The refiner's input: a cube of CT around a lesion, whose voxel size grows with the lesion."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box, get_spacing_mm
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample

CROP_SIZE = 48  # voxels along each axis
MIN_VOXEL_MM = 1.0
CONTEXT_MM, CONTEXT_RATIO = 24, 1.6  # a crop is CONTEXT_MM + CONTEXT_RATIO × the lesion's extent wide
EDGE_MARGIN_MM = 0.001  # keeps rounding from moving a plane outside the CT
UNKNOWN_EXTENT_MM = 30  # the extent assumed for the first crop around a seed point


def compute_voxel_mm(extent_mm: Array | float) -> Array:
    return np.maximum((CONTEXT_MM + CONTEXT_RATIO * np.asarray(extent_mm)) / CROP_SIZE, MIN_VOXEL_MM)


@dataclass(frozen=True)
class Prompt:
    """The object that the refiner is to score and segment. Points are in patient coordinates."""

    seed: Array  # a point inside the object
    centre: Array  # the centre of its bounding box
    extent_mm: float  # the longest side of its bounding box

    @classmethod
    def from_mask(cls, mask: Volume) -> Self:
        """Describe a nonempty boolean `mask`. The seed is the voxel that is farthest from its boundary."""
        mask = mask.crop(find_bounding_box(mask.voxels))
        spacing_mm, corners = get_spacing_mm(mask.grid), mask.grid.get_bounding_points()
        # Smoothing breaks the ties in a mask that is thinner than it is wide.
        depth = ndimage.uniform_filter(ndimage.distance_transform_edt(np.pad(mask.voxels, 1), spacing_mm))
        index = np.unravel_index((depth[1:-1, 1:-1, 1:-1] * mask.voxels).argmax(), mask.grid.shape)
        centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
        return cls(mask.grid.to_points(np.array([index]))[0], centre, float((spacing_mm * mask.grid.shape).max()))


def extract_crop(ct: Volume, prompt: Prompt) -> Volume:
    """Return an upright cube of HU values, parallel to the slices of `ct`. Planes beyond `ct` repeat its end planes."""
    voxel_mm = float(compute_voxel_mm(prompt.extent_mm))
    upright = ct.grid.to_upright(voxel_mm, voxel_mm)
    steps = np.stack(
        [np.cross(upright.column_step, upright.row_step) / voxel_mm, upright.row_step, upright.column_step]
    )
    affine = np.c_[steps.T, prompt.centre - (CROP_SIZE - 1) / 2 * steps.sum(axis=0)]
    grid = Grid.from_affine(affine, (CROP_SIZE,) * 3)
    positions = grid.origins @ ct.grid.normal
    shifts_mm = positions.clip(*ct.grid.slab_boundaries[[0, -1]] + [EDGE_MARGIN_MM, -EDGE_MARGIN_MM]) - positions
    # A single thin slice can lie between two planes. The nearest plane is then moved onto it.
    covered = [*np.flatnonzero(shifts_mm == 0).tolist(), int(np.abs(shifts_mm).argmin())]
    first, last = min(covered), max(covered)
    covered_origins = (grid.origins + np.outer(shifts_mm, ct.grid.normal))[first : last + 1]
    planes = resample(ct, replace(grid, origins=covered_origins), AIR_HU).voxels
    return Volume(np.pad(planes, [(first, CROP_SIZE - 1 - last), (0, 0), (0, 0)], "edge"), grid)
