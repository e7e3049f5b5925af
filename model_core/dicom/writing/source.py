"""Copy patient and study attributes from the source CT, and build references to its slices."""

import re
from collections import defaultdict
from collections.abc import Iterable

from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VM, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, format_number_as_ds, is_valid_ds, validate_value

from model_core.dicom.parsing.frames import Frame, combine_date_time, get_value, make_dataset, parse_number, parse_time
from model_core.dicom.series.image_series import Series
from model_core.imaging.geometry import Array

UTF_8 = "ISO_IR 192"
ASCII_PATTERN = re.compile(r"[ -~\0]*")  # encoded identically in every character set
UTC_OFFSET_PATTERN = re.compile(r"[-+](0[0-9]|1[0-4])[0-5][0-9]")
REQUIRED_KEYWORDS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator",
)  # fmt: skip
OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID", "IssuerOfAccessionNumberSequence", "OtherPatientIDsSequence", "PatientAge",
    "PatientSize", "PatientWeight", "StudyDescription",
)  # fmt: skip
# (required, optional) keywords per module. A module is copied only if all its required attributes have values.
OPTIONAL_MODULES = (
    (("PatientIdentityRemoved", "DeidentificationMethod"), ()),
    (("PatientIdentityRemoved", "DeidentificationMethodCodeSequence"), ()),
    (
        ("ClinicalTrialSponsorName", "ClinicalTrialProtocolID", "ClinicalTrialSubjectID"),
        ("ClinicalTrialProtocolName", "ClinicalTrialSiteID", "ClinicalTrialSiteName"),
    ),
    (("ClinicalTrialTimePointID",), ()),
)


def copy_patient_and_study(ct: Series) -> Dataset:
    """Return the patient and study attributes of `ct`, omitting values that violate the standard.

    Text is copied byte for byte, even if it does not match the declared character set, so that a PACS matches the
    new objects to the source study. UTF-8 is declared only if all copied text is ASCII.
    """
    instance, identity = ct.first_frame.instance, Dataset()
    # pydicom decodes an element in place on access, so read from a copy.
    source = Dataset(dict(instance.items()))
    is_implicit, is_little = instance.original_encoding
    source.set_original_encoding(is_implicit, is_little, instance.original_character_set)
    keywords = [
        *REQUIRED_KEYWORDS,
        *(keyword for keyword in OPTIONAL_KEYWORDS if _get_valid_value(source, keyword) is not None),
    ]
    for required, optional in OPTIONAL_MODULES:
        if all(_get_valid_value(source, keyword) is not None for keyword in required):
            keywords += [*required, *optional]
    for keyword in keywords:
        value, vr = _get_valid_value(source, keyword), dictionary_VR(keyword)
        if value is not None and vr in CUSTOMIZABLE_CHARSET_VR and not _has_excess_values(source, keyword):
            value = _get_original_bytes(instance.get_item(keyword)) or value
        identity.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    elements = (element for element in identity.iterall() if element.VR in CUSTOMIZABLE_CHARSET_VR)
    texts = (text for element in elements for text in (element.value if element.VM > 1 else [element.value]))
    if all(ASCII_PATTERN.fullmatch(_decode_latin_1(text)) for text in texts):
        identity.SpecificCharacterSet = UTF_8
    elif character_set := get_value(source, "SpecificCharacterSet"):
        identity.SpecificCharacterSet = character_set
    if UTC_OFFSET_PATTERN.fullmatch(utc_offset := ct.first_frame.get_text("TimezoneOffsetFromUTC")):
        identity.TimezoneOffsetFromUTC = utc_offset
    identity.StudyInstanceUID = instance.StudyInstanceUID
    identity.FrameOfReferenceUID = ct.frame_of_reference or uid.generate_uid(entropy_srcs=[ct.uid])
    return identity


def build_frame_reference(frame: Frame) -> Dataset:
    reference = make_dataset(ReferencedSOPClassUID=frame.sop_class, ReferencedSOPInstanceUID=frame.instance_uid)
    if frame.number:
        reference.ReferencedFrameNumber = frame.number
    return reference


def group_by_series(frames: Iterable[Frame]) -> dict[str, list[Frame]]:
    """Group frames by Series Instance UID. One stack may span several series."""
    groups = defaultdict(list)
    for frame in frames:
        groups[frame.get_text("SeriesInstanceUID")].append(frame)
    return groups


def build_instance_references(frames: list[Frame]) -> list[Dataset]:
    """Return one SOP instance reference for each distinct instance of `frames`."""
    classes = {frame.instance_uid: frame.sop_class for frame in frames}
    return [
        make_dataset(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=instance_uid)
        for instance_uid, sop_class in classes.items()
    ]


def format_decimal_strings(numbers: Array) -> list[str]:
    return [format_number_as_ds(float(number)) for number in numbers]


def _get_valid_value(source: Dataset, keyword: str) -> object:
    value, vr = get_value(source, keyword), dictionary_VR(keyword)
    if value is None:
        return None
    if vr == "SQ":
        try:
            return [_copy_item(item) for item in value]
        except Exception:  # pydicom raises arbitrary exception types for damaged items
            return None
    if vr == "DA" and not (re.fullmatch(r"\d{8}", str(value)) and combine_date_time(value, "00")):
        return None
    if vr == "DS":
        if (number := parse_number(value)) is None:
            return None
        return str(value) if is_valid_ds(str(value)) else format_number_as_ds(number)
    if keyword == "PatientSex":
        return value if value in ("M", "F", "O") else None
    if vr == "TM" and parse_time(value) is not None:
        value = str(value).replace(":", "")
    texts = [str(part) for part in value] if source[keyword].VM > 1 else [str(value)]
    texts = texts[:1] if dictionary_VM(keyword) == "1" else texts
    try:
        for text in texts:
            validate_value(vr, text, config.RAISE)
    except ValueError:
        # A PACS matches studies by these attributes, so even an invalid value must equal the source's.
        if keyword not in ("PatientID", "PatientName", "AccessionNumber"):
            return None
    return texts if len(texts) > 1 else texts[0]


def _has_excess_values(source: Dataset, keyword: str) -> bool:
    return dictionary_VM(keyword) == "1" and source[keyword].VM > 1


def _copy_item(item: Dataset) -> Dataset:
    """Copy a sequence item without its private attributes, preserving the original bytes of text values."""
    copy = Dataset()
    for tag, stored in list(item.items()):
        if not tag.is_private:
            element = Dataset({tag: stored})[tag]
            value = [_copy_item(nested_item) for nested_item in element.value] if element.VR == "SQ" else element.value
            value = (element.VR in CUSTOMIZABLE_CHARSET_VR and _get_original_bytes(stored)) or value
            copy.add(DataElement(tag, element.VR, value, validation_mode=config.IGNORE))
    return copy


def _get_original_bytes(stored: DataElement | RawDataElement) -> bytes | None:
    """Return the encoded bytes of a text value, or None once it is decoded. A PersonName always retains them."""
    value = getattr(stored.value, "original_string", stored.value)
    return value if isinstance(value, bytes) else None


def _decode_latin_1(text: object) -> str:
    text = getattr(text, "original_string", None) or text
    return text.decode("latin-1") if isinstance(text, bytes) else str(text)
