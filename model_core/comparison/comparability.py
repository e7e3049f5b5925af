"""Check that two studies are of the same patient and meet the PERCIST conditions for comparing uptake."""

import re
from collections.abc import Iterator

from model_core.comparison.schemas import Caveat
from model_core.comparison.timepoint import PatientIdentity, Timepoint
from model_core.errors.cohorts import DifferentPatientsError
from model_core.result import UNCOVERED_WARNING_CODE, StudyUsed

MIN_UPTAKE_MINUTES, MAX_UPTAKE_GAP_MINUTES = 50, 15
MAX_DOSE_CHANGE_FRACTION = 0.2
MIN_CORRELATION = 0.6
# IDs that anonymizers give to every patient.
PLACEHOLDER_ID_PATTERN = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|[\W0]*", re.IGNORECASE)
LATEST_PLACEHOLDER_BIRTH_DATE = "19010101"


def make_blocking_caveat(code: str, detail: str) -> Caveat:
    return Caveat(code=code, detail=detail, withholds_response=True)


def check_same_patient(
    before: PatientIdentity, after: PatientIdentity, allow_different_patients: bool
) -> Iterator[Caveat]:
    """Raise unless both studies identify one patient or `allow_different_patients` is set, which yields a caveat."""
    patient_ids = [
        patient.patient_id
        for patient in (before, after)
        if patient.patient_id and not PLACEHOLDER_ID_PATTERN.fullmatch(patient.patient_id)
    ]
    birth_dates = {re.sub(r"\D", "", patient.birth_date) for patient in (before, after)}
    if len(set(patient_ids)) > 1:
        detail = f"The baseline's patient ID is {before.patient_id}, and the follow-up's is {after.patient_id}."
        caveat = make_blocking_caveat("different_patients", detail)
    elif {before.sex, after.sex} == {"F", "M"}:
        caveat = make_blocking_caveat("different_patients", "One study is of a woman, and the other of a man.")
    elif len(birth_dates) > 1 and min(birth_dates) > LATEST_PLACEHOLDER_BIRTH_DATE:
        caveat = make_blocking_caveat("different_patients", "The studies have different patient birth dates.")
    elif len(patient_ids) < 2:
        caveat = Caveat(code="patient_unstated", detail="A study has no patient ID, so they may be of two patients.")
    else:
        return
    if not allow_different_patients:
        raise DifferentPatientsError(f"{caveat.detail} If they are one patient, set allow_different_patients.")
    yield caveat


def check_studies(baseline: Timepoint, follow_up: Timepoint, correlation: float) -> Iterator[Caveat]:
    before, after = baseline.result.study, follow_up.result.study
    if before.study_date and after.study_date and after.study_date < before.study_date:
        yield make_blocking_caveat(
            "follow_up_is_earlier", f"The follow-up, of {after.study_date}, precedes the baseline. Swap them."
        )
    if before.study_instance_uid and before.study_instance_uid == after.study_instance_uid:
        yield Caveat(code="same_study", detail="The two results have the same Study Instance UID.")
    if correlation < MIN_CORRELATION:
        yield make_blocking_caveat(
            "poor_alignment", "The two CTs do not match, so lesions may be paired wrongly. See the comparison image."
        )
    if not (baseline.result.is_reviewed and follow_up.result.is_reviewed):
        yield Caveat(code="unreviewed", detail="The model's lesions were compared without a reader's review.")
    for name, timepoint in (("baseline", baseline), ("follow-up", follow_up)):
        for warning in timepoint.result.warnings:
            if warning.code != UNCOVERED_WARNING_CODE:  # check_lesion_coverage reports it
                fields = dict(warning) | {"detail": f"In the {name}: {warning.detail}"}
                is_blocking = warning.affects_suv or warning.code == "tracer_uncertain"  # PERCIST is for FDG
                yield Caveat(**fields, withholds_response=is_blocking)


def check_lesion_coverage(baseline: Timepoint, follow_up: Timepoint) -> Iterator[Caveat]:
    for name, timepoint in (("baseline", baseline), ("follow-up", follow_up)):
        for lesion in timepoint.uncovered_lesions:
            yield make_blocking_caveat(
                UNCOVERED_WARNING_CODE,
                f"The {name}'s PET does not cover its lesion {lesion.id}, whose uptake is unknown.",
            )


def has_same_peak_method(before: StudyUsed, after: StudyUsed) -> bool:
    return len({study.suv.peak_method if study.suv else None for study in (before, after)}) == 1


def check_protocols(before: StudyUsed, after: StudyUsed) -> Iterator[Caveat]:
    """Compare the PET acquisition protocols. Parameters missing from a header give a non-blocking caveat."""
    if not has_same_peak_method(before, after):
        yield make_blocking_caveat(
            "peak_methods_differ",
            "One result's SUVpeak is from a release before 0.3.0, whose method differs. Measure that study again.",
        )
    protocols = _get_protocol(before), _get_protocol(after)
    known = {
        name: (value, protocols[1][name])
        for name, value in protocols[0].items()
        if None not in (value, protocols[1][name])
    }
    if unknown := [name for name in protocols[0] if name not in known]:
        yield Caveat(code="protocol_unstated", detail=f"These could not be compared: {', '.join(unknown)}.")
    for name, values in known.items():
        match name, values:
            case "tracer", tracers if tracers != ("FDG", "FDG"):
                yield make_blocking_caveat(
                    "not_fdg", f"PERCIST is for FDG. The tracers are {tracers[0]} and {tracers[1]}."
                )
            case "uptake time", (float(first), float(second)):
                yield from _check_uptake_times(first, second)
            case "dose", (float(first), float(second)) if abs(second - first) > MAX_DOSE_CHANGE_FRACTION * first:
                detail = (
                    f"The doses are {first / 1e6:.0f} and {second / 1e6:.0f} MBq. PERCIST requires them within 20%."
                )
                yield make_blocking_caveat("doses_differ", detail)
            case "scanner" | "reconstruction", (first, second) if first != second:
                yield make_blocking_caveat(
                    f"{name}s_differ", f"PERCIST requires the same {name}. These are {first!r} and {second!r}."
                )


def _get_protocol(study: StudyUsed) -> dict[str, str | float | None]:
    method = study.suv
    return {
        "tracer": method.tracer if method else None,
        "uptake time": method.uptake_minutes if method else None,
        "dose": method.injected_dose_bq if method else None,
        "scanner": study.pet_scanner,
        "reconstruction": study.pet_reconstruction,
    }


def _check_uptake_times(first: float, second: float) -> Iterator[Caveat]:
    times = f"The uptake times are {first:.0f} and {second:.0f} minutes."
    if abs(second - first) > MAX_UPTAKE_GAP_MINUTES:
        yield make_blocking_caveat(
            "uptake_times_differ", f"{times} PERCIST requires them within {MAX_UPTAKE_GAP_MINUTES} minutes."
        )
    if min(first, second) < MIN_UPTAKE_MINUTES:
        yield make_blocking_caveat("uptake_time_short", f"{times} PERCIST requires {MIN_UPTAKE_MINUTES} or more.")
