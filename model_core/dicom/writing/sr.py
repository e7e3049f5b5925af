"""Write the measurements as a TID 1500 structured report that references the SEG's segments."""

from itertools import takewhile

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.sr.coding import Code

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.parsing.instances import MANUFACTURER
from model_core.dicom.series.image_series import Series
from model_core.dicom.writing import derived
from model_core.dicom.writing.report_text import format_context_lines, format_review_line
from model_core.dicom.writing.source import REQUIRED_KEYWORDS, copy_patient_and_study
from model_core.result import Lesion, Result

PRIVATE_CODING_SCHEME = "99MCIF"
REVIEW_COMMENT_PREFIX = "The reviewer's comment: "  # identifies the comment in archived reports
SUV_BW = Code("126401", "DCM", "SUVbw"), Code("g/ml{SUVbw}", "UCUM", "Standardized Uptake Value body weight")
SUL = (
    Code("126405", "DCM", "SUVlbm(Janma)"),
    Code("g/ml{SUVlbm(Janma)}", "UCUM", "Standardized Uptake Value lean body mass (Janma)"),
)
MILLILITRE, MILLIMETRE = Code("ml", "UCUM", "milliliter"), Code("mm", "UCUM", "millimeter")
MEAN, PEAK = Code("373098007", "SCT", "Mean"), Code("126031", "DCM", "Peak Value Within ROI")
# (concept, unit, derivation) by Lesion field name. Those that only some lesions of a study may have come last.
MEASUREMENTS: dict[str, tuple[Code, Code, Code | None]] = {
    "volume_ml": (Code("118565006", "SCT", "Volume"), MILLILITRE, None),
    "longest_diameter_mm": (Code("103339001", "SCT", "Long axis"), MILLIMETRE, None),
    "short_axis_mm": (Code("103340004", "SCT", "Short axis"), MILLIMETRE, None),
    "mean_hu": (Code("112031", "DCM", "Attenuation Coefficient"), Code("[hnsf'U]", "UCUM", "Hounsfield unit"), MEAN),
    "suv_max": (*SUV_BW, Code("56851009", "SCT", "Maximum")),
    "suv_peak": (*SUV_BW, PEAK),
    "suv_mean": (*SUV_BW, MEAN),
    "sul_peak": (*SUL, PEAK),
    "mtv_ml": (Code("126032", "DCM", "Metabolic Volume"), MILLILITRE, None),
    "tlg": (Code("126033", "DCM", "Total Lesion Glycolysis"), Code("g", "UCUM", "gram"), None),
    # A private code: the standard concepts all imply a probability, but the score only ranks lesions.
    "score": (Code("SCORE", PRIVATE_CODING_SCHEME, "Model's ranking score"), Code("1", "UCUM", "no units"), None),
}
THRESHOLD_METHOD = Code("THRESHOLD41", PRIVATE_CODING_SCHEME, "Threshold at 41% of SUVmax")
MEASUREMENT_METHODS = {"mtv_ml": THRESHOLD_METHOD, "tlg": THRESHOLD_METHOD}
PROCEDURES = {
    "PT": Code("44139-4", "LN", "PET whole body"),
    "CT": Code("25045-6", "LN", "CT unspecified body region"),
    "MR": Code("25056-3", "LN", "MRI unspecified body region"),
}
DEVICE, PERSON = sr.CodedConcept("121007", "DCM", "Device"), sr.CodedConcept("121006", "DCM", "Person")
EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
FINDING, COMMENT = Code("121071", "DCM", "Finding"), Code("121106", "DCM", "Comment")


def build_sr(ct: Series, pet: Series | None, result: Result) -> Dataset:
    """Build the SR. It is marked VERIFIED only if the revision has a named reviewer."""
    identity = copy_patient_and_study(ct)
    reviewer = result.review.reviewer if result.review else None

    def make_header(sop_class: str, instance_uid: str, series_uid: str) -> Dataset:
        uids = {"SOPClassUID": sop_class, "SOPInstanceUID": instance_uid, "SeriesInstanceUID": series_uid}
        return make_dataset(StudyInstanceUID=identity.StudyInstanceUID, **uids)

    def make_derived_header(result_uid: str, kind: derived.SeriesKind) -> Dataset:
        return make_header(
            kind.sop_class, derived.derive_instance_uid(result_uid, kind), derived.derive_series_uid(result_uid, kind)
        )

    seg = make_derived_header(result.result_uid, derived.SEG)
    # highdicom copies these attributes from the evidence. finalize_object then sets the source's original bytes.
    seg.update(make_dataset(**dict.fromkeys(REQUIRED_KEYWORDS)))
    report = sr.MeasurementReport(
        observation_context=_build_observation_context(result, reviewer),
        procedure_reported=PROCEDURES[str((pet or ct).sop_modality)],
        imaging_measurements=[_build_measurement_group(lesion, ct, seg, result) for lesion in result.lesions]
        or [sr.MeasurementsAndQualitativeEvaluations(sr.TrackingIdentifier(identifier=derived.NO_FINDING))],
    )
    if not result.lesions:
        # highdicom requires a measurement group but TID 1500 does not, so remove the placeholder.
        del report[0].ContentSequence[-1]
    report[0].ContentSequence.append(_build_comments(result))
    images = {frame.instance_uid: frame for frame in (*ct.frames, *(pet.frames if pet else ()))}
    document = sr.ComprehensiveSR(
        evidence=[
            seg,
            *(
                make_header(frame.sop_class, name, frame.get_text("SeriesInstanceUID"))
                for name, frame in images.items()
            ),
        ],
        content=report[0],
        is_complete=True,
        previous_versions=[make_derived_header(result.review.predecessor_uid, derived.SR)] if result.review else None,
        coding_schemes=[CodingSchemeIdentificationItem(PRIVATE_CODING_SCHEME, responsible_organization=MANUFACTURER)],
        **derived.build_series_arguments(result, derived.SR),
    )
    if reviewer:
        document.VerificationFlag, document.PreliminaryFlag = "VERIFIED", "FINAL"
        document.VerifyingObserverSequence = [
            make_dataset(
                VerifyingObserverName=derived.format_person_name(reviewer),
                VerifyingObserverIdentificationCodeSequence=[],
                VerifyingOrganization="Not stated",
                VerificationDateTime=derived.get_creation_time(result, identity),
            )
        ]
    return derived.finalize_object(document, result, derived.SR, identity)


def _build_observation_context(result: Result, reviewer: str | None) -> sr.ObservationContext:
    device = sr.DeviceObserverIdentifyingAttributes(
        derived.derive_device_uid(result), name=derived.get_model_name(result)
    )
    person = (
        sr.ObserverContext(PERSON, sr.PersonObserverIdentifyingAttributes(derived.format_person_name(reviewer)))
        if reviewer
        else None
    )
    return sr.ObservationContext(person, sr.ObserverContext(DEVICE, device))


def _build_measurement_group(
    lesion: Lesion, ct: Series, seg: Dataset, result: Result
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    source = sr.SourceSeriesForSegmentation(ct.frames[lesion.slices[0].slice_index].get_text("SeriesInstanceUID"))
    algorithm, site = derived.get_segment_algorithm(lesion, result), derived.get_site_codes(lesion)
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(lesion.tracking_uid, derived.format_lesion_name(lesion)),
        referenced_segment=sr.ReferencedSegment(seg.SOPClassUID, seg.SOPInstanceUID, lesion.id, source_series=source),
        finding_type=derived.FINDINGS[lesion.kind],
        finding_sites=[sr.FindingSite(*site)] if site else None,
        algorithm_id=None
        if algorithm.type == "MANUAL"
        else sr.AlgorithmIdentification(algorithm.name, algorithm.version),
        measurements=_build_measurements(lesion, result),
    )


def _build_measurements(lesion: Lesion, result: Result) -> list[sr.Measurement]:
    """Return the study's measurements up to the first that `lesion` lacks, since viewers fill tables by position."""
    names = [name for name in MEASUREMENTS if any(getattr(other, name) is not None for other in result.lesions)]
    measurements = []
    for name in takewhile(lambda name: getattr(lesion, name) is not None, names):
        concept, unit, derivation = MEASUREMENTS[name]
        measurements.append(
            sr.Measurement(
                concept, getattr(lesion, name), unit, derivation=derivation, method=MEASUREMENT_METHODS.get(name)
            )
        )
    return measurements


def _build_comments(result: Result) -> sr.ContainerContentItem:
    review = result.review
    comments = [
        f"{derived.RESEARCH_USE}.",
        format_review_line(result),
        *([REVIEW_COMMENT_PREFIX + review.comment] if review and review.comment else []),
        *(warning.detail for warning in result.warnings),
        *format_context_lines(result),
    ]
    container = sr.ContainerContentItem(EVALUATIONS, relationship_type="CONTAINS")
    container.ContentSequence = sr.ContentSequence(
        [
            sr.TextContentItem(FINDING, result.format_headline(), "CONTAINS"),
            *(sr.TextContentItem(COMMENT, text, "CONTAINS") for text in comments),
        ]
    )
    return container
