"""Render timeline.png: each study's projection and response, above a chart and a table of each lesion's course."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw

from model_core.comparison.registration import IDENTITY, RigidTransform
from model_core.comparison.timeline import TimepointLoader
from model_core.comparison.timeline_schemas import LesionObservation, Timeline, TimelineStudy, format_study_name
from model_core.imaging.colours import get_lesion_colour
from model_core.outputs.comparison_image import GAP, LINE_HEIGHT, MARGIN, MAX_ROWS, WIDTH, draw_patient_caption
from model_core.outputs.registered_projection import PROJECTION_MAX_SUV, ProjectionView, draw_registered_projection
from model_core.outputs.text_overlay import (
    BACKGROUND_COLOUR,
    MUTED_COLOUR,
    TEXT_COLOUR,
    WARNING_COLOUR,
    draw_orientation_labels,
    load_font,
)

LEFT, TOP = 110, 104  # of the first projection
MIN_COLUMN_WIDTH, PROJECTION_HEIGHT, CHART_HEIGHT = 200, 380, 200
GRID_COLOUR, POINT_RADIUS = "#2a3240", 5
CHARACTER_WIDTH = 7.5  # in pixels, at font size 16


def draw_timeline(timeline: Timeline, loaders: Sequence[TimepointLoader]) -> Image.Image:
    """Draw `timeline`, which `build_timeline` made from `loaders`."""
    studies = timeline.studies
    column_width = max((WIDTH - LEFT - MARGIN) // len(studies), MIN_COLUMN_WIDTH)
    width = max(WIDTH, LEFT + column_width * len(studies) + MARGIN)
    centres_x = [LEFT + index * column_width + (column_width - GAP) // 2 for index in range(len(studies))]
    rows = timeline.format_table_rows()[2:]
    notes = _list_notes(timeline, int((width - 2 * MARGIN) / CHARACTER_WIDTH))
    chart_top = TOP + PROJECTION_HEIGHT + 2 * LINE_HEIGHT + MARGIN
    table_top = chart_top + CHART_HEIGHT + MARGIN
    notes_top = table_top + min(len(rows), MAX_ROWS) * LINE_HEIGHT + GAP
    image = Image.new("RGB", (width, notes_top + len(notes) * LINE_HEIGHT + MARGIN), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(image)
    headline = f"PERCIST proposal: {studies[-1].percist.response or 'none'}, after {len(studies)} studies"
    draw.text((MARGIN, MARGIN), headline, TEXT_COLOUR, load_font(24))
    draw_patient_caption(draw, studies, width - MARGIN)
    for index, panel in enumerate(iter_projections(timeline, loaders, (column_width - GAP, PROJECTION_HEIGHT))):
        image.paste(panel, (LEFT + index * column_width, TOP))
        name = format_study_name(studies[index], index) + " (nadir)" * (0 < index == studies[-1].nadir_index)
        draw.text((centres_x[index], TOP - 8), name, TEXT_COLOUR, load_font(17), anchor="md")
        response = _format_response(studies[index]) if index else "Baseline"
        colour = TEXT_COLOUR if studies[index].percist.response or not index else WARNING_COLOUR
        draw.text((centres_x[index], TOP + PROJECTION_HEIGHT + 8), response, colour, load_font(20), anchor="ma")
    if any(study.sul_peak is not None for study in studies):
        draw.text((MARGIN, TOP), f"SUV 0 to {PROJECTION_MAX_SUV:g}", MUTED_COLOUR, load_font(15))
    _draw_chart(draw, timeline, centres_x, chart_top, width - MARGIN)
    for line, (lesion, (name, *cells)) in enumerate(zip(timeline.lesions, rows[:MAX_ROWS], strict=False)):
        y = table_top + line * LINE_HEIGHT
        draw.text((MARGIN, y), name, get_lesion_colour(lesion.id), load_font(17))
        for x, cell in zip(centres_x, cells, strict=True):
            draw.text((x, y), cell, TEXT_COLOUR, load_font(17), anchor="ma")
    for line, (note, colour) in enumerate(notes):
        draw.text((MARGIN, notes_top + line * LINE_HEIGHT), note, colour, load_font(16))
    return image


def _format_response(study: TimelineStudy) -> str:
    return study.percist.response or "Withheld"


def _list_notes(timeline: Timeline, line_length: int) -> list[tuple[str, str]]:
    """Return the lines below the table, with their colours: each follow-up's reason, then the other caveats."""
    notes = [(f"and {len(timeline.lesions) - MAX_ROWS} more lesions", TEXT_COLOUR)] * (len(timeline.lesions) > MAX_ROWS)
    names_by_detail: dict[str, list[str]] = {}
    for index, study in enumerate(timeline.studies[1:], start=1):
        name, percist = format_study_name(study, index), study.percist
        notes.append((f"{name}: {_format_response(study)}. {percist.reason}", MUTED_COLOUR))
        for detail in (caveat.detail for caveat in percist.caveats if caveat.detail != percist.reason):
            names_by_detail.setdefault(detail, []).append(name)
    notes += [(f"Caveat ({', '.join(names)}): {detail}", WARNING_COLOUR) for detail, names in names_by_detail.items()]
    return [(line, colour) for note, colour in notes for line in textwrap.wrap(note, line_length)]


def iter_projections(
    timeline: Timeline, loaders: Sequence[TimepointLoader], size: tuple[int, int]
) -> Iterator[Image.Image]:
    points = [np.array([lesion.observations[0].position_mm]) for lesion in timeline.lesions]
    view = None
    for index, study in enumerate(timeline.studies):
        timepoint = loaders[study.input_index]()
        view = view or ProjectionView.from_baseline(timepoint, points, size)
        to_baseline = RigidTransform.from_alignment(study.alignment).inverse if study.alignment else IDENTITY
        marks = {
            lesion.id: (str(track.id), get_lesion_colour(track.id))
            for track in timeline.lesions
            if (lesion := track.observations[index].lesion)
        }
        has_pet, new_foci = timepoint.overview.has_pet, study.percist.new_foci
        panel = draw_registered_projection(timepoint, to_baseline, view, has_pet, marks, new_foci)
        draw_orientation_labels(panel)
        yield panel


def _draw_chart(draw: ImageDraw.ImageDraw, timeline: Timeline, centres_x: list[int], top: int, right: int) -> None:
    """Plot each lesion's SULpeak, or its diameter if no study has one. A hollow point is an estimate without a mask."""
    has_sul = any(observation.sul_peak for lesion in timeline.lesions for observation in lesion.observations)

    def get_value(observation: LesionObservation) -> float | None:
        diameter_mm = observation.lesion.longest_diameter_mm if observation.lesion else None
        return observation.sul_peak if has_sul else diameter_mm

    series = [[get_value(observation) for observation in lesion.observations] for lesion in timeline.lesions]
    max_value = max((value for values in series for value in values if value), default=1.0)
    tick_step = next(step for step in (1, 2, 5, 10, 20, 50, 100, max_value) if max_value <= 5 * step)
    ticks = np.arange(np.ceil(max_value / tick_step) + 1) * tick_step
    pixels_per_unit = CHART_HEIGHT / float(ticks[-1])
    title = "SULpeak" if has_sul else "Diameter, mm"
    draw.text((MARGIN, top - LINE_HEIGHT - 8), title, MUTED_COLOUR, load_font(15))
    for tick in ticks.tolist():
        y = top + CHART_HEIGHT - tick * pixels_per_unit
        draw.line((LEFT, y, right, y), GRID_COLOUR)
        draw.text((LEFT - GAP, y), f"{tick:g}", MUTED_COLOUR, load_font(15), anchor="rm")
    for lesion, values in zip(timeline.lesions, series, strict=True):
        colour = get_lesion_colour(lesion.id)
        points = {
            (x, top + CHART_HEIGHT - value * pixels_per_unit): observation
            for x, value, observation in zip(centres_x, values, lesion.observations, strict=True)
            if value is not None
        }
        draw.line(list(points), colour, 2)
        for point, observation in points.items():
            draw.circle(point, POINT_RADIUS, colour if observation.lesion else BACKGROUND_COLOUR, colour, 2)
