"""Export results as two tables, with one row per study and one row per lesion."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from model_core.dicom.writing.report_text import get_unexplained_foci
from model_core.result import Lesion, ReferenceRegion, Result, aggregate_known

STUDIES, LESIONS, WORKBOOK = "studies.csv", "lesions.csv", "tables.xlsx"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
UPTAKE_RULES = {"41%": "41pct", "50%": "50pct", "suv2.5": "suv2_5", "suv4": "suv4"}  # rule -> column name suffix

Cell = str | float | None


@dataclass(frozen=True)
class TableEntry:
    """One study of a cohort: its result or, if it has none, its identifiers and error."""

    status: str
    patient_id: str | None = None
    study_date: str | None = None
    study_instance_uid: str | None = None
    result: Result | None = None
    error_code: str | None = None
    error_detail: str | None = None
    source: str | None = None  # the input path
    folder: str | None = None  # the output directory in a batch; named after its CSV column
    job_id: str | None = None
    accession_number: str | None = None

    @property
    def lesions(self) -> list[Lesion]:
        return self.result.lesions if self.result else []


def _get_nested(record: Any, steps: tuple[str | int, ...]) -> Any:
    """Follow the attribute names and indices in `steps`. Return None if any intermediate value is None."""
    for step in steps:
        if record is not None:
            record = record[step] if isinstance(step, int) else getattr(record, step)
    return record


def _build_columns(names: str, *path: str, prefix: str = "") -> dict[str, Callable[[Any], Cell]]:
    return {prefix + name: partial(_get_nested, steps=(*path, name)) for name in names.split()}


def _build_point_columns(name: str) -> dict[str, Callable[[Any], Cell]]:
    return {f"{name}_{axis}_mm": partial(_get_nested, steps=(f"{name}_mm", index)) for index, axis in enumerate("xyz")}


def _get_uptake_volume(rule: str, measurement: str, lesion: Lesion) -> Cell:
    return next(
        (getattr(uptake_volume, measurement) for uptake_volume in lesion.uptake_volumes if uptake_volume.rule == rule),
        None,
    )


def _find_maximum(measurement: str, entry: TableEntry) -> Cell:
    return aggregate_known(max, (getattr(lesion, measurement) for lesion in entry.lesions)) if entry.lesions else None


def _count_other_uptake(entry: TableEntry) -> Cell:
    """Return the number of unexplained foci, or None for a study without a PET."""
    return len(get_unexplained_foci(entry.result)) if entry.result and entry.result.has_pet else None


def _get_identifier(name: str, entry: TableEntry) -> Cell:
    # Results from NIfTI, and from earlier releases, lack some identifiers.
    return _get_nested(entry, ("result", "study", name)) or getattr(entry, name)


IDENTITY_COLUMNS = {name: partial(_get_identifier, name) for name in ("patient_id", "study_date", "study_instance_uid")}
REFERENCE_MEASUREMENTS = " ".join(name for name in ReferenceRegion.model_fields if name.startswith("su"))
STUDY_COLUMNS: dict[str, Callable[[TableEntry], Cell]] = {
    **IDENTITY_COLUMNS,
    **_build_columns("status error_code"),
    "warnings": lambda entry: " ".join(warning.code for warning in entry.result.warnings) if entry.result else None,
    **_build_columns("lesion_count total_volume_ml total_mtv_ml total_tlg", "result", "summary"),
    **{measurement: partial(_find_maximum, measurement) for measurement in ("suv_max", "suv_peak", "sul_peak")},
    "other_uptake_count": _count_other_uptake,
    **_build_columns(REFERENCE_MEASUREMENTS, "result", "reference", "liver", prefix="liver_"),
    **_build_columns(REFERENCE_MEASUREMENTS, "result", "reference", "blood_pool", prefix="blood_pool_"),
    **_build_columns("tracer uptake_minutes injected_dose_bq", "result", "study", "suv"),
    **_build_columns("patient_weight_kg patient_height_m patient_sex lean_mass_kg", "result", "study", "suv"),
    **_build_columns(
        "pet_scanner pet_reconstruction ct_reconstruction pet_series_uid ct_series_uid", "result", "study"
    ),
    **_build_columns("name version", "result", "model", prefix="model_"),
    **_build_columns("revision result_uid", "result"),
    **_build_columns("reviewer", "result", "review"),
    **_build_columns("error_detail source folder job_id"),
    "accession_number": partial(_get_identifier, "accession_number"),
    **_build_columns("peak_method", "result", "study", "suv"),
}
LESION_COLUMNS: dict[str, Callable[[Lesion], Cell]] = {
    **_build_columns("id label origin kind rule score side site volume_ml longest_diameter_mm short_axis_mm mean_hu"),
    **_build_columns("suv_max suv_mean suv_peak sul_peak mtv_ml tlg"),
    **{
        f"{measurement}_{suffix}": partial(_get_uptake_volume, rule, measurement)
        for rule, suffix in UPTAKE_RULES.items()
        for measurement in ("mtv_ml", "tlg")
    },
    **_build_point_columns("centroid"),
    **_build_point_columns("suv_max"),
    **_build_columns("tracking_uid"),
}
# The columns that distinguish the revisions and reruns of a study.
PROVENANCE_COLUMNS = {name: STUDY_COLUMNS[name] for name in ("result_uid", "revision", "job_id", "accession_number")}
# Last in a lesion's row, so that the columns of earlier releases keep their positions.
METABOLIC_COLUMNS = _build_columns("is_avid") | _build_point_columns("pet_offset")
HEADINGS = {
    STUDIES: [*STUDY_COLUMNS],
    LESIONS: [*IDENTITY_COLUMNS, *LESION_COLUMNS, *PROVENANCE_COLUMNS, *METABOLIC_COLUMNS],
}


def build_rows(table: str, entry: TableEntry) -> list[list[Cell]]:
    """Return the rows of `entry` for `table`, which is STUDIES or LESIONS."""
    if table == STUDIES:
        return [[get_cell(entry) for get_cell in STUDY_COLUMNS.values()]]
    identity = [get_cell(entry) for get_cell in IDENTITY_COLUMNS.values()]
    provenance = [get_cell(entry) for get_cell in PROVENANCE_COLUMNS.values()]
    return [
        [
            *identity,
            *(get_cell(lesion) for get_cell in LESION_COLUMNS.values()),
            *provenance,
            *(get_cell(lesion) for get_cell in METABOLIC_COLUMNS.values()),
        ]
        for lesion in entry.lesions
    ]


def iter_csv_chunks(table: str, entries: Iterable[TableEntry]) -> Iterator[bytes]:
    """Yield the header line of `table`, then one chunk of rows per entry."""
    yield (",".join(HEADINGS[table]) + "\r\n").encode()
    for entry in entries:
        yield encode_csv_rows(table, entry)


def encode_csv_rows(table: str, entry: TableEntry) -> bytes:
    return encode_csv(build_rows(table, entry))


def encode_csv(rows: list[list[Cell]]) -> bytes:
    """Return `rows` as CSV with quoted strings. A leading apostrophe prevents formula injection."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_STRINGS).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode(errors="replace")


def write_workbook(entries: Iterable[TableEntry], file: IO[bytes], temporary_directory: Path | None = None) -> None:
    """Write both tables as XLSX with typed cells, so that a spreadsheet does not read the ID 007 as the number 7."""
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "tmpdir": temporary_directory}) as workbook:
        sheets = {table: workbook.add_worksheet(Path(table).stem) for table in HEADINGS}
        text_format, row_counts = workbook.add_format({"num_format": "@"}), dict.fromkeys(HEADINGS, 0)
        for table, sheet in sheets.items():
            sheet.freeze_panes(1, 1)
            sheet.set_column(0, len(HEADINGS[table]), 18)
            sheet.write_row(0, 0, HEADINGS[table], workbook.add_format({"bold": True}))
        for table, row in ((name, row) for entry in entries for name in sheets for row in build_rows(name, entry)):
            row_counts[table] += 1
            for column, cell in enumerate(row):
                if isinstance(cell, str):
                    sheets[table].write_string(
                        row_counts[table], column, cell.encode(errors="replace").decode(), text_format
                    )
                elif cell is not None:
                    sheets[table].write_number(row_counts[table], column, cell)
