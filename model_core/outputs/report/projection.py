"""Render the coronal projection, with a numbered mark for each finding."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from model_core.imaging.geometry import Array
from model_core.imaging.hounsfield import AIR_HU
from model_core.measurement.liver import LIVER_RADIUS_MM
from model_core.measurement.reference_regions import BLOOD_LENGTH_MM, BLOOD_RADIUS_MM
from model_core.outputs.rendering import compute_coronal_projection
from model_core.outputs.slice_panels import REFERENCE_COLOUR, Finding
from model_core.outputs.text_overlay import draw_label
from model_core.result import Lesion, Result
from model_core.scan import Scan

WIDTH, MAX_HEIGHT, MIN_HEIGHT = 600, 1200, 400
DISPLAY_MAX_SUV = 6.0
BODY_WIDTH_MM = 440  # a PET's field of view is much wider than the patient, so its sides may be cropped
FONT_SIZE, LABEL_PITCH, LABEL_INSET, CAPTION_HEIGHT = 22, 28, 46, 48
FOCUS_MARK_RADIUS, LESION_MARK_MARGIN = 11, 4


@dataclass(frozen=True)
class ProjectionFrame:
    """The mapping from patient coordinates to the pixels of a projection."""

    origin_mm: Array  # x and z of the pixel (0, 0)
    scale: float  # pixels per mm

    def compute_box(self, centre_mm: Array | tuple[float, ...], radii_mm: Array | tuple[float, float]) -> list[float]:
        """Return the pixel box x0, y0, x1, y1 around `centre_mm`, whose half sizes along x and z are `radii_mm`."""
        centre = (np.asarray(centre_mm)[::2] - self.origin_mm) * (1, -1)
        return [float(value) * self.scale for value in (*(centre - radii_mm), *(centre + radii_mm))]


def draw_projection(scan: Scan, result: Result, findings: list[Finding]) -> Image.Image:
    """Draw the PET's maximum intensity projection (MIP) or, without a PET, the CT's mean projection."""
    panel, frame = _draw_background(scan, findings)
    draw = ImageDraw.Draw(panel)
    if liver := result.reference.liver:
        draw.ellipse(frame.compute_box(liver.centre_mm, (LIVER_RADIUS_MM, LIVER_RADIUS_MM)), None, REFERENCE_COLOUR, 2)
    if blood := result.reference.blood_pool:
        box = frame.compute_box(blood.centre_mm, (BLOOD_RADIUS_MM, BLOOD_LENGTH_MM / 2))
        draw.rectangle(box, None, REFERENCE_COLOUR, 2)
    marks = sorted(
        ((_draw_mark(draw, frame, finding), finding) for finding in findings), key=lambda mark: mark[0][0] + mark[0][2]
    )
    # Each label goes to its nearer edge, unless that edge is full.
    capacity = (panel.height - 2 * CAPTION_HEIGHT) // LABEL_PITCH + 1
    left_count = int(np.clip(sum(box[0] + box[2] < WIDTH for box, _ in marks), len(marks) - capacity, capacity))
    _draw_edge_labels(draw, marks[:left_count], panel.height, is_left=True)
    _draw_edge_labels(draw, marks[left_count:], panel.height, is_left=False)
    caption = f"MIP, SUV 0 to {DISPLAY_MAX_SUV:g}" if scan.suv else f"{scan.study.anatomy} projection"
    draw_label(draw, (WIDTH / 2, panel.height - 8), caption, "md", font_size=FONT_SIZE)
    draw_label(draw, (10, 6), "R", "la", font_size=FONT_SIZE)
    draw_label(draw, (WIDTH - 10, 6), "L", "ra", font_size=FONT_SIZE)
    return panel


def _draw_background(scan: Scan, findings: list[Finding]) -> tuple[Image.Image, ProjectionFrame]:
    if scan.suv:
        projected, (left, right, top, bottom) = compute_coronal_projection(scan.suv, 0, mean=False)
        grey = np.interp(projected, (0, DISPLAY_MAX_SUV), (255, 0))
    else:
        projected, (left, right, top, bottom) = compute_coronal_projection(scan.ct, AIR_HU, mean=True)
        grey = np.interp(projected, np.percentile(projected, (1, 99.5)), (0, 255))
    # Fit every finding, which may lie in an arm or beyond the PET's ends.
    x_mm, _, z_mm = np.reshape([finding.key_point for finding in findings], (-1, 3)).T
    middle_x, z_range = (left + right) / 2, (z_mm.min(initial=bottom), z_mm.max(initial=top))
    finding_span_mm = 2 * np.abs(x_mm - middle_x).max(initial=0) * WIDTH / (WIDTH - 3 * LABEL_INSET)
    width_mm, height_mm = max(min(right - left, BODY_WIDTH_MM), finding_span_mm), z_range[1] - z_range[0]
    scale = float(min(WIDTH / width_mm, MAX_HEIGHT / height_mm))
    label_height = -(-len(findings) // 2) * LABEL_PITCH + 2 * CAPTION_HEIGHT
    height = max(round(height_mm * scale), label_height, MIN_HEIGHT)
    frame = ProjectionFrame(np.array([middle_x - WIDTH / scale / 2, np.mean(z_range) + height / scale / 2]), scale)
    x0, y0, x1, y1 = map(
        round, frame.compute_box((middle_x, 0, (top + bottom) / 2), ((right - left) / 2, (top - bottom) / 2))
    )
    panel = Image.new("RGB", (WIDTH, height), "white" if scan.suv else "black")
    size = max(x1 - x0, 1), max(y1 - y0, 1)
    panel.paste(Image.fromarray(grey.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC), (x0, y0))
    return panel, frame


def _draw_mark(draw: ImageDraw.ImageDraw, frame: ProjectionFrame, finding: Finding) -> list[float]:
    """Draw a rectangle around a lesion or a circle around a focus, and return its pixel box."""
    if isinstance(finding.source, Lesion):
        low, high = np.reshape(finding.source.box_mm, (2, 3))
        box = frame.compute_box((low + high) / 2, (high - low)[::2] / 2 + LESION_MARK_MARGIN / frame.scale)
        draw.rectangle(box, None, finding.colour, 2)
    else:
        box = frame.compute_box(finding.key_point, np.full(2, FOCUS_MARK_RADIUS / frame.scale))
        draw.ellipse(box, None, finding.colour, 2)
    return box


def _draw_edge_labels(
    draw: ImageDraw.ImageDraw, marks: list[tuple[list[float], Finding]], height: int, is_left: bool
) -> None:
    """Draw the labels in a column at one edge, each with a leader line to its mark."""
    marks = sorted(marks, key=lambda mark: mark[0][1] + mark[0][3])
    mark_ys = np.array([(box[1] + box[3]) / 2 for box, _ in marks])
    label_ys = distribute_positions(mark_ys, LABEL_PITCH, CAPTION_HEIGHT, height - CAPTION_HEIGHT)
    x = LABEL_INSET if is_left else WIDTH - LABEL_INSET
    for (box, finding), mark_y, y in zip(marks, mark_ys.tolist(), label_ys.tolist(), strict=True):
        draw.line((x, y, box[0 if is_left else 2], mark_y), finding.colour, 2)
        draw_label(draw, (x, y), finding.label, "rm" if is_left else "lm", font_size=FONT_SIZE)


def distribute_positions(positions: Array, pitch: float, low: float, high: float) -> Array:
    """Move the sorted `positions` so that they are at least `pitch` apart, and between `low` and `high`."""
    steps = pitch * np.arange(len(positions))
    pushed_down = np.maximum.accumulate(positions - steps)
    pushed_up = np.minimum.accumulate((positions - steps)[::-1])[::-1]
    return np.asarray(((pushed_down + pushed_up) / 2).clip(low, high - steps.max(initial=0)) + steps)
