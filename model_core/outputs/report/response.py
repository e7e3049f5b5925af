"""The parts that the reports of a comparison and of a timeline share."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from model_core import __version__
from model_core.comparison.schemas import NewFocus, Percist
from model_core.comparison.timepoint import Timepoint
from model_core.dicom.writing import report_text as text
from model_core.dicom.writing.derived import RESEARCH_USE
from model_core.outputs.report.content import Report, Section
from model_core.outputs.report.findings import build_focus_table, describe_search_limits
from model_core.outputs.report.identity import NOT_STATED, describe_patient, drop_empty_fields
from model_core.outputs.report.study import describe_pet_protocol
from model_core.result import Focus, Result

RESPONSE_NAMES = {
    "CMR": "complete metabolic response",
    "PMR": "partial metabolic response",
    "SMD": "stable metabolic disease",
    "PMD": "progressive metabolic disease",
}
UNDETERMINED = "not determined"  # "no response" would read as a treatment that failed


@dataclass(frozen=True)
class ComparedStudy:
    """What a report needs of a `Timepoint`, without its images."""

    name: str
    result: Result
    patient: dict[str, str]

    @classmethod
    def from_timepoint(cls, name: str, timepoint: Timepoint) -> Self:
        result, overview = timepoint.result, timepoint.overview
        patient = describe_patient(overview.patient_name, result.study.patient_id, overview.birth_date, overview.sex)
        return cls(name, result, patient)

    def describe_protocol(self) -> Section:
        references = text.format_reference_lines(self.result) if self.result.has_pet else ["No PET."]
        return Section(
            self.name, [" ".join(group) for group in (describe_pet_protocol(self.result), references) if group]
        )


def build_response_report(
    title: str, studies: Sequence[ComparedStudy], percist: Percist, findings: list[Section], created_at: datetime
) -> Report:
    """Return the report on the last of `studies`, whose response is `percist`."""
    dates: dict[str, str | None] = {
        study.name: study.result.study.study_date or NOT_STATED for study in (studies[0], studies[-1])
    }
    accession_numbers = [study.result.study.accession_number for study in studies]
    labels = dict.fromkeys(label for study in reversed(studies) for label in study.patient)
    response = f"{RESPONSE_NAMES[percist.response]} ({percist.response})" if percist.response else UNDETERMINED
    caveats = [caveat for caveat in percist.caveats if caveat.detail != percist.reason]
    revisions = ", ".join(str(study.result.revision) for study in studies)
    return Report(
        title=title,
        patient={label: _join_distinct([study.patient.get(label) for study in studies]) for label in labels},
        study=drop_empty_fields(dates | {"Accession numbers": _join_distinct(accession_numbers)}),
        status=" ".join(f"{study.name}: {text.format_review_line(study.result)}" for study in studies),
        is_signed=all(study.result.is_signed for study in studies),
        alerts=[caveat.detail for caveat in caveats if caveat.withholds_response],
        summary=[
            f"PERCIST proposal: {response}.",
            percist.reason,
            "This is a proposal under PERCIST 1.0, for a physician to confirm.",
        ],
        details=[study.describe_protocol() for study in studies],
        findings=[
            *findings,
            _build_new_focus_section(percist.new_foci, studies[-1]),
            _build_search_section(studies[-1]),
            _build_comment_section(studies),
        ],
        warnings=[caveat.detail for caveat in caveats if not caveat.withholds_response],
        footer=f"MCIF {__version__}, revisions {revisions}. {RESEARCH_USE}.",
        created_at=created_at,
    )


def format_percent_change(change_percent: float) -> str:
    return f"{change_percent:+z.0f}%"


def format_focus_label(focus: NewFocus) -> str:
    return f"F{focus.number or ''}"


def _join_distinct(values: list[str | None]) -> str:
    """Join the values that the studies have, so that a report never hides a mismatch of patients."""
    return " and ".join(dict.fromkeys(filter(None, values)))


def _build_new_focus_section(new_foci: list[NewFocus], study: ComparedStudy) -> Section:
    entries = [
        (
            format_focus_label(focus),
            Focus(volume_ml=0, **focus.model_dump()),
            text.format_image_number(focus.image_number),
        )
        for focus in new_foci[: text.MAX_LISTED_FOCI]
    ]
    sentences = [text.format_focus_sentence(*entry) for entry in entries]
    return Section(
        f"{study.name}: new foci", sentences, build_focus_table(entries), text.format_omitted_foci(len(new_foci))
    )


def _build_search_section(study: ComparedStudy) -> Section:
    """State the extent of the search for foci, since a response says nothing of the body beyond it."""
    limits = describe_search_limits(study.result)
    return Section(f"{study.name}: other uptake", [text.format_focus_count(study.result), *limits] if limits else [])


def _build_comment_section(studies: Sequence[ComparedStudy]) -> Section:
    reviews = {study.name: study.result.review for study in studies}
    return Section(
        "Comments", [f"{name}: {review.comment}" for name, review in reviews.items() if review and review.comment]
    )
