"""The schema of comparison.json."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from model_core.result import AnalysisWarning, BodyRegion, Point, Record, Side

PercistResponse = Literal["CMR", "PMR", "SMD", "PMD"]


class ResultCompared(Record):
    result_uid: str
    revision: int
    is_reviewed: bool = Field(description="Whether a reader reviewed this revision or supplied its masks.")
    patient_id: str | None
    study_date: str | None
    study_instance_uid: str | None


class Alignment(Record):
    """The rigid transform between the studies, in LPS millimetres. Each 4 × 4 matrix multiplies (x, y, z, 1)."""

    baseline_to_follow_up: list[list[float]]
    follow_up_to_baseline: list[list[float]]
    shift_mm: float = Field(description="Length of the translation at the centre of the baseline's chest.")
    turn_degrees: float = Field(description="Rotation angle.")
    correlation: float = Field(description="Correlation of the two registered CTs. 1 is a perfect match.")


class LesionMeasurements(Record):
    """The lesion measurements for which a change is reported."""

    volume_ml: float | None
    longest_diameter_mm: float | None
    short_axis_mm: float | None
    suv_max: float | None
    suv_peak: float | None
    sul_peak: float | None
    mtv_ml: float | None
    tlg: float | None


class LesionCompared(LesionMeasurements):
    """A lesion's identity and measurements, copied from its study's result.json."""

    id: int
    tracking_uid: str
    side: Literal["left", "right"]
    centroid_mm: Point


class LesionPair(Record):
    baseline: LesionCompared
    follow_up: LesionCompared
    distance_mm: float = Field(description="Distance between the centroids after registration.")
    change_percent: LesionMeasurements = Field(
        description="A change is null if either value is null or the baseline value is zero."
    )


class Unpaired(LesionCompared):
    """A lesion without a match in the other study, and that study's uptake at the same position."""

    site_mm: Point = Field(description="The lesion's centroid in the other study's coordinates.")
    is_in_view: bool = Field(description="Whether the other study covers that position.")
    site_suv_peak: float | None = Field(description="The other study's SUVpeak there, estimated from 3 mm voxels.")
    is_unsegmented: bool = Field(False, description="Whether the other study is avid there, but has no matching mask.")

    def format_status(self, absent_status: str, other_name: str) -> str:
        """Return why the study `other_name` has no match, or `absent_status` if the lesion is absent from it."""
        if not self.is_in_view:
            return f"outside {other_name}"
        return f"not segmented in {other_name}" if self.is_unsegmented else absent_status


class Caveat(AnalysisWarning):
    withholds_response: bool = Field(False, description="True if a PERCIST condition fails, so response is null.")


class NewFocus(Record):
    """An unexplained focus of the follow-up that is hotter than the earlier study there, or outside that study."""

    number: int | None = Field(description="Its one-based index in other_uptake. Null if a stored result omits it.")
    suv_max: float
    suv_max_mm: Point
    side: Side | None
    region: BodyRegion | None
    image_number: int | None
    site_mm: Point = Field(description="Its position in the earlier study's coordinates.")
    site_suv_peak: float | None = Field(description="The earlier study's SUVpeak there. Null outside its PET.")


class Percist(Record):
    """A proposal under PERCIST 1.0, for a physician to confirm."""

    response: PercistResponse | None = Field(description="Null if any caveat has withholds_response set.")
    reason: str
    sul_peak_change_percent: float | None = Field(description="Change between the two studies' highest SULpeak values.")
    baseline_sul_peak: float | None
    follow_up_sul_peak: float | None
    is_reviewed: bool = Field(description="Whether both results were reviewed.")
    caveats: list[Caveat]
    new_foci: list[NewFocus] = []


class Comparison(Record):
    schema_version: Literal[1] = 1
    created_at: datetime
    baseline: ResultCompared
    follow_up: ResultCompared
    alignment: Alignment
    percist: Percist
    pairs: list[LesionPair]
    new: list[Unpaired] = Field(description="Follow-up lesions without a match in the baseline.")
    gone: list[Unpaired] = Field(description="Baseline lesions without a match in the follow-up.")

    def format_headline(self) -> str:
        return f"PERCIST proposal: {self.percist.response or 'none'}. {self.percist.reason}"

    def format_table_rows(self) -> list[tuple[str, ...]]:
        """Return a row of cells under `TABLE_HEADINGS` for each matched pair, new lesion and resolved lesion."""
        return [
            *map(_format_pair_row, self.pairs),
            *(_format_unpaired_row(lesion, "new", "baseline") for lesion in self.new),
            *(_format_unpaired_row(lesion, "gone", "follow-up") for lesion in self.gone),
        ]


TABLE_MEASUREMENTS = {
    "volume_ml": "Volume mL",
    "longest_diameter_mm": "Diameter mm",
    "suv_max": "SUVmax",
    "sul_peak": "SULpeak",
}
TABLE_HEADINGS = ("Lesion", *TABLE_MEASUREMENTS.values())


def compute_percent_change(before: float | None, after: float | None) -> float | None:
    return round(100 * (after / before - 1), 2) + 0.0 if before and after is not None else None


def _format_pair_row(pair: LesionPair) -> tuple[str, ...]:
    cells = [f"{pair.baseline.id} → {pair.follow_up.id}"]
    for name in TABLE_MEASUREMENTS:
        change = getattr(pair.change_percent, name)
        text = _format_values(getattr(pair.baseline, name), getattr(pair.follow_up, name))
        cells.append(text if change is None else f"{text} ({round(change):+}%)")
    return tuple(cells)


def _format_unpaired_row(lesion: Unpaired, status: str, other_name: str) -> tuple[str, ...]:
    status = lesion.format_status(status, other_name)
    return f"{lesion.id} {status}", *(_format_values(getattr(lesion, name)) for name in TABLE_MEASUREMENTS)


def _format_values(*values: float | None) -> str:
    return "-" if set(values) == {None} else " → ".join("-" if value is None else f"{value:.1f}" for value in values)
