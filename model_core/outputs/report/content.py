"""The content of a report, worded and rounded but not laid out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from PIL.Image import Image

UNKNOWN_CELL = "n/a"
RESEARCH_NOTICE = "For research use only. Not for diagnosis or treatment decisions."


@dataclass(frozen=True)
class Column:
    heading: str  # a line break separates the name from the unit
    cells: list[str | None]  # None is unknown, and an empty string is not applicable
    is_numeric: bool = False

    @classmethod
    def from_numbers(cls, heading: str, values: list[float | None], format_value: Callable[[float], str]) -> Self:
        return cls(heading, [None if value is None else format_value(value) for value in values], is_numeric=True)


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]  # by column

    @classmethod
    def from_columns(cls, *all_columns: Column) -> Self | None:
        """Return a table without the empty columns, or None if it would have no rows."""
        columns = [column for column in all_columns if any(column.cells)]
        cells = ([UNKNOWN_CELL if cell is None else cell for cell in column.cells] for column in columns)
        rows = [list(row) for row in zip(*cells, strict=True)]
        if not rows:
            return None
        return cls([column.heading for column in columns], rows, [column.is_numeric for column in columns])


@dataclass(frozen=True)
class Section:
    title: str
    sentences: list[str]
    table: Table | None = None  # replaces `sentences` wherever a table can be drawn
    notes: list[str] = field(default_factory=list)  # follow the table or the sentences


@dataclass(frozen=True)
class Report:
    title: str
    patient: dict[str, str]  # identifiers by label. The PDF repeats them on each page
    study: dict[str, str]
    status: str  # the signer, or that nobody has reviewed the result
    is_signed: bool
    alerts: list[str]  # warnings that put the values in doubt, and so precede them
    summary: list[str]
    details: list[Section]  # the protocol and the reference values
    findings: list[Section]
    warnings: list[str]
    footer: str
    created_at: datetime


@dataclass(frozen=True)
class KeyImage:
    image: Image  # square
    title: str
    caption: str


@dataclass(frozen=True)
class ReportImages:
    projection: Image
    key_images: list[KeyImage]
    reference_images: list[KeyImage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    projection_width_fraction: float = 0.35  # of the page. At 1, the projection is below the summary, not beside it
