"""Simulate an FDG PET for a CT-only slice.

To avoid label leakage, some lesions have low uptake, the PET is misregistered, blurred and noisy, and the heart, liver,
bowel, oesophagus, lymph nodes, muscle, marrow and brown fat can all have high uptake.
"""

import cv2
import numpy as np

from model_core.imaging.geometry import Array
from model_core.training.samples.sample import (
    AnatomyMasks,
    Random,
    Sample,
    blur_plane,
    compute_distance_transform,
    generate_smooth_noise,
    sample_log_uniform,
    sample_pixel,
)

FWHM_PER_SIGMA = 2.355


def simulate_pet(sample: Sample, masks: AnatomyMasks, rng: Random) -> Array:
    """Return a (rows, columns) SUVbw image for the sample's middle slice."""
    hu = cv2.blur(sample.hu[1], (3, 3))
    lesion = np.tensordot(sample.lesions.sum(axis=0), np.array([0.22, 0.56, 0.22], np.float32), (0, 0)).clip(0, 1)
    soft_tissue = masks.body & ~masks.lung & (hu > -30) & (hu < 350) & (lesion == 0)
    suv = _simulate_background(hu, masks, rng)
    _add_large_organ(suv, soft_tissue, masks, sample.pixel_mm, rng)
    _add_foci(suv, hu, soft_tissue, masks, sample.pixel_mm, rng)
    suv += lesion * (_simulate_lesion_uptake(lesion, sample.pixel_mm, rng) - suv)
    # Variation in uptake time and body composition.
    gain = sample_log_uniform(0.55, 2.8, rng) if rng.random() < 0.3 else 1
    return _simulate_acquisition(suv, sample.pixel_mm, rng) * gain


def _simulate_background(hu: Array, masks: AnatomyMasks, rng: Random) -> Array:
    lung, fat, muscle, marrow = rng.uniform([0.2, 0.2, 0.5, 0.8], [0.7, 0.55, 1.3, 2.8])
    suv = np.interp(hu, [-1000, -750, -100, 30, 150, 300], [0.1, lung, fat, muscle, muscle, marrow])
    suv = suv.astype(np.float32) * masks.body
    suv[masks.thorax & (hu > -20)] = rng.uniform(1.1, 2.6)  # blood pool
    return suv * np.exp(0.15 * generate_smooth_noise(suv.shape, 25, rng))


def _add_large_organ(suv: Array, soft_tissue: Array, masks: AnatomyMasks, pixel_mm: float, rng: Random) -> None:
    """Add uptake in place to the largest soft-tissue regions: the heart, or the liver, spleen and stomach."""
    solid = cv2.morphologyEx(soft_tissue.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    depth_mm = compute_distance_transform(solid) * pixel_mm
    if depth_mm.max() < 22:
        return
    if rng.random() < 0.6:
        organs = cv2.dilate(
            (depth_mm > 18).astype(np.uint8), np.ones((3, 3), np.uint8), iterations=round(16 / pixel_mm)
        )
        suv[(organs > 0) & soft_tissue] = rng.uniform(1.6, 3.6)
    # The left ventricle and the stomach lie on the patient's left, which is the image's right.
    left = np.arange(suv.shape[1]) > np.flatnonzero(masks.body.any(axis=0)).mean()
    centre = sample_pixel((depth_mm > 18) & left & (masks.thorax | masks.is_below_chest), rng)
    if centre is None or rng.random() < 0.3:
        return
    wall = np.zeros_like(suv)
    radius = min(depth_mm[tuple(centre)] - 4, rng.uniform(18, 34)) / pixel_mm
    axes = round(radius * rng.uniform(1, 1.5)), round(radius)
    start, thickness = rng.uniform(0, 360), round(rng.uniform(8, 16) / pixel_mm)
    arc = (start, start + rng.uniform(120, 420))
    cv2.ellipse(wall, (int(centre[1]), int(centre[0])), axes, rng.uniform(-70, -10), *arc, (1,), thickness)
    suv += wall * soft_tissue * sample_log_uniform(2, 18, rng) * np.exp(0.3 * generate_smooth_noise(suv.shape, 12, rng))


def _add_foci(suv: Array, hu: Array, soft_tissue: Array, masks: AnatomyMasks, pixel_mm: float, rng: Random) -> None:
    lung_distance_mm = compute_distance_transform(~masks.lung) * pixel_mm
    outside = masks.body & ~masks.thorax
    focus_types = (  # region, probability, maximum radius in mm, maximum SUV
        (soft_tissue & masks.thorax & (lung_distance_mm > 10), 0.35, 9, 7),  # oesophagus, vessel wall
        (soft_tissue & masks.thorax & (lung_distance_mm < 10), 0.3, 7, 3),  # reactive nodes
        (outside & soft_tissue & (lung_distance_mm > 12), 0.35, 20, 7),  # muscle
        (outside & (hu > -150) & (hu < -40) & (lung_distance_mm > 8), 0.2, 12, 12),  # brown fat
        (outside & (hu > 200), 0.15, 9, 6),  # a healing rib, an arthritic joint
        (soft_tissue & (lung_distance_mm > 15), 0.7 * masks.is_below_chest, 22, 25),  # kidney, bowel, thyroid
    )
    for region, probability, radius_mm, max_suv in focus_types:
        for _ in range(rng.integers(1, 4) if rng.random() < probability else 0):
            if (centre := sample_pixel(region, rng)) is not None:
                focus = np.zeros_like(suv)
                axes = [max(1, round(radius_mm * rng.uniform(0.35, 1) / pixel_mm)) for _ in range(2)]
                cv2.ellipse(
                    focus, (int(centre[1]), int(centre[0])), axes, rng.uniform(0, 180), 0, 360, (1,), cv2.FILLED
                )
                suv += focus * ~masks.lung * sample_log_uniform(1.2, max_suv, rng)


def _simulate_lesion_uptake(lesion: Array, pixel_mm: float, rng: Random) -> Array:
    radius_mm = np.sqrt(lesion.sum() / np.pi) * pixel_mm
    is_cold = rng.random() < (0.12 if radius_mm < 15 else 0.04)
    base_suv = rng.uniform(0.8, 2.5) if is_cold else sample_log_uniform(3, 26, rng)
    uptake = base_suv * np.exp(
        rng.uniform(0.1, 0.6) * generate_smooth_noise(lesion.shape, rng.uniform(10, 25) / pixel_mm, rng)
    )
    if radius_mm > 12 and rng.random() < 0.5:
        depth_mm = compute_distance_transform(lesion > 0.3) * pixel_mm
        if rng.random() < 0.35:
            uptake[depth_mm > rng.uniform(7, 14)] *= rng.uniform(0.1, 0.5)  # a necrotic core
        else:
            uptake *= (0.25 + depth_mm / rng.uniform(5, 12)).clip(0, 1)  # lower uptake at the rim
    return uptake


def _simulate_acquisition(suv: Array, pixel_mm: float, rng: Random) -> Array:
    """Apply respiratory misregistration, the scanner's point spread function and noise."""
    shift = rng.normal(0, 5 if rng.random() < 0.15 else 2, 2) / pixel_mm
    shifted = cv2.warpAffine(suv, np.c_[np.eye(2), shift], suv.shape[::-1])
    blurred = blur_plane(shifted, rng.uniform(4, 12) / FWHM_PER_SIGMA / pixel_mm)
    noise = generate_smooth_noise(suv.shape, rng.uniform(4, 10) / pixel_mm, rng)
    return ((blurred + rng.uniform(0.03, 0.24) * np.sqrt(blurred) * noise) * rng.uniform(0.75, 1.25)).clip(0)
