"""Colours, fonts and text labels for rendered images."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

from model_core.outputs.fonts import REGULAR_FONT, get_font_path

BACKGROUND_COLOUR, TEXT_COLOUR, MUTED_COLOUR, WARNING_COLOUR = "#11151c", "#eef1f5", "#9aa5b4", "#ffcc66"
LABEL_FONT_SIZE = 15


def draw_orientation_labels(panel: Image.Image, font_size: int = LABEL_FONT_SIZE) -> None:
    draw = ImageDraw.Draw(panel)
    draw_label(draw, (8, panel.height / 2), "R", "lm", font_size=font_size)
    draw_label(draw, (panel.width - 8, panel.height / 2), "L", "rm", font_size=font_size)


def draw_label(
    draw: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    anchor: str,
    colour: str | tuple[int, int, int] = TEXT_COLOUR,
    font_size: int = LABEL_FONT_SIZE,
) -> None:
    x0, y0, x1, y1 = draw.textbbox(position, text, load_font(font_size), anchor)
    draw.rounded_rectangle((x0 - 3, y0 - 3, x1 + 3, y1 + 3), 3, BACKGROUND_COLOUR)
    draw.text(position, text, colour, load_font(font_size), anchor=anchor)


def shorten_text(text: str, max_width: float, font_size: int) -> str:
    """Return `text` as one line of at most `max_width` pixels, which ends in an ellipsis if it was cut."""
    font, line = load_font(font_size), " ".join(text.split())[: int(max_width)]
    if font.getlength(line) <= max_width:
        return line
    while line and font.getlength(f"{line}...") > max_width:
        line = line[:-1]
    return f"{line}..."


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load a font with accents, Greek, Cyrillic and arrows, which Pillow's default lacks."""
    return ImageFont.truetype(get_font_path(REGULAR_FONT), size)
