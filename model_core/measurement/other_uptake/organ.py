"""The extent of an organ with physiological uptake."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from model_core.imaging.body import COARSE_VOXEL_MM, make_disc_kernel
from model_core.imaging.geometry import Array, Volume, get_spacing_mm
from model_core.result import Physiological

MAX_DISTANCE_MM = 1000.0
OPENING_RADIUS_MM = 8
DistanceFunction = Callable[[Array], Array]


@dataclass(frozen=True)
class Organ:
    name: Physiological
    compute_distances_mm: DistanceFunction  # from (n, 3) points to where its maxima can lie; at most 0 in there
    max_suv_peak: float = np.inf  # a maximum with a higher SUVpeak is not the organ's own
    spill_mm: float = 10.0  # the distance up to which the PET's blur spreads its uptake


def make_distance_function(mask: Volume, max_mm: float) -> DistanceFunction:
    """Return the distance from `mask`, which is exact up to `max_mm`."""
    spacing = get_spacing_mm(mask.grid)
    squares = np.where(mask.voxels, np.float32(0), np.float32(MAX_DISTANCE_MM**2))
    # A separable erosion by a paraboloid, which is several times faster than a full distance transform.
    for axis, step_mm in enumerate(spacing):
        source = np.moveaxis(squares.copy(), axis, 0)
        target = np.moveaxis(squares, axis, 0)
        for shift in range(1, int(max_mm / step_mm) + 1):
            cost = np.float32((shift * step_mm) ** 2)
            np.minimum(target[shift:], source[:-shift] + cost, out=target[shift:])
            np.minimum(target[:-shift], source[shift:] + cost, out=target[:-shift])
    proximity = Volume(MAX_DISTANCE_MM - np.sqrt(squares), mask.grid)
    return lambda points: MAX_DISTANCE_MM - proximity.sample_nearest(points)


def extract_core(mask: Array) -> Array:
    """Return the largest component of `mask`, on the coarse grid, after an in-plane opening detaches thin parts."""
    kernel = make_disc_kernel(OPENING_RADIUS_MM / COARSE_VOXEL_MM)
    opened = np.stack([cv2.morphologyEx(plane, cv2.MORPH_OPEN, kernel) for plane in mask.view(np.uint8)]) > 0
    labels, _ = ndimage.label(opened)
    return np.asarray(opened & (labels == np.bincount(labels[opened], minlength=1).argmax()))
