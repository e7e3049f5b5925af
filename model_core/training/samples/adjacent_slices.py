"""Synthesize the adjacent slices of a single-slice case."""

import cv2
import numpy as np

from model_core.training.samples.sample import (
    AnatomyMasks,
    Random,
    Sample,
    blur_plane,
    compute_distance_transform,
    generate_smooth_noise,
)


def synthesize_adjacent_slices(sample: Sample, masks: AnatomyMasks, rng: Random) -> None:
    """Fill planes 0 and 2 in place with elastic deformations of the middle slice.

    The deformation is stronger inside the lungs. A lesion shrinks as the cross-section of a sphere does.
    """
    shape, lesion = masks.lung.shape, sample.lesions[:, 1].sum(axis=0)
    rows, columns = np.indices(shape, np.float32)
    in_lung = blur_plane(masks.lung.astype(np.float32), 2)
    radius_mm = np.sqrt(lesion.sum() / np.pi) * sample.pixel_mm
    for plane in (0, 2):
        lung_displacement = in_lung * rng.uniform(0.5, 2)
        row_offsets, column_offsets = (
            0.6 * generate_smooth_noise(shape, 20, rng) + lung_displacement * generate_smooth_noise(shape, 6, rng)
            for _ in range(2)
        )
        hu = cv2.remap(
            sample.hu[1],
            columns + column_offsets,
            rows + row_offsets,
            cv2.INTER_LINEAR,
            borderMode=cv2.BORDER_REPLICATE,
        )
        if lesion.any() and masks.lung.any():
            shrinkage_mm = radius_mm - np.sqrt(max(radius_mm**2 - rng.uniform(2, 5.5) ** 2, 0))
            retained_fraction = (compute_distance_transform(lesion > 0.5) - shrinkage_mm / sample.pixel_mm).clip(0, 1)
            removed_fraction = (
                blur_plane(cv2.dilate(lesion, np.ones((3, 3))), 0.7) * (1 - retained_fraction) * masks.lung
            )
            hu += removed_fraction * (np.minimum(np.median(hu[masks.lung]) + 50, hu) - hu)
            sample.lesions[:, plane] *= retained_fraction
        sample.hu[plane] = hu
