"""Render a report in a file format."""

from model_core.outputs.artifact_names import ReportFormat
from model_core.outputs.report.content import Report, ReportImages
from model_core.outputs.report.text import format_report_text


def render_report(report: Report, images: ReportImages, report_format: ReportFormat) -> bytes:
    if report_format == "txt":
        return format_report_text(report).encode()
    from model_core.outputs.report.pdf import render_pdf  # lazy import: ReportLab must not delay the SEG

    return render_pdf(report, images)
