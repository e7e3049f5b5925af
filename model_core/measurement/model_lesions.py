"""Turn a model's detections into lesion masks, each with the offset of its own uptake."""

from dataclasses import dataclass

from model_core.inference.detection import DetectedLesion, DetectedLesions
from model_core.inference.runtime import Model
from model_core.measurement.pet_offset import PetOffset, estimate_pet_offset
from model_core.result import OFFSET_UNCERTAIN_WARNING_CODE, AnalysisWarning, Point
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask


@dataclass(frozen=True)
class ModelMasks:
    lesions: list[LesionMask]
    subthreshold: list[LesionMask]
    warnings: list[AnalysisWarning]


def build_model_masks(detections: DetectedLesions, scan: Scan, model: Model) -> ModelMasks:
    lesions = detections.lesions

    def estimate_offset(detected: DetectedLesion) -> PetOffset | None:
        if scan.suv is None:
            return None
        other_masks = [other.mask for other in lesions if other is not detected]
        return estimate_pet_offset(detected.mask, other_masks, scan.ct, scan.suv, scan.pet_offset_mm)

    offsets = [estimate_offset(detected) for detected in lesions]
    return ModelMasks(
        [_to_lesion_mask(detected, offset, model) for detected, offset in zip(lesions, offsets, strict=True)],
        [_to_lesion_mask(detected, estimate_offset(detected), model) for detected in detections.subthreshold],
        [
            _make_uncertain_offset_warning(lesion_id, offset.doubtful_focus_mm)
            for lesion_id, offset in enumerate(offsets, start=1)
            if offset and offset.doubtful_focus_mm
        ],
    )


def _make_uncertain_offset_warning(lesion_id: int, focus_mm: Point) -> AnalysisWarning:
    detail = (
        "Lesion {} has a focus of uptake beside it, at ({:.0f}, {:.0f}, {:.0f}) mm, which was not measured. "
        "If the PET is offset and that focus is the lesion's, its SUVs are too low."
    )
    return AnalysisWarning(code=OFFSET_UNCERTAIN_WARNING_CODE, detail=detail.format(lesion_id, *focus_mm))


def _to_lesion_mask(detected: DetectedLesion, offset: PetOffset | None, model: Model) -> LesionMask:
    return LesionMask(
        CroppedMask(detected.bounding_box, detected.mask),
        origin="model",
        label=model.manifest.classes[detected.label - 1],
        score=detected.score,
        slice_scores=dict(enumerate(detected.slice_scores.tolist(), start=detected.bounding_box[0].start)),
        pet_offset_mm=offset.offset_mm if offset else None,
    )
