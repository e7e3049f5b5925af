"""A private element of a signed SR, with the inputs of the review that no standard attribute holds."""

from pydantic import BaseModel
from pydicom import Dataset

from model_core.options import Options
from model_core.result import Focus, LesionGeometry, Point, Result

PRIVATE_GROUP, PRIVATE_CREATOR, STATE_ELEMENT = 0x0099, "MCIF REVIEW 1", 0x01
BODY_SIZE_OPTIONS = {"patient_weight_kg", "patient_height_m", "patient_sex"}


class LesionState(BaseModel):
    label: str  # a segment's description holds the kind instead, if there is one
    pet_offset_mm: Point | None = None  # None: measured exactly where it was drawn
    geometry: LesionGeometry | None = None


class ReviewState(BaseModel):
    """Stored as JSON in archives, so fields may only be added."""

    reviewer: str | None = None  # in full, whereas a Person Name is limited to the study's character set
    options: Options = Options()  # the region, and the body size overrides that scale SUV and SUL
    liver_mm: Point | None = None  # the liver sphere's centre, if the reader placed it
    lesions: dict[str, LesionState] = {}  # by tracking UID
    labelled_foci: list[Focus] = []  # those that a reader labelled


def attach_review_state(report: Dataset, result: Result, options: Options) -> Dataset:
    if result.review and result.review.reviewer:
        liver = result.reference.liver
        state = ReviewState(
            reviewer=result.review.reviewer,
            options=Options(region=result.study.region, **options.model_dump(include=BODY_SIZE_OPTIONS)),
            liver_mm=liver.centre_mm if liver and liver.placed_by == "reader" else None,
            lesions={
                lesion.tracking_uid: LesionState(
                    label=lesion.label, pet_offset_mm=lesion.get_mask_offset(), geometry=lesion.get_geometry()
                )
                for lesion in result.lesions
            },
            labelled_foci=[focus for focus in result.other_uptake if focus.labelled_by == "reader"],
        )
        content = state.model_dump_json(exclude_defaults=True).encode()
        # OB, because the value then reads the same after a conversion to Implicit VR.
        block = report.private_block(PRIVATE_GROUP, PRIVATE_CREATOR, create=True)
        block.add_new(STATE_ELEMENT, "OB", content + b" " * (len(content) % 2))
    return report


def read_review_state(report: Dataset) -> ReviewState:
    """Return the state in `report`. It is empty for an SR of release 0.2, or one whose private tags were removed."""
    try:
        element = report.get_private_item(PRIVATE_GROUP, STATE_ELEMENT, PRIVATE_CREATOR)
    except KeyError:
        return ReviewState()
    return ReviewState.model_validate_json(element.value)
