"""Lay out a report on A4 pages with ReportLab."""

import io
from functools import partial
from itertools import batched
from threading import Lock

import numpy as np
from PIL.Image import Image
from reportlab import platypus, rl_config
from reportlab.lib.colors import Color, HexColor
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase.pdfmetrics import stringWidth
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Paragraph, Spacer

from model_core.outputs.fonts import BOLD_FONT, REGULAR_FONT
from model_core.outputs.report.content import RESEARCH_NOTICE, KeyImage, Report, ReportImages, Section, Table
from model_core.outputs.report.markup import register_font, to_markup

MARGIN, FOOTER_HEIGHT = 15 * mm, 22 * mm
BODY_WIDTH = A4[0] - 2 * MARGIN
MAX_PROJECTION_HEIGHT, GAP = 120 * mm, 3 * mm
KEY_IMAGE_COLUMNS, JPEG_QUALITY = 4, 90
CELL_PADDING, MAX_TEXT_COLUMN_WIDTH = 3, 30 * mm
INK, MUTED, ACCENT, RULE, PANEL = map(HexColor, ("#1a202c", "#5a6575", "#1f4e79", "#c9d1db", "#f1f4f8"))
CAUTION, CAUTION_PANEL, SIGNED_PANEL = map(HexColor, ("#8a4b00", "#fff3d6", "#e3f4e8"))

BODY = ParagraphStyle("body", fontName=REGULAR_FONT, fontSize=9.5, leading=12.5, textColor=INK)
STRONG = ParagraphStyle("strong", BODY, fontName=BOLD_FONT)
SMALL = ParagraphStyle("small", BODY, fontSize=8, leading=10, textColor=MUTED)
NOTICE = ParagraphStyle("notice", SMALL, fontName=BOLD_FONT, textColor=CAUTION, alignment=TA_RIGHT)
TITLE = ParagraphStyle("title", STRONG, fontSize=18, leading=22, textColor=ACCENT)
HEADLINE = ParagraphStyle("headline", STRONG, fontSize=11.5, leading=15)
HEADING = ParagraphStyle("heading", STRONG, fontSize=11, textColor=ACCENT, spaceBefore=9, spaceAfter=3)
CELL = ParagraphStyle("cell", BODY, fontSize=8.5, leading=10.5)
NO_PADDING = [(f"{side}PADDING", (0, 0), (-1, -1), 0) for side in ("LEFT", "RIGHT", "TOP", "BOTTOM")]
BASE_STYLE = [("VALIGN", (0, 0), (-1, -1), "TOP"), ("FONT", (0, 0), (-1, -1), REGULAR_FONT, 8.5, 10.5)]

rl_config.useA85 = 0  # ASCII85 is encoded in pure Python, and enlarges each image by a quarter
_font_lock = Lock()  # ReportLab's font objects are global, and not thread-safe


def render_pdf(report: Report, images: ReportImages) -> bytes:
    """Return the PDF, whose bytes depend only on the arguments."""
    with _font_lock:
        for font in (REGULAR_FONT, BOLD_FONT):
            register_font(font)
        frame = platypus.Frame(MARGIN, FOOTER_HEIGHT, BODY_WIDTH, A4[1] - MARGIN - FOOTER_HEIGHT, 0, 0, 0, 0)
        document = platypus.BaseDocTemplate(
            file := io.BytesIO(),
            pagesize=A4,
            pageTemplates=[platypus.PageTemplate(frames=[frame], onPage=partial(_draw_footer, report))],
            title=report.title,
            author="MCIF",
            creator="MCIF",
            subject=RESEARCH_NOTICE,
            lang="en",
            invariant=True,
            initialFontName=REGULAR_FONT,
        )
        document.build(_build_story(report, images), canvasmaker=_PageCountCanvas)
        return file.getvalue()


class _PageCountCanvas(Canvas):
    """Defines the form "page_count" once the number of pages is known. Each footer refers to it."""

    def save(self) -> None:
        page_count = self.getPageNumber() - 1
        self.beginForm("page_count")
        self.setFont(REGULAR_FONT, SMALL.fontSize)
        self.setFillColor(MUTED)
        self.drawString(A4[0] - MARGIN - 8, FOOTER_HEIGHT - 15, str(page_count))
        self.endForm()
        super().save()


def _draw_footer(report: Report, canvas: Canvas, document: platypus.BaseDocTemplate) -> None:
    canvas.setDateFormatter(lambda *_: f"D:{report.created_at:%Y%m%d%H%M%S}Z")
    canvas.setStrokeColor(RULE)
    canvas.line(MARGIN, FOOTER_HEIGHT - 4, A4[0] - MARGIN, FOOTER_HEIGHT - 4)
    canvas.setFont(REGULAR_FONT, SMALL.fontSize)
    canvas.setFillColor(MUTED)
    canvas.drawRightString(A4[0] - MARGIN - 8, FOOTER_HEIGHT - 15, f"Page {document.page} of ")
    canvas.doForm("page_count")
    identifiers = [*list(report.patient.items())[:2], *list(report.study.items())[:2]]
    lines = "  |  ".join(f"{label}: {value}" for label, value in identifiers), report.footer
    footer = Paragraph("<br/>".join(to_markup(line, REGULAR_FONT) for line in lines), SMALL)
    footer.drawOn(canvas, MARGIN, FOOTER_HEIGHT - 7 - footer.wrap(BODY_WIDTH - 22 * mm, 0)[1])


def _build_story(report: Report, images: ReportImages) -> list[Flowable]:
    title = platypus.Table(
        [[_build_paragraph(report.title, TITLE), _build_paragraph(RESEARCH_NOTICE, NOTICE)]],
        BODY_WIDTH / 2,
        style=[*BASE_STYLE, *NO_PADDING, ("VALIGN", (0, 0), (-1, -1), "MIDDLE")],
    )
    story = [title, Spacer(0, GAP), _build_identity(report), Spacer(0, GAP / 2)]
    story.append(_build_banner(report.status, SIGNED_PANEL if report.is_signed else CAUTION_PANEL))
    story += [_build_banner(f"Warning: {alert}", CAUTION_PANEL) for alert in report.alerts]
    story += [Spacer(0, GAP), *_build_body(report, images)]
    story += _build_section(Section("Warnings", report.warnings))
    key_images = images.key_images + images.reference_images
    if rows := [_build_key_image_row(row) for row in batched(key_images, KEY_IMAGE_COLUMNS, strict=False)]:
        story += [platypus.KeepTogether([_build_paragraph("Key images", HEADING), rows[0]]), *rows[1:]]
    return story + [_build_paragraph(note, SMALL) for note in images.notes]


def _build_paragraph(text: str, style: ParagraphStyle) -> Paragraph:
    return Paragraph(to_markup(text, style.fontName), style)


def _build_identity(report: Report) -> Flowable:
    """Return the patient's fields beside the study's."""
    columns = [
        platypus.Table(
            [[_build_paragraph(label, SMALL), _build_paragraph(value, STRONG)] for label, value in fields.items()],
            [26 * mm, BODY_WIDTH / 2 - 30 * mm],
            style=[*BASE_STYLE, *NO_PADDING, ("TOPPADDING", (0, 0), (0, -1), 1.5)],
        )
        if fields
        else ""
        for fields in (report.patient, report.study)
    ]
    return platypus.Table([columns], BODY_WIDTH / 2, style=[*BASE_STYLE, ("BACKGROUND", (0, 0), (-1, -1), PANEL)])


def _build_banner(text: str, colour: Color) -> Flowable:
    style = [*BASE_STYLE, ("BACKGROUND", (0, 0), (-1, -1), colour)]
    return platypus.Table([[_build_paragraph(text, STRONG)]], BODY_WIDTH, style=style, splitInRow=1)


def _build_body(report: Report, images: ReportImages) -> list[Flowable]:
    """Return the summary, the projection, the details and the findings. The details go beside a narrow projection."""
    headline, *sentences = report.summary
    summary = [_build_paragraph(headline, HEADLINE), *(_build_paragraph(sentence, BODY) for sentence in sentences)]
    details, findings = (
        [flowable for section in sections for flowable in _build_section(section)]
        for sections in (report.details, report.findings)
    )
    projection, width_fraction = images.projection, images.projection_width_fraction
    max_width = MAX_PROJECTION_HEIGHT * projection.width / projection.height
    image = _build_image(projection, min(width_fraction * BODY_WIDTH, max_width))
    if width_fraction == 1:
        return [*summary, Spacer(0, GAP), image, *findings, *details]
    widths = [image.drawWidth + 2 * GAP, BODY_WIDTH - image.drawWidth - 2 * GAP]
    style = [*BASE_STYLE, *NO_PADDING]
    return [platypus.Table([[image, summary + details]], widths, style=style, splitInRow=1), *findings]


def _build_section(section: Section) -> list[Flowable]:
    body = [_build_table(section.table)] if section.table else [_build_paragraph(s, BODY) for s in section.sentences]
    body += [_build_paragraph(note, ParagraphStyle("note", BODY, spaceBefore=3)) for note in section.notes]
    return [platypus.CondPageBreak(22 * mm), _build_paragraph(section.title, HEADING), *body] if body else []


def _build_table(table: Table) -> Flowable:
    def measure_column(heading: str, cells: list[str]) -> float:
        widths = [stringWidth(line, BOLD_FONT, CELL.fontSize) for line in heading.splitlines()]
        widths += [min(stringWidth(cell, REGULAR_FONT, CELL.fontSize), MAX_TEXT_COLUMN_WIDTH) for cell in cells]
        return float(max(widths)) + 2 * CELL_PADDING + 1

    widths = np.array(
        [measure_column(heading, cells) for heading, *cells in zip(table.headings, *table.rows, strict=True)]
    )
    is_numeric = np.array(table.is_numeric)
    spare_width = BODY_WIDTH - widths.sum()
    # Spare width is shared by all columns, whereas only the text columns can give up width, by wrapping.
    widths += (
        spare_width / len(widths) if spare_width > 0 else spare_width * ~is_numeric * widths / (widths @ ~is_numeric)
    )
    rows = [
        [cell if numeric else _build_paragraph(cell, CELL) for cell, numeric in zip(row, is_numeric, strict=True)]
        for row in table.rows
    ]
    style = [
        *BASE_STYLE,
        *((f"{side}PADDING", (0, 0), (-1, -1), CELL_PADDING) for side in ("LEFT", "RIGHT")),
        *((f"{side}PADDING", (0, 0), (-1, -1), 2) for side in ("TOP", "BOTTOM")),
        ("TEXTCOLOR", (0, 0), (-1, -1), INK),
        *(("ALIGN", (index, 0), (index, -1), "RIGHT") for index in np.flatnonzero(is_numeric).tolist()),
        ("FONTNAME", (0, 0), (-1, 0), BOLD_FONT),
        ("TEXTCOLOR", (0, 0), (-1, 0), MUTED),
        ("BACKGROUND", (0, 0), (-1, 0), PANEL),
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, RULE),
    ]
    return platypus.LongTable([table.headings, *rows], widths.tolist(), style=style, repeatRows=1)


def _build_key_image_row(key_images: tuple[KeyImage, ...]) -> Flowable:
    step = (BODY_WIDTH + GAP / 2) / KEY_IMAGE_COLUMNS
    cells = [
        [
            _build_image(key_image.image, step - GAP / 2),
            Paragraph(
                f'<font name="{BOLD_FONT}" color="{INK.hexval()}">{to_markup(key_image.title, BOLD_FONT)}</font>: '
                + to_markup(key_image.caption, REGULAR_FONT),
                ParagraphStyle("caption", SMALL, fontSize=7, spaceBefore=1),
            ),
        ]
        for key_image in key_images
    ]
    style = [*BASE_STYLE, *NO_PADDING, ("BOTTOMPADDING", (0, 0), (-1, -1), 4)]
    return platypus.Table([cells], step, style=style, hAlign="LEFT")


def _build_image(image: Image, width: float) -> platypus.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
    file.seek(0)
    return platypus.Image(file, width, width * image.height / image.width, hAlign="LEFT")
