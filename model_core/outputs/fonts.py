"""The font files of the rendered images and reports, from the weblate-fonts package."""

from importlib.resources import files

REGULAR_FONT, BOLD_FONT = "source-sans/ttf/SourceSans3-Regular", "source-sans/ttf/SourceSans3-Semibold"
# For text beyond Latin, Greek and Cyrillic: most alphabets, then Japanese, Chinese and Korean.
FALLBACK_FONTS = tuple(f"kurinto/ttf/KurintoSans{variant}-Rg" for variant in ("", "JP", "SC", "TC", "KR"))


def get_font_path(font: str) -> str:
    return str(files("weblate_fonts") / "static" / "weblate_fonts" / f"{font}.ttf")
