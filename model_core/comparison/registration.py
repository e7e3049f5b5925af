"""Rigid registration of two CTs of one patient. The PET is not used, since uptake changes between studies."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from model_core.comparison.overview import Overview
from model_core.comparison.schemas import Alignment
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample

MAX_HU = 300  # clip bound that limits the weight of contrast medium and metal
SEARCH_STEP_MM = 12.0
MIN_OVERLAP_FRACTION = 0.5  # of the largest overlap of any translation
PYRAMID_SIGMAS_MM = (12.0, SEARCH_STEP_MM / 2, 3.0)
SAMPLE_COUNT = 4000
OUTLIER_HU = 100  # scale of the robust loss, which down-weights differences due to breathing or disease
LOCAL_STEP_MM, LOCAL_BLOCK_STEPS, LOCAL_SEARCH_STEPS = 6.0, 6, 5  # a block of ±36 mm, moved by up to 30 mm
LOCAL_WINDOW_HU = -300, MAX_HU  # limits the weight of air, which moves in the bowel
LOCAL_PENALTY_HU_PER_MM = 0.2  # keeps a uniform block where the rigid transform puts it


@dataclass(frozen=True)
class RigidTransform:
    matrix: Array  # (4, 4)

    @classmethod
    def from_rotation_about(cls, centre_mm: Array, rotation_degrees: Array, translation_mm: Array) -> Self:
        """Build a rotation about `centre_mm` by the rotation vector `rotation_degrees`, followed by a translation."""
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_rotvec(rotation_degrees, degrees=True).as_matrix()
        matrix[:3, 3] = centre_mm + translation_mm - matrix[:3, :3] @ centre_mm
        return cls(matrix)

    @classmethod
    def from_alignment(cls, alignment: Alignment) -> Self:
        """Return the transform from the baseline to the follow-up."""
        return cls(np.array(alignment.baseline_to_follow_up))

    def __call__(self, points: Array) -> Array:
        return np.asarray(points @ self.matrix[:3, :3].T + self.matrix[:3, 3])

    @property
    def inverse(self) -> RigidTransform:
        return RigidTransform(np.linalg.inv(self.matrix))

    def transform_grid(self, grid: Grid) -> Grid:
        row_step, column_step = np.stack([grid.row_step, grid.column_step]) @ self.matrix[:3, :3].T
        return replace(
            grid, origins=self(grid.origins), row_step=row_step, column_step=column_step, end_face_points=None
        )


IDENTITY = RigidTransform(np.eye(4))


def register_rigid(baseline: Overview, follow_up: Overview) -> Alignment:
    """Search all translations on a coarse grid, since origins differ, then refine all six parameters coarse to fine."""
    indices = np.argwhere(baseline.landmarks.voxels)
    if not len(indices):
        indices = np.argwhere(np.ones(baseline.ct.grid.shape))
    points = baseline.ct.grid.to_points(np.random.default_rng(0).choice(indices, SAMPLE_COUNT))
    centre, correlation = points.mean(axis=0), 0.0
    fixed, moving = baseline.registration_ct, follow_up.registration_ct
    pyramid = {sigma_mm: (_blur_ct(fixed, sigma_mm), _blur_ct(moving, sigma_mm)) for sigma_mm in PYRAMID_SIGMAS_MM}
    pose = np.r_[0.0, 0.0, 0.0, _search_translation(*pyramid[SEARCH_STEP_MM / 2])]
    for blurred_cts in pyramid.values():
        pose, correlation = _refine_pose(pose, points, *blurred_cts)
    transform = RigidTransform.from_rotation_about(centre, pose[:3], pose[3:])
    return Alignment(
        baseline_to_follow_up=transform.matrix.round(6).tolist(),
        follow_up_to_baseline=transform.inverse.matrix.round(6).tolist(),
        shift_mm=round(float(np.linalg.norm(pose[3:])), 1),
        turn_degrees=round(float(np.linalg.norm(pose[:3])), 1),
        correlation=round(correlation, 3),
    )


def interpolate_at(volume: Volume, points: Array) -> Array:
    """Interpolate `volume`, on a regular grid, linearly at (n, 3) `points`. Points outside take the edge value."""
    indices = RigidTransform(np.linalg.inv(volume.grid.affine))(points)
    return np.asarray(ndimage.map_coordinates(volume.voxels, indices.T, np.float64, order=1, mode="nearest"))


def find_local_shift(fixed: Volume, moving: Volume, point: Array, transform: RigidTransform) -> Array:
    """Return the translation in mm that, added to `transform`, best matches the two CTs around `point` of `fixed`.

    It corrects for posture and breathing, which one rigid transform of the chest does not.
    """

    def sample_block(ct: Volume, to_ct: RigidTransform, radius: int) -> Array:
        shape = (2 * radius + 1,) * 3
        points = point + (np.indices(shape).reshape(3, -1).T - radius) * LOCAL_STEP_MM
        return interpolate_at(ct, to_ct(points)).clip(*LOCAL_WINDOW_HU).astype(np.float32).reshape(shape)

    block = sample_block(fixed, IDENTITY, LOCAL_BLOCK_STEPS)
    surroundings = sample_block(moving, transform, LOCAL_BLOCK_STEPS + LOCAL_SEARCH_STEPS)
    windows = sliding_window_view(surroundings, block.shape)
    mean_errors = np.abs(windows[..., ::2, ::2, ::2] - block[::2, ::2, ::2]).mean(axis=(3, 4, 5))
    shifts = (np.indices(mean_errors.shape).reshape(3, -1).T - LOCAL_SEARCH_STEPS) * LOCAL_STEP_MM
    costs = mean_errors.ravel() + LOCAL_PENALTY_HU_PER_MM * np.linalg.norm(shifts, axis=1)
    return np.asarray(transform.matrix[:3, :3] @ shifts[costs.argmin()])


def contains_points(grid: Grid, points: Array) -> Array:
    return grid.contains(grid.to_indices(points))


def _refine_pose(pose: Array, points: Array, fixed: Volume, moving: Volume) -> tuple[Array, float]:
    """Optimise `pose` (rotation vector in degrees, translation in mm). Return it and the resulting correlation."""
    centre = points.mean(axis=0)
    overlap_points = points[
        contains_points(moving.grid, RigidTransform.from_rotation_about(centre, pose[:3], pose[3:])(points))
    ]
    if len(overlap_points) < len(pose):
        return pose, 0.0
    fixed_values = interpolate_at(fixed, overlap_points)

    def compute_residuals(step: Array) -> Array:
        rotation, translation = np.split(pose + step, 2)
        return np.asarray(
            interpolate_at(moving, RigidTransform.from_rotation_about(centre, rotation, translation)(overlap_points))
            - fixed_values
        )

    fit = least_squares(compute_residuals, np.zeros(6), loss="soft_l1", f_scale=OUTLIER_HU, ftol=1e-4, max_nfev=30)
    with np.errstate(invalid="ignore"):  # the correlation of a constant image is NaN
        return pose + fit.x, float(np.nan_to_num(np.corrcoef(fixed_values, fixed_values + fit.fun)[0, 1]))


def _blur_ct(ct: Volume, sigma_mm: float) -> Volume:
    """Clip and Gaussian-filter `ct`, downsampling it first if `sigma_mm` is much larger than its pixels."""
    if sigma_mm > 1.5 * ct.grid.pixel_mm.max():
        ct = resample(ct, ct.grid.to_upright(sigma_mm, sigma_mm), AIR_HU)
    sigmas = sigma_mm / np.r_[ct.grid.slab_thicknesses.mean(), ct.grid.pixel_mm]
    return Volume(ndimage.gaussian_filter(ct.voxels.clip(AIR_HU, MAX_HU), sigmas, truncate=2), ct.grid)


def _search_translation(fixed_ct: Volume, moving_ct: Volume) -> Array:
    """Return the translation in mm that maximises the normalised cross-correlation of the overlapping CT voxels."""
    fixed, fixed_mask, fixed_corner = _sample_search_grid(fixed_ct)
    moving, moving_mask, moving_corner = _sample_search_grid(moving_ct)
    shape = np.add(fixed.shape, moving.shape) - 1
    fft_shape = [fft.next_fast_len(int(size), real=True) for size in shape]
    fixed_spectra = [fft.rfftn(np.flip(fixed**power * fixed_mask), fft_shape) for power in range(3)]
    moving_spectra = [fft.rfftn(moving**power * moving_mask, fft_shape) for power in range(3)]

    def sum_products(fixed_power: int, moving_power: int) -> Array:
        """Return the masked sum of the products of these powers of the two CTs, at every translation."""
        sums = fft.irfftn(fixed_spectra[fixed_power] * moving_spectra[moving_power], fft_shape)
        return np.asarray(sums[tuple(map(slice, shape))])

    overlap_count = sum_products(0, 0).clip(1)
    fixed_sum, moving_sum = sum_products(1, 0), sum_products(0, 1)
    covariance = sum_products(1, 1) - fixed_sum * moving_sum / overlap_count
    fixed_variance = sum_products(2, 0) - fixed_sum**2 / overlap_count
    moving_variance = sum_products(0, 2) - moving_sum**2 / overlap_count
    correlation = covariance / np.sqrt((fixed_variance * moving_variance).clip(1))
    correlation[overlap_count < MIN_OVERLAP_FRACTION * overlap_count.max()] = -1
    offset = np.array(np.unravel_index(correlation.argmax(), correlation.shape)) + 1 - fixed.shape
    return np.asarray(moving_corner - fixed_corner + offset * SEARCH_STEP_MM)


def _sample_search_grid(ct: Volume) -> tuple[Array, Array, Array]:
    """Sample `ct` on an axis-aligned (x, y, z) grid. Return the HU values, a validity mask and the grid's origin."""
    bounds = ct.grid.get_bounding_points()
    low, high = bounds.min(axis=0), bounds.max(axis=0)
    shape = np.ceil((high - low) / SEARCH_STEP_MM).astype(int)
    corner = (low + high - (shape - 1) * SEARCH_STEP_MM) / 2
    points = corner + np.indices(shape).reshape(3, -1).T * SEARCH_STEP_MM
    hu = interpolate_at(ct, points)
    return hu.reshape(shape), contains_points(ct.grid, points).reshape(shape).astype(float), corner
