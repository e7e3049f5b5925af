"""Segment a lesion from a seed point and a threshold rule, on PET or CT."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from model_core.errors.files import NothingToSegmentError
from model_core.imaging.geometry import (
    Array,
    BoundingBox,
    Grid,
    Volume,
    find_bounding_box,
    get_padded_bounding_box,
    get_spacing_mm,
)
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.lung_site import fill_lung_mask
from model_core.imaging.lungs import Lungs
from model_core.imaging.mask_geometry import compute_volume_ml, sample_mask_on_grid
from model_core.imaging.resampling import resample, resample_labels
from model_core.inference.refinement.seed_points import segment_lung_lesion
from model_core.result import LEAKED_WARNING_CODE, SPLIT_WARNING_CODE, AnalysisWarning, Point
from model_core.scan import Scan
from model_core.segmentation.context import SegmentationContext, find_seed_in_mask
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from model_core.segmentation.threshold_rules import COLD_SUV, DEFAULT_CT_RULE, DEFAULT_PET_RULE, ThresholdRule
from model_core.segmentation.watershed import (
    VoxelIndex,
    WatershedBasins,
    denoise_suv,
    find_local_maximum,
    get_connected_component,
)

PET_SEARCH_RADIUS_MM = 120  # a region that extends further from the seed has leaked
MAX_SEED_DISTANCE_MM = 20  # from a seed in cold tissue to the segmented focus
SPLIT_SADDLE_RATIO = 0.5  # two basins stay separate if their saddle is below this fraction of the lower peak
ORGAN_SADDLE_RATIO = 0.85  # the ratio to the focus's peak that applies next to an organ, such as the heart
ORGAN_SIZE_RATIO = 3  # a neighbour this many times larger than the focus is treated as an organ
MIN_PEAK_TO_THRESHOLD_RATIO = 1.5  # lower peaks are noise in an organ whose uptake is just above the threshold
MIN_PLATEAU_BASINS = 3
MAX_PLAUSIBLE_VOLUME_ML = 400  # larger than most tumours and smaller than the heart

CT_SEARCH_RADIUS_MM, CT_VOXEL_MM = 64, 1.6
SEED_TOLERANCE_MM = 3
SOLID_HU = -400
VESSEL_RADIUS_FRACTION = 0.45  # structures thinner than this fraction of the nodule's radius are removed as vessels


@dataclass(frozen=True)
class SeedSegmentation:
    mask: Volume  # on a crop of the PET or CT grid
    was_split: bool = False
    has_leaked: bool = False


def segment_from_seed(
    scan: Scan, point: Point | None, rule_name: str | None, context: SegmentationContext | None = None
) -> tuple[LesionMask, list[AnalysisWarning]]:
    """Segment the lesion at `point` (LPS, mm) or, if that is None, the lesion `context.current` again.

    `rule_name` defaults to "41%" with a PET and to "ct" without one.
    """
    rule = ThresholdRule.parse(rule_name) if rule_name else DEFAULT_PET_RULE if scan.suv else DEFAULT_CT_RULE
    context, is_ct = context or SegmentationContext(), rule.kind == "ct"
    seed = find_seed_in_mask(context.current, None if is_ct else scan.suv) if context.current else np.array(point)
    location = "({:.1f}, {:.1f}, {:.1f}) mm".format(*seed)
    try:
        segmentation = _segment_ct(scan, seed, rule) if is_ct else _segment_pet(scan, seed, rule, context)
        cropped = _resample_to_ct(segmentation.mask, scan.ct.grid)
        if not (inside := context.subtract_excluded(cropped.mask, includes_margin=is_ct)).any():
            raise NothingToSegmentError(f"With the rule {rule}, the whole focus is in other lesions.")
        cropped = CroppedMask.from_array(inside, cropped.bounding_box, scan.ct.grid)
    except NothingToSegmentError as error:
        raise NothingToSegmentError(f"Nothing can be segmented at {location}. {error.detail}") from None
    subject, warnings = f"With the rule {rule}, the focus at {location}", []
    if segmentation.has_leaked:
        detail = f"{subject} leaks into the surrounding tissue. Its mask was truncated: check it."
        warnings.append(AnalysisWarning(code=LEAKED_WARNING_CODE, detail=detail))
    elif (volume_ml := compute_volume_ml(cropped.mask)) > MAX_PLAUSIBLE_VOLUME_ML:
        detail = f"{subject} measures {volume_ml:.0f} mL, so it may have leaked into an organ. Check its mask."
        warnings.append(AnalysisWarning(code=LEAKED_WARNING_CODE, detail=detail))
    elif segmentation.was_split:
        detail = f"{subject} touches other uptake. It was split at the minimum between them."
        warnings.append(AnalysisWarning(code=SPLIT_WARNING_CODE, detail=detail))
    return LesionMask(cropped, rule=str(rule)), warnings


def _segment_pet(scan: Scan, point: Array, rule: ThresholdRule, context: SegmentationContext) -> SeedSegmentation:
    """Threshold the PET around the local maximum nearest to `point`, and split off other foci by watershed."""
    if scan.suv is None:
        raise NothingToSegmentError(f"The rule {rule} needs a PET, and the study has none. Use the rule ct.")
    box, seed_index = _locate_seed(scan.suv.grid, point, PET_SEARCH_RADIUS_MM, "PET")
    suv = scan.suv.crop(box)
    smoothed = denoise_suv(suv)
    is_allowed = context.find_allowed_uptake(Volume(smoothed, suv.grid), seed_index)
    suv, smoothed = Volume(suv.voxels * is_allowed, suv.grid), smoothed * is_allowed
    peak = find_local_maximum(suv.voxels, find_local_maximum(smoothed, seed_index))
    suv_max = float(suv.voxels[peak])
    if suv_max < COLD_SUV or suv_max <= rule.compute_suv_threshold(suv_max):
        resolution = "For a cold nodule, use the rule ct." if suv_max < COLD_SUV else "Try another rule."
        raise NothingToSegmentError(f"The nearest maximum has SUV {suv_max:.1f}, too low for {rule}. {resolution}")
    initial_threshold = rule.compute_suv_threshold(suv_max)
    region = get_connected_component(suv.voxels > initial_threshold, peak)
    basins = WatershedBasins.from_image(smoothed, region, get_spacing_mm(suv.grid))
    is_selected = _merge_focus_basins(basins, basins.labels[peak])
    sizes = basins.count_voxels()
    is_low = basins.peak_values < min(MIN_PEAK_TO_THRESHOLD_RATIO * initial_threshold, smoothed[peak] / 2)
    has_leaked = (
        _is_truncated_by_box(basins.get_mask(is_selected), box, scan.suv.grid)
        or sizes[is_selected & is_low].sum() > sizes[is_selected & ~is_low].sum() / 2
    )
    if has_leaked:
        is_selected &= _merge_basins_above(basins, basins.labels[peak], (smoothed[peak] + initial_threshold) / 2)
    plateau_suv = _estimate_plateau_suv(basins, is_selected, smoothed[peak])
    # A percentage refers to the maximum of the whole focus, regardless of the seed's position. A basin whose own
    # threshold would exclude the seed's peak is a different focus.
    maxima = ndimage.maximum(suv.voxels[region], basins.labels[region], np.arange(len(is_selected)))
    is_selected &= [rule.compute_suv_threshold(maximum) < suv_max for maximum in maxima]
    inside = get_connected_component(basins.get_mask(is_selected), peak)
    threshold = rule.compute_suv_threshold(float(suv.voxels[inside].max()))
    inside = get_connected_component(inside & (suv.voxels > max(threshold, plateau_suv)), peak)
    if smoothed[seed_index] < COLD_SUV:
        _check_seed_distance(point, Volume(inside, suv.grid), suv.grid.to_points(np.array([peak]))[0])
    was_split = (get_connected_component(region & (suv.voxels > threshold), peak) & ~inside).any()
    leaks_into_background = plateau_suv > threshold or (was_split and threshold < COLD_SUV)
    return SeedSegmentation(Volume(inside, suv.grid), bool(was_split), bool(has_leaked or leaks_into_background))


def _check_seed_distance(point: Array, mask: Volume, maximum: Array) -> None:
    """Raise `NothingToSegmentError` if `mask` is more than `MAX_SEED_DISTANCE_MM` from the seed `point`."""
    if np.linalg.norm(mask.grid.to_points(np.argwhere(mask.voxels)) - point, axis=1).min() > MAX_SEED_DISTANCE_MM:
        raise NothingToSegmentError(
            "The PET is cold there, and the nearest maximum lies at ({:.0f}, {:.0f}, {:.0f}) mm. ".format(*maximum)
            + "Give that point or, for a cold nodule, use the rule ct."
        )


def _estimate_plateau_suv(basins: WatershedBasins, is_selected: Array, peak_value: float) -> float:
    """Return an SUV just above the uniform organ (such as the liver) that surrounds the focus, or 0 without one."""
    adjacent = [
        (saddle_value, basins.peak_values[a if is_selected[b] else b])
        for saddle_value, a, b in basins.saddles
        if is_selected[a] != is_selected[b]
    ]
    if len(adjacent) < MIN_PLATEAU_BASINS:
        return 0.0
    median_saddle, median_peak = np.median(adjacent, axis=0)
    return (
        float(median_peak / ORGAN_SADDLE_RATIO)
        if ORGAN_SADDLE_RATIO * median_peak < median_saddle and median_peak < 2 / 3 * peak_value
        else 0.0
    )


def _merge_focus_basins(basins: WatershedBasins, seed_basin: int) -> Array:
    """Merge basins in descending saddle order, skipping deep saddles. Return which ones merged with `seed_basin`."""
    groups = DisjointSet(range(len(basins.peak_values)))
    peak_values, sizes = basins.peak_values.copy(), basins.count_voxels()
    for saddle_value, *pair in basins.saddles:
        group, other_group = sorted((groups[basin] for basin in pair), key=lambda root: root != groups[seed_basin])
        if group == other_group:
            continue
        touches_organ = group == groups[seed_basin] and sizes[other_group] > ORGAN_SIZE_RATIO * sizes[group]
        min_saddle_value = (
            ORGAN_SADDLE_RATIO * peak_values[group]
            if touches_organ
            else SPLIT_SADDLE_RATIO * min(peak_values[group], peak_values[other_group])
        )
        if saddle_value >= min_saddle_value:
            groups.merge(group, other_group)
            peak_values[groups[group]], sizes[groups[group]] = (
                max(peak_values[group], peak_values[other_group]),
                sizes[group] + sizes[other_group],
            )
    return np.isin(np.arange(len(peak_values)), list(groups.subset(seed_basin)))


def _merge_basins_above(basins: WatershedBasins, seed_basin: int, min_saddle_value: float) -> Array:
    groups = DisjointSet(range(len(basins.peak_values)))
    for saddle_value, *pair in basins.saddles:
        if saddle_value >= min_saddle_value:
            groups.merge(*pair)
    return np.isin(np.arange(len(basins.peak_values)), list(groups.subset(seed_basin)))


def _segment_ct(scan: Scan, point: Array, rule: ThresholdRule) -> SeedSegmentation:
    """Segment with the refiner or, if `rule` has a value, with that threshold in HU."""
    box, _ = _locate_seed(scan.ct.grid, point, CT_SEARCH_RADIUS_MM, "CT")
    if scan.lungs is None:
        raise NothingToSegmentError("The rule ct segments lung nodules, and no lung is in view.")
    if rule.value is None:
        mask, is_truncated = segment_lung_lesion(scan.ct, scan.lungs, point)
        return SeedSegmentation(mask, has_leaked=is_truncated)
    return _threshold_ct(scan.ct, scan.lungs, box, point, rule.value)


def _threshold_ct(ct: Volume, lungs: Lungs, box: BoundingBox, point: Array, threshold: float) -> SeedSegmentation:
    """Threshold `box` of `ct` within the filled lung mask, and remove attached vessels with a distance transform."""
    cropped_ct = ct.crop(box)
    grid = cropped_ct.grid.to_upright(CT_VOXEL_MM, CT_VOXEL_MM)
    hu, spacing = resample(cropped_ct, grid, AIR_HU).voxels, get_spacing_mm(grid)
    seed_box, _ = _locate_seed(grid, point, SEED_TOLERANCE_MM, "CT")
    aerated = Volume(ndimage.maximum_filter(lungs.aerated.voxels, (1, 3, 3)), lungs.aerated.grid)
    air = (resample_labels(Volume(aerated.voxels.view(np.uint8), aerated.grid), grid).voxels > 0) & (hu < SOLID_HU)
    dense = (hu > threshold) & fill_lung_mask(Volume(air, grid), lungs.midline_mm)
    if not dense[seed_box].any():
        raise NothingToSegmentError(f"Nothing there lies within a lung and is denser than {threshold:.0f} HU.")
    distance = ndimage.distance_transform_edt(dense, spacing)
    start = np.add(
        np.unravel_index(distance[seed_box].argmax(), distance[seed_box].shape), [span.start for span in seed_box]
    )
    centre = find_local_maximum(distance, tuple(start))
    min_radius = VESSEL_RADIUS_FRACTION * distance[centre]
    core = get_connected_component(distance > min_radius, centre)
    basins = WatershedBasins.from_image(distance, core, spacing)
    nodule = basins.get_mask(_merge_focus_basins(basins, basins.labels[centre]))
    dilated = _dilate_within(Volume(nodule, grid), min_radius + CT_VOXEL_MM, dense)
    native_ct = cropped_ct.crop(cropped_ct.grid.get_bounding_box(dilated.grid.get_bounding_points()))
    inside = (resample(dilated, native_ct.grid).voxels > 0.2) & (native_ct.voxels > threshold)
    return SeedSegmentation(Volume(inside, native_ct.grid), has_leaked=_is_truncated_by_box(nodule, box, ct.grid))


def _dilate_within(core: Volume, radius_mm: float, allowed: Array) -> Volume:
    core_grid = core.grid.crop(find_bounding_box(core.voxels))
    box = get_padded_bounding_box(core.grid, core_grid.get_bounding_points(), radius_mm)
    distance = ndimage.distance_transform_edt(~core.voxels[box], get_spacing_mm(core.grid))
    return Volume((distance <= radius_mm) & allowed[box], core.grid.crop(box))


def _locate_seed(grid: Grid, point: Array, radius_mm: float, modality: str) -> tuple[BoundingBox, VoxelIndex]:
    """Return the bounding box of `radius_mm` around `point`, and the voxel index of `point` within that box."""
    index = grid.to_indices(point[None])
    if not grid.contains(index)[0]:
        low, high = (
            ", ".join(f"{mm:.0f}" for mm in end(grid.get_bounding_points(), axis=0)) for end in (np.min, np.max)
        )
        raise NothingToSegmentError(f"The point is outside the {modality}, which spans ({low}) to ({high}) in LPS mm.")
    box = get_padded_bounding_box(grid, point[None], radius_mm)
    return box, tuple(int(position - span.start) for position, span in zip(index[0], box, strict=True))


def _is_truncated_by_box(mask: Array, box: BoundingBox, image_grid: Grid) -> bool:
    """Return whether `mask` touches a face of `box` that is not also a face of `image_grid`."""
    return any(
        (outer.start > 0 and inner.start == 0) or (outer.stop < size and inner.stop == length)
        for inner, length, outer, size in zip(find_bounding_box(mask), mask.shape, box, image_grid.shape, strict=True)
    )


def _resample_to_ct(mask: Volume, ct_grid: Grid) -> CroppedMask:
    if mask.voxels.any():
        mask = mask.crop(find_bounding_box(mask.voxels))
        box = ct_grid.get_bounding_box(mask.grid.get_bounding_points())
        if (
            all(span.start < span.stop for span in box)
            and (inside := sample_mask_on_grid(mask, ct_grid.crop(box))).any()
        ):
            return CroppedMask.from_array(inside, box, ct_grid)
    raise NothingToSegmentError("The focus covers no voxel of the CT.")
