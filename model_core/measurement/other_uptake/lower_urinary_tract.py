"""Identify the bladder and the ureters."""

import numpy as np

from model_core.imaging.geometry import Array, Volume
from model_core.imaging.mask_geometry import compute_volume_ml
from model_core.measurement.other_uptake.anatomy import BONE_HU, PELVIS_HEIGHT, Anatomy, make_directions, sample_rays
from model_core.measurement.other_uptake.organ import Organ, extract_core, make_distance_function

SURFACE_FRACTION = 0.5  # of the SUV inside
MIN_BLADDER_ML = 8
MIN_BLADDER_DEPTH = 0.2  # below the iliac crest, as a multiple of the lungs' width
MAX_BLADDER_OFFSET_MM = 40  # from the midline
URINE_HU_RANGE = (-30, 25)  # the PET's bladder is fuller than the CT's, so it overlaps fat
MAX_PUBIS_DISTANCE_MM = 45  # from the bladder's lowest part
BLUR_SIGMA_MM, SPILL_RANGE_MM = 6, (8, 14)

MIN_URETER_LENGTH_MM, MAX_URETER_WIDTH_MM, MIN_URETER_ELONGATION = 25, 16, 2.5
URETER_OFFSET_RANGE_MM = (15, 75)  # from the midline
MAX_URETER_ANTERIOR_OFFSET_MM = 60  # from the spine
MIN_URETER_DEPTH_MM = 110  # below the domes of the diaphragm, and so below the adrenal glands
MAX_URETER_HU = 0  # a ureter is thinner than the PET's resolution and lies in fat, unlike a chain of nodes


def find_bladder(anatomy: Anatomy, points: Array, values: Array) -> Organ | None:
    """Return the bladder if it is the focus with the voxel centres `points` and the SUVs `values`."""
    inside_suv = np.percentile(values, 90)
    centre = points[values >= SURFACE_FRACTION * inside_suv].mean(axis=0)
    if centre[2] > anatomy.base_z or abs(centre[0] - anatomy.lungs.midline_mm) > MAX_BLADDER_OFFSET_MM:
        return None
    if not MIN_BLADDER_DEPTH < (anatomy.iliac_crest_z - centre[2]) / anatomy.lung_width_mm < PELVIS_HEIGHT:
        return None
    if not (images := anatomy.crop(points.min(axis=0) - BLUR_SIGMA_MM, points.max(axis=0) + BLUR_SIGMA_MM)):
        return None
    ct, suv = images
    is_hot = (suv.voxels > max(SURFACE_FRACTION * inside_suv, values.min())) & (ct.voxels < BONE_HU)
    mask = Volume(extract_core(is_hot), ct.grid)
    if compute_volume_ml(mask) < MIN_BLADDER_ML:
        return None
    if not URINE_HU_RANGE[0] < np.median(ct.voxels[mask.voxels]) < URINE_HU_RANGE[1]:
        return None
    if not _is_behind_pubis(anatomy.ct, ct.grid.to_points(np.argwhere(mask.voxels))):
        return None
    # The hotter the urine, the further its blur stays above the threshold.
    spill_mm = float(np.clip(BLUR_SIGMA_MM * np.sqrt(2 * np.log(inside_suv / values.min())), *SPILL_RANGE_MM))
    return Organ("urinary", make_distance_function(mask, spill_mm), spill_mm=spill_mm)


def _is_behind_pubis(ct: Volume, points: Array) -> bool:
    """Return whether bone lies in front of and below `points`, which excludes the rectum and most loops of bowel."""
    directions = make_directions(200)
    directions = directions[directions @ (0, -0.7, -0.7) > 0.6]
    nearest = points[(points @ (0, -0.5, -1)).argmax()]
    return bool((sample_rays(ct, nearest[None], directions, np.arange(0, MAX_PUBIS_DISTANCE_MM, 3)) > BONE_HU).any())


def is_ureter(anatomy: Anatomy, points: Array, values: Array) -> bool:
    """Return whether a focus is a thin craniocaudal tube in the retroperitoneal fat."""
    points = points[values >= 0.4 * values.max()]
    centre, length_mm = points.mean(axis=0), np.ptp(points[:, 2])
    if length_mm < MIN_URETER_LENGTH_MM or centre[2] > anatomy.dome_z - MIN_URETER_DEPTH_MM:
        return False
    width_mm = 2 * np.sqrt(len(points) * np.median(anatomy.suv.grid.voxel_ml) * 1000 / length_mm / np.pi)
    spine = anatomy.get_spine_point(max(centre[2], anatomy.iliac_crest_z))
    return bool(
        width_mm <= min(MAX_URETER_WIDTH_MM, length_mm / MIN_URETER_ELONGATION)
        and URETER_OFFSET_RANGE_MM[0] < abs(centre[0] - spine[0]) < URETER_OFFSET_RANGE_MM[1]
        and abs(spine[1] - centre[1]) < MAX_URETER_ANTERIOR_OFFSET_MM
        and centre[2] > anatomy.iliac_crest_z - PELVIS_HEIGHT * anatomy.lung_width_mm
        and np.median(hu := anatomy.ct.sample_nearest(points)) < MAX_URETER_HU
        and hu.max() < BONE_HU
    )
