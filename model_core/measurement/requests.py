"""Request schemas for measuring seed points or a mask file, and for reviews."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from model_core.errors.commands import InvalidOptionError
from model_core.limits import MAX_EXTENT_MM
from model_core.result import Kind, MaskSlice, Physiological
from model_core.segmentation.threshold_rules import ThresholdRule

MAX_SEED_POINTS = 200
MAX_LESIONS = 1000
MAX_FOCUS_LABELS = 1000
UID_PATTERN = r"^(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*))+$"

Millimetres = Annotated[float, Field(ge=-10 * MAX_EXTENT_MM, le=10 * MAX_EXTENT_MM)]
BoundedPoint = Annotated[tuple[Millimetres, Millimetres, Millimetres], Field(description="x, y, z in LPS millimetres.")]
RuleName = Annotated[str, Field(max_length=16, description="A percentage of SUVmax (41%), an SUV (suv2.5), or ct.")]


class RequestModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class MeasurementRequest(RequestModel):
    """The lesions to measure without a model: seed points, structures of a mask file, or both."""

    at: list[BoundedPoint] = Field([], max_length=MAX_SEED_POINTS, description="Seed points to segment lesions from.")
    rule: RuleName | None = Field(
        None, description="Threshold rule for the seed points. Default: 41% with a PET, and ct without."
    )
    structures: list[str] = Field([], max_length=100, description="Name patterns in the mask file. Default: all.")

    def check_consistency(self, has_mask: bool) -> None:
        """Raise if the rule is invalid, no lesion is specified or a field would have no effect. No image is read."""
        if self.rule:
            ThresholdRule.parse(self.rule)
        if not (has_mask or self.at):
            raise InvalidOptionError("Nothing to measure. Give a mask file (mask) or a seed point (at).")
        if self.structures and not has_mask:
            raise InvalidOptionError("structure selects structures of a mask file, and no mask was given.")
        if self.rule and not self.at:
            raise InvalidOptionError(
                "rule applies to seed points (at), and none was given. A mask is measured as it was drawn, and its "
                "uptake_volumes report the volumes above 41%, 50%, SUV 2.5 and SUV 4."
            )


class ReviewedLesion(RequestModel):
    """One lesion of a reviewed revision."""

    tracking_uid: str = Field(max_length=64, pattern=UID_PATTERN, description="Use a new UID to add a lesion.")
    kind: Kind | None = Field(None, description="Null removes it. Default: the lesion's last kind.")
    rule: RuleName | None = Field(None, description="The threshold rule that produced the mask, if it is unedited.")
    slices: list[MaskSlice] | None = Field(None, min_length=1, description="Default: the lesion's last mask.")
    pet_offset_mm: BoundedPoint | None = Field(
        None, description="Overrules the offset from the mask to its uptake. Default: unchanged while the mask is."
    )


class FocusLabel(RequestModel):
    """A reader's label for one entry of `other_uptake`."""

    suv_max_mm: BoundedPoint = Field(description="The focus's suv_max_mm, which identifies it in every revision.")
    physiological: Physiological | None = Field(description="Null states that the focus is not physiological.")


class Corrections(RequestModel):
    """The data needed to rebuild a revision from revision 1."""

    lesions: list[ReviewedLesion] = Field(description="A lesion without slices keeps its mask from revision 1.")
    rejected_lesions: list[ReviewedLesion] = Field([], description="Those that this review changed and rejected.")
    liver_mm: BoundedPoint | None = None
    focus_labels: list[FocusLabel] = []


class ReviewRequest(RequestModel):
    """A review: either the full list of lesions to keep, or the tracking UIDs of those to reject."""

    rejected: list[str] | None = Field(
        None,
        description="Tracking UIDs to reject. All other lesions of revision 1 and of the latest revision are accepted.",
    )
    lesions: list[ReviewedLesion] | None = Field(
        None, max_length=MAX_LESIONS, description="All lesions of the new revision, in id order."
    )
    rejected_lesions: list[ReviewedLesion] = Field(
        [], max_length=MAX_LESIONS, description="Rejected lesions whose new mask or kind is kept for a later review."
    )
    liver_mm: BoundedPoint | None = Field(
        None, description="Centre of the liver sphere. Null restores the automatic position. Default: unchanged."
    )
    focus_labels: list[FocusLabel] | None = Field(
        None,
        max_length=MAX_FOCUS_LABELS,
        description="All labels that readers have given to foci. Requires the right to sign. Default: unchanged.",
    )
    comment: str | None = Field(None, max_length=2000)

    @model_validator(mode="after")
    def _require_lesions(self) -> Self:
        if self.rejected is None and self.lesions is None:
            raise ValueError("give rejected or lesions")
        return self
