"""The fields that identify a report's patient."""

from model_core.dicom.parsing.frames import combine_date_time
from model_core.dicom.writing.report_text import truncate_text

NOT_STATED = "not stated"
MAX_FIELD_LENGTH = 200  # a Person Name has three groups of 64 characters
SEX_NAMES = {"F": "female", "M": "male", "O": "other"}


def describe_patient(name: str, patient_id: str | None, birth_date: str, sex: str) -> dict[str, str]:
    """Return the known fields by label. The arguments are DICOM values."""
    return drop_empty_fields(
        {
            "Patient": format_display_name(name),
            "Patient ID": patient_id or NOT_STATED,
            "Date of birth": format_date(birth_date),
            "Sex": SEX_NAMES.get(sex),
        }
    )


def drop_empty_fields(fields: dict[str, str | None]) -> dict[str, str]:
    return {label: truncate_text(value, MAX_FIELD_LENGTH) for label, value in fields.items() if value}


def format_date(dicom_date: str) -> str | None:
    date_time = combine_date_time(dicom_date, "00")
    return date_time.date().isoformat() if date_time else None


def format_display_name(person_name: str) -> str:
    """Return "Family, Given Middle" for each of the alphabetic, ideographic and phonetic forms that the name has."""
    forms = []
    for group in person_name.split("="):
        family, _, others = group.partition("^")
        forms.append(", ".join(filter(None, (family.strip(), " ".join(others.replace("^", " ").split())))))
    return " / ".join(filter(None, forms))
