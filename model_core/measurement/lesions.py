"""Measure lesion masks and build the `Lesion` records of result.json."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.lung_site import classify_site
from model_core.imaging.mask_geometry import compute_centroid_mm, compute_volume_ml, sample_mask_on_grid
from model_core.io.rle import decode_mask_slice
from model_core.measurement.measurements import (
    compute_bounds_mm,
    compute_diameters_mm,
    compute_masked_mean,
    measure_metabolic_mask,
    measure_uptake,
)
from model_core.measurement.pet_offset import SIGNIFICANT_OFFSET_MM
from model_core.result import (
    NO_OFFSET,
    OFFSET_WARNING_CODE,
    UNCOVERED_WARNING_CODE,
    AnalysisWarning,
    Lesion,
    LesionSlice,
    MaskSlice,
    Reference,
)
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask


def measure_lesions(
    masks: list[LesionMask], scan: Scan, reference: Reference | None = None, first_id: int = 1
) -> list[Lesion]:
    """Measure `masks`. `reference` sets the SUV above which a lesion is avid."""
    max_normal_suv = (reference or Reference()).max_normal_suv
    return [_measure_lesion(number, mask, scan, max_normal_suv) for number, mask in enumerate(masks, start=first_id)]


def _measure_lesion(lesion_id: int, lesion: LesionMask, scan: Scan, max_normal_suv: float) -> Lesion:
    ct_mask = lesion.cropped.mask
    mask, geometry = ct_mask if lesion.is_cut_off else lesion.source_mask or ct_mask, lesion.geometry
    centroid = np.array(geometry.centroid_mm) if geometry else compute_centroid_mm(mask)
    longest, short_axis = compute_diameters_mm(ct_mask)
    measurements: dict[str, Any] = {
        "score": lesion.score,
        "centroid_mm": centroid,
        "box_mm": compute_bounds_mm(ct_mask),
        "volume_ml": geometry.volume_ml if geometry else compute_volume_ml(mask),
        "longest_diameter_mm": longest,
        "short_axis_mm": short_axis,
    } | (_measure_lesion_uptake(lesion, scan.suv, scan.ct.grid) if scan.suv else {})
    if scan.study.anatomy == "CT":
        measurements["mean_hu"] = compute_masked_mean(ct_mask, scan.ct.voxels[lesion.cropped.bounding_box])
    if scan.study.suv and "suv_peak" in measurements:
        measurements["sul_peak"] = scan.study.suv.to_sul(measurements["suv_peak"])
    if "suv_max" in measurements:
        measurements["is_avid"] = measurements["suv_max"] > max_normal_suv
    measured = Lesion(
        id=lesion_id,
        tracking_uid=lesion.tracking_uid,
        label=lesion.label,
        origin=lesion.origin,
        kind=lesion.kind,
        rule=lesion.rule,
        side="left" if centroid[0] > (scan.lungs.midline_mm if scan.lungs else 0.0) else "right",
        site=classify_site(ct_mask, scan.lungs) if scan.lungs else None,
        slices=[_build_lesion_slice(mask_slice, lesion, scan) for mask_slice in lesion.cropped.to_rle(scan.ct.grid)],
        **{name: round_measurement(value) for name, value in measurements.items()},
    )
    return measured.model_copy(update={"image_number": scan.get_image_number(find_key_point(scan, measured))})


def find_key_point(scan: Scan, lesion: Lesion) -> Array:
    """Return the lesion's centre in its key slice: the slice of its SUVmax or, without uptake, its largest slice."""
    grid = scan.ct.grid
    if lesion.suv_max_mm and lesion.mtv_ml:
        suv_max_index = grid.to_indices(np.subtract([lesion.suv_max_mm], lesion.pet_offset_mm or 0))[0, 0]
        mask_slice = min(lesion.slices, key=lambda mask_slice: abs(mask_slice.slice_index - suv_max_index))
    else:
        mask_slice = max(lesion.slices, key=lambda mask_slice: np.count_nonzero(decode_mask_slice(mask_slice)))
    x0, y0, x1, y1 = mask_slice.box
    return np.asarray(grid.to_points(np.array([[mask_slice.slice_index, (y0 + y1) / 2, (x0 + x1) / 2]]))[0])


def _measure_lesion_uptake(lesion: LesionMask, suv: Volume, ct_grid: Grid) -> dict[str, Any]:
    if lesion.geometry is None or (pet_slices := lesion.geometry.pet_slices) is None:
        return measure_uptake(lesion.source_mask or lesion.cropped.mask, suv, ct_grid, lesion.pet_offset_mm)
    if not pet_slices:
        return {}
    return measure_metabolic_mask(CroppedMask.from_rle(pet_slices, suv.grid), suv, ct_grid, lesion.pet_offset_mm)


def check_pet_coverage(lesions: list[Lesion], scan: Scan) -> list[AnalysisWarning]:
    """Return a warning if `scan` has a PET that does not cover all of `lesions`."""
    if not (scan.suv and (lesion_ids := [str(lesion.id) for lesion in lesions if lesion.suv_max is None])):
        return []
    detail = (
        f"The PET does not cover all of lesion {', '.join(lesion_ids)}, so the uptake there and the total MTV and TLG "
        "are unknown."
    )
    return [AnalysisWarning(code=UNCOVERED_WARNING_CODE, detail=detail)]


def describe_pet_offsets(lesions: list[Lesion]) -> list[AnalysisWarning]:
    """Return a warning for each lesion whose uptake was measured visibly apart from its mask."""
    detail = "The PET is offset at lesion {}, so its uptake was measured {:.0f} mm from its mask on the CT."
    return [
        AnalysisWarning(code=OFFSET_WARNING_CODE, detail=detail.format(lesion.id, distance_mm))
        for lesion in lesions
        if (distance_mm := np.linalg.norm(lesion.pet_offset_mm or NO_OFFSET)) >= SIGNIFICANT_OFFSET_MM
    ]


def round_measurement(value: Any) -> Any:
    """Round a float or an array to the four decimals of result.json. Return other types unchanged."""
    return np.round(value, 4).tolist() if isinstance(value, float | np.ndarray) else value


def _build_lesion_slice(mask_slice: MaskSlice, lesion: LesionMask, scan: Scan) -> LesionSlice:
    frame = scan.pair.ct.frames[mask_slice.slice_index] if scan.pair else None
    x, y, width, height = coco_mask.toBbox(mask_slice.mask.model_dump()).astype(int)
    return LesionSlice(
        sop_instance_uid=frame.instance_uid if frame else None,
        frame_number=frame.number if frame else None,
        slice_index=mask_slice.slice_index,
        score=round_measurement(lesion.slice_scores.get(mask_slice.slice_index)),
        box=(x, y, x + width, y + height),
        mask=mask_slice.mask,
    )


def build_label_map(lesions: list[Lesion], grid: Grid) -> Volume:
    """Return a label map of lesion ids on `grid`. Overlapping voxels get the id of the smaller lesion."""
    labels = np.zeros(grid.shape, np.min_scalar_type(len(lesions)))
    for lesion in sorted(lesions, key=lambda lesion: -lesion.volume_ml):
        for mask_slice in lesion.slices:
            x0, y0, x1, y1 = mask_slice.box
            labels[mask_slice.slice_index, y0:y1, x0:x1][decode_mask_slice(mask_slice)[y0:y1, x0:x1]] = lesion.id
    return Volume(labels, grid)


def build_pet_label_map(lesions: list[Lesion], ct_grid: Grid, pet_grid: Grid) -> Volume:
    """Return a label map of the metabolic masks on `pet_grid`. Overlapping voxels get the id of the smaller lesion.

    A lesion that has none, from an earlier release or partly outside the PET, contributes its mask on the CT.
    """
    labels = np.zeros(pet_grid.shape, np.min_scalar_type(len(lesions)))
    for lesion in sorted(lesions, key=lambda lesion: -lesion.volume_ml):
        slices, grid = (lesion.pet_slices, pet_grid) if lesion.pet_slices else (lesion.slices, ct_grid)
        mask = CroppedMask.from_rle(slices, grid).mask
        if labels[box := pet_grid.get_bounding_box(mask.grid.get_bounding_points())].size:
            labels[box][sample_mask_on_grid(mask, pet_grid.crop(box))] = lesion.id
    return Volume(labels, pet_grid)
