"""Attributes common to all DICOM objects that MCIF writes: UIDs, equipment, dates and lesion codes."""

import re
from datetime import datetime
from typing import Any, NamedTuple

import highdicom
from pydicom import Dataset, uid
from pydicom.charset import convert_encodings
from pydicom.sr.coding import Code
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from model_core import __version__
from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.parsing.instances import MANUFACTURER
from model_core.dicom.uids import derive_uid
from model_core.dicom.writing.source import ASCII_PATTERN
from model_core.result import Lesion, Result

RESEARCH_USE = "For research use only"
NO_FINDING = "No finding"
RULE_ALGORITHM_PREFIX = f"{MANUFACTURER} rule "
MAX_COMMENT_BYTES = 10240

# Defined here because pydicom's code dictionary takes a second to import.
ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
LYMPH_NODE = Code("59441001", "SCT", "Lymph Node")
FINDINGS = {
    None: Code("52988006", "SCT", "Lesion"),
    "tumour": Code("108369006", "SCT", "Neoplasm"),
    "node": LYMPH_NODE,
    "metastasis": Code("14799000", "SCT", "Neoplasm, Secondary"),
}
LUNG = Code("39607008", "SCT", "Lung")
SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
NEIGHBOURHOOD_ANALYSIS = Code("123101", "DCM", "Neighborhood Analysis")
PROCESSING_ALGORITHM = Code("109102", "DCM", "Processing Equipment")


class SeriesKind(NamedTuple):
    sop_class: str
    modality: str
    number: int
    content: str
    salt: str = ""  # distinguishes the UIDs of two series with the same SOP class


SEG = SeriesKind(uid.SegmentationStorage, "SEG", 9001, "lesions")
SR = SeriesKind(uid.ComprehensiveSRStorage, "SR", 9002, "measurements")
RTSTRUCT = SeriesKind(uid.RTStructureSetStorage, "RTSTRUCT", 9003, "contours")
CAPTURE = SeriesKind(uid.SecondaryCaptureImageStorage, "OT", 9004, "summary")
SLICES = SeriesKind(uid.SecondaryCaptureImageStorage, "OT", 9005, "slices", " slices")
REPORT = SeriesKind(uid.EncapsulatedPDFStorage, "DOC", 9006, "report")


class SegmentAlgorithm(NamedTuple):
    """The algorithm that produced a mask. `type` is a Segment Algorithm Type (0062,0008)."""

    type: str
    name: str
    version: str = __version__
    family: Code = ARTIFICIAL_INTELLIGENCE


def get_segment_algorithm(lesion: Lesion | None, result: Result) -> SegmentAlgorithm:
    """Return the algorithm that segmented `lesion`, or that produced the empty `result` if `lesion` is None."""
    origin = (lesion.origin or "model") if lesion else "reader" if result.review else "model"
    if result.model and origin != "reader":
        return SegmentAlgorithm(
            "AUTOMATIC" if origin == "model" else "SEMIAUTOMATIC", get_model_name(result), result.model.version
        )
    if lesion and lesion.rule:
        return SegmentAlgorithm("SEMIAUTOMATIC", RULE_ALGORITHM_PREFIX + lesion.rule, family=NEIGHBOURHOOD_ANALYSIS)
    return SegmentAlgorithm("MANUAL", "Outlined by a reader")


def get_model_name(result: Result) -> str:
    return result.model.name[:64] if result.model else MANUFACTURER


def format_person_name(reviewer: str) -> str:
    """Format `reviewer` as the family name of a PN. Without the trailing caret it would parse as a retired form."""
    return re.sub(r"[\\^=]", " ", reviewer)[:63] + "^"


def format_lesion_name(lesion: Lesion | None) -> str:
    return f"Lesion {lesion.id}" if lesion else NO_FINDING


def describe_lesion(lesion: Lesion | None) -> str:
    return (lesion.kind or lesion.label[:256]) if lesion else NO_FINDING


def get_site_codes(lesion: Lesion) -> tuple[Code, Code | None] | None:
    """Return the (anatomic region, laterality) codes of `lesion`, or None if its site is unknown."""
    if lesion.kind == "node":
        return LYMPH_NODE, None
    return (LUNG, SIDES[lesion.side]) if lesion.site == "lung" else None


def format_warnings(result: Result, max_bytes: int = MAX_COMMENT_BYTES) -> str:
    """Return the research notice and the warnings. If that exceeds `max_bytes`, list only the warning codes."""
    full_text = " ".join([f"{RESEARCH_USE}.", *(f"Warning: {warning.detail}" for warning in result.warnings)])
    codes = f"{RESEARCH_USE}. Warnings: {', '.join(dict.fromkeys(warning.code for warning in result.warnings))}."
    return full_text if len(full_text.encode()) <= max_bytes else codes[:max_bytes]


def get_creation_time(result: Result, identity: Dataset) -> datetime:
    """Return the result's creation time in the time zone of `identity`, or in the local one if that states none."""
    offset = identity.get("TimezoneOffsetFromUTC")
    time_zone = datetime.strptime(offset, "%z").tzinfo if offset else None
    return result.created_at.astimezone(time_zone).replace(microsecond=0)


def derive_device_uid(result: Result) -> str:
    """Return a UID that depends only on the MCIF version and the model's SHA-256."""
    return derive_uid(MANUFACTURER, __version__, result.model.sha256 if result.model else "")


def derive_series_uid(result_uid: str, kind: SeriesKind) -> str:
    return derive_uid(result_uid, kind.sop_class + kind.salt, "series")


def derive_instance_uid(result_uid: str, kind: SeriesKind, number: int = 1) -> str:
    return derive_uid(result_uid, kind.sop_class + kind.salt, "instance" if number == 1 else f"instance {number}")


def build_series_arguments(result: Result, kind: SeriesKind, number: int = 1) -> dict[str, Any]:
    """Return the series, instance and equipment keyword arguments common to all highdicom constructors."""
    state = "reviewed" if result.is_signed else "not reviewed"
    return {
        "series_instance_uid": derive_series_uid(result.result_uid, kind),
        "series_number": kind.number + 10 * (result.revision - 1),
        "series_description": f"MCIF {kind.content}, {state}, revision {result.revision} (research use only)",
        "sop_instance_uid": derive_instance_uid(result.result_uid, kind, number),
        "instance_number": number,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": get_model_name(result),
        "software_versions": __version__,
        "device_serial_number": result.model.sha256[:16] if result.model else __version__,
    }


def create_object(result: Result, kind: SeriesKind, identity: Dataset) -> Dataset:
    return highdicom.SOPClass(
        study_instance_uid=identity.StudyInstanceUID,
        sop_class_uid=kind.sop_class,
        modality=kind.modality,
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        **build_series_arguments(result, kind),
    )


def finalize_object(dataset: Dataset, result: Result, kind: SeriesKind, identity: Dataset) -> Dataset:
    """Add the dates, equipment and predecessor series, then the patient and study attributes from `identity`."""
    created_at = get_creation_time(result, identity)
    dataset.TimezoneOffsetFromUTC = f"{created_at:%z}"
    dataset.InstanceCreationDate, dataset.InstanceCreationTime = created_at.date(), created_at.time()
    dataset.SeriesDate, dataset.SeriesTime = created_at.date(), created_at.time()
    if "ContentDate" in dataset:
        dataset.ContentDate, dataset.ContentTime = created_at.date(), created_at.time()
    if result.review:
        dataset.RelatedSeriesSequence = [
            make_dataset(
                StudyInstanceUID=identity.StudyInstanceUID,
                SeriesInstanceUID=derive_series_uid(result.review.predecessor_uid, kind),
                PurposeOfReferenceCodeSequence=[],
            )
        ]
    equipment = highdicom.ContributingEquipment(
        manufacturer=MANUFACTURER,
        purpose_of_reference=PROCESSING_ALGORITHM,
        manufacturer_model_name=get_model_name(result),
        software_versions=[__version__, *([result.model.version] if result.model else [])],
        contribution_description=RESEARCH_USE,
    )
    equipment.DeviceUID = derive_device_uid(result)
    dataset.ContributingEquipmentSequence = [equipment]
    _sanitize_text(dataset, identity.get("SpecificCharacterSet"))
    dataset.update(identity)
    if kind not in (SEG, RTSTRUCT, SLICES):
        del dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator
    return dataset


def _sanitize_text(dataset: Dataset, character_set: str | list[str] | None) -> None:
    """Replace non-printable characters and those that `character_set` cannot encode. Text may contain user input."""
    encoding = convert_encodings(character_set)[0] if isinstance(character_set, str) else "ascii"
    for element in dataset:
        if element.VR == "SQ":
            for item in element.value:
                _sanitize_text(item, character_set)
        elif (
            element.VR in CUSTOMIZABLE_CHARSET_VR
            and element.VM == 1
            and not ASCII_PATTERN.fullmatch(str(element.value))
        ):
            text = "".join(character if character.isprintable() else " " for character in str(element.value))
            element.value = text.encode(encoding, "replace").decode(encoding)
