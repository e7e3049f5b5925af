"""Render a report as plain text, with one line per finding so that a RIS can wrap it."""

from model_core.outputs.report.content import RESEARCH_NOTICE, Report, Section


def format_report_text(report: Report) -> str:
    fields = [f"{label}: {value}" for label, value in (report.patient | report.study).items()]
    alerts = [f"Warning: {alert}" for alert in report.alerts]
    sections = [
        Section(report.title, [RESEARCH_NOTICE, *fields, report.status, *alerts]),
        Section("Summary", report.summary),
        *report.findings,
        *report.details,
        Section("Warnings", report.warnings),
    ]
    blocks = [
        [section.title.upper(), *section.sentences, *section.notes]
        for section in sections
        if section.sentences or section.notes
    ]
    return "\n\n".join("\n".join(map(to_single_line, block)) for block in [*blocks, [report.footer]]) + "\n"


def to_single_line(text: str) -> str:
    """Replace line breaks and other non-printable characters, so that user input cannot pose as a line of its own."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())
