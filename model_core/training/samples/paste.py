"""Copy-paste augmentation: insert real lesions into other cases, resampled at random orientations and scales."""

from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from model_core.imaging.geometry import Array
from model_core.imaging.lungs import make_disc_kernel
from model_core.inference.preprocessing import NEAR_PLANE_COUNT
from model_core.limits import MAX_EXTENT_MM
from model_core.training.samples.pools import PreparedCase
from model_core.training.samples.sample import (
    Random,
    Sample,
    blur_plane,
    generate_smooth_noise,
    generate_tissue_noise,
    sample_log_uniform,
)
from model_core.training.samples.sites import InsertionSite, is_visible

OBLIQUE_PROBABILITY = 0.75
MAX_OBLIQUE_SLICE_MM = 3.0  # thicker slices cause staircase artifacts
MIN_OBLIQUE_SLICES = 5
MASS_RADIUS_MM = (13, 36)
MAX_PATCH_RADIUS_MM = 77
SOLID_HU = -200


def paste_lesion(site: InsertionSite, donor: PreparedCase, slice_index: int, rng: Random) -> None:
    """Blend a lesion from slice `slice_index` of `donor` into `site`, in place, unless its contrast is too low."""
    radius_mm = np.sqrt(donor.lesion_pixel_counts.max() / np.pi) * site.sample.pixel_mm
    zoom = min(rng.uniform(*MASS_RADIUS_MM) / radius_mm, 2.2) if site.is_central else sample_log_uniform(0.55, 1.4, rng)
    site = site.crop_to_radius(round(min(2 * radius_mm * zoom + 8, MAX_PATCH_RADIUS_MM) / site.sample.pixel_mm))
    patch = _extract_donor_patch(donor, slice_index, site, zoom, rng)
    solidity = rng.uniform(0.3, 0.7) if rng.random() < 0.1 and not site.is_central else 1.0  # ground-glass opacity
    sample, fraction = site.sample, patch.lesions.sum(axis=0).clip(0, 1)
    delta_hu = np.minimum(patch.hu, 120) + 0.7 * generate_tissue_noise(sample.hu, sample.hu.shape, rng) - sample.hu
    # Increase the density anywhere, but decrease it only in the lesion's solid part, which replaces vessels.
    delta_hu *= np.where(delta_hu > 0, 1, fraction * (patch.hu > SOLID_HU) * solidity)
    delta_hu *= (
        np.array(list(map(_compute_blend_weights, fraction, patch.hu, strict=False))) * site.allowed_mask * solidity
    )
    if is_visible(fraction[1] * site.allowed_mask, delta_hu[1]):
        sample.hu += delta_hu
        np.maximum(sample.lesions, patch.lesions[:, :NEAR_PLANE_COUNT] * site.allowed_mask, out=sample.lesions)


def _extract_donor_patch(
    donor: PreparedCase, slice_index: int, site: InsertionSite, zoom: float, rng: Random
) -> Sample:
    """Resample the donor's lesion onto the pixels of `site`, with a random affine and elastic transform."""
    grid, pixel_mm = donor.ct.grid, site.sample.pixel_mm
    lesion_mask = np.any([fraction.voxels[slice_index] > 127 for fraction in donor.lesions], axis=0)
    _, components, _, centres = cv2.connectedComponentsWithStats(lesion_mask.astype(np.uint8))
    component = components.flat[rng.choice(np.flatnonzero(lesion_mask))]
    is_oblique = (
        grid.thickness <= MAX_OBLIQUE_SLICE_MM
        and np.count_nonzero(donor.lesion_pixel_counts) >= MIN_OBLIQUE_SLICES
        and rng.random() < OBLIQUE_PROBABILITY
    )
    rotation = Rotation.random(rng=rng) if is_oblique else Rotation.from_rotvec([rng.uniform(0, 2 * np.pi), 0, 0])
    axes = rotation.as_matrix() * rng.choice([-1, 1], 3) * np.exp(rng.normal(0, 0.12, 3)) / zoom
    shape = site.allowed_mask.shape
    offsets_mm = np.empty((3, len(site.sample.hu), *shape), np.float32)
    radius_mm = np.sqrt(np.count_nonzero(components == component) / np.pi) * pixel_mm * zoom
    offsets_mm[0] = rng.uniform(-1, 1) * radius_mm * is_oblique + site.sample.heights
    for axis, pixels in enumerate(np.indices(shape)):
        offsets_mm[axis + 1] = (
            pixels - site.centre[axis] + rng.uniform(0, 1.5) * generate_smooth_noise(shape, 9, rng)
        ) * pixel_mm
    if grid.shape[0] == 1:
        # Model a single-slice lesion as a sphere, whose cross-section shrinks with distance from that slice.
        area = 1 - (offsets_mm[0] / radius_mm) ** 2
        offsets_mm[1:] = np.where(area > 0, offsets_mm[1:] / np.sqrt(area.clip(1e-4)), MAX_EXTENT_MM)
        offsets_mm[0] = 0
    points = np.tensordot(axes / np.array([[grid.thickness], [pixel_mm], [pixel_mm]]), offsets_mm, 1)
    points += np.array([slice_index, *centres[component][::-1]])[:, None, None, None]
    hu = ndimage.map_coordinates(donor.ct.voxels, points, np.float32, order=1, mode="nearest")
    if not is_oblique:
        # As in an extracted sample, a near plane outside the volume repeats the end slice.
        points[0, :NEAR_PLANE_COUNT] = points[0, :NEAR_PLANE_COUNT].clip(0, grid.shape[0] - 1)
    fractions = [
        ndimage.map_coordinates(class_fraction.voxels, points, np.float32, order=1, mode="grid-constant")
        for class_fraction in donor.lesions
    ]
    return replace(site.sample, hu=hu, lesions=np.array(fractions) / 255)


def _compute_blend_weights(fraction: Array, hu: Array) -> Array:
    """Return blend weights that include the spiculation and halo around a lesion, but not the chest wall.

    Without that margin, the blending seam would reveal the mask boundary to the network.
    """
    wall = cv2.morphologyEx(((hu > SOLID_HU) & (fraction < 0.5)).astype(np.uint8), cv2.MORPH_OPEN, make_disc_kernel(1))
    surroundings = blur_plane(cv2.dilate(fraction, make_disc_kernel(3)), 1.5) * (
        1 - cv2.dilate(wall, make_disc_kernel(1))
    )
    return np.maximum(
        blur_plane(surroundings, 0.6), blur_plane(cv2.dilate(fraction, make_disc_kernel(1)), 0.7) * (1 - wall * 0.5)
    )
