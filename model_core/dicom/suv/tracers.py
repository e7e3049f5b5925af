"""Identify the tracer of a PET from all attributes that may name it."""

import re
from dataclasses import dataclass

from model_core.dicom.parsing.frames import Frame, get_first_item, select_distinct_frames
from model_core.result import AnalysisWarning

FLUORINE_HALF_LIFE_S = 6586.2
FDG_CODES = {"C-B1031", "35321007", "Y-X1743"}
FDG_PATTERN = re.compile(
    r"fdg|d[eé][sz]?oxy.*glu|glu[ck]o[sz]|gluscan|glucotrace|flucis|metatrace|steripet|efdege"
    r"|[脱去]氧葡萄?糖|デオキシグルコース|фдг|дезоксиглюкоз",
    re.IGNORECASE,
)
OTHER_TRACER_PATTERN = re.compile(
    r"psma|dcfpyl|pylarify|folastat|gozetotide|dota[- ]?(tate|toc|noc)|netspot|fapi|fmiso|misonidazole|cholin"
    r"|thymidine|dopa|fluciclovine|axumin|florbeta|flutemetamol|flortaucipir|flurpiridaz|estradiol|tyrosine"
    r"|methionin|ammonia|rubidium|gallium|zirconium|sodium[ _]fluoride"
    r"|(?<![a-z])(naf|flt|fch|fes|fet|faza|pib|ga-?68|68-?ga|zr-?89|89-?zr|cu-?64|64-?cu)(?![a-z])",
    re.IGNORECASE,
)
# Matches text that identifies no tracer: the nuclide alone, or a placeholder.
PLACEHOLDER_NAME_PATTERN = re.compile(
    r"fluor(ine)?\b|solution|unknown|other|none|anonymi[sz]ed|removed|n/a|\bf\b|f-?18|18-?f?|\W|_", re.IGNORECASE
)


@dataclass(frozen=True)
class Tracer:
    name: str | None  # "FDG", another tracer's name as in the header, or None if unspecified
    warnings: tuple[AnalysisWarning, ...] = ()


def get_injection_item(frame: Frame) -> Frame:
    return get_first_item(frame.get("RadiopharmaceuticalInformationSequence"))


def is_fluorine(half_life_s: float) -> bool:
    return abs(half_life_s / FLUORINE_HALF_LIFE_S - 1) < 0.01


def identify_tracer(frames: list[Frame]) -> Tracer:
    """Identify the tracer. If attributes conflict, the name quotes both, so that it matches no model's tracer."""
    injections = [
        get_injection_item(item) for item in select_distinct_frames(frames, "RadiopharmaceuticalInformationSequence")
    ]
    names = [item for injection in injections for item in _list_tracer_names(injection)]
    primary_sources = [*names, ("Series Description", frames[0].get_text("SeriesDescription"))]
    primary_sources += [
        ("Radionuclide Code", _get_code_item(item, "Radionuclide").get_text("CodeMeaning")) for item in injections
    ]
    # Study and protocol names may refer to another series, so they are only a fallback.
    fallback_sources = [
        ("Protocol Name", frames[0].get_text("ProtocolName")),
        ("Study Description", frames[0].get_text("StudyDescription")),
    ]
    half_life = injections[0].get_number("RadionuclideHalfLife") if injections else None
    nuclide = f"a nuclide with a half-life of {half_life:g} s" if half_life and not is_fluorine(half_life) else None
    for sources in (primary_sources, [] if names else fallback_sources):
        fdg_sources = [source for source, text in sources if FDG_PATTERN.search(text)]
        for source, text in sources:
            if OTHER_TRACER_PATTERN.search(text) and not FDG_PATTERN.search(text):
                return Tracer(f"{text} by its {source}, but FDG by its {fdg_sources[0]}" if fdg_sources else text)
        if fdg_sources:
            return _resolve_fdg_conflict(names, nuclide)
    return Tracer(names[0][1] if names else nuclide)


def _get_code_item(injection: Frame, keyword_prefix: str) -> Frame:
    return get_first_item(injection.get(f"{keyword_prefix}CodeSequence"))


def _list_tracer_names(injection: Frame) -> list[tuple[str, str]]:
    """Return (attribute name, text) for each radiopharmaceutical attribute that is not a placeholder."""
    code = _get_code_item(injection, "Radiopharmaceutical")
    coded = (
        "FDG"
        if code.get_text("CodeValue") in FDG_CODES and not OTHER_TRACER_PATTERN.search(code.get_text("CodeMeaning"))
        else ""
    )
    texts = {
        "Radiopharmaceutical (0018,0031)": injection.get_text("Radiopharmaceutical"),
        "Radiopharmaceutical Code (0054,0304)": coded or code.get_text("CodeMeaning"),
    }
    return [(source, text) for source, text in texts.items() if PLACEHOLDER_NAME_PATTERN.sub("", text)]


def _resolve_fdg_conflict(names: list[tuple[str, str]], other_nuclide: str | None) -> Tracer:
    """Resolve FDG versus an unknown name, which may be an FDG trade name or a new tracer that is coded as FDG."""
    unknown = [text for _, text in names if text.isascii() and not FDG_PATTERN.search(text)]
    if unknown and not any(FDG_PATTERN.search(text) for _, text in names):
        return Tracer(unknown[0])
    if (other := next(iter(unknown), other_nuclide)) is None:
        return Tracer("FDG")
    detail = f"The PET names its tracer both FDG and {other}. It was taken to be FDG."
    # Another name leaves the SUVs as they are, whereas another half-life changes the decay correction.
    warning = AnalysisWarning(code="tracer_uncertain", detail=detail, affects_suv=other_nuclide is not None)
    return Tracer("FDG", (warning,))
