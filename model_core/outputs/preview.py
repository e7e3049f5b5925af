"""Segment and measure lesions on a job's viewer images, to preview a reader's edits before they are saved."""

from dataclasses import dataclass, replace
from typing import BinaryIO, Self

import numpy as np

from model_core.imaging.geometry import Volume
from model_core.imaging.lungs import segment_lungs
from model_core.io.rle import validate_masks
from model_core.measurement.lesions import measure_lesions
from model_core.measurement.liver_plausibility import check_liver_plausibility
from model_core.measurement.pet_offset import inherit_pet_offset
from model_core.measurement.reference_regions import measure_liver_at
from model_core.outputs.viewer_images import CT_DTYPE, SUV_DTYPE, ViewerGrid, ViewerGrids
from model_core.result import AnalysisWarning, Lesion, MaskSlice, Point, ReferenceRegion, Result
from model_core.scan import Scan
from model_core.segmentation.context import SegmentationContext
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from model_core.segmentation.seed_segmentation import segment_from_seed


@dataclass(frozen=True)
class MeasurementPreview:
    scan: Scan
    first_slice: int  # index of the first slice of `scan` in the full CT; nonzero if a large CT was cropped
    first_result: Result

    @classmethod
    def from_viewer_files(
        cls, grids: ViewerGrids, ct_file: BinaryIO, suv_file: BinaryIO | None, first_result: Result
    ) -> Self:
        """Memory-map `ct_file` and `suv_file`. The caller may close them afterwards."""
        ct = _map_volume(ct_file, CT_DTYPE, grids.ct)
        suv = _map_volume(suv_file, SUV_DTYPE, grids.suv) if suv_file and grids.suv else None
        lungs = segment_lungs(ct) if first_result.study.anatomy == "CT" else None
        return cls(Scan(ct, suv, lungs, first_result.study), grids.ct.first_slice, first_result)

    def segment(
        self, point: Point | None, slices: list[MaskSlice] | None, rule: str | None, excluded: list[list[MaskSlice]]
    ) -> tuple[Lesion, list[AnalysisWarning]]:
        """Segment a new lesion at `point`, or the lesion with the mask `slices` again, outside the `excluded` masks."""
        self.validate_masks(excluded)
        context = SegmentationContext(
            [self._decode_mask(other).mask for other in excluded], self._decode_mask(slices).mask if slices else None
        )
        mask, warnings = segment_from_seed(self.scan, point, rule, context)
        return self._measure_mask(mask), warnings

    def measure(self, slices: list[MaskSlice], rule: str | None = None, pet_offset_mm: Point | None = None) -> Lesion:
        return self._measure_mask(LesionMask(self._decode_mask(slices), rule=rule), pet_offset_mm)

    def measure_liver(self, centre_mm: Point) -> ReferenceRegion:
        region = measure_liver_at(self.scan, centre_mm)
        check_liver_plausibility(self.scan, region)
        return region

    def validate_masks(self, masks: list[list[MaskSlice]]) -> None:
        validate_masks([_shift_slice_indices(slices, -self.first_slice) for slices in masks], self.scan.ct.grid.shape)

    def _decode_mask(self, slices: list[MaskSlice]) -> CroppedMask:
        return CroppedMask.from_rle(_shift_slice_indices(slices, -self.first_slice), self.scan.ct.grid)

    def _measure_mask(self, mask: LesionMask, pet_offset_mm: Point | None = None) -> Lesion:
        if pet_offset_mm:
            mask = replace(mask, pet_offset_mm=pet_offset_mm)
        else:
            mask = inherit_pet_offset(mask, self.first_result, self.scan.suv)
        (lesion,) = measure_lesions([mask], self.scan, self.first_result.reference)
        return lesion.model_copy(update={"slices": _shift_slice_indices(lesion.slices, self.first_slice)})


def _map_volume(file: BinaryIO, dtype: np.dtype, viewer_grid: ViewerGrid) -> Volume:
    grid = viewer_grid.to_grid()
    return Volume(np.asarray(np.memmap(file, dtype, "r", shape=grid.shape)), grid)


def _shift_slice_indices[SliceT: MaskSlice](slices: list[SliceT], offset: int) -> list[SliceT]:
    return [mask_slice.model_copy(update={"slice_index": mask_slice.slice_index + offset}) for mask_slice in slices]
