"""Routes that preview a segmentation or a reference region without saving it."""

from typing import TYPE_CHECKING, Annotated, Self

from fastapi import APIRouter, Request
from pydantic import Field, model_validator

from model_core.measurement import requests
from model_core.result import AnalysisWarning, Lesion, MaskSlice, Record, ReferenceRegion
from service.api.dependencies import AuthorizedJob
from service.api.previews import get_preview_cache
from service.api.problems import describe_problems

if TYPE_CHECKING:
    from model_core.outputs.preview import MeasurementPreview

MaskSlices = Annotated[list[MaskSlice], Field(min_length=1)]

router = APIRouter(
    prefix="/v1/jobs/{id}", tags=["jobs"], responses=describe_problems(400, 401, 403, 404, 409, 413, 422, 503, 507)
)


class NewOutline(requests.RequestModel):
    """A seed point to segment from, a mask to measure, or a mask with a rule to segment it again."""

    at_mm: requests.BoundedPoint | None = None
    rule: requests.RuleName | None = Field(
        None, description="The threshold rule. Default for `at_mm`: 41% with a PET, otherwise ct."
    )
    slices: MaskSlices | None = None
    slices_rule: requests.RuleName | None = Field(
        None, description="The `rule` that a review would save with `slices`. It decides the PET offset."
    )
    pet_offset_mm: requests.BoundedPoint | None = Field(
        None, description="The offset at which to measure `slices`, as in a review. Default: automatic."
    )
    excluded: list[MaskSlices] = Field(
        [],
        max_length=requests.MAX_LESIONS,
        description="The masks of other lesions. The segmentation and its threshold omit them and their spill-out. "
        "An error message numbers them from 1.",
    )

    @property
    def is_segmentation(self) -> bool:
        return self.at_mm is not None or self.rule is not None

    @model_validator(mode="after")
    def _require_point_or_slices(self) -> Self:
        if (self.at_mm is None) == (self.slices is None):
            raise ValueError("set exactly one of at_mm and slices")
        if self.excluded and not self.is_segmentation:
            raise ValueError("excluded requires at_mm or rule")
        if self.pet_offset_mm and self.is_segmentation:
            raise ValueError("pet_offset_mm requires slices without rule")
        return self


class OutlineView(Record):
    lesion: Lesion
    warnings: list[AnalysisWarning]


class NewReference(requests.RequestModel):
    liver_mm: requests.BoundedPoint


@router.post("/outlines")
async def preview_outline(job: AuthorizedJob, body: NewOutline, request: Request) -> OutlineView:
    """Segment and measure a lesion, or measure a mask. Nothing is saved."""

    def build_view(preview: MeasurementPreview) -> OutlineView:
        if not body.is_segmentation:
            lesion = preview.measure(body.slices or [], body.slices_rule, body.pet_offset_mm)
            return OutlineView(lesion=lesion, warnings=[])
        lesion, warnings = preview.segment(body.at_mm, body.slices, body.rule, body.excluded)
        return OutlineView(lesion=lesion, warnings=warnings)

    return await get_preview_cache(request).run(request, job, build_view)


@router.post("/references")
async def preview_reference(job: AuthorizedJob, body: NewReference, request: Request) -> ReferenceRegion:
    """Measure the liver reference sphere centred at `liver_mm`. Nothing is saved."""
    return await get_preview_cache(request).run(request, job, lambda preview: preview.measure_liver(body.liver_mm))
