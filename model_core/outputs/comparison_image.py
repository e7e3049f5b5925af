"""Render comparison.png: both studies side by side, registered and on the same scale, above a table of changes."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from model_core.comparison.overview import VOXEL_MM
from model_core.comparison.registration import IDENTITY, RigidTransform
from model_core.comparison.schemas import TABLE_HEADINGS, Comparison, LesionCompared, ResultCompared
from model_core.comparison.timepoint import Timepoint
from model_core.imaging.colours import Colour, get_lesion_colour
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.resampling import resample
from model_core.outputs.registered_projection import (
    PROJECTION_MAX_SUV,
    ProjectionView,
    draw_registered_projection,
)
from model_core.outputs.rendering import CT_WINDOW_HU, build_axial_grid, render_fused_slice
from model_core.outputs.text_overlay import (
    BACKGROUND_COLOUR,
    MUTED_COLOUR,
    TEXT_COLOUR,
    WARNING_COLOUR,
    draw_label,
    draw_orientation_labels,
    load_font,
    shorten_text,
)

WIDTH, MARGIN, GAP, LINE_HEIGHT, TOP = 1280, 20, 10, 26, 90
SLICE_PIXELS, SLICE_ROWS = 250, 2
BODY_HEIGHT = SLICE_ROWS * (SLICE_PIXELS + GAP) - GAP
PROJECTION_WIDTH = (WIDTH - 2 * MARGIN - 2 * SLICE_PIXELS - 3 * GAP) // 2
SLICE_WIDTH_MM = 200
MAX_ROWS = 40


@dataclass(frozen=True)
class ComparisonSide:
    """One study of a comparison, with its transform to the baseline's coordinates."""

    title: str
    timepoint: Timepoint
    to_baseline: RigidTransform
    colours: dict[int, Colour]  # by lesion ID; matched lesions have the same colour

    def transform_volume(self, volume: Volume) -> Volume:
        return Volume(volume.voxels, self.to_baseline.transform_grid(volume.grid))


def draw_comparison(baseline: Timepoint, follow_up: Timepoint, comparison: Comparison) -> Image.Image:
    sides = build_sides(baseline, follow_up, comparison)
    has_pet = baseline.overview.has_pet and follow_up.overview.has_pet
    rows, caveats = comparison.format_table_rows(), comparison.percist.caveats
    notes = [line for caveat in caveats for line in textwrap.wrap(f"Caveat: {caveat.detail}", 150)]
    table = [TABLE_HEADINGS, *rows[:MAX_ROWS]] if rows else []
    table += [(f"and {len(rows) - MAX_ROWS} more",)] if len(rows) > MAX_ROWS else []
    table_top = TOP + BODY_HEIGHT + MARGIN
    image = Image.new("RGB", (WIDTH, table_top + (len(table) + len(notes)) * LINE_HEIGHT + MARGIN), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(image)
    draw.text(
        (MARGIN, MARGIN), f"PERCIST proposal: {comparison.percist.response or 'none'}", TEXT_COLOUR, load_font(24)
    )
    draw.text(
        (MARGIN, MARGIN + 36),
        shorten_text(comparison.percist.reason, WIDTH - 2 * MARGIN, 16),
        MUTED_COLOUR,
        load_font(16),
    )
    draw_patient_caption(draw, [comparison.baseline, comparison.follow_up], WIDTH - MARGIN)
    projections = draw_projections(sides, comparison, (PROJECTION_WIDTH, BODY_HEIGHT))
    for column, (side, projection) in enumerate(zip(sides, projections, strict=True)):
        image.paste(projection, (MARGIN + column * (PROJECTION_WIDTH + GAP), TOP))
        for row, (centre, display_max_suv) in enumerate(_list_key_positions(comparison)[:SLICE_ROWS]):
            corner = (
                MARGIN + 2 * (PROJECTION_WIDTH + GAP) + column * (SLICE_PIXELS + GAP),
                TOP + row * (SLICE_PIXELS + GAP),
            )
            image.paste(
                draw_side_slice(
                    side,
                    build_slice_grid(centre),
                    display_max_suv if has_pet else None,
                ),
                corner,
            )
    for line, cells in enumerate(table):
        for column, cell in enumerate(cells):
            draw.text(
                (MARGIN + column * 250, table_top + line * LINE_HEIGHT),
                cell,
                TEXT_COLOUR if line else MUTED_COLOUR,
                load_font(17),
            )
    for line, note in enumerate(notes, start=len(table)):
        draw.text((MARGIN, table_top + line * LINE_HEIGHT), note, WARNING_COLOUR, load_font(16))
    return image


def draw_projections(
    sides: tuple[ComparisonSide, ComparisonSide], comparison: Comparison, size: tuple[int, int]
) -> list[Image.Image]:
    has_pet = all(side.timepoint.overview.has_pet for side in sides)
    points = [
        side.to_baseline(side.timepoint.get_lesion_points(lesion))
        for side in sides
        for lesion in side.timepoint.result.lesions
    ]
    points += [sides[1].to_baseline(np.array([focus.suv_max_mm])) for focus in comparison.percist.new_foci]
    view = ProjectionView.from_baseline(sides[0].timepoint, points, size)
    scale_caption = f"PET maximum, SUV 0 to {PROJECTION_MAX_SUV:g}" if has_pet else "Projection"
    panels = []
    for side, new_foci in zip(sides, ([], comparison.percist.new_foci), strict=True):
        marks = {number: (str(number), colour) for number, colour in side.colours.items()}
        panel = draw_registered_projection(side.timepoint, side.to_baseline, view, has_pet, marks, new_foci)
        panels.append(_add_captions(panel, side.title, scale_caption))
    return panels


def draw_patient_caption(draw: ImageDraw.ImageDraw, studies: Sequence[ResultCompared], right: int) -> None:
    patient_ids = dict.fromkeys(study.patient_id or "unstated" for study in studies)
    caption = f"Patient ID {shorten_text(' and '.join(patient_ids), WIDTH / 3, 15)}. For research use only."
    draw.text((right, MARGIN + 8), caption, MUTED_COLOUR, load_font(15), anchor="ra")


def build_sides(
    baseline: Timepoint, follow_up: Timepoint, comparison: Comparison
) -> tuple[ComparisonSide, ComparisonSide]:
    baseline_colours = {lesion.id: get_lesion_colour(lesion.id) for lesion in baseline.result.lesions}
    follow_up_colours = {pair.follow_up.id: baseline_colours[pair.baseline.id] for pair in comparison.pairs}
    follow_up_colours |= {
        lesion.id: get_lesion_colour(number)
        for number, lesion in enumerate(comparison.new, start=len(baseline_colours) + 1)
    }
    to_baseline = RigidTransform(np.array(comparison.alignment.follow_up_to_baseline))
    return (
        ComparisonSide(f"Baseline {comparison.baseline.study_date or ''}", baseline, IDENTITY, baseline_colours),
        ComparisonSide(f"Follow-up {comparison.follow_up.study_date or ''}", follow_up, to_baseline, follow_up_colours),
    )


def build_slice_grid(centre_mm: Array) -> Grid:
    """Return an axial view through `centre_mm`, which may lie outside the baseline."""
    affine = np.eye(4)
    affine[:3] = np.c_[np.eye(3)[::-1] * VOXEL_MM, centre_mm]
    return build_axial_grid(Grid.from_affine(affine, (1, 1, 1)), centre_mm, SLICE_WIDTH_MM, SLICE_PIXELS)


def _list_key_positions(comparison: Comparison) -> list[tuple[Array, float]]:
    """Return each lesion's position in baseline coordinates and the upper limit of its SUV display scale.

    The order is: the most avid baseline lesion, the new lesions and foci, then the remaining baseline lesions.
    """

    def build_sort_key(position: tuple[float, ...], *lesions: LesionCompared) -> tuple[float, float, tuple[float, ...]]:
        return (
            max(lesion.suv_max or 0 for lesion in lesions),
            max(lesion.volume_ml or 0 for lesion in lesions),
            position,
        )

    existing = [build_sort_key(pair.baseline.centroid_mm, pair.baseline, pair.follow_up) for pair in comparison.pairs]
    existing = sorted(
        existing + [build_sort_key(lesion.centroid_mm, lesion) for lesion in comparison.gone], reverse=True
    )
    new = sorted((build_sort_key(lesion.site_mm, lesion) for lesion in comparison.new), reverse=True)
    to_baseline = RigidTransform(np.array(comparison.alignment.follow_up_to_baseline))
    new += [
        (focus.suv_max, 0.0, tuple(to_baseline(np.array(focus.suv_max_mm)))) for focus in comparison.percist.new_foci
    ]
    return [
        (np.array(position), max(suv_max, PROJECTION_MAX_SUV / 2))
        for suv_max, _, position in existing[:1] + new + existing[1:]
    ]


def draw_side_slice(
    side: ComparisonSide, view: Grid, display_max_suv: float | None, window: tuple[float, float] = CT_WINDOW_HU
) -> Image.Image:
    overview = side.timepoint.overview
    rgb = render_fused_slice(
        side.transform_volume(overview.ct),
        side.transform_volume(overview.suv) if display_max_suv else None,
        view,
        display_max_suv or 0,
        window,
    )
    labels = side.transform_volume(overview.labels)
    for number in np.unique(labels.voxels[labels.grid.get_bounding_box(view.get_bounding_points())]).tolist():
        if number in side.colours:
            # Interpolate the mask, because a nearest-neighbour contour of 3 mm voxels would be jagged.
            mask = Volume((labels.voxels == number).view(np.uint8), labels.grid)
            inside = resample(mask, view).voxels[0] >= 0.5
            rgb[inside & ~ndimage.binary_erosion(inside, iterations=2, border_value=1)] = side.colours[number]
    return _add_captions(Image.fromarray(rgb), side.title, f"SUV 0 to {display_max_suv:.0f}" if display_max_suv else "")


def _add_captions(panel: Image.Image, title: str, scale_caption: str) -> Image.Image:
    draw = ImageDraw.Draw(panel)
    draw_label(draw, (8, 6), title.strip(), "la")
    if scale_caption:
        draw_label(draw, (8, panel.height - 8), scale_caption, "ld")
    draw_orientation_labels(panel)
    return panel
