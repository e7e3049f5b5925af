"""Synthetic distractors: non-tumour opacities in the lung.

Each shape generator returns a signed distance map in pixels: positive inside the shape and negative outside.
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
from model_core.training.samples.synthetic_lesions import fill_with_tissue


def add_distractor(sample: Sample, masks: AnatomyMasks, rng: Random) -> None:
    """Insert an unlabelled effusion, pleural rind, atelectatic band or wedge, bone spur or fat pad into one lung."""
    _, components = cv2.connectedComponents(masks.lung.astype(np.uint8))
    lung = components == components[tuple(_sample_required_pixel(masks.lung, rng))]
    distractor_types = (  # shape generator, probability, HU range
        (_generate_effusion, 0.2, (0, 25)),
        (_generate_pleural_rind, 0.14, (0, 55)),
        (_generate_band, 0.26, (-300, 55)),
        (_generate_wedge, 0.1, (0, 55)),
        (_generate_wall_bulge, 0.15, (250, 600)),
        (_generate_wall_bulge, 0.15, (-130, -70)),
    )
    generate_shape, _, hu_range = distractor_types[
        rng.choice(len(distractor_types), p=[probability for _, probability, _ in distractor_types])
    ]
    signed_distance = generate_shape(lung, masks, rng) + 0.4 * generate_smooth_noise(lung.shape, 14, rng)
    occupancy = (
        (signed_distance + sample.heights * rng.normal(0, 0.17)).astype(np.float32) / rng.uniform(1, 2.5) + 0.5
    ).clip(0, 1)
    if generate_shape is _generate_wedge and rng.random() < 0.6:
        bronchi = (generate_smooth_noise(lung.shape, rng.uniform(2, 4), rng) - rng.uniform(0.6, 1.4)).clip(0, 1)
        occupancy *= 1 - rng.uniform(0.5, 1) * bronchi
    hu = rng.uniform(*hu_range)
    allowed_mask = blur_plane(cv2.dilate(lung.astype(np.float32), np.ones((3, 3))), 0.6) * (
        1 - sample.lesions.max(axis=(0, 1))
    )
    fill_with_tissue(sample, (occupancy * allowed_mask * (sample.hu < hu)).astype(np.float32), hu, rng)


def _generate_effusion(lung: Array, _: AnatomyMasks, rng: Random) -> Array:
    """Generate a posterior fluid level with a meniscus at the chest wall."""
    rows, _columns = np.mgrid[: lung.shape[0], : lung.shape[1]]
    meniscus = rng.uniform(4, 16) * np.exp(-compute_distance_transform(lung) / rng.uniform(3, 10))
    return rows - rows[lung].max() + sample_log_uniform(5, 40, rng) + meniscus


def _generate_pleural_rind(lung: Array, _: AnatomyMasks, rng: Random) -> Array:
    wall_distance = compute_distance_transform(lung)
    distance = np.hypot(*_compute_line_coordinates(lung, _sample_required_pixel(lung & (wall_distance < 3), rng), 0))
    return rng.uniform(2, 6) * (1 - (distance / rng.uniform(25, 70)) ** 2) - wall_distance


def _generate_wall_bulge(lung: Array, _: AnatomyMasks, rng: Random) -> Array:
    """Generate a shallow bulge on the chest wall or mediastinum, for a bone spur or fat pad."""
    wall_distance, radius = compute_distance_transform(lung), sample_log_uniform(4, 16, rng)
    distance = np.hypot(*_compute_line_coordinates(lung, _sample_required_pixel(lung & (wall_distance < 2), rng), 0))
    return rng.uniform(0.4, 0.9) * (radius - distance) + 1 - 0.5 * wall_distance


def _generate_band(lung: Array, _: AnatomyMasks, rng: Random) -> Array:
    along, across = _compute_line_coordinates(lung, _sample_required_pixel(lung, rng), rng.uniform(0, 2 * np.pi))
    half_width = rng.uniform(0.6, 2.5) * (1 - (along / rng.uniform(14, 50)) ** 2)
    return half_width - np.abs(across + along**2 * rng.normal(0, 0.006) + generate_smooth_noise(lung.shape, 14, rng))


def _generate_wedge(lung: Array, masks: AnatomyMasks, rng: Random) -> Array:
    """Generate a wedge that widens outwards from near the hilum."""
    thorax_distance = compute_distance_transform(masks.thorax)
    apex = _sample_required_pixel(lung & (thorax_distance >= 0.5 * thorax_distance[lung].max()), rng)
    along, across = _compute_line_coordinates(
        lung, apex, np.arctan2(*(np.argwhere(lung).mean(axis=0) - apex)) + rng.normal(0, 0.8)
    )
    return (
        along * rng.uniform(0.15, 0.7)
        - np.abs(across)
        + rng.uniform(0, 1.6) * generate_smooth_noise(lung.shape, 14, rng)
    )


def _compute_line_coordinates(plane: Array, origin: Array, angle: float) -> tuple[Array, Array]:
    """Return each pixel's signed distances along and across the line through `origin` at `angle` radians."""
    row_offsets, column_offsets = np.indices(plane.shape) - origin[:, None, None]
    sine, cosine = np.sin(angle), np.cos(angle)
    return row_offsets * sine + column_offsets * cosine, row_offsets * cosine - column_offsets * sine


def _sample_required_pixel(mask: Array, rng: Random) -> Array:
    pixel = sample_pixel(mask, rng)
    assert pixel is not None
    return pixel
