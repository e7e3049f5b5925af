"""Render axial slices with contours and captions, for the reports and the fused series."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from model_core.dicom.writing.report_text import get_unexplained_foci
from model_core.imaging.colours import Colour, get_lesion_colour
from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box
from model_core.measurement.lesions import find_key_point
from model_core.measurement.liver import LIVER_RADIUS_MM
from model_core.measurement.reference_regions import BLOOD_LENGTH_MM, BLOOD_RADIUS_MM
from model_core.outputs.rendering import CT_WINDOW_HU, build_axial_grid, draw_contours, render_fused_slice
from model_core.outputs.text_overlay import (
    LABEL_FONT_SIZE,
    MUTED_COLOUR,
    WARNING_COLOUR,
    draw_label,
    draw_orientation_labels,
)
from model_core.result import Focus, Lesion, Result
from model_core.scan import Scan

type Window = tuple[float, float]

LUNG_WINDOW_HU, SOFT_WINDOW_HU = CT_WINDOW_HU, (-160, 240)
REFERENCE_COLOUR, FOCUS_COLOUR = "#d4a900", (255, 140, 50)
SERIES_PIXELS, SERIES_WIDTH_MM, SERIES_DISPLAY_MAX_SUV = 512, 400, 10.0
SERIES_STEP_MM, MAX_SERIES_SLICES = 3, 120  # a finer or longer stack is subsampled with a constant stride
SURROUNDINGS_MARGIN_MM, MIN_AERATED_FRACTION = 6, 0.4  # of the circle around a finding, for the lung window
MAX_FOCUS_RADIUS_MM = 25


@dataclass(frozen=True)
class Finding:
    """A lesion or an unexplained focus, as the images mark it."""

    label: str  # 1, 2, ... for lesions and F1, F2, ... for foci
    source: Lesion | Focus
    key_point: Array
    radius_mm: float
    colour: Colour

    @property
    def title(self) -> str:
        return f"{'Lesion' if isinstance(self.source, Lesion) else 'Focus'} {self.label}"

    def select_window(self, scan: Scan) -> Window:
        return select_window(scan.lungs.aerated if scan.lungs else None, self.key_point, self.radius_mm)


def list_findings(scan: Scan, result: Result) -> list[Finding]:
    """Return the lesions, followed by the unexplained foci."""
    lesions = [
        Finding(
            str(lesion.id),
            lesion,
            find_key_point(scan, lesion),
            lesion.longest_diameter_mm / 2,
            get_lesion_colour(lesion.id),
        )
        for lesion in result.lesions
    ]
    return lesions + [
        Finding(label, focus, np.array(focus.suv_max_mm), _estimate_radius_mm(focus), FOCUS_COLOUR)
        for label, focus in get_unexplained_foci(result).items()
    ]


def _estimate_radius_mm(focus: Focus) -> float:
    return min(float(np.cbrt(750 * focus.volume_ml / np.pi)), MAX_FOCUS_RADIUS_MM)


def select_window(aerated: Volume | None, point: Array, radius_mm: float) -> Window:
    """Return the lung window if the mask `aerated` surrounds the finding at `point`, or else the soft-tissue window."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    points = point + (radius_mm + SURROUNDINGS_MARGIN_MM) * circle
    is_in_lung = aerated and aerated.sample_nearest(points).mean() >= MIN_AERATED_FRACTION
    return LUNG_WINDOW_HU if is_in_lung else SOFT_WINDOW_HU


def draw_slice_panel(
    scan: Scan,
    labels: Volume,
    result: Result,
    view: Grid,
    window: Window,
    display_max_suv: float | None,
    font_size: int = LABEL_FONT_SIZE,
) -> Image.Image:
    """Draw the CT on the one-slice grid `view`. The PET overlay is omitted if `display_max_suv` is None."""
    suv = scan.suv if display_max_suv else None
    rgb = render_fused_slice(
        scan.ct, suv, view, display_max_suv or 1, window if scan.study.anatomy == "CT" else CT_WINDOW_HU
    )
    draw_contours(rgb, labels, view)
    panel = Image.fromarray(rgb)
    draw = ImageDraw.Draw(panel)
    for region, is_sphere in ((result.reference.liver, True), (result.reference.blood_pool, False)):
        if region:
            distance_mm = abs((region.centre_mm - view.origins[0]) @ view.normal)
            if distance_mm < (LIVER_RADIUS_MM if is_sphere else BLOOD_LENGTH_MM / 2):
                radius_mm = np.sqrt(LIVER_RADIUS_MM**2 - distance_mm**2) if is_sphere else BLOOD_RADIUS_MM
                _draw_circle(panel, view, np.array(region.centre_mm), radius_mm, REFERENCE_COLOUR)
    centre = view.get_slice_corners()[0].mean(axis=0)
    position = ", ".join(filter(None, (format_image_reference(scan, centre), f"z {centre[2]:z.0f} mm")))
    draw_label(draw, (8, view.rows - 8), position.capitalize(), "ld", font_size=font_size)
    if suv:
        draw_label(draw, (view.columns - 8, 6), f"SUV 0 to {display_max_suv:.0f}", "ra", font_size=font_size)
    draw_orientation_labels(panel, font_size)
    return panel


def mark_focus(panel: Image.Image, view: Grid, finding: Finding) -> None:
    """Circle `finding` if it is a focus. A lesion already has its contour."""
    if isinstance(finding.source, Focus):
        _draw_circle(panel, view, finding.key_point, finding.radius_mm + SURROUNDINGS_MARGIN_MM, "white")


def _draw_circle(panel: Image.Image, view: Grid, centre: Array, radius_mm: float, colour: str) -> None:
    row, column = view.pixel_transform @ (centre - view.origins[0])
    ImageDraw.Draw(panel).circle((column, row), radius_mm / view.pixel_mm[0], outline=colour, width=2)


def draw_fused_series(scan: Scan, labels: Volume, result: Result) -> Iterator[tuple[Array, Grid]]:
    """Yield RGB slices and their grids, from head to feet: the region, all lesions, and each finding's key slice.

    A slice has the soft-tissue window if it shows no lung, or a finding that is not in aerated lung.
    """
    grid = scan.ct.grid
    region_grid = scan.region.grid.crop(find_bounding_box(scan.region.voxels)) if scan.region else grid
    points = np.concatenate(
        [region_grid.get_bounding_points(), np.reshape([lesion.box_mm for lesion in result.lesions], (-1, 3))]
    )
    span = range(len(grid.origins))[grid.get_bounding_box(points)[0]]
    stride = max(round(SERIES_STEP_MM / np.median(grid.slab_thicknesses)), -(-len(span) // MAX_SERIES_SLICES), 1)
    findings = list_findings(scan, result)[: len(result.lesions) + MAX_SERIES_SLICES]
    key_indices = [int(grid.to_indices(finding.key_point[None])[0, 0]) for finding in findings]
    findings_by_slice: dict[int, list[Finding]] = {index: [] for index in (*span[::stride], *key_indices)}
    for finding, key_index in zip(findings, key_indices, strict=True):
        masks = finding.source.slices if isinstance(finding.source, Lesion) else []
        for index in findings_by_slice.keys() & {key_index, *(mask.slice_index for mask in masks)}:
            findings_by_slice[index].append(finding)
    middle = (points.min(axis=0) + points.max(axis=0)) / 2
    width_mm = max(SERIES_WIDTH_MM, *np.ptp(points, axis=0)[:2])
    indices = findings_by_slice.keys() & range(len(grid.origins))  # a focus may lie beyond the CT
    for index in sorted(indices, key=lambda index: -grid.origins[index, 2]):
        centre = middle + (grid.slice_positions[index] - middle @ grid.normal) * grid.normal
        view = build_axial_grid(grid, centre, width_mm, SERIES_PIXELS)
        yield np.asarray(_draw_series_slice(scan, labels, result, view, findings_by_slice[index])), view


def _draw_series_slice(scan: Scan, labels: Volume, result: Result, view: Grid, findings: list[Finding]) -> Image.Image:
    z_mm = view.get_slice_corners()[0, :, 2].mean()
    has_lung = scan.lungs and scan.lungs.z_range_mm[0] <= z_mm <= scan.lungs.z_range_mm[1]
    is_lung_window = has_lung and all(finding.select_window(scan) == LUNG_WINDOW_HU for finding in findings)
    window = LUNG_WINDOW_HU if is_lung_window else SOFT_WINDOW_HU
    panel = draw_slice_panel(scan, labels, result, view, window, SERIES_DISPLAY_MAX_SUV)
    draw = ImageDraw.Draw(panel)
    state = "reviewed" if result.is_signed else "not reviewed"
    draw_label(draw, (8, 6), f"Revision {result.revision}, {state}. For research use only.", "la", MUTED_COLOUR)
    if result.warnings:
        draw_label(draw, (SERIES_PIXELS - 8, SERIES_PIXELS - 8), "See the warnings on image 1", "rd", WARNING_COLOUR)
    for line, finding in enumerate(findings, start=1):
        mark_focus(panel, view, finding)
        draw_label(draw, (8, 6 + 22 * line), finding.title, "la", finding.colour)
    return panel


def is_within_ct_slices(scan: Scan, point: Array) -> bool:
    return bool(0 <= scan.ct.grid.to_indices(point[None])[0, 0] < len(scan.ct.grid.origins))


def format_image_reference(scan: Scan, point: Array) -> str | None:
    """Return the CT slice at `point` as a PACS numbers it, such as "image 88". None if it has no number."""
    if not is_within_ct_slices(scan, point):
        return None
    index = int(scan.ct.grid.to_indices(point[None])[0, 0])
    if scan.pair is None:
        return f"slice {index}"
    number = scan.get_image_number(point)
    return None if number is None else f"{'frame' if scan.pair.ct.frames[index].number else 'image'} {number}"
