"""Convert plain text in any script to ReportLab's paragraph markup."""

import re
import unicodedata
from functools import cache
from html import escape
from itertools import groupby

from reportlab.lib.abag import ABag
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont, shapeFragWord

from model_core.outputs.fonts import FALLBACK_FONTS, get_font_path
from model_core.outputs.report.text import to_single_line

RIGHT_TO_LEFT_CLASSES = "R", "AL"
RIGHT_TO_LEFT_LINE_LENGTH = 48  # characters; fits the narrowest paragraph that holds a name
# A word with a right-to-left letter is shaped in that direction, which would reverse its digits and Latin letters.
LEFT_TO_RIGHT_RUN = re.compile(r"([\da-zA-Z]+(?:[.,:/-]\d+)*%?)")


@cache
def register_font(font: str) -> TTFont:
    """Load `font` and register it under that name. The large fallback fonts are loaded only if a text needs them."""
    pdfmetrics.registerFont(loaded_font := TTFont(font, get_font_path(font)))
    return loaded_font


def to_markup(text: str, font: str) -> str:
    """Return markup that draws `text` literally, in `font` where it has the glyphs.

    A character that no font has is spelled as its code point, such as [U+20BB7].
    """
    line = to_single_line(unicodedata.normalize("NFC", text))
    if _has_glyphs(font, line):
        return escape(line)
    words = [part for word in line.split() for part in _split_mixed_directions(word)]
    return "<br/>".join(" ".join(_format_word(word, font) for word in line) for line in _to_visual_lines(words))


def _has_glyphs(font: str, text: str) -> bool:
    return register_font(font).face.charToGlyph.keys() >= set(map(ord, text))


def _is_right_to_left(word: str) -> bool:
    return any(unicodedata.bidirectional(character) in RIGHT_TO_LEFT_CLASSES for character in word)


def _split_mixed_directions(word: str) -> list[str]:
    return list(filter(None, LEFT_TO_RIGHT_RUN.split(word))) if _is_right_to_left(word) else [word]


def _to_visual_lines(words: list[str]) -> list[list[str]]:
    """Reverse each right-to-left phrase, which includes the numbers and punctuation between its words.

    A long phrase is broken into lines first, since breaking it afterwards would put its end on the first line.
    """
    lines: list[list[str]] = [[]]
    directions = "".join(
        "R" if _is_right_to_left(word) else "L" if any(map(str.isalpha, word)) else "N" for word in words
    )
    for run in re.finditer(r"R(?:N*R)*|.", directions):
        phrase: list[str] = []
        for word in words[run.start() : run.end()]:
            if phrase and len(" ".join([*phrase, word])) > RIGHT_TO_LEFT_LINE_LENGTH:
                lines[-1] += phrase[::-1]
                lines.append([])
                phrase = []
            phrase.append(word)
        lines[-1] += phrase[::-1]
    return lines


def _format_word(word: str, main_font: str) -> str:
    def find_font(text: str) -> str | None:
        return next((font for font in (main_font, *FALLBACK_FONTS) if _has_glyphs(font, text)), None)

    if font := find_font(word):
        return _format_run(word, font, main_font)
    runs = [_format_run("".join(characters), font, main_font) for font, characters in groupby(word, find_font)]
    return "".join(runs[::-1] if _is_right_to_left(word) else runs)


def _format_run(text: str, font: str | None, main_font: str) -> str:
    if font is None:
        return "".join(f"[U+{ord(character):04X}]" for character in text)
    if font == main_font:
        return escape(text)
    glyphs = _shape_text(text, register_font(font)) if font == FALLBACK_FONTS[0] else text
    return f'<font name="{font}">{escape(glyphs)}</font>'


def _shape_text(text: str, font: TTFont) -> str:
    """Return a character per glyph, from HarfBuzz: Arabic letters are joined, and all scripts are in visual order."""
    _, (_, shaped_text) = shapeFragWord([0, (ABag(fontName=font.fontName, fontSize=10), text)], features={})
    glyphs = "".join(iter(shaped_text))
    for code_point in map(ord, glyphs):  # ReportLab leaves the width of a glyph that it adds in font units
        font.face.charWidths[code_point] = font.pdfScale(font.face.hmetrics[font.face.charToGlyph[code_point]][0])
    return glyphs
