"""The training sample (a slice with its context planes), its anatomy masks, and shared image operations."""

from dataclasses import dataclass

import cv2
import numpy as np

from model_core.imaging.geometry import Array
from model_core.imaging.lungs import AERATED_HU, fill_convex_hull, find_contours, make_disc_kernel, segment_trunk

Random = np.random.Generator
AMBIENT_AIR_HU = -955


@dataclass
class Sample:
    hu: Array  # (planes, rows, columns): the near planes (below, middle, above), then any far planes
    heights_mm: Array  # (planes,): offset of each plane from the middle slice
    lesions: Array  # (classes, 3, rows, columns): lesion fraction of each pixel in the near planes
    ignored: Array  # (rows, columns): ignored fraction of each pixel
    suv: Array | None  # (rows, columns)
    pixel_mm: float

    @property
    def heights(self) -> Array:
        """`heights_mm` with shape (planes, 1, 1), for broadcasting."""
        return self.heights_mm[:, None, None]


@dataclass(frozen=True)
class AnatomyMasks:
    """Approximate masks from HU thresholds, used only to choose plausible locations for augmentation."""

    body: Array
    lung: Array  # including vessels
    thorax: Array  # convex hull of the lungs, including the mediastinum

    @classmethod
    def from_slice(cls, hu: Array, pixel_mm: float) -> AnatomyMasks:
        smoothed = cv2.blur(hu, (3, 3))
        body = segment_trunk(smoothed, pixel_mm)
        air = (body & (smoothed < AERATED_HU)).astype(np.uint8)
        # An air region entirely in the anterior half of the body is bowel or trachea.
        middle_row = np.flatnonzero(body.any(axis=1)).mean() if body.any() else 0
        lung_contours = [
            contour
            for contour in find_contours(air)
            if cv2.contourArea(contour) * pixel_mm**2 > 1000 and contour[:, 0, 1].max() > middle_row
        ]
        lung: Array = np.zeros_like(air)
        for contour in lung_contours:
            component = cv2.drawContours(np.zeros_like(air), [contour], -1, (1,), cv2.FILLED)
            # Exclude ambient air, such as the gap between the back and the couch.
            lung |= component * (np.median(hu[::2, ::2][component[::2, ::2] > 0]) > AMBIENT_AIR_HU)
        lung = cv2.morphologyEx(lung, cv2.MORPH_CLOSE, make_disc_kernel(4 / pixel_mm))
        return cls(body, lung > 0, fill_convex_hull(lung) > 0)

    @property
    def is_below_chest(self) -> bool:
        return bool(np.count_nonzero(self.lung) < 0.15 * np.count_nonzero(self.body))


def compute_distance_transform(mask: Array) -> Array:
    """Return each pixel's distance, in pixels, to the nearest pixel outside `mask`."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 3).clip(0, max(mask.shape))


def sample_pixel(mask: Array, rng: Random) -> Array | None:
    """Return the (row, column) of a random nonzero pixel of `mask`, or None if there is none."""
    candidates = np.flatnonzero(mask)
    return np.array(divmod(rng.choice(candidates), mask.shape[1])) if len(candidates) else None


def generate_smooth_noise(shape: tuple[int, ...], scale_pixels: float, rng: Random) -> Array:
    """Return noise with a standard deviation of about 1 and a correlation length of `scale_pixels`."""
    coarse = rng.standard_normal([int(size / scale_pixels) + 2 for size in shape], dtype=np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def sample_log_uniform(low: float, high: float, rng: Random) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur_plane(plane: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def generate_tissue_noise(hu: Array, shape: tuple[int, ...], rng: Random) -> Array:
    """Return noise matched to the soft tissue in `hu`, so that smoothness does not identify an inserted lesion."""
    residuals = np.abs(hu[1] - cv2.blur(hu[1], (3, 3)))[np.abs(hu[1]) < 100]
    noise_std = min(1.3 * np.median(residuals), 30) if len(residuals) > 50 else rng.uniform(4, 16)
    return noise_std * rng.standard_normal(shape, dtype=np.float32)
