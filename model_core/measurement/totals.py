"""A study's totals, in which a voxel that several lesions share counts once."""

import numpy as np

from model_core.imaging.geometry import Array, BoundingBox, Volume
from model_core.result import Lesion, Summary
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from model_core.segmentation.threshold_rules import DEFAULT_PET_RULE


def summarize_lesions(masks: list[LesionMask], lesions: list[Lesion], scan: Scan) -> Summary:
    summary = Summary.from_lesions(lesions, has_pet=scan.suv is not None)
    if len(lesions) < 2:
        return summary
    totals = {"total_volume_ml": _compute_total_volume_ml(masks, lesions, scan)}
    if scan.suv and summary.total_mtv_ml is not None and summary.total_tlg is not None:
        repeated_mtv_ml, repeated_tlg = _measure_repeated_uptake(lesions, scan.suv)
        totals |= {
            "total_mtv_ml": summary.total_mtv_ml - repeated_mtv_ml,
            "total_tlg": summary.total_tlg - repeated_tlg,
        }
    return summary.model_copy(update={name: round(total, 4) for name, total in totals.items()})


def _compute_total_volume_ml(masks: list[LesionMask], lesions: list[Lesion], scan: Scan) -> float:
    """Sum each lesion's `volume_ml`, which may come from a finer grid, times its share that no larger lesion covers."""
    is_counted, total_ml = np.zeros(scan.ct.grid.shape, bool), 0.0
    for mask, lesion in sorted(zip(masks, lesions, strict=True), key=lambda pair: -pair[1].volume_ml):
        box, inside = mask.cropped.bounding_box, mask.cropped.mask.voxels
        repeated, voxel_ml = _mark_counted(is_counted, box, inside), scan.ct.grid.voxel_ml[box[0]]
        total_ml += lesion.volume_ml * (1 - _compute_integral(repeated, voxel_ml) / _compute_integral(inside, voxel_ml))
    return total_ml


def _measure_repeated_uptake(lesions: list[Lesion], suv: Volume) -> tuple[float, float]:
    """Return the MTV and TLG that a sum over `lesions` counts more than once."""
    is_counted, mtv_ml, tlg = np.zeros(suv.grid.shape, bool), 0.0, 0.0
    for lesion in lesions:
        if not (lesion.mtv_ml and lesion.suv_max):
            continue
        metabolic = CroppedMask.from_rle(lesion.pet_slices, suv.grid)
        box = metabolic.bounding_box
        active = metabolic.mask.voxels & (suv.voxels[box] > DEFAULT_PET_RULE.compute_suv_threshold(lesion.suv_max))
        repeated, voxel_ml = _mark_counted(is_counted, box, active), suv.grid.voxel_ml[box[0]]
        mtv_ml += _compute_integral(repeated, voxel_ml)
        tlg += _compute_integral(repeated * suv.voxels[box], voxel_ml)
    return mtv_ml, tlg


def _mark_counted(is_counted: Array, box: BoundingBox, inside: Array) -> Array:
    """Add `inside` to `is_counted[box]`, and return those of its voxels that were already set."""
    repeated: Array = is_counted[box] & inside
    is_counted[box] |= inside
    return repeated


def _compute_integral(values: Array, voxel_ml: Array) -> float:
    return float(values.sum(axis=(1, 2), dtype=float) @ voxel_ml)
