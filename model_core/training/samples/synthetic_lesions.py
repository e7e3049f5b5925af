"""Synthesize structures that datasets rarely contain: small nodules, cavities, hilar masses and diaphragm domes."""

import numpy as np

from model_core.imaging.geometry import Array, find_bounding_box
from model_core.inference.preprocessing import NEAR_PLANE_COUNT
from model_core.training.samples.sample import (
    AnatomyMasks,
    Random,
    Sample,
    blur_plane,
    compute_distance_transform,
    generate_smooth_noise,
    generate_tissue_noise,
    sample_log_uniform,
    sample_pixel,
)
from model_core.training.samples.sites import InsertionSite, is_visible


def synthesize_lesion(site: InsertionSite, rng: Random) -> None:
    radius_mm = rng.uniform(12, 40) if site.is_central else sample_log_uniform(3.5, 18, rng)
    site = site.crop_to_radius(round((2 * radius_mm + 4) / site.sample.pixel_mm))
    sample, occupancy = site.sample, _generate_lobulated_shape(site, radius_mm, rng) * site.allowed_mask
    hu = rng.uniform(10 if site.is_central else -40, 65)
    if not is_visible(occupancy[1], hu - sample.hu[1]):
        return
    fill_with_tissue(sample, occupancy, hu, rng)
    sample.lesions.clip(min=occupancy[:NEAR_PLANE_COUNT], out=sample.lesions)  # the dataset has a single class
    if rng.random() < (0.06 if site.is_central else 0.3) and radius_mm > 7:
        # The thickness of a cavity wall varies around its circumference.
        wall_thickness = rng.uniform(1.5, 4) + rng.uniform(0.5, 2) * generate_smooth_noise(occupancy.shape[1:], 9, rng)
        cavity_planes = [compute_distance_transform(plane > 0.5) > wall_thickness.clip(1) for plane in occupancy]
        cavity = np.stack([blur_plane(plane.astype(np.float32), 0.6) for plane in cavity_planes])
        fill_with_tissue(sample, occupancy * cavity, -930, rng)


def synthesize_diaphragm_dome(sample: Sample, masks: AnatomyMasks, rng: Random) -> None:
    """Insert an unlabelled diaphragm dome: round in the middle slice, absent above it and wider below it."""
    centre = sample_pixel(compute_distance_transform(masks.lung) * sample.pixel_mm > 20, rng)
    if centre is not None:
        rows, columns = np.ogrid[: sample.hu.shape[1], : sample.hu.shape[2]]
        distance_mm = np.hypot((rows - centre[0]) * rng.uniform(0.7, 1.1), columns - centre[1]) * sample.pixel_mm
        top_mm = (
            rng.uniform(0, 6)
            - distance_mm**2 / rng.uniform(70, 160)
            + 0.5 * generate_smooth_noise(distance_mm.shape, 12, rng)
        )
        below_mm = top_mm - sample.heights
        occupancy = (below_mm / rng.uniform(1.5, 5) + 0.5).clip(0, 1).astype(np.float32)
        fill_with_tissue(sample, occupancy * masks.lung, rng.uniform(-80, 70), rng)


def _generate_lobulated_shape(site: InsertionSite, radius_mm: float, rng: Random) -> Array:
    """Return the (planes, rows, columns) occupancy of an irregular ellipsoid at a random slice offset."""
    y, x = (np.indices(site.allowed_mask.shape) - site.centre[:, None, None]) * site.sample.pixel_mm
    stretch, shear = sample_log_uniform(0.75, 1.33, rng), rng.uniform(-0.3, 0.3)
    in_plane = (y * stretch + x * shear) ** 2 + (x / stretch) ** 2
    heights = rng.uniform(-1.1, 1.1) * radius_mm + site.sample.heights * sample_log_uniform(0.65, 1.2, rng)
    noise_scale = max(0.8 * radius_mm / site.sample.pixel_mm, 2)
    surface = radius_mm * (1 + rng.uniform(0.02, 0.2) * generate_smooth_noise(y.shape, noise_scale, rng).clip(-2, 2))
    distance = np.sqrt(in_plane[None] + heights**2).astype(np.float32)
    return ((surface - distance) / rng.uniform(1.6, 4) + 0.5).clip(0, 1)


def fill_with_tissue(sample: Sample, occupancy: Array, hu: float, rng: Random) -> None:
    """Blend noisy tissue of density `hu` into `sample` in place, weighted by `occupancy` (0 to 1)."""
    if (inside := occupancy > 0).any():
        bounding_box = find_bounding_box(inside)[1:]
        planes, occupancy = sample.hu[:, *bounding_box], occupancy[:, *bounding_box]
        planes += occupancy * (
            hu
            + generate_tissue_noise(sample.hu, planes.shape, rng)
            + 6 * generate_smooth_noise(occupancy.shape[1:], 6, rng)
            - planes
        )
