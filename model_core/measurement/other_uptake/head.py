"""Identify the brain, a large avid region of soft tissue inside the skull, and the eye muscles."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage

from model_core.imaging.body import COARSE_VOXEL_MM
from model_core.imaging.geometry import Array, Volume, compute_pairwise_distances
from model_core.imaging.mask_geometry import compute_volume_ml
from model_core.measurement.other_uptake.anatomy import (
    NECK_LENGTH,
    Anatomy,
    compute_bone_enclosure,
    make_directions,
    sample_rays,
)
from model_core.measurement.other_uptake.organ import OPENING_RADIUS_MM, Organ, extract_core, make_distance_function

BRAIN_HU_RANGE, SKULL_HU = (-20, 150), 300
MIN_UPTAKE_RATIO = 1.2  # to the liver
MIN_WHOLE_VOLUME_ML, MIN_TRUNCATED_VOLUME_ML = 500, 15
MIN_SKULL_ENCLOSURE, SKULL_SEARCH_RADIUS_MM = 0.85, 170
MAX_PEAK_RATIO = 1.5  # of an SUVpeak to the 95th percentile of the brain's SUV
SPILL_MM = 12
HEAD_SHIFTS_MM = np.array(list(product(range(-12, 13, 4), repeat=3)))
SHIFT_PENALTY_PER_MM = 0.001
ORBIT_TO_FRONTAL_LOBE_MM, ORBIT_TO_OCCIPITAL_LOBE_MM = (0, 5, 28), (0, 125, 10)
FAT_HU_RANGE, MIN_ORBIT_FAT_FRACTION = (-200, -10), 0.2


def find_head_organs(anatomy: Anatomy, hot_points: Array, peak_points: Array) -> list[Organ]:
    """`hot_points` are the (n, 3) voxel centres above the threshold, and `peak_points` their local maxima."""
    is_central = np.abs(hot_points[:, 0] - anatomy.lungs.midline_mm) < anatomy.lung_width_mm / 2
    points = hot_points[is_central & (hot_points[:, 2] > anatomy.apex_z + NECK_LENGTH * anatomy.lung_width_mm)]
    if not len(points):
        return []
    anatomy = replace(anatomy, ct=_align_head(anatomy.ct, points))
    if not (brain := _find_brain(anatomy, points)):
        return []
    if not len(muscle_points := _select_orbit_points(anatomy.ct, brain, peak_points)):
        return [brain]

    def compute_muscle_distances_mm(points: Array) -> Array:
        return np.asarray(compute_pairwise_distances(points, muscle_points).min(axis=1))

    return [brain, Organ("muscle", compute_muscle_distances_mm, brain.max_suv_peak / MAX_PEAK_RATIO, 2 * SPILL_MM)]


def _is_brain_density(hu: Array) -> Array:
    return (hu > BRAIN_HU_RANGE[0]) & (hu < BRAIN_HU_RANGE[1])


def _sample_evenly(points: Array, count: int) -> Array:
    return points[np.linspace(0, len(points) - 1, count).astype(int)]


def _align_head(ct: Volume, hot_points: Array) -> Volume:
    """Return `ct`, translated so that `hot_points` avoid the skull. A head often moves between the two scans."""
    samples = _sample_evenly(hot_points, 160)
    hu = ct.sample_nearest((HEAD_SHIFTS_MM[:, None] + samples).reshape(-1, 3)).reshape(-1, len(samples))
    # A point outside the CT has the value 0, so a truncated head is not pulled into view.
    scores = _is_brain_density(hu).mean(axis=1) - SHIFT_PENALTY_PER_MM * np.linalg.norm(HEAD_SHIFTS_MM, axis=1)
    return Volume(ct.voxels, replace(ct.grid, origins=ct.grid.origins - HEAD_SHIFTS_MM[scores.argmax()]))


def _find_brain(anatomy: Anatomy, hot_points: Array) -> Organ | None:
    if not (images := anatomy.crop(hot_points.min(axis=0) - SPILL_MM, hot_points.max(axis=0) + SPILL_MM)):
        return None
    ct, suv = images
    core = extract_core(_is_brain_density(ct.voxels) & (suv.voxels > MIN_UPTAKE_RATIO * anatomy.normal_suv))
    if not core.any():
        return None
    samples = ct.grid.to_points(_sample_evenly(np.argwhere(core), 24))
    top_z = min(anatomy.slice_z[-1], anatomy.suv.grid.get_slice_corners().mean(axis=1)[:, 2].max())
    is_truncated = samples[-1, 2] > top_z - SPILL_MM
    if compute_volume_ml(Volume(core, ct.grid)) < (MIN_TRUNCATED_VOLUME_ML if is_truncated else MIN_WHOLE_VOLUME_ML):
        return None
    if compute_bone_enclosure(anatomy.ct, samples, SKULL_SEARCH_RADIUS_MM).mean() < MIN_SKULL_ENCLOSURE:
        return None
    # Grow back into the gyri and the lobes' poles that the opening removed, but not through the skull.
    is_cavity = (ct.voxels > BRAIN_HU_RANGE[0]) & (ct.voxels < SKULL_HU)
    mask = ndimage.binary_dilation(core, iterations=round(OPENING_RADIUS_MM / COARSE_VOXEL_MM), mask=is_cavity)
    compute_distances_mm = make_distance_function(Volume(mask, ct.grid), SPILL_MM)
    ct_top_z = anatomy.slice_z[-1]

    def compute_clamped_distances_mm(points: Array) -> Array:
        """Extend the CT's last slice over the part of the PET that lies above it."""
        return compute_distances_mm(np.minimum(points, (np.inf, np.inf, ct_top_z)))

    max_suv_peak = MAX_PEAK_RATIO * float(np.percentile(suv.voxels[core], 95))
    return Organ("brain", compute_clamped_distances_mm, max_suv_peak, SPILL_MM)


def _select_orbit_points(ct: Volume, brain: Organ, points: Array) -> Array:
    """Return those of `points` that lie in fat under the frontal lobes."""
    points = points[
        (brain.compute_distances_mm(points) > 0)
        & (brain.compute_distances_mm(points + ORBIT_TO_FRONTAL_LOBE_MM) <= SPILL_MM / 2)
        & (brain.compute_distances_mm(points + ORBIT_TO_OCCIPITAL_LOBE_MM) <= SPILL_MM)
        & (ct.sample_nearest(points) < BRAIN_HU_RANGE[1])
    ]
    hu = sample_rays(ct, points, make_directions(30), np.array([4.0, 8.0]))
    return np.asarray(
        points[((hu > FAT_HU_RANGE[0]) & (hu < FAT_HU_RANGE[1])).mean(axis=(1, 2)) >= MIN_ORBIT_FAT_FRACTION]
    )
