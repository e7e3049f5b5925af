"""Build the report of a comparison of two studies."""

from dataclasses import dataclass

import numpy as np

from model_core.comparison.registration import RigidTransform
from model_core.comparison.schemas import TABLE_MEASUREMENTS, Comparison, LesionMeasurements
from model_core.comparison.timepoint import Timepoint
from model_core.dicom.writing import report_text as text
from model_core.imaging.geometry import Array, Volume
from model_core.imaging.lungs import AERATED_HU
from model_core.outputs.comparison_image import build_sides, build_slice_grid, draw_projections, draw_side_slice
from model_core.outputs.report.content import UNKNOWN_CELL, Column, KeyImage, Report, ReportImages, Section, Table
from model_core.outputs.report.findings import MEASUREMENTS
from model_core.outputs.report.images import MIN_DISPLAY_MAX_SUV, WINDOW_NAMES, tile_images
from model_core.outputs.report.response import (
    ComparedStudy,
    build_response_report,
    format_focus_label,
    format_percent_change,
)
from model_core.outputs.slice_panels import select_window
from model_core.result import Lesion

PROJECTION_SIZE = 300, 600
MAX_DEPICTED_FINDINGS = 20
FOCUS_RADIUS_MM = 8


@dataclass(frozen=True)
class LesionChange:
    """A lesion of one study or of both."""

    before: Lesion | None
    after: Lesion | None
    status: str  # empty for a lesion of both studies
    position_mm: Array  # in the baseline's coordinates
    change_percent: LesionMeasurements | None = None  # None for a lesion of one study

    @property
    def lesions(self) -> list[Lesion]:
        return [lesion for lesion in (self.before, self.after) if lesion]

    def format_label(self, separator: str) -> str:
        return separator.join(dict.fromkeys(str(lesion.id) for lesion in self.lesions))

    def format_values(self, field_name: str, separator: str) -> str | None:
        """Return the values of `field_name` in the studies that have the lesion, or None if all are unknown."""
        format_value = MEASUREMENTS[field_name][2] if field_name in MEASUREMENTS else str
        values = [getattr(lesion, field_name) for lesion in self.lesions]
        if all(value is None for value in values):
            return None
        return separator.join(UNKNOWN_CELL if value is None else format_value(value) for value in values)

    def format_change(self, field_name: str) -> str:
        percent = getattr(self.change_percent, field_name) if self.change_percent else None
        return "" if percent is None else f" ({format_percent_change(percent)})"


def build_comparison_report(
    baseline: Timepoint, follow_up: Timepoint, comparison: Comparison
) -> tuple[Report, ReportImages]:
    studies = ComparedStudy.from_timepoint("Baseline", baseline), ComparedStudy.from_timepoint("Follow-up", follow_up)
    changes = _list_changes(baseline, follow_up, comparison)
    lesions = Section("Lesions", [_format_sentence(change) for change in changes], _build_table(changes))
    report = build_response_report("Response report", studies, comparison.percist, [lesions], comparison.created_at)
    return report, _draw_report_images(baseline, follow_up, comparison, changes)


def _list_changes(baseline: Timepoint, follow_up: Timepoint, comparison: Comparison) -> list[LesionChange]:
    before, after = ({lesion.id: lesion for lesion in study.result.lesions} for study in (baseline, follow_up))
    return [
        *(
            LesionChange(
                before[pair.baseline.id],
                after[pair.follow_up.id],
                "",
                np.array(pair.baseline.centroid_mm),
                pair.change_percent,
            )
            for pair in comparison.pairs
        ),
        *(
            LesionChange(None, after[lesion.id], lesion.format_status("new", "baseline"), np.array(lesion.site_mm))
            for lesion in comparison.new
        ),
        *(
            LesionChange(
                before[lesion.id], None, lesion.format_status("gone", "follow-up"), np.array(lesion.centroid_mm)
            )
            for lesion in comparison.gone
        ),
    ]


def _build_table(changes: list[LesionChange]) -> Table | None:
    def build_column(field_name: str) -> Column:
        name, unit, _ = MEASUREMENTS[field_name]
        cells = [change.format_values(field_name, " → ") for change in changes]
        cells = [cell and cell + change.format_change(field_name) for cell, change in zip(cells, changes, strict=True)]
        return Column(f"{name}\n{unit}".strip(), cells, is_numeric=True)

    return Table.from_columns(
        Column("Lesion", [change.format_label(" → ") for change in changes]),
        Column("Location", [text.format_lesion_location(change.lesions[-1]) for change in changes]),
        Column("Status", [change.status for change in changes]),
        Column("Image", [change.format_values("image_number", " → ") for change in changes], is_numeric=True),
        *map(build_column, TABLE_MEASUREMENTS),
    )


def _format_sentence(change: LesionChange) -> str:
    lesion = change.lesions[-1]
    origin = f"lesion {change.before.id} of the baseline" if change.before and change.before.id != lesion.id else None
    image_reference = text.format_image_number(lesion.image_number)
    facts = filter(None, (text.format_lesion_location(lesion), image_reference, origin, change.status))
    values = [
        f"{MEASUREMENTS[name][0]} {values} {MEASUREMENTS[name][1]}".strip() + change.format_change(name)
        for name in TABLE_MEASUREMENTS
        if (values := change.format_values(name, " to "))
    ]
    return f"{'Lesion' if change.after else 'Baseline lesion'} {lesion.id} ({', '.join(facts)}): {'; '.join(values)}."


def _draw_report_images(
    baseline: Timepoint, follow_up: Timepoint, comparison: Comparison, changes: list[LesionChange]
) -> ReportImages:
    """Draw both projections, and both studies' slices through each lesion and new focus."""
    sides = build_sides(baseline, follow_up, comparison)
    overview, has_pet = baseline.overview, baseline.overview.has_pet and follow_up.overview.has_pet
    aerated = Volume((overview.ct.voxels < AERATED_HU) & overview.landmarks.voxels, overview.ct.grid)
    to_baseline = RigidTransform(np.array(comparison.alignment.follow_up_to_baseline))
    # (title, position in the baseline, radius, SUVmax)
    findings = [
        (
            f"Lesion {change.format_label(' → ')}",
            change.position_mm,
            change.lesions[0].longest_diameter_mm / 2,
            max(lesion.suv_max or 0 for lesion in change.lesions),
        )
        for change in changes
    ]
    findings += [
        (f"Focus {format_focus_label(focus)}", to_baseline(np.array(focus.suv_max_mm)), FOCUS_RADIUS_MM, focus.suv_max)
        for focus in comparison.percist.new_foci
    ]
    key_images = []
    for title, position_mm, radius_mm, suv_max in findings[:MAX_DEPICTED_FINDINGS]:
        window = select_window(aerated, position_mm, radius_mm)
        max_suv = max(round(suv_max), MIN_DISPLAY_MAX_SUV) if has_pet else None
        key_images += [
            KeyImage(draw_side_slice(side, build_slice_grid(position_mm), max_suv, window), title, WINDOW_NAMES[window])
            for side in sides
        ]
    notes = ["The slices are registered, at 3 mm resolution."] * bool(findings)
    notes += text.format_omitted_images(MAX_DEPICTED_FINDINGS, len(findings))
    projection = tile_images(draw_projections(sides, comparison, PROJECTION_SIZE), 2)
    return ReportImages(projection, key_images, notes=notes, projection_width_fraction=0.5)
