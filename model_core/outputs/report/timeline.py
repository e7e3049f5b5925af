"""Build the report of a timeline of several studies."""

from collections.abc import Sequence

from PIL import ImageDraw

from model_core.comparison.timeline import TimepointLoader
from model_core.comparison.timeline_schemas import LesionObservation, Timeline, format_study_name
from model_core.dicom.writing import report_text as text
from model_core.outputs.registered_projection import PROJECTION_MAX_SUV
from model_core.outputs.report.content import Column, Report, ReportImages, Section, Table
from model_core.outputs.report.findings import build_measurement_column, format_measurements
from model_core.outputs.report.images import tile_images
from model_core.outputs.report.response import (
    UNDETERMINED,
    ComparedStudy,
    build_response_report,
    format_percent_change,
)
from model_core.outputs.text_overlay import draw_label
from model_core.outputs.timeline_image import iter_projections
from model_core.result import Lesion

PROJECTION_SIZE, PROJECTION_COLUMNS = (260, 440), 5
LESION_FIELDS = "longest_diameter_mm", "volume_ml", "suv_max", "sul_peak"
STATUS_NAMES = {
    "measured": "",
    "not_segmented": "avid, not segmented",
    "absent": "absent",
    "not_covered": "not covered",
}


def build_timeline_report(timeline: Timeline, loaders: Sequence[TimepointLoader]) -> tuple[Report, ReportImages]:
    """Build the report of `timeline`, which `build_timeline` made from `loaders`."""
    studies = [
        ComparedStudy.from_timepoint(f"Study {number}", loaders[study.input_index]())
        for number, study in enumerate(timeline.studies, start=1)
    ]
    findings = [_build_response_section(timeline, studies), _build_lesion_section(timeline, studies)]
    percist = timeline.studies[-1].percist
    panels = list(iter_projections(timeline, loaders, PROJECTION_SIZE))
    for index, (panel, study) in enumerate(zip(panels, timeline.studies, strict=True)):
        draw_label(ImageDraw.Draw(panel), (8, 6), format_study_name(study, index), "la")
    notes = [f"The PET projections show SUV 0 to {PROJECTION_MAX_SUV:g}."] * any(
        study.result.has_pet for study in studies
    )
    images = ReportImages(tile_images(panels, PROJECTION_COLUMNS), [], notes=notes, projection_width_fraction=1)
    return build_response_report("Timeline report", studies, percist, findings, timeline.created_at), images


def _build_response_section(timeline: Timeline, studies: list[ComparedStudy]) -> Section:
    entries, follow_ups = timeline.studies, timeline.studies[1:]
    responses = ["baseline", *(entry.percist.response or UNDETERMINED for entry in follow_ups)]
    changes = {
        "From baseline": [entry.percist.sul_peak_change_percent for entry in follow_ups],
        "From nadir": [entry.nadir_change_percent for entry in follow_ups],
    }
    table = Table.from_columns(
        Column("Study", [str(number) for number in range(1, len(entries) + 1)]),
        Column("Date", [entry.study_date for entry in entries]),
        Column("Accession number", [study.result.study.accession_number for study in studies]),
        Column("PERCIST", list(responses)),
        Column.from_numbers("SULpeak", [entry.sul_peak for entry in entries], text.format_suv),
        *(
            Column(heading, ["", *Column.from_numbers(heading, values, format_percent_change).cells], is_numeric=True)
            for heading, values in changes.items()
        ),
    )
    sentences = [
        f"{study.name} ({entry.study_date or 'date unknown'}): {response}"
        + ("." if entry.sul_peak is None else f", SULpeak {text.format_suv(entry.sul_peak)}.")
        for study, entry, response in zip(studies, entries, responses, strict=True)
    ]
    reasons = [f"{study.name}: {entry.percist.reason}" for study, entry in zip(studies[1:-1], follow_ups, strict=False)]
    return Section("Responses", sentences, table, reasons)


def _build_lesion_section(timeline: Timeline, studies: list[ComparedStudy]) -> Section:
    """List each tracked lesion in each study, from the first that has it."""
    lesions_by_study = [{lesion.id: lesion for lesion in study.result.lesions} for study in studies]
    rows: list[tuple[int, int, LesionObservation, Lesion | None]] = []  # track ID, study number, ...
    for track in timeline.lesions:
        first_index = next(index for index, observation in enumerate(track.observations) if observation.lesion)
        for index, observation in list(enumerate(track.observations))[first_index:]:
            lesion = lesions_by_study[index][observation.lesion.id] if observation.lesion else None
            rows.append((track.id, index + 1, observation, lesion))
    lesions = [lesion for *_, lesion in rows]
    table = Table.from_columns(
        Column("Lesion", [str(track_id) for track_id, *_ in rows]),
        Column("Study", [str(number) for _, number, *_ in rows]),
        Column("Location", [text.format_lesion_location(lesion) if lesion else "" for lesion in lesions]),
        Column("Status", [STATUS_NAMES[observation.status] for _, _, observation, _ in rows]),
        Column.from_numbers("Image", [lesion.image_number if lesion else None for lesion in lesions], str),
        *(build_measurement_column(name, lesions) for name in LESION_FIELDS),
    )
    sentences = [_format_lesion_sentence(*row) for row in rows]
    note = "Lesions are numbered by their first appearance, so a study's own report may number them differently."
    return Section("Lesions", sentences, table, [note] if rows else [])


def _format_lesion_sentence(track_id: int, number: int, observation: LesionObservation, lesion: Lesion | None) -> str:
    name = f"Lesion {track_id}, study {number}"
    if lesion is None:
        return f"{name}: {STATUS_NAMES[observation.status]}."
    location = filter(None, (text.format_lesion_location(lesion), text.format_image_number(lesion.image_number)))
    return f"{name} ({', '.join(location)}): {'; '.join(format_measurements(lesion, LESION_FIELDS))}."
