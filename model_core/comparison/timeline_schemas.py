"""The schema of timeline.json."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from model_core.comparison.schemas import Alignment, LesionCompared, Percist, ResultCompared
from model_core.result import Point, Record

MAX_TIMELINE_STUDIES = 20
ObservationStatus = Literal["measured", "not_segmented", "absent", "not_covered"]


class TimelineStudy(ResultCompared):
    input_index: int = Field(description="The study's zero-based index in the request.")
    sul_peak: float | None = Field(description="The SULpeak of the hottest lesion. Null if unknown.")
    percist: Percist = Field(description="Its values are against the baseline. Its response also considers the nadir.")
    alignment: Alignment | None = Field(None, description="From the baseline to this study. Null for the baseline.")
    baseline_date: str | None = None
    nadir_index: int | None = Field(
        None, description="The index of the earlier comparable study with the lowest sul_peak, if there is one."
    )
    nadir_date: str | None = None
    nadir_change_percent: float | None = Field(None, description="The change of sul_peak since the nadir.")


class LesionObservation(Record):
    """What one study shows of a tracked lesion."""

    status: ObservationStatus = Field(
        description="not_segmented: avid, but without a mask. absent: neither segmented nor avid."
    )
    position_mm: Point = Field(description="The lesion's centroid in this study's coordinates.")
    sul_peak: float | None = Field(description="Measured, or else estimated at the position from 3 mm voxels.")
    lesion: LesionCompared | None = Field(None, description="Null unless the status is measured.")

    def format_cell(self) -> str:
        if self.lesion is None:
            return self.status.replace("_", " ")
        size = f"{self.lesion.longest_diameter_mm:.0f} mm"
        return size if self.sul_peak is None else f"{self.sul_peak:.1f}, {size}"


class TrackedLesion(Record):
    id: int = Field(description="Numbered in order of first appearance.")
    observations: list[LesionObservation] = Field(description="One for each study, in the order of `studies`.")


class Timeline(Record):
    schema_version: Literal[1] = 1
    created_at: datetime
    studies: list[TimelineStudy] = Field(description="In date order, or in input order if a date is missing.")
    lesions: list[TrackedLesion]

    def format_table_headings(self) -> tuple[str, ...]:
        return "Study", *(format_study_name(study, index) for index, study in enumerate(self.studies))

    def format_table_rows(self) -> list[tuple[str, ...]]:
        """Return the responses, the target SULpeaks, and each lesion's SULpeak and diameter, with a cell per study."""
        return [
            ("PERCIST", "baseline", *(study.percist.response or "none" for study in self.studies[1:])),
            ("SULpeak", *("-" if study.sul_peak is None else f"{study.sul_peak:.1f}" for study in self.studies)),
            *(
                (f"Lesion {lesion.id}", *(observation.format_cell() for observation in lesion.observations))
                for lesion in self.lesions
            ),
        ]


def format_study_name(study: ResultCompared, index: int) -> str:
    return study.study_date or f"study {index + 1}"
