"""The report's lists of lesions and foci, each as a table and as sentences."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from model_core.dicom.writing import report_text as text
from model_core.measurement.lesions import find_key_point
from model_core.measurement.other_uptake.hot_regions import Thresholds
from model_core.outputs.report.content import Column, Section, Table
from model_core.outputs.slice_panels import format_image_reference
from model_core.result import Focus, Lesion, Record, Result
from model_core.scan import Scan

MAX_LABEL_LENGTH = 40
ORIGIN_NAMES = {None: "model", "model": "model", "reader": "reader", "edited": "edited"}
# (name, unit, rounding) by field name.
MEASUREMENTS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "longest_diameter_mm": ("Long axis", "mm", text.format_length),
    "short_axis_mm": ("Short axis", "mm", text.format_length),
    "volume_ml": ("Volume", "mL", text.format_amount),
    "suv_max": ("SUVmax", "", text.format_suv),
    "suv_peak": ("SUVpeak", "", text.format_suv),
    "sul_peak": ("SULpeak", "", text.format_suv),
    "mtv_ml": ("MTV", "mL", text.format_amount),
    "tlg": ("TLG", "g", text.format_amount),
}
UPTAKE_FIELDS = "suv_max", "suv_peak", "sul_peak", "mtv_ml", "tlg"
FOCUS_FIELDS = "suv_max", "suv_peak", "sul_peak"


def build_lesion_section(scan: Scan, result: Result) -> Section:
    lesions = result.lesions
    references = [format_image_reference(scan, find_key_point(scan, lesion)) for lesion in lesions]
    is_mixed_origin = any(ORIGIN_NAMES[lesion.origin] != "model" for lesion in lesions) and result.model is not None
    table = Table.from_columns(
        Column("Lesion", [str(lesion.id) for lesion in lesions]),
        Column("Location", [text.format_lesion_location(lesion) for lesion in lesions]),
        Column("Type", [_describe_type(lesion, result) for lesion in lesions]),
        Column("Uptake", [text.AVIDITY_NAMES.get(lesion.is_avid) for lesion in lesions]),
        Column("Outline", [ORIGIN_NAMES[lesion.origin] * is_mixed_origin for lesion in lesions]),
        _build_image_column(references),
        *(build_measurement_column(name, lesions) for name in MEASUREMENTS),
    )
    sentences = [
        _format_lesion_sentence(lesion, reference, result)
        for lesion, reference in zip(lesions, references, strict=True)
    ]
    has_avidity = any(lesion.is_avid is not None for lesion in lesions)
    threshold = text.format_suv(result.reference.max_normal_suv)
    return Section("Lesions", sentences, table, [f"A lesion is avid if its SUVmax exceeds {threshold}."] * has_avidity)


def build_focus_section(scan: Scan, result: Result) -> Section:
    foci = text.get_unexplained_foci(result)
    entries = [
        (label, focus, format_image_reference(scan, np.array(focus.suv_max_mm)))
        for label, focus in islice(foci.items(), text.MAX_LISTED_FOCI)
    ]
    sentences = [text.format_focus_sentence(*entry) for entry in entries]
    notes = text.format_omitted_foci(len(foci)) + text.format_physiological_lines(result)
    return Section("Other uptake", sentences, build_focus_table(entries), notes + describe_search_limits(result))


def describe_search_limits(result: Result) -> list[str]:
    """State what an empty or short list of foci does not exclude."""
    if not (result.has_pet and result.other_uptake_z_range_mm):
        return []
    low_mm, high_mm = result.other_uptake_z_range_mm
    thresholds = Thresholds.from_liver(result.reference.liver)
    note = (
        f"The PET was searched over {(high_mm - low_mm) / 10:.0f} cm. A focus with an SUVmax below "
        f"{text.format_suv(thresholds.voxel_suv)} or an SUVpeak below {text.format_suv(thresholds.peak_suv)} "
        "may not be listed."
    )
    has_organs = any(focus.physiological and focus.labelled_by != "reader" for focus in result.other_uptake)
    return [note + " Physiological uptake can conceal a tumour." * has_organs]


def build_focus_table(entries: list[tuple[str, Focus, str | None]]) -> Table | None:
    """Return a row for each (label, focus, image reference) of `entries`."""
    foci = [focus for _, focus, _ in entries]
    return Table.from_columns(
        Column("Focus", [label for label, _, _ in entries]),
        Column("Location", [text.format_focus_location(focus) for focus in foci]),
        Column("Reader's label", ["not physiological" * (focus.labelled_by == "reader") for focus in foci]),
        _build_image_column([reference for _, _, reference in entries]),
        *(build_measurement_column(name, foci) for name in FOCUS_FIELDS),
    )


def _build_image_column(references: list[str | None]) -> Column:
    """Split references such as "image 88" into the heading and the cells."""
    heading = next((reference.split()[0] for reference in references if reference), "")
    return Column(heading.capitalize(), [reference and reference.split()[1] for reference in references], True)


def build_measurement_column(field_name: str, records: Sequence[Record | None]) -> Column:
    name, unit, format_value = MEASUREMENTS[field_name]
    values = [getattr(record, field_name) if record else None for record in records]
    return Column.from_numbers(f"{name}\n{unit}".strip(), values, format_value)


def format_measurements(lesion: Lesion, field_names: Sequence[str]) -> list[str]:
    """Return a phrase such as "MTV 33 mL" for each of `field_names` whose value is known."""
    phrases = []
    for field_name in field_names:
        name, unit, format_value = MEASUREMENTS[field_name]
        if (value := getattr(lesion, field_name)) is not None:
            phrases.append(f"{name} {format_value(value)} {unit}".strip())
    return phrases


def _describe_type(lesion: Lesion, result: Result) -> str:
    """Return the reader's classification and the name of a supplied mask. A model's class is not a diagnosis."""
    name = text.truncate_text(lesion.label, MAX_LABEL_LENGTH) if result.model is None and not lesion.rule else ""
    return ", ".join(filter(None, (text.KIND_NAMES.get(lesion.kind), name)))


def _format_lesion_sentence(lesion: Lesion, image_reference: str | None, result: Result) -> str:
    location = filter(None, (_describe_type(lesion, result), text.format_lesion_location(lesion), image_reference))
    axes = (text.format_length(axis) for axis in (lesion.longest_diameter_mm, lesion.short_axis_mm) if axis is not None)
    size = f"{' x '.join(axes)} mm, {text.format_amount(lesion.volume_ml)} mL"
    uptake = [text.AVIDITY_NAMES[lesion.is_avid]] if lesion.is_avid is not None else []
    uptake += format_measurements(lesion, UPTAKE_FIELDS)
    uptake_text = f"; {', '.join(uptake) or 'uptake unknown'}" if result.has_pet else ""
    return f"Lesion {lesion.id} ({', '.join(location)}): {size}{uptake_text}."
