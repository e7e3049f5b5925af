"""Write the printed report as an Encapsulated PDF instance."""

from pydicom import Dataset

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.series.image_series import Series
from model_core.dicom.writing import derived
from model_core.dicom.writing.source import copy_patient_and_study
from model_core.result import Result


def build_encapsulated_pdf(ct: Series, pdf: bytes, result: Result) -> Dataset:
    """Wrap `pdf`. Like the SR, the instance is marked VERIFIED only if the revision has a named reviewer."""
    identity = copy_patient_and_study(ct)
    document = derived.create_object(result, derived.REPORT, identity)
    concept = make_dataset(CodeValue="18748-4", CodingSchemeDesignator="LN", CodeMeaning="Diagnostic Imaging Report")
    sr_reference = make_dataset(
        ReferencedSOPClassUID=derived.SR.sop_class,
        ReferencedSOPInstanceUID=derived.derive_instance_uid(result.result_uid, derived.SR),
    )
    document.update(
        make_dataset(
            ConversionType="WSD",
            ContentDate=None,
            AcquisitionDateTime=None,
            BurnedInAnnotation="YES",  # the document names the patient
            SourceInstanceSequence=[sr_reference],
            DocumentTitle=document.SeriesDescription,
            ConceptNameCodeSequence=[concept],
            VerificationFlag="VERIFIED" if result.review and result.review.reviewer else "UNVERIFIED",
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=pdf + b"\0" * (len(pdf) % 2),
            EncapsulatedDocumentLength=len(pdf),
        )
    )
    return derived.finalize_object(document, result, derived.REPORT, identity)
