"""The names and media types of a job's files."""

from typing import Literal

RESULT, SEG, SR, RTSTRUCT = "result.json", "seg.dcm", "sr.dcm", "rtstruct.dcm"
LABELS, SUMMARY, CAPTURE, OVERVIEW = "labels.nii.gz", "summary.png", "summary.dcm", "overview.npz"
PET_LABELS = "pet_labels.nii.gz"  # only for a study with a PET
REPORT_PDF, REPORT_TEXT, REPORT_DICOM = "report.pdf", "report.txt", "report.dcm"
PDF, TEXT = "application/pdf", "text/plain; charset=utf-8"
ReportFormat = Literal["pdf", "txt"]
REPORT_MEDIA_TYPES: dict[ReportFormat, str] = {"pdf": PDF, "txt": TEXT}
DICOM, GZIP, RAW = "application/dicom", "application/gzip", "application/octet-stream"
ARTIFACTS = {
    RESULT: "application/json",
    SEG: DICOM,
    SR: DICOM,
    RTSTRUCT: DICOM,
    LABELS: GZIP,
    PET_LABELS: GZIP,
    SUMMARY: "image/png",
    CAPTURE: DICOM,
    OVERVIEW: "application/zip",
    REPORT_TEXT: TEXT,
    REPORT_PDF: PDF,
    REPORT_DICOM: DICOM,
}
# Artifacts that are expensive, and therefore generated on the first request.
SLICES = "slices.zip"
ON_DEMAND_ARTIFACTS = {SLICES: "application/zip"}

# The analysed slices as NIfTI, for training datasets and other programs.
CT_IMAGE, SUV_IMAGE, LESION_IMAGE = IMAGES = "ct.nii.gz", "suv.nii.gz", "lesions.nii.gz"
# The scan's original voxels and geometry, for the review page's viewer.
GRID, CT_VOXELS, SUV_VOXELS = VIEWER_IMAGES = "grid.json", "ct.raw", "suv.raw"
KEY_SLICES = "key_slices.raw"  # the part that the viewer opens on; written with the artifacts of revision 1
IMAGE_TYPES = dict.fromkeys(IMAGES, GZIP) | {GRID: "application/json", CT_VOXELS: RAW, SUV_VOXELS: RAW, KEY_SLICES: RAW}
MASK_ARTIFACTS = frozenset({RESULT, SEG, "rtstruct.dcm", "labels.nii.gz"})  # each contains every lesion's mask


def list_artifact_names(has_pet: bool) -> list[str]:
    """Return the names of the `ARTIFACTS` that a study has."""
    return [name for name in ARTIFACTS if has_pet or name != PET_LABELS]
