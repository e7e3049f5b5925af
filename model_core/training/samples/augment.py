"""Geometric and intensity augmentation of a sample."""

from dataclasses import replace

import cv2
import numpy as np

from model_core.imaging.geometry import Array
from model_core.imaging.hounsfield import AIR_HU
from model_core.training.samples.sample import (
    Random,
    Sample,
    blur_plane,
    generate_smooth_noise,
    sample_log_uniform,
    sample_pixel,
)


def crop_randomly(sample: Sample, centre: Array, size: tuple[int, int], rng: Random) -> Sample:
    """Return a crop of `size` around `centre` (row, column), with a random affine and elastic transform."""
    matrix: Array = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 11), 1 / sample_log_uniform(0.72, 1.3, rng))[:, :2]
    # Flip less than half of the time, because laterality helps to distinguish the aorta from a mass.
    matrix[:, 0] *= sample_log_uniform(0.88, 1.14, rng) * (-1 if rng.random() < 0.3 else 1)
    y, x = np.ogrid[-size[0] // 2 : size[0] // 2, -size[1] // 2 : size[1] // 2]
    elastic_amplitude, noise_scale = (rng.uniform(0, 3), 28) if rng.random() < 0.5 else (rng.uniform(0, 4.5), 64)
    source_x, source_y = (
        (
            x_coefficient * x
            + y_coefficient * y
            + offset
            + elastic_amplitude * generate_smooth_noise(size, noise_scale, rng)
        ).astype(np.float32)
        for (x_coefficient, y_coefficient), offset in zip(matrix, centre[::-1], strict=True)
    )

    def warp_plane(plane: Array, fill: float = 0) -> Array:
        return cv2.remap(plane, source_x, source_y, cv2.INTER_LINEAR, borderValue=(fill,))

    return replace(
        sample,
        hu=np.stack([warp_plane(plane, AIR_HU) for plane in sample.hu]),
        lesions=np.array([[warp_plane(plane) for plane in planes] for planes in sample.lesions]),
        ignored=warp_plane(sample.ignored),
        suv=None if sample.suv is None else warp_plane(sample.suv),
    )


def crop_field_of_view(sample: Sample, rng: Random) -> Sample:
    """Simulate a small field of view around a lesion by replacing everything outside it with air."""
    centre = sample_pixel(sample.lesions[:, 1].sum(axis=0) > 0.5, rng)
    centre = np.array(sample.ignored.shape) / 2 if centre is None else centre
    low, high = (centre - rng.uniform(14, 55, 2)).clip(0).astype(int), (centre + rng.uniform(14, 55, 2)).astype(int)
    fov_mask = np.zeros(sample.ignored.shape, np.float32)
    fov_mask[low[0] : high[0], low[1] : high[1]] = 1
    suv = None if sample.suv is None else sample.suv * fov_mask
    return replace(sample, hu=AIR_HU + (sample.hu - AIR_HU) * fov_mask, lesions=sample.lesions * fov_mask, suv=suv)


def augment_ct_intensity(hu: Array, rng: Random) -> Array:
    """Randomly vary the reconstruction kernel, contrast agent, inspiration level, noise and HU calibration."""
    if rng.random() < 0.5:
        sigma = rng.uniform(0.4, 1.0)
        hu = np.stack([blur_plane(plane, sigma) for plane in hu])
    if rng.random() < 0.3:
        # Simulate an unenhanced scan, in which blood has the density of muscle.
        hu = hu - rng.uniform(0.5, 1) * 0.95 * (200 - np.abs(hu - 250)).clip(0)
    if rng.random() < 0.4:
        # Simulate expiration: lung density increases, most of all posteriorly.
        row_increase: Array = np.linspace(rng.uniform(0, 100), rng.uniform(50, 280), hu.shape[1], dtype=np.float32)
        density_increase = row_increase[:, None] * (1 + 0.25 * generate_smooth_noise(hu.shape[1:], 14, rng))
        hu = hu + density_increase * np.minimum((hu + 1000) / 100, hu / -700).clip(0, 1)
    if rng.random() < 0.4:
        hu = hu + rng.uniform(3, 30) * rng.standard_normal(hu.shape, dtype=np.float32)
    hu = (hu + 1000) * rng.normal(1, 0.02) - 1000 + rng.normal(0, 10)
    return _drop_adjacent_slices(hu.astype(np.float32), rng)


def augment_mr_intensity(hu: Array, rng: Random) -> Array:
    """Randomly vary the gain, the bias field and the noise."""
    gain = np.exp(rng.normal(0, 0.12) + 0.1 * generate_smooth_noise(hu.shape[1:], 60, rng))
    noise = rng.uniform(0, 30) * rng.standard_normal(hu.shape, dtype=np.float32)
    return _drop_adjacent_slices(((hu + 1000) * gain - 1000 + noise).astype(np.float32), rng)


def _drop_adjacent_slices(hu: Array, rng: Random) -> Array:
    # Short volumes repeat the middle slice and are mostly lesion-free. Repeat it at random in all samples, so that the
    # network cannot use the repetition as a shortcut.
    if rng.random() < 0.06:
        hu[[0, 2]] = hu[1]
    return hu
