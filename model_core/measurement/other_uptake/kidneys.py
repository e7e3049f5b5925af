"""Identify the kidneys: ellipsoids of moderately avid tissue beside the spine, with fat around them and a sinus."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array
from model_core.measurement.other_uptake.anatomy import Anatomy, make_directions, sample_rays
from model_core.measurement.other_uptake.ellipsoid import Ellipsoid
from model_core.measurement.other_uptake.organ import Organ

# The position of a kidney's centre.
LATERAL_OFFSET_RANGE_MM, POSTERIOR_OFFSET_RANGE_MM = (45, 110), (-30, 45)  # from the spine
DOME_OFFSET_RANGE_MM = (-220, -50)
TYPICAL_RADII_MM = (52, 27)
LONG_RADIUS_RANGE_MM, SHORT_RADIUS_RANGE_MM = (38, 80), (16, 42)
TISSUE_HU_RANGE = (0, 300)  # with or without contrast
UPTAKE_RATIO_RANGE = (0.6, 2.5)  # to the liver; muscle is lower, and most metastases are higher
INNER_BOX_MM, OUTER_BOX_MM = np.array([40, 40, 72]), np.array([88, 88, 72])  # of the matched filter
SEARCH_STEP_MM, SEARCH_MARGIN_MM = 8, 40
MAX_CANDIDATES = 4  # the spleen and the liver's tip may score higher than a kidney
MAX_SHORT_RADIUS_RATIO = 1.6  # the spleen is flatter
MIN_SURFACE_FRACTION, INLIER_DISTANCE_MM = 0.4, 4
MAX_SINUS_HU, MIN_SINUS_CONTRAST_HU = 15, 20
# A maximum nearer to the surface may be in the adrenal gland, the liver or the spleen, which adjoin the upper half.
MIN_UPPER_DEPTH_MM, MIN_LOWER_DEPTH_MM = 5, 0
RENAL_PELVIS_RADIUS_MM, MAX_URINE_HU = 14, 40
DIRECTIONS = make_directions(160)


def find_kidney(anatomy: Anatomy, hot_points: Array, side_sign: int) -> list[Organ]:
    """Return the kidney and its renal pelvis, or nothing. `side_sign` is 1 for the left and -1 for the right."""
    z_range = anatomy.dome_z + np.array(DOME_OFFSET_RANGE_MM)
    spine = anatomy.get_spine_point(z_range.mean())
    x_range = np.sort(spine[0] + side_sign * np.array(LATERAL_OFFSET_RANGE_MM))
    ranges = np.array([x_range, spine[1] + np.array(POSTERIOR_OFFSET_RANGE_MM), z_range])
    low, high = ranges[:, 0] - SEARCH_MARGIN_MM, ranges[:, 1] + SEARCH_MARGIN_MM
    if not ((hot_points > low) & (hot_points < high)).all(axis=1).any():
        return []
    for centre in _iter_centres(anatomy, low, high):
        kidney = _fit_surface(anatomy, centre, side_sign)
        if kidney and x_range[0] < kidney.centre[0] < x_range[1] and _has_sinus_and_cortex(anatomy, kidney):
            return _build_organs(anatomy, kidney, side_sign)
    return []


def _build_organs(anatomy: Anatomy, kidney: Ellipsoid, side_sign: int) -> list[Organ]:
    # The hilum faces the aorta. The adrenal gland lies above it, and lymph nodes are denser than urine.
    pelvis_centre = kidney.centre + kidney.radii_mm[1:].mean() * np.array([-0.7 * side_sign, -0.45, -0.25])

    def compute_calyx_distances_mm(points: Array) -> Array:
        min_depths_mm = np.where(points[:, 2] > kidney.centre[2], MIN_UPPER_DEPTH_MM, MIN_LOWER_DEPTH_MM)
        return np.asarray(kidney.compute_distances_mm(points) + min_depths_mm)

    def compute_pelvis_distances_mm(points: Array) -> Array:
        distances = np.linalg.norm(points - pelvis_centre, axis=1) - RENAL_PELVIS_RADIUS_MM
        return np.where(anatomy.ct.sample_nearest(points) <= MAX_URINE_HU, distances, np.maximum(distances, 1))

    return [Organ("urinary", compute_calyx_distances_mm), Organ("urinary", compute_pelvis_distances_mm)]


def _is_avid_tissue(hu: Array, uptake_ratios: Array) -> Array:
    return (hu > TISSUE_HU_RANGE[0]) & (hu < TISSUE_HU_RANGE[1]) & (uptake_ratios > UPTAKE_RATIO_RANGE[0])


def _iter_centres(anatomy: Anatomy, low: Array, high: Array) -> Iterator[Array]:
    """Yield the points between `low` and `high` that have the most parenchyma near them and the least around that."""
    axes = [np.arange(*bounds, SEARCH_STEP_MM) for bounds in zip(low, high, strict=True)]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    hu, suvs = (image.sample_nearest(points.reshape(-1, 3)) for image in (anatomy.ct, anatomy.suv))
    ratios = suvs / anatomy.normal_suv
    is_parenchyma = (_is_avid_tissue(hu, ratios) & (ratios < UPTAKE_RATIO_RANGE[1])).reshape(points.shape[:3])
    inner, outer = (
        ndimage.uniform_filter(is_parenchyma.astype(np.float32), box_mm // SEARCH_STEP_MM, mode="constant")
        for box_mm in (INNER_BOX_MM, OUTER_BOX_MM)
    )
    centres = (slice(SEARCH_MARGIN_MM // SEARCH_STEP_MM, -(SEARCH_MARGIN_MM // SEARCH_STEP_MM)),) * 3
    scores, candidates = (inner - outer)[centres].flatten(), points[centres].reshape(-1, 3)
    for _ in range(MAX_CANDIDATES):
        if scores.max() > 0:
            yield (best := candidates[scores.argmax()])
            scores[np.linalg.norm(candidates - best, axis=1) < TYPICAL_RADII_MM[1]] = 0


def _fit_surface(anatomy: Anatomy, centre: Array, side_sign: int) -> Ellipsoid | None:
    radii_mm = np.arange(10, LONG_RADIUS_RANGE_MM[1], 2.0)
    hu, suvs = (sample_rays(image, centre[None], DIRECTIONS, radii_mm)[0] for image in (anatomy.ct, anatomy.suv))
    profiles = _is_avid_tissue(hu, ndimage.uniform_filter1d(suvs, 3) / anatomy.normal_suv)
    ray_indices, radius_indices = np.nonzero(profiles[:, :-1] & ~profiles[:, 1:])
    edges = centre + DIRECTIONS[ray_indices] * (radii_mm[radius_indices, None] + 1)
    long_axis = np.array([-0.2 * side_sign, 0.25, 1])  # the upper pole is more medial and more posterior
    if not (kidney := Ellipsoid.from_long_axis(centre, long_axis, *TYPICAL_RADII_MM).fit(edges)):
        return None
    is_inlier = np.abs(kidney.compute_distances_mm(edges)) < INLIER_DISTANCE_MM
    long_mm, *short_mm = kidney.radii_mm
    is_plausible = (
        len(set(ray_indices[is_inlier])) >= MIN_SURFACE_FRACTION * len(DIRECTIONS)
        and LONG_RADIUS_RANGE_MM[0] < long_mm < LONG_RADIUS_RANGE_MM[1]
        and max(short_mm) < MAX_SHORT_RADIUS_RATIO * min(short_mm)
        and all(SHORT_RADIUS_RANGE_MM[0] < radius < SHORT_RADIUS_RANGE_MM[1] for radius in short_mm)
    )
    return kidney if is_plausible else None


def _has_sinus_and_cortex(anatomy: Anatomy, kidney: Ellipsoid) -> bool:
    """Return whether fat or urine lies inside moderately avid tissue, unlike in the liver, the spleen or a mass."""
    offsets, centre = (DIRECTIONS * kidney.radii_mm) @ kidney.axes, kidney.centre[None]
    sinus_hu = np.percentile(sample_rays(anatomy.ct, centre, offsets, np.array([0.2, 0.35, 0.5])), 10)
    cortex_hu, cortex_suv = (
        np.median(sample_rays(image, centre, offsets, np.array([0.75]))) for image in (anatomy.ct, anatomy.suv)
    )
    has_sinus = sinus_hu < min(MAX_SINUS_HU, cortex_hu - MIN_SINUS_CONTRAST_HU)
    return bool(has_sinus and cortex_suv < UPTAKE_RATIO_RANGE[1] * anatomy.normal_suv)
