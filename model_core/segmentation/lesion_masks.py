"""Lesion masks before measurement, and their conversion to and from run-length encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pycocotools import mask as coco_mask

from model_core.dicom.uids import generate_uid
from model_core.imaging.geometry import Array, BoundingBox, Grid, Volume, find_bounding_box
from model_core.io.rle import compute_rle_bounding_box, decode_mask_slice, validate_masks
from model_core.result import Kind, Lesion, LesionGeometry, LesionOrigin, MaskSlice, Point, Rle


@dataclass(frozen=True)
class CroppedMask:
    """A mask on the CT grid or the PET grid, cropped to its bounding box."""

    bounding_box: BoundingBox
    mask: Volume

    @classmethod
    def from_array(cls, inside: Array, box: BoundingBox, ct_grid: Grid) -> Self:
        """Crop `inside`, a nonempty boolean array that spans `box` of `ct_grid`, to its nonzero voxels."""
        tight_box = find_bounding_box(inside)
        slices, rows, columns = (
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(box, tight_box, strict=True)
        )
        return cls((slices, rows, columns), Volume(inside[tight_box], ct_grid.crop((slices, rows, columns))))

    @classmethod
    def from_rle(cls, mask_slices: Sequence[MaskSlice], ct_grid: Grid) -> Self:
        validate_masks([mask_slices], ct_grid.shape)
        box = compute_rle_bounding_box(mask_slices)
        inside = np.zeros([span.stop - span.start for span in box], bool)
        for mask_slice in mask_slices:
            inside[mask_slice.slice_index - box[0].start] = decode_mask_slice(mask_slice)[box[1:]]
        return cls.from_array(inside, box, ct_grid)

    def to_rle(self, ct_grid: Grid) -> list[MaskSlice]:
        plane, mask_slices = np.zeros(ct_grid.shape[1:], np.uint8, order="F"), []
        for offset in np.flatnonzero(self.mask.voxels.any(axis=(1, 2))).tolist():
            plane[self.bounding_box[1:]] = self.mask.voxels[offset]
            mask_slices.append(
                MaskSlice(slice_index=self.bounding_box[0].start + offset, mask=Rle(**coco_mask.encode(plane)))
            )
        return mask_slices


@dataclass(frozen=True)
class LesionMask:
    """A lesion's mask and metadata: the input to measurement, from a model, a file, a seed point or a review."""

    cropped: CroppedMask
    origin: LesionOrigin = "reader"
    label: str = "lesion"
    kind: Kind | None = None
    rule: str | None = None
    score: float | None = None
    slice_scores: Mapping[int, float | None] = field(default_factory=dict)  # by slice_index
    tracking_uid: str = field(default_factory=generate_uid)
    source_mask: Volume | None = None  # the mask on its original grid, if that differs from the CT grid
    is_cut_off: bool = False  # `source_mask` extends beyond the CT, so it gives only the uptake
    geometry: LesionGeometry | None = None  # of the stored lesion, if this is its unchanged mask
    pet_offset_mm: Point | None = None  # to the lesion's uptake; None measures the mask exactly where it was drawn

    @classmethod
    def from_lesion(cls, lesion: Lesion, ct_grid: Grid, is_same_pet: bool = True) -> Self:
        return cls(
            CroppedMask.from_rle(lesion.slices, ct_grid),
            origin=lesion.origin or "model",  # release 0.1.0 stored no origin, and only the model's lesions
            label=lesion.label,
            kind=lesion.kind,
            rule=lesion.rule,
            score=lesion.score,
            slice_scores={lesion_slice.slice_index: lesion_slice.score for lesion_slice in lesion.slices},
            tracking_uid=lesion.tracking_uid,
            geometry=lesion.get_geometry(is_same_pet),
            pet_offset_mm=lesion.get_mask_offset(),
        )
