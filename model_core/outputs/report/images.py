"""Render the images that a study's PDF and summary image share."""

import numpy as np
from PIL import Image, ImageDraw

from model_core.dicom.writing.report_text import format_omitted_images
from model_core.imaging.geometry import Array, Volume
from model_core.outputs.rendering import build_axial_grid
from model_core.outputs.report.content import KeyImage, ReportImages
from model_core.outputs.report.projection import draw_projection
from model_core.outputs.slice_panels import (
    LUNG_WINDOW_HU,
    SOFT_WINDOW_HU,
    Finding,
    Window,
    draw_slice_panel,
    is_within_ct_slices,
    list_findings,
    mark_focus,
)
from model_core.outputs.text_overlay import draw_label
from model_core.result import Lesion, Result
from model_core.scan import Scan

PIXELS, FONT_SIZE, TILE_GAP = 384, 19, 8
MIN_WIDTH_MM, LABEL_DISTANCE_MM = 200, 10
MIN_DISPLAY_MAX_SUV = 8  # with a lower limit, the blood pool would hide the mediastinum
MAX_DEPICTED_FINDINGS = 80
MAX_LESIONS_WITH_TWO_IMAGES = 4
WINDOW_NAMES: dict[Window, str] = {LUNG_WINDOW_HU: "lung window", SOFT_WINDOW_HU: "soft-tissue window"}


def draw_report_images(scan: Scan, labels: Volume, result: Result) -> ReportImages:
    """Draw the projection, a key slice of each finding, and a slice through each reference region."""

    def draw_key_image(
        title: str, centre: Array, width_mm: float, window: Window, max_suv: float | None, finding: Finding | None
    ) -> KeyImage:
        view = build_axial_grid(scan.ct.grid, centre, width_mm, PIXELS)
        panel = draw_slice_panel(scan, labels, result, view, window, max_suv, FONT_SIZE)
        if finding:
            mark_focus(panel, view, finding)
            top = PIXELS * (0.5 - (finding.radius_mm + LABEL_DISTANCE_MM) / width_mm)
            draw_label(ImageDraw.Draw(panel), (PIXELS / 2, top), finding.label, "mb", font_size=FONT_SIZE)
        modality = f"{'PET/' * bool(max_suv)}{scan.study.anatomy}"
        return KeyImage(panel, title, f"{modality}, {WINDOW_NAMES[window]}" if scan.study.anatomy == "CT" else modality)

    all_findings = list_findings(scan, result)
    findings = all_findings[:MAX_DEPICTED_FINDINGS]
    key_images = [
        draw_key_image(finding.title, finding.key_point, max(MIN_WIDTH_MM, 4 * finding.radius_mm), *display, finding)
        for finding in findings
        if is_within_ct_slices(scan, finding.key_point)
        for display in _list_displays(scan, finding, len(result.lesions))
    ]
    regions = {"Liver": (result.reference.liver, 280), "Blood pool": (result.reference.blood_pool, 130)}
    reference_images = [
        draw_key_image(name, np.array(region.centre_mm), width_mm, SOFT_WINDOW_HU, None, None)
        for name, (region, width_mm) in regions.items()
        if region
    ]
    notes = format_omitted_images(MAX_DEPICTED_FINDINGS, len(all_findings))
    return ReportImages(draw_projection(scan, result, findings), key_images, reference_images, notes)


def _list_displays(scan: Scan, finding: Finding, lesion_count: int) -> list[tuple[Window, float | None]]:
    """Return the window and the PET scale, if any, of each image of `finding`. A few lesions get two images each."""
    max_suv = max(round(finding.source.suv_max or 0), MIN_DISPLAY_MAX_SUV) if scan.suv else None
    window = finding.select_window(scan)
    if not isinstance(finding.source, Lesion) or lesion_count > MAX_LESIONS_WITH_TWO_IMAGES:
        return [(window, max_suv)]
    is_in_lung = finding.source.site == "lung" or window == LUNG_WINDOW_HU
    anatomical_window = LUNG_WINDOW_HU if is_in_lung else SOFT_WINDOW_HU
    return list(dict.fromkeys([(anatomical_window, None), (window if max_suv else SOFT_WINDOW_HU, max_suv)]))


def tile_images(images: list[Image.Image], column_count: int) -> Image.Image:
    """Arrange equally sized `images` in rows, on white."""
    width, height = (size + TILE_GAP for size in images[0].size)
    size = min(len(images), column_count) * width - TILE_GAP, -(-len(images) // column_count) * height - TILE_GAP
    tiled = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        tiled.paste(image, (index % column_count * width, index // column_count * height))
    return tiled
