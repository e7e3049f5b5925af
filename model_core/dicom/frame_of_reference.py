"""Decide whether a PET and a CT share their coordinates, from their Frame of Reference UIDs and their images."""

from model_core.dicom.series.ranking import SeriesPair
from model_core.errors.study import FramesOfReferenceDifferError
from model_core.imaging.alignment import measure_alignment
from model_core.imaging.geometry import Volume
from model_core.imaging.lungs import Lungs
from model_core.result import AnalysisWarning, PetAlignment

UNSTATED_WARNING = AnalysisWarning(
    code="registration_unstated",
    detail="The PET or the CT states no single Frame of Reference UID, and their images cannot be compared. They were "
    "acquired together, so their positions were taken to match. Check the fused image.",
)


def check_pet_alignment(
    pair: SeriesPair | None, ct: Volume, lungs: Lungs | None, suv: Volume, reject_mismatch: bool = True
) -> tuple[PetAlignment, list[AnalysisWarning]]:
    """Raise unless the UIDs of `pair` are equal or the images match, and warn if only the UIDs do.

    `pair` is None for NIfTI input, whose affines state a shared space as equal UIDs do. Without `reject_mismatch`,
    a mismatch is always a warning.
    """
    alignment = measure_alignment(ct, lungs, suv)
    is_stated = pair is None or pair.shares_frame_of_reference
    if alignment and not alignment.mismatch:
        offset_mm = tuple((alignment.offset_mm.round(1) + 0.0).tolist())  # adding 0.0 turns -0.0 into 0.0
        return PetAlignment(source="frame_of_reference" if pair and is_stated else "images", offset_mm=offset_mm), []
    unverified = PetAlignment(source="frame_of_reference", offset_mm=None)
    if alignment is None and (pair is None or pair.is_registered):
        return unverified, [] if is_stated else [UNSTATED_WARNING]
    evidence = alignment.mismatch if alignment else "they share too little anatomy to be compared"
    if reject_mismatch and not is_stated:
        raise FramesOfReferenceDifferError(
            "The PET and the CT do not share a Frame of Reference UID (0020,0052), and their images do not show that "
            f"they are aligned: {evidence}. Send the CT that was acquired with the PET, or set use_pet=false."
        )
    detail = f"The PET may be misaligned with the CT, or be of another scan: {evidence}. Check the fused image."
    return unverified, [AnalysisWarning(code="pet_misplaced", detail=detail)]
