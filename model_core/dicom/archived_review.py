"""Find and read the latest signed review that MCIF delivered into a study, as a SEG and an SR."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import get_args

from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import DT

from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.instances import MODALITY_BY_SOP_CLASS
from model_core.dicom.segmentations.structures import is_written_by_mcif
from model_core.dicom.study import Study
from model_core.dicom.writing import derived, sr
from model_core.dicom.writing.review_state import LesionState, ReviewState, read_review_state
from model_core.errors.study import InvalidMaskError
from model_core.options import Options
from model_core.result import NO_OFFSET, Kind, LesionGeometry, LesionOrigin, Point

TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
KINDS_BY_CODE: dict[str, Kind] = {derived.FINDINGS[kind].value: kind for kind in get_args(Kind)}


@dataclass(frozen=True)
class ArchivedLesion:
    segment_number: int
    tracking_uid: str
    label: str
    kind: Kind | None
    origin: LesionOrigin
    rule: str | None
    pet_offset_mm: Point | None
    geometry: LesionGeometry | None
    signed_values: dict[str, float]  # the SR's measurements, by Lesion field name


@dataclass(frozen=True)
class ArchivedReview:
    report_uid: str
    reviewer: str
    signed_at: datetime
    comment: str | None
    state: ReviewState
    series_uids: dict[str, str]  # of the images that were measured, by modality
    seg: Dataset
    lesions: list[ArchivedLesion]

    def merge_options(self, options: Options) -> Options:
        """Return `options` with the series, the region and the body size that the review used."""
        series_options = {
            "ct_series_uid": self.series_uids.get("CT") or self.series_uids.get("MR"),
            "pet_series_uid": self.series_uids.get("PT"),
            "use_pet": "PT" in self.series_uids,
        }
        return options.model_copy(update=series_options | self.state.options.model_dump(exclude_defaults=True))


def find_archived_review(study: Study) -> ArchivedReview | None:
    """Return the review that was signed last, or None. Raise InvalidMaskError if it is incomplete or damaged."""
    instances = {
        frame.instance_uid: frame.instance
        for series in study.series
        if not series.sop_modality
        for frame in series.frames
    }
    try:
        reports = [instance for instance in instances.values() if _is_signed_report(instance)]
        return _read_review(max(reports, key=_rank_report), instances) if reports else None
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InvalidMaskError("Its SEG or its SR lacks a required attribute, or is damaged.") from error


def _is_signed_report(instance: Dataset) -> bool:
    return (
        get_value(instance, "SOPClassUID") == uid.ComprehensiveSRStorage
        and get_value(instance, "VerificationFlag") == "VERIFIED"
        and is_written_by_mcif(instance)
    )


def _rank_report(report: Dataset) -> tuple[datetime, int]:
    """Rank by the time of the signature, then by the Series Number, which increases with the revision."""
    signed_at = DT(report.VerifyingObserverSequence[0].VerificationDateTime)
    return datetime.fromtimestamp(signed_at.timestamp(), UTC), int(report.SeriesNumber)


def _read_review(report: Dataset, instances: dict[str, Dataset]) -> ArchivedReview:
    series_uids, seg = {}, None
    for series_uid, reference in _iter_evidence(report):
        if modality := MODALITY_BY_SOP_CLASS.get(reference.ReferencedSOPClassUID):
            series_uids[modality] = series_uid
        elif reference.ReferencedSOPClassUID == uid.SegmentationStorage:
            seg = instances.get(reference.ReferencedSOPInstanceUID)
    if seg is None:
        raise InvalidMaskError("The SEG that its SR references is not in the study.")
    state, values, comment = read_review_state(report), {}, None
    for item in _iter_content(report):
        if item.ValueType == "TEXT" and item.TextValue.startswith(sr.REVIEW_COMMENT_PREFIX):
            comment = item.TextValue.removeprefix(sr.REVIEW_COMMENT_PREFIX)
        for child in item.get("ContentSequence", []):
            if _get_code(child, "ConceptNameCodeSequence") == TRACKING_UID.value:
                values[child.UID] = _read_measurements(item)
    return ArchivedReview(
        report_uid=str(report.SOPInstanceUID),
        reviewer=state.reviewer or str(report.VerifyingObserverSequence[0].VerifyingObserverName).rstrip("^"),
        signed_at=_rank_report(report)[0],
        comment=comment,
        state=state,
        series_uids=series_uids,
        seg=seg,
        lesions=_read_lesions(seg, state, values),
    )


def _read_lesions(
    seg: Dataset, state: ReviewState, values_by_tracking_uid: dict[str, dict[str, float]]
) -> list[ArchivedLesion]:
    segments = {segment.get("TrackingUID"): segment for segment in seg.SegmentSequence}
    lesions = []
    for tracking_uid, signed_values in values_by_tracking_uid.items():
        segment = segments[tracking_uid]
        rule = segment.get("SegmentAlgorithmName", "").partition(derived.RULE_ALGORITHM_PREFIX)[2] or None
        origins: dict[str, LesionOrigin] = {"AUTOMATIC": "model", "SEMIAUTOMATIC": "reader" if rule else "edited"}
        origin = origins.get(segment.SegmentAlgorithmType, "reader")
        lesion_state = state.lesions.get(tracking_uid) or LesionState(
            label=str(segment.get("SegmentDescription") or "lesion"),
            pet_offset_mm=None if origin == "reader" else NO_OFFSET,
        )
        lesions.append(
            ArchivedLesion(
                segment_number=int(segment.SegmentNumber),
                tracking_uid=str(tracking_uid),
                label=lesion_state.label,
                kind=KINDS_BY_CODE.get(_get_code(segment, "SegmentedPropertyTypeCodeSequence")),
                origin=origin,
                rule=rule,
                pet_offset_mm=lesion_state.pet_offset_mm,
                geometry=lesion_state.geometry,
                signed_values=signed_values,
            )
        )
    return lesions


def _read_measurements(group: Dataset) -> dict[str, float]:
    values = {}
    for item in (item for item in group.ContentSequence if item.ValueType == "NUM"):
        modifiers = [_get_code(modifier, "ConceptCodeSequence") for modifier in item.get("ContentSequence", [])]
        for name, (concept, _, derivation) in sr.MEASUREMENTS.items():
            is_same_concept = _get_code(item, "ConceptNameCodeSequence") == concept.value
            if is_same_concept and (derivation is None or derivation.value in modifiers):
                values[name] = float(item.MeasuredValueSequence[0].NumericValue)
    return values


def _iter_evidence(report: Dataset) -> Iterator[tuple[str, Dataset]]:
    """Yield the Series Instance UID and the reference of each instance that `report` lists as evidence."""
    for keyword in ("CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence"):
        for series in (series for study in report.get(keyword, []) for series in study.ReferencedSeriesSequence):
            yield from ((str(series.SeriesInstanceUID), reference) for reference in series.ReferencedSOPSequence)


def _iter_content(item: Dataset) -> Iterator[Dataset]:
    for child in item.get("ContentSequence", []):
        yield child
        yield from _iter_content(child)


def _get_code(item: Dataset, keyword: str) -> str:
    return str(item[keyword][0].get("CodeValue", "")) if item.get(keyword) else ""
