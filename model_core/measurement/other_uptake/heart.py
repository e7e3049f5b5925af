"""Identify the myocardium: an avid shell around a blood-filled cavity, where the left ventricle lies."""

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume, get_spacing_mm
from model_core.measurement.other_uptake.anatomy import Anatomy, make_directions, sample_rays
from model_core.measurement.other_uptake.ellipsoid import Ellipsoid
from model_core.measurement.other_uptake.organ import Organ

# The position of the ventricle's centre.
LEFT_OFFSET_RANGE = (0.0, 0.3)  # from the midline, as a multiple of the lungs' width
ANTERIOR_OFFSET_RANGE_MM = (30, 150)  # from the spine
DOME_OFFSET_RANGE_MM = (-30, 70)
LONG_AXIS = np.array([0.65, -0.65, -0.4])  # towards the apex
TYPICAL_RADII_MM, RADIUS_RANGE_MM = (40, 28), (15, 70)  # of the middle of the wall
BLOOD_HU_RANGE = (22, 600)  # above the fluid of a necrotic mass
WALL_SEARCH_RADII_MM = np.arange(16, 45, 4)
MIN_WALL_TO_CAVITY_RATIO = 1.25
MIN_WALL_FRACTION = 0.45  # of all directions; the valves leave a gap, and fasting leaves the uptake patchy
INLIER_DISTANCE_MM = 5
WALL_TOLERANCE_MM = 7  # half of the wall's thickness, and the error of the fit
MAX_PEAK_RATIO = 1.5  # of an SUVpeak to the 90th percentile of the wall's SUV
COARSE_DIRECTIONS, FINE_DIRECTIONS = make_directions(40), make_directions(160)


def find_myocardium(anatomy: Anatomy, hot_points: Array) -> Organ | None:
    spine_y = anatomy.get_spine_point(anatomy.dome_z)[1]
    ranges = np.array([
        anatomy.lungs.midline_mm + anatomy.lung_width_mm * np.array(LEFT_OFFSET_RANGE),
        spine_y - np.array(ANTERIOR_OFFSET_RANGE_MM[::-1]),
        anatomy.dome_z + np.array(DOME_OFFSET_RANGE_MM),
    ])  # fmt: skip
    low, high = ranges[:, 0] - WALL_SEARCH_RADII_MM[-1], ranges[:, 1] + WALL_SEARCH_RADII_MM[-1]
    if not ((hot_points > low) & (hot_points < high)).all(axis=1).any():
        return None
    if not (images := anatomy.crop(low, high)):
        return None
    ct, suv = images
    suv = Volume(ndimage.uniform_filter(suv.voxels, 3), suv.grid)
    if (centre := _find_cavity_centre(ct, suv, ranges, anatomy.normal_suv)) is None:
        return None
    ridge_points, ray_indices = _find_wall_points(suv, centre, anatomy.normal_suv)
    if not (wall := Ellipsoid.from_long_axis(centre, LONG_AXIS, *TYPICAL_RADII_MM).fit(ridge_points)):
        return None
    is_inlier = np.abs(wall.compute_distances_mm(ridge_points)) < INLIER_DISTANCE_MM
    is_plausible = RADIUS_RANGE_MM[0] < wall.radii_mm.min() and wall.radii_mm.max() < RADIUS_RANGE_MM[1]
    if not is_plausible or len(set(ray_indices[is_inlier])) < MIN_WALL_FRACTION * len(FINE_DIRECTIONS):
        return None
    max_suv = MAX_PEAK_RATIO * float(np.percentile(anatomy.suv.sample_nearest(ridge_points[is_inlier]), 90))
    # The wall ends at the valves. Beyond them, the ellipsoid would reach the oesophagus and the subcarinal nodes.
    valve_position = np.percentile(ridge_points[is_inlier] @ LONG_AXIS, 3)

    def compute_distances_mm(points: Array) -> Array:
        return np.maximum(wall.compute_distances_mm(points), valve_position - points @ LONG_AXIS) - WALL_TOLERANCE_MM

    return Organ("myocardium", compute_distances_mm, max_suv)


def _find_cavity_centre(ct: Volume, suv: Volume, ranges: Array, normal_suv: float) -> Array | None:
    """Return the point of blood within the (3, 2) `ranges` that higher uptake encloses most completely."""
    hu = ndimage.uniform_filter(ct.voxels, 3)[::2, ::2, ::2]
    indices = 2 * np.argwhere((hu > BLOOD_HU_RANGE[0]) & (hu < BLOOD_HU_RANGE[1]))
    points = ct.grid.to_points(indices)
    indices = indices[((points >= ranges[:, 0]) & (points <= ranges[:, 1])).all(axis=1)]
    if not len(indices):
        return None
    steps = np.rint(COARSE_DIRECTIONS[:, None] * WALL_SEARCH_RADII_MM[:, None] / get_spacing_mm(suv.grid)).astype(int)
    margins = np.abs(steps).max(axis=(0, 1))
    padded = np.pad(suv.voxels, np.column_stack([margins, margins]))
    strides = np.array([padded[0].size, padded.shape[2], 1])
    wall_suvs = padded.ravel()[(steps @ strides).T[:, :, None] + (indices + margins) @ strides].max(axis=0)
    cavity_suvs = np.maximum(suv.voxels[tuple(indices.T)], normal_suv / MIN_WALL_TO_CAVITY_RATIO)
    # Saturating the contrast makes a complete wall outweigh a hot mass on one side.
    scores = (wall_suvs / cavity_suvs).clip(1, MIN_WALL_TO_CAVITY_RATIO**2).mean(axis=0)
    best_points = ct.grid.to_points(indices[scores >= 0.98 * scores.max()])
    return np.asarray(best_points[np.linalg.norm(best_points - best_points.mean(axis=0), axis=1).argmin()])


def _find_wall_points(suv: Volume, centre: Array, normal_suv: float) -> tuple[Array, Array]:
    """Return the local maxima of the SUV along rays from `centre`, and the index of each one's ray."""
    radii_mm = np.arange(0, RADIUS_RANGE_MM[1], 2.0)
    profiles = ndimage.uniform_filter1d(sample_rays(suv, centre[None], FINE_DIRECTIONS, radii_mm)[0], 3)
    min_suv = max(MIN_WALL_TO_CAVITY_RATIO * profiles[0, 0], normal_suv)
    is_ridge = (profiles == ndimage.maximum_filter1d(profiles, 7)) & (profiles > min_suv)
    ray_indices, radius_indices = np.nonzero(is_ridge[:, :-1])
    return centre + FINE_DIRECTIONS[ray_indices] * radii_mm[radius_indices, None], ray_indices
