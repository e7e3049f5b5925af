"""Per-study job options: the command line's values, overridden by matching rows of the --study-options CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from mcif.batch.studies import StudyIdentity
from model_core.errors.commands import InvalidOptionError
from model_core.errors.validation import validate_model
from model_core.options import Options

KEY_COLUMNS = ("patient_id", "study_date", "study_instance_uid")
PATIENT_COLUMNS = ("patient_weight_kg", "patient_height_m", "patient_sex")
OPTION_COLUMNS = (*PATIENT_COLUMNS, "ct_series_uid", "pet_series_uid", "use_pet")
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "-")  # compared in lower case
SEX_CODES = {"m": "M", "male": "M", "f": "F", "female": "F", "o": "O", "other": "O"}
DELIMITERS = ",;\t|"
DATE_PATTERN = re.compile(r"(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d))(?:[ T]\d\d?:\d\d[\d:.]*)?", re.ASCII)


class RowKey(NamedTuple):
    """The key cells of a row, in order of precedence. An empty one matches any study."""

    study_instance_uid: str
    study_date: str
    patient_id: str


@dataclass(frozen=True)
class OptionsRow:
    line_number: int
    values: dict[str, object]


@dataclass(frozen=True)
class StudyOptions:
    defaults: Options
    rows: dict[RowKey, OptionsRow] = field(default_factory=dict)
    ignored_columns: list[str] = field(default_factory=list)

    @classmethod
    def read_csv(cls, path: Path, defaults: Options) -> Self:
        """Read a CSV in UTF-8. Its delimiter is one of DELIMITERS, and lines above its header are skipped."""
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidOptionError(
                f'{path.name} is not UTF-8 text (byte {error.start}). In a spreadsheet, save it as "CSV UTF-8".'
            ) from error
        column_names, lines = _parse_table(_normalize_unicode(text), path.name)
        rows: dict[RowKey, OptionsRow] = {}
        for line_number, cells in lines:
            try:
                if parsed := _parse_row(column_names, cells):
                    key, values = parsed
                    _merge_values(rows.setdefault(key, OptionsRow(line_number, {})), values)
            except InvalidOptionError as error:
                raise InvalidOptionError(f"{path.name}, line {line_number}: {error.detail}") from error
        return cls(defaults, rows, [name for name in column_names if name and name not in KEY_COLUMNS + OPTION_COLUMNS])

    def resolve_for_study(self, study: StudyIdentity) -> Options:
        """Return the options for `study`. If several rows match, the most specific one takes precedence."""
        values = {name: value for key in self._match_keys(study) for name, value in self.rows[key].values.items()}
        return validate_model(Options, **self.defaults.model_dump() | values)

    def validate_for_studies(self, studies: Collection[StudyIdentity]) -> Iterator[str]:
        """Reject options that would give a study wrong values, and yield warnings about unused columns and rows."""
        patient_count = len({study.patient_id or study for study in studies})
        for name in PATIENT_COLUMNS:
            if getattr(self.defaults, name) and patient_count > 1:
                raise InvalidOptionError(f"One {name} cannot apply to {patient_count} patients. Use --study-options.")
        matched_keys = {key for study in studies for key in self._match_keys(study)}
        unmatched_rows = {key: row for key, row in self.rows.items() if key not in matched_keys}
        _check_reformatted_ids(unmatched_rows, studies, {key.patient_id for key in self.rows})
        if self.ignored_columns:
            yield f"These columns of --study-options are ignored: {', '.join(self.ignored_columns)}."
        if lines := [str(row.line_number) for row in unmatched_rows.values()]:
            yield f"No study matches these lines of --study-options: {', '.join(lines)}."

    def _match_keys(self, study: StudyIdentity) -> list[RowKey]:
        """Return the keys of the rows that match `study`, in ascending precedence."""
        keys = (
            RowKey(uid, study_date, patient_id)
            for uid in ("", study.study_instance_uid or "")
            for study_date in ("", study.study_date or "")
            for patient_id in ("", _normalize_unicode(study.patient_id or ""))
        )
        return [key for key in dict.fromkeys(keys) if key in self.rows]


def _check_reformatted_ids(
    unmatched_rows: dict[RowKey, OptionsRow], studies: Collection[StudyIdentity], listed_ids: set[str]
) -> None:
    """Raise if a row matches nothing only because its patient_id was reformatted, as 007 is to 7 by a spreadsheet."""
    study_ids = {_normalize_unicode(study.patient_id) for study in studies if study.patient_id}
    unlisted_ids = {_simplify_id(patient_id): patient_id for patient_id in study_ids - listed_ids}
    for key, row in unmatched_rows.items():
        if (
            key.patient_id
            and key.patient_id not in study_ids
            and (found := unlisted_ids.get(_simplify_id(key.patient_id)))
        ):
            raise InvalidOptionError(
                f"Line {row.line_number} of --study-options has the patient_id {key.patient_id}, but the study has "
                f"{found}. Write it as the study does. In a spreadsheet, format the column as text first."
            )


def _simplify_id(patient_id: str) -> str:
    """Return a form that ignores letter case and number formats: leading zeros, a decimal part and rounding."""
    text = patient_id.lstrip("'").casefold()
    if not re.fullmatch(r"\d+([.,]\d+)?(e\+?\d+)?", text, re.ASCII):
        return text
    number = float(text.replace(",", "."))
    return f"{number:.2e}" if number >= 1e11 else str(number)  # Excel writes 12 or more digits as 1.23E+11


def _parse_table(text: str, file_name: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the normalized column names and the (line number, cells) rows. Lines above the header are skipped."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # with a wrong delimiter, one quoted cell can extend beyond the size limit
            column_names = next(filter(_is_header, map(_normalize_names, reader)), None)
            if column_names:
                if duplicates := [name for name in KEY_COLUMNS + OPTION_COLUMNS if column_names.count(name) > 1]:
                    raise InvalidOptionError(f"{file_name} has several {duplicates[0]} columns. Keep one.")
                return column_names, list(_iter_rows(text, delimiter, reader.line_num, file_name))
    raise InvalidOptionError(
        f"{file_name} must be a CSV with at least one key column ({', '.join(KEY_COLUMNS)}) "
        f"and one option column ({', '.join(OPTION_COLUMNS)})."
    )


def _normalize_names(cells: list[str]) -> list[str]:
    return ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in cells]


def _is_header(names: list[str]) -> bool:
    return bool(set(names) & set(KEY_COLUMNS) and set(names) & set(OPTION_COLUMNS))


def _iter_rows(text: str, delimiter: str, skipped_count: int, file_name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows after the first `skipped_count` lines. An unclosed quote is an error, since it would hide rows."""
    lines = islice(io.StringIO(text), skipped_count, None)
    reader, line_number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped_count + 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = skipped_count + reader.line_num + 1
    except csv.Error as error:
        raise InvalidOptionError(f"{file_name}, line {line_number}: Check the quotation marks ({error}).") from error


def _parse_row(column_names: list[str], cells: list[str]) -> tuple[RowKey, dict[str, object]] | None:
    """Return the row's key and its valid option values, or None if it sets no option."""
    if any(cell.strip() for cell in cells[len(column_names) :]):
        raise InvalidOptionError(f"The row has {len(cells)} cells, but the header has {len(column_names)}.")
    texts = {name: cell.strip() for name, cell in zip(column_names, cells, strict=False)}
    values = {
        name: _parse_value(name, texts[name])
        for name in OPTION_COLUMNS
        if texts.get(name, "").lower() not in MISSING_VALUES
    }
    if not values:
        return None
    uid, study_date, patient_id = (texts.get(name, "") for name in RowKey._fields)
    if not (uid or patient_id):
        raise InvalidOptionError("The row has neither a patient_id nor a study_instance_uid.")
    return RowKey(uid, study_date and _parse_date(study_date), patient_id), values


def _parse_value(name: str, text: str) -> object:
    value = SEX_CODES.get(text.lower(), text) if name == "patient_sex" else text.replace(",", ".")
    try:
        return getattr(validate_model(Options, **{name: value}), name)
    except InvalidOptionError as error:
        raise InvalidOptionError(f"{error.detail} The cell has {text[:80]!r}.") from error


def _merge_values(row: OptionsRow, values: dict[str, object]) -> None:
    for name, value in values.items():
        if row.values.setdefault(name, value) != value:
            raise InvalidOptionError(
                f"The row conflicts with line {row.line_number} in {name}. "
                "Add a study_date to distinguish a patient's studies."
            )


def _parse_date(text: str) -> str:
    """Return the date as YYYY-MM-DD. Only year-first formats are accepted, because 01/02/2025 is ambiguous."""
    if match := DATE_PATTERN.fullmatch(text):
        with suppress(ValueError):
            return date(*(int(number) for number in match.groups() if number)).isoformat()
    raise InvalidOptionError(f"study_date is {text}. Write it with the year first, as 2025-01-31.")


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)
