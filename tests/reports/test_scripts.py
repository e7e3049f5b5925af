"""Text in any script is drawn with the right glyphs, in the right order."""

import re
import unicodedata

import pytest

from model_core.outputs.fonts import REGULAR_FONT
from model_core.outputs.report.markup import register_font, to_markup


def list_runs(text):
    """Return the (font, characters) runs of `text`, from left to right."""
    runs = re.findall(r'<font name="([^"]+)">([^<]*)</font>|<br/>|([^<]+)', to_markup(text, REGULAR_FONT))
    return [(font or REGULAR_FONT, characters or plain) for font, characters, plain in runs]


def get_visual_text(text):
    return "".join(characters for _, characters in list_runs(text))


@pytest.mark.parametrize(
    "name",
    ["Nguyễn, Łukasz", "Иванов, Әлия", "Παπαδόπουλος", "髙橋, たろう", "王, 小东", "張, 國榮", "홍, 길동", "ბერიძე"],
)
def test_each_character_is_drawn_in_a_font_that_has_it(name):
    assert get_visual_text(name) == name
    for font, characters in list_runs(name):
        assert all(register_font(font).face.charToGlyph[ord(character)] for character in characters)


def test_character_without_a_glyph_is_spelled_as_its_code_point():
    assert get_visual_text("\U0002a6a5田") == "[U+2A6A5]田"


def test_right_to_left_phrases_are_reversed_but_their_numbers_are_not():
    assert get_visual_text("Patient: שרון, דבורה") == "Patient: " + "שרון, דבורה"[::-1]
    assert get_visual_text("גוש 12.5מם בקע") == "עקב םמ 12.5 שוג"


def test_arabic_letters_are_joined():
    glyphs = get_visual_text("قباني")
    assert unicodedata.normalize("NFKC", glyphs[::-1]) == "قباني" != glyphs[::-1]
