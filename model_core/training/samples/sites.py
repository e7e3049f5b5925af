"""Selection of the location at which a lesion is inserted into a sample."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from model_core.imaging.geometry import Array
from model_core.imaging.lungs import make_disc_kernel
from model_core.training.samples.sample import (
    AnatomyMasks,
    Random,
    Sample,
    blur_plane,
    compute_distance_transform,
    sample_pixel,
)

BONE_HU = 250
AT_WALL_PROBABILITY = 0.25
AT_WALL_MM = 7
MIN_CONTRAST_HU = 180  # minimum mean HU increase under an inserted lesion's mask


@dataclass(frozen=True)
class InsertionSite:
    sample: Sample
    centre: Array  # row and column
    allowed_mask: Array  # (rows, columns): maximum lesion fraction of each pixel
    is_central: bool

    def crop_to_radius(self, radius_pixels: int) -> Self:
        """Return the site cropped around `centre`. Its sample's arrays are views, so writes change the original."""
        corner = (self.centre - radius_pixels).clip(0)
        rows, columns = map(slice, corner, self.centre + radius_pixels + 1, strict=True)
        hu, lesions, ignored = (
            array[..., rows, columns] for array in (self.sample.hu, self.sample.lesions, self.sample.ignored)
        )
        sample = replace(self.sample, hu=hu, lesions=lesions, ignored=ignored)
        return replace(self, sample=sample, centre=self.centre - corner, allowed_mask=self.allowed_mask[rows, columns])


def is_visible(fraction: Array, delta_hu: Array) -> bool:
    """Return whether the mean of `delta_hu`, weighted by the lesion `fraction`, reaches MIN_CONTRAST_HU.

    A label without a visible change would train the network to classify normal lung or vessels as lesion.
    """
    return bool(np.sum(delta_hu * fraction) >= MIN_CONTRAST_HU * fraction.sum())


def sample_lung_site(sample: Sample, masks: AnatomyMasks, rng: Random) -> InsertionSite | None:
    at_wall = rng.random() < AT_WALL_PROBABILITY
    centre = sample_pixel(
        masks.lung & (compute_distance_transform(masks.lung) * sample.pixel_mm < AT_WALL_MM if at_wall else True), rng
    )
    if centre is None:
        return None
    # Dilate, because the thresholded lung mask ends before the chest wall and would leave a dark seam.
    allowed_mask = cv2.dilate(masks.lung.astype(np.float32), make_disc_kernel(1))
    return InsertionSite(sample, centre, blur_plane(allowed_mask, 0.6), is_central=False)


def sample_central_site(sample: Sample, masks: AnatomyMasks, rng: Random) -> InsertionSite | None:
    """Return a site at the boundary of the lung and the mediastinum, usually near a hilum, or None."""
    thorax_distance = compute_distance_transform(masks.thorax)
    mediastinum = (thorax_distance > rng.uniform(0.1, 0.7) * thorax_distance.max()) & ~masks.lung
    centre = sample_pixel(
        masks.lung & (compute_distance_transform(~mediastinum) * sample.pixel_mm < rng.uniform(3, 14)), rng
    )
    if centre is None:
        return None
    near_lung = compute_distance_transform(~masks.lung) * sample.pixel_mm < rng.uniform(4, 20)
    allowed_mask = near_lung & masks.thorax & (cv2.blur(sample.hu[1], (5, 5)) < BONE_HU)
    return InsertionSite(sample, centre, blur_plane(allowed_mask.astype(np.float32), 1.0), is_central=True)
