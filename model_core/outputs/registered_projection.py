"""A study's coronal projection in the baseline's coordinates, with its lesions and new foci marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageDraw

from model_core.comparison.registration import RigidTransform
from model_core.comparison.schemas import NewFocus
from model_core.comparison.timepoint import Timepoint
from model_core.imaging.colours import Colour
from model_core.imaging.geometry import Array
from model_core.outputs.text_overlay import WARNING_COLOUR, draw_label

PROJECTION_MAX_SUV = 10.0
MARK_MARGIN_MM = 30
FOCUS_RING_COLOUR, FOCUS_RING_RADIUS = "#e07b00", 9


@dataclass(frozen=True)
class ProjectionView:
    """The part of the baseline's coronal plane that a panel shows."""

    centre_mm: Array  # (3,)
    pixels_per_mm: float
    size: tuple[int, int]  # width and height in pixels

    @classmethod
    def from_baseline(cls, baseline: Timepoint, marked_points: list[Array], size: tuple[int, int]) -> Self:
        """Fit the baseline, and the (n, 3) arrays of `marked_points` in its coordinates, into `size`."""
        padded_points = (points + margin for points in marked_points for margin in (-MARK_MARGIN_MM, MARK_MARGIN_MM))
        points = np.concatenate([baseline.overview.ct.grid.get_bounding_points(), *padded_points])
        low, high = points.min(axis=0), points.max(axis=0)
        return cls((low + high) / 2, float(np.min(size / (high - low)[::2])), size)

    def to_pixels(self, points: Array) -> Array:
        return np.asarray((points - self.centre_mm)[:, ::2] * (1, -1) * self.pixels_per_mm + np.divide(self.size, 2))


def draw_registered_projection(
    timepoint: Timepoint,
    to_baseline: RigidTransform,
    view: ProjectionView,
    has_pet: bool,
    lesion_marks: Mapping[int, tuple[str, Colour]],
    new_foci: Sequence[NewFocus],
) -> Image.Image:
    """Project the study along its own rows, and position the image by its middle coronal plane.

    `lesion_marks` has each lesion's label and colour, by ID.
    """
    overview, grid = timepoint.overview, timepoint.overview.ct.grid
    if has_pet:
        grey = np.interp(overview.suv.voxels.max(axis=1), (0, PROJECTION_MAX_SUV), (255, 0))
    else:
        grey = np.interp(overview.ct.voxels.mean(axis=1), (-900, 0), (0, 255))
    # The pixels of the projection's origin, its next column and its next slice.
    basis_indices = np.array([[0, grid.rows / 2, 0], [0, grid.rows / 2, 1], [1, grid.rows / 2, 0]])
    origin, column_pixel, slice_pixel = view.to_pixels(to_baseline(RigidTransform(grid.affine)(basis_indices)))
    matrix = np.c_[column_pixel - origin, slice_pixel - origin, origin]
    warped = cv2.warpAffine(grey.astype(np.uint8), matrix, view.size, borderValue=(255 * has_pet,))
    panel = Image.fromarray(warped).convert("RGB")
    draw = ImageDraw.Draw(panel)

    def project_points(points: Array) -> Array:
        return np.asarray(grid.to_indices(points)[:, [2, 0]] @ matrix[:, :2].T + origin)

    for lesion in timepoint.result.lesions:
        pixels, (label, colour) = project_points(timepoint.get_lesion_points(lesion)), lesion_marks[lesion.id]
        box = np.r_[pixels.min(axis=0) - 4, pixels.max(axis=0) + 4].tolist()
        draw.rectangle(box, outline=colour, width=2)
        draw_label(draw, (box[2] + 6, box[1]), label, "la", colour)
    for focus in new_foci:
        x, y = project_points(np.array([focus.suv_max_mm]))[0].tolist()
        draw.circle((x, y), FOCUS_RING_RADIUS, outline=FOCUS_RING_COLOUR, width=2)
        label = f"F{focus.number}" if focus.number else "F"
        draw_label(draw, (x + FOCUS_RING_RADIUS + 6, y), label, "lm", WARNING_COLOUR)
    return panel
