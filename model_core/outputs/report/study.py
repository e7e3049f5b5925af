"""Build the report of one study."""

from model_core import __version__
from model_core.dicom.parsing.frames import Frame
from model_core.dicom.writing import report_text as text
from model_core.dicom.writing.derived import RESEARCH_USE
from model_core.outputs.report.content import Report, Section
from model_core.outputs.report.findings import build_focus_section, build_lesion_section
from model_core.outputs.report.identity import (
    MAX_FIELD_LENGTH,
    NOT_STATED,
    describe_patient,
    drop_empty_fields,
    format_date,
    format_display_name,
)
from model_core.result import Result
from model_core.scan import Scan


def build_study_report(scan: Scan, result: Result) -> Report:
    header = scan.pair.ct.first_frame if scan.pair else None
    modality = f"{'PET/' * result.has_pet}{result.study.anatomy}"
    comment = result.review.comment if result.review else None
    model = f"model {result.model.name} {result.model.version}" if result.model else "no model"
    return Report(
        title=f"{modality} lesion report",
        patient=_describe_patient(header),
        study=_describe_study(header),
        status=text.format_review_line(result),
        is_signed=result.is_signed,
        alerts=[warning.detail for warning in result.warnings if warning.affects_suv],
        summary=_summarize_result(result),
        details=[
            Section("Protocol", _describe_protocol(header, result)),
            *([Section("Reference uptake", text.format_reference_lines(result))] if result.has_pet else []),
        ],
        findings=[
            build_lesion_section(scan, result),
            build_focus_section(scan, result),
            Section("Comment", [comment] if comment else []),
        ],
        warnings=[warning.detail for warning in result.warnings if not warning.affects_suv],
        footer=f"MCIF {__version__}, {model}, revision {result.revision}. {RESEARCH_USE}.",
        created_at=result.created_at,
    )


def _summarize_result(result: Result) -> list[str]:
    lesions, sentences = result.lesions, [result.format_headline()]
    if len(lesions) > 1 and (avid_count := sum(lesion.is_avid is True for lesion in lesions)):
        sentences.append(f"{avid_count} of {len(lesions)} {'is' if avid_count == 1 else 'are'} avid.")
    if lesions:
        largest = max(lesions, key=lambda lesion: lesion.longest_diameter_mm)
        sentences.append(
            f"Longest diameter {text.format_length(largest.longest_diameter_mm)} mm "
            f"(lesion {largest.id}, {text.format_lesion_location(largest)})."
        )
    if uptakes := [(lesion.suv_max, -lesion.id) for lesion in lesions if lesion.suv_max is not None]:
        suv_max, negated_id = max(uptakes)
        sentences.append(f"Highest SUVmax of a lesion {text.format_suv(suv_max)} (lesion {-negated_id}).")
    if result.has_pet:
        sentences += [text.format_totals(result)] * bool(lesions) + [text.format_focus_count(result)]
    if result.model and not result.is_signed:
        region = "the lungs only" if result.study.region == "lungs" else "the whole image"
        sentences.append(f"The model searched {region}. It can miss lesions, and report benign ones.")
    return sentences


def _describe_patient(header: Frame | None) -> dict[str, str]:
    if header is None:
        return {"Patient": f"{NOT_STATED} (NIfTI input)"}
    name, birth_date, sex = map(header.get_text, ("PatientName", "PatientBirthDate", "PatientSex"))
    return describe_patient(name, header.get_text("PatientID"), birth_date, sex)


def _describe_study(header: Frame | None) -> dict[str, str]:
    if header is None:
        return {}
    return drop_empty_fields(
        {
            "Study date": format_date(header.get_text("StudyDate")) or NOT_STATED,
            "Accession number": header.get_text("AccessionNumber") or NOT_STATED,
            "Study": header.get_text("StudyDescription"),
            "Referrer": format_display_name(header.get_text("ReferringPhysicianName")),
        }
    )


def describe_pet_protocol(result: Result) -> list[str]:
    study, method = result.study, result.study.suv
    if method is None:
        return []
    dose = f"{method.injected_dose_bq / 1e6:.0f} MBq" if method.injected_dose_bq else None
    weight = f"{method.patient_weight_kg:.0f} kg" if method.patient_weight_kg else None
    height = f"{method.patient_height_m:.2f} m" if method.patient_height_m else None
    lean_mass = f"SUL by {method.lean_mass_formula}" if method.lean_mass_kg else None
    return [
        *_join_known("Tracer", method.tracer, dose),
        *text.format_uptake_time(result),
        *_join_known("Body size", weight, height, lean_mass),
        *_join_known("PET", study.pet_scanner, study.pet_reconstruction),
    ]


def _describe_protocol(header: Frame | None, result: Result) -> list[str]:
    study, sentences = result.study, describe_pet_protocol(result)
    if header is None:
        return [*sentences, "NIfTI input. Slices are numbered from 0, in file order."]
    number = header.get_number("SeriesNumber")
    series = None if number is None else f"series {number:.0f}"
    sentences += _join_known(study.anatomy, series, study.ct_reconstruction)
    return [*sentences, f"Image numbers are those of this {study.anatomy} series."]


def _join_known(label: str, *parts: str | None) -> list[str]:
    """Return one sentence that lists the known `parts`, or none if all are unknown."""
    known = ", ".join(text.truncate_text(part, MAX_FIELD_LENGTH) for part in parts if part)
    return [f"{label}: {known}."] if known else []
