"""Render a study's report as one image, without the patient's identifiers."""

import numpy as np
from PIL import Image, ImageDraw

from model_core.outputs.report.content import KeyImage, Report, ReportImages, Table
from model_core.outputs.text_overlay import (
    BACKGROUND_COLOUR,
    MUTED_COLOUR,
    TEXT_COLOUR,
    WARNING_COLOUR,
    load_font,
    shorten_text,
)

WIDTH, MARGIN, LINE_HEIGHT, GAP, TOP = 1280, 20, 24, 10, 64
PROJECTION_WIDTH = 400
RIGHT_COLUMN_LEFT = MARGIN + PROJECTION_WIDTH + 2 * GAP
MAX_KEY_IMAGES, MAX_ROWS = 9, 60
FONT_SIZE, COLUMN_GAP, MAX_COLUMN_WIDTH = 16, 22, 200
RULE_COLOUR = "#39424f"

type Line = tuple[str, str]  # text and colour


def draw_summary(report: Report, images: ReportImages) -> Image.Image:
    projection = images.projection.resize(
        (PROJECTION_WIDTH, round(images.projection.height * PROJECTION_WIDTH / images.projection.width))
    )
    warnings = [(f"Warning: {warning}", WARNING_COLOUR) for warning in (*report.alerts, *report.warnings)]
    details = [(" ".join(section.sentences), MUTED_COLOUR) for section in report.details]
    right_width, full_width = WIDTH - MARGIN - RIGHT_COLUMN_LEFT, WIDTH - 2 * MARGIN
    summary_lines = [(sentence, TEXT_COLOUR) for sentence in (report.status, *report.summary[1:])]
    key_images = images.key_images[: MAX_KEY_IMAGES - len(images.reference_images)] + images.reference_images
    right_column = _stack_images([_draw_lines(summary_lines, right_width), *_draw_image_rows(key_images, right_width)])
    header = Image.new("RGB", (full_width, TOP + max(projection.height, right_column.height)), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(header)
    draw.text((0, MARGIN), report.summary[0], TEXT_COLOUR, load_font(24))
    draw.text((full_width, MARGIN + 8), report.footer, MUTED_COLOUR, load_font(15), anchor="ra")
    header.paste(projection, (0, TOP))
    header.paste(right_column, (RIGHT_COLUMN_LEFT - MARGIN, TOP))
    tables = [_draw_table(section.table, full_width) for section in report.findings if section.table]
    notes = [(note, MUTED_COLOUR) for section in report.findings for note in section.notes]
    body = _stack_images([header, *tables, _draw_lines(warnings + notes + details, full_width)])
    image = Image.new("RGB", (WIDTH, body.height + GAP), BACKGROUND_COLOUR)
    image.paste(body, (MARGIN, 0))
    return image


def _stack_images(images: list[Image.Image]) -> Image.Image:
    tops = np.cumsum([0, *(image.height + GAP for image in images)]).tolist()
    stack = Image.new("RGB", (images[0].width, tops[-1] - GAP), BACKGROUND_COLOUR)
    for image, top in zip(images, tops, strict=False):
        stack.paste(image, (0, top))
    return stack


def _draw_lines(paragraphs: list[Line], width: int) -> Image.Image:
    lines = [(line, colour) for text, colour in paragraphs for line in _wrap_text(text, width)]
    image = Image.new("RGB", (width, len(lines) * LINE_HEIGHT), BACKGROUND_COLOUR)
    for index, (line, colour) in enumerate(lines):
        ImageDraw.Draw(image).text((0, index * LINE_HEIGHT), line, colour, load_font(FONT_SIZE))
    return image


def _wrap_text(text: str, width: int) -> list[str]:
    lines: list[str] = []
    line_width = float(width)
    for word in text.split():
        word_width = load_font(FONT_SIZE).getlength(f"{word} ")
        if line_width + word_width > width:
            lines.append("")
            line_width = 0
        lines[-1] += f"{word} "
        line_width += word_width
    return lines


def _draw_image_rows(key_images: list[KeyImage], width: int) -> list[Image.Image]:
    """Return rows of captioned images: two in a row for up to four images, and otherwise three."""
    column_count = 2 if len(key_images) <= 4 else 3
    step = (width + GAP) // column_count
    rows = []
    for index, key_image in enumerate(key_images):
        if index % column_count == 0:
            rows.append(Image.new("RGB", (width, step - GAP + LINE_HEIGHT), BACKGROUND_COLOUR))
        left = index % column_count * step
        rows[-1].paste(key_image.image.resize((step - GAP, step - GAP), Image.Resampling.BILINEAR), (left, 0))
        caption = shorten_text(f"{key_image.title}: {key_image.caption}", step - GAP, 15)
        ImageDraw.Draw(rows[-1]).text((left, step - GAP + 3), caption, TEXT_COLOUR, load_font(15))
    return rows


def _draw_table(table: Table, width: int) -> Image.Image:
    font, omitted_count = load_font(FONT_SIZE), len(table.rows) - MAX_ROWS
    rows = [[heading.replace("\n", " ") for heading in table.headings], *table.rows[:MAX_ROWS]]
    text_widths = np.array([max(map(font.getlength, column)) for column in zip(*rows, strict=True)])
    widths = text_widths.clip(max=MAX_COLUMN_WIDTH)
    gap = min(COLUMN_GAP, (width - widths.sum()) / len(widths))
    lefts = np.cumsum([0, *(widths[:-1] + gap)])
    image = Image.new("RGB", (width, (len(rows) + (omitted_count > 0)) * LINE_HEIGHT + GAP), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(image)
    draw.line((0, GAP + LINE_HEIGHT - 2, width, GAP + LINE_HEIGHT - 2), RULE_COLOUR)
    for line, cells in enumerate(rows):
        y, colour = GAP + line * LINE_HEIGHT, TEXT_COLOUR if line else MUTED_COLOUR
        for cell, left, cell_width, is_numeric in zip(cells, lefts, widths, table.is_numeric, strict=True):
            if is_numeric:
                draw.text((left + cell_width, y), cell, colour, font, anchor="ra")
            else:
                draw.text((left, y), shorten_text(cell, cell_width, FONT_SIZE), colour, font)
    if omitted_count > 0:
        draw.text((0, GAP + len(rows) * LINE_HEIGHT), f"and {omitted_count} more", MUTED_COLOUR, font)
    return image
