"""Link 2D detections across slices into scored 3D lesions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy import ndimage

from model_core.imaging.geometry import Array, BoundingBox, Grid, Volume
from model_core.inference.postprocessing.hysteresis import apply_hysteresis
from model_core.inference.slice_detection import Detection

MAX_LINK_SLICES = 2  # the largest index difference between linked slices, so a gap of one slice can be bridged
MAX_STRIDE = 2  # a larger stride could sample only those slices of a lesion on which the network misses it
MIN_SCORE_SPAN_SLICES = 1.1  # `score_span_slices` of new bundles: one thick slice is weaker evidence than two
IN_PLANE_NEIGHBOURS = np.ones((1, 3, 3), bool)


class Thresholds(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    instance: float = Field(0.3, ge=0, le=1, description="High hysteresis threshold on a 2D detection's score.")
    follow: float = Field(0.05, ge=0, le=1, description="Low hysteresis threshold on a 2D detection's score.")
    follow_mm: float = Field(7.0, ge=0, le=50, description="Maximum distance by which hysteresis extends a lesion.")
    lesion: float = Field(0.7, ge=0, le=1, description="Minimum score of a reported lesion.")
    mask: float = Field(0.4, gt=0, lt=1, description="Probability above which a voxel is foreground.")
    score_span_mm: float = Field(6.5, description="A lesion's score is the mean of its top slices over this length.")
    score_span_slices: float = Field(1.0, ge=1, description="Lower bound of score_span_mm, as a number of slices.")
    smallest_mm: float = Field(0, ge=0, description="Minimum equivalent diameter of a lesion's largest slice.")
    bridges_gaps: bool = Field(True, description="Whether a gap of one slice between two masks is filled.")
    min_component_fraction: float = Field(
        0.2, ge=0, le=1, description="Minimum area of a 2D mask's connected component, relative to its largest one."
    )
    trimmed_mm: float = Field(0, ge=0, description="Diameter below which a solid lesion's boundary is refined by HU.")
    growth_mm: float = Field(8.0, description="Unused. Stored manifests have it.")
    growth_suv: float = Field(4.0, description="Unused. Stored manifests have it.")

    @classmethod
    def create_export_defaults(cls, has_refiner: bool) -> Self:
        """Return the defaults of `mcif export`. The fields' own defaults are those of stored manifests."""
        overrides = {"min_component_fraction": 0.0} if has_refiner else {}
        return cls.model_validate(overrides | {"score_span_slices": MIN_SCORE_SPAN_SLICES})


@dataclass(frozen=True)
class LinkedDetection:
    """A 3D lesion on the network grid or, once refined, on the grid of the refiner's crop."""

    label: int
    score: float
    probability: Volume  # cropped around the lesion, and zero inside other lesions
    slice_scores: Array  # one per slice of `probability`

    def get_bounding_box(self, grid: Grid) -> BoundingBox:
        """Return the position of `probability` in `grid`: the network grid, or a crop of it that covers the lesion."""
        own_grid = self.probability.grid
        start = grid.to_indices(own_grid.origins[:1])[0]
        slices, rows, columns = map(slice, start, start + own_grid.shape, strict=True)
        return slices, rows, columns

    def interpolate_slice_scores(self, grid: Grid) -> Array:
        """Return a score for each slice of `grid`, whose slices must be parallel to those of `probability`."""
        own_grid, has_score = self.probability.grid, self.slice_scores > 0
        positions, scored_positions = grid.origins @ own_grid.normal, own_grid.slice_positions[has_score]
        return np.asarray(np.interp(positions, scored_positions, self.slice_scores[has_score]))


def link_detections(detections: list[Detection], grid: Grid, thresholds: Thresholds) -> list[LinkedDetection]:
    """Merge same-class detections whose masks touch, within or across slices. Return them by descending score."""
    detections = apply_hysteresis(detections, thresholds.instance, count_hysteresis_slices(grid, thresholds))
    # Group by consecutive slices, so that the cost depends on the number of detections and not on the study's size.
    groups: list[list[Detection]] = []
    for detection in sorted(detections, key=lambda detection: (detection.label, detection.slice_index)):
        last = groups[-1][-1] if groups else None
        if last is None or last.label != detection.label or detection.slice_index - last.slice_index > MAX_LINK_SLICES:
            groups.append([])
        groups[-1].append(detection)
    linked_detections = [linked for group in groups for linked in _link_group(group, grid, thresholds) if linked.score]
    return sorted(linked_detections, key=lambda linked: -linked.score)


def _link_group(detections: list[Detection], study_grid: Grid, thresholds: Thresholds) -> Iterator[LinkedDetection]:
    corners = np.array([detection.box for detection in detections]).reshape(-1, 2).astype(int)
    (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0) + 1
    group_box = _pad_bounding_box(
        (slice(detections[0].slice_index, detections[-1].slice_index + 1), slice(top, bottom), slice(left, right)),
        study_grid,
    )
    grid, offset = study_grid.crop(group_box), np.tile([group_box[2].start, group_box[1].start], 2)
    cropped_detections = [
        replace(detection, slice_index=detection.slice_index - group_box[0].start, box=detection.box - offset)
        for detection in detections
    ]
    probability, scores = _paste_masks(cropped_detections, grid, thresholds)
    if thresholds.bridges_gaps:
        _bridge_single_gaps(probability, thresholds.mask)
    components, _ = ndimage.label(probability > thresholds.mask, _build_connectivity())
    for component, tight_box in enumerate(ndimage.find_objects(components), start=1):
        bounding_box = _pad_bounding_box(tight_box, grid)
        inside = components[bounding_box] == component
        if compute_equivalent_diameter_mm(inside, grid) < thresholds.smallest_mm:
            continue
        # Keep a one-pixel margin of subthreshold probabilities, so that resampling interpolates the boundary correctly.
        with_margin = ndimage.binary_dilation(inside, IN_PLANE_NEIGHBOURS) & (inside | (components[bounding_box] == 0))
        slice_scores = (scores[bounding_box] * inside).max(axis=(1, 2))
        score = _compute_lesion_score(slice_scores * (slice_scores >= thresholds.instance), study_grid, thresholds)
        yield LinkedDetection(
            detections[0].label,
            score,
            Volume(probability[bounding_box] * with_margin, grid.crop(bounding_box)),
            slice_scores,
        )


def compute_equivalent_diameter_mm(mask: Array, grid: Grid) -> float:
    """Return the diameter of a circle with the same area as the mask's largest slice."""
    return 2 * math.sqrt(mask.sum(axis=(1, 2)).max() * grid.pixel_mm.prod() / math.pi)


def compute_inference_stride(score: float, grid: Grid, thresholds: Thresholds) -> int:
    """Return the first pass's slice stride: the fewest slices on which a lesion can reach `score`, up to MAX_STRIDE."""
    min_slice_count = math.ceil(score * _compute_score_span(grid, thresholds) - 1e-6)
    return min(max(1, min_slice_count), MAX_STRIDE)


def count_hysteresis_slices(grid: Grid, thresholds: Thresholds) -> int:
    return int(thresholds.follow_mm / grid.thickness)


def _compute_score_span(grid: Grid, thresholds: Thresholds) -> float:
    """Return the number of slices, possibly fractional, over which a lesion's score is averaged."""
    return min(max(thresholds.score_span_mm / grid.thickness, thresholds.score_span_slices), len(grid.origins))


def _paste_masks(detections: list[Detection], grid: Grid, thresholds: Thresholds) -> tuple[Array, Array]:
    """Return the per-voxel maximum of the detections' mask probabilities, and of their scores, on `grid`."""
    probability, scores = np.zeros(grid.shape, np.float32), np.zeros(grid.shape, np.float32)
    for detection in detections:
        low = np.ceil(detection.box[:2]).astype(int).clip(0)
        high = np.minimum(np.floor(detection.box[2:]).astype(int) + 1, (grid.columns, grid.rows))
        if (high <= low).any():
            continue
        mask_scale = np.array(detection.mask.shape[::-1]) / (detection.box[2:] - detection.box[:2]).clip(1e-3)
        to_mask = np.c_[np.diag(mask_scale), (low - detection.box[:2]) * mask_scale - 0.5]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        mask = cv2.warpAffine(
            detection.mask, to_mask, (high - low).tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        mask_index = detection.slice_index, slice(low[1], high[1]), slice(low[0], high[0])
        probability[mask_index] = probability[mask_index].clip(min=mask)
        inside = _remove_small_components(mask > thresholds.mask, thresholds.min_component_fraction)
        mask_scores = detection.score * inside
        scores[mask_index] = scores[mask_index].clip(min=mask_scores)
    return probability, scores


def _remove_small_components(mask: Array, min_fraction: float) -> Array:
    """Remove small connected components, which would inherit the detection's score and become separate lesions."""
    components, _ = ndimage.label(mask, IN_PLANE_NEIGHBOURS[0])
    sizes = np.bincount(components[mask], minlength=1)
    return mask & (sizes[components] >= min_fraction * sizes.max())


def _bridge_single_gaps(probability: Array, mask_threshold: float) -> None:
    """Fill one-slice gaps in `probability` in place, so that a missed slice does not split a lesion in two."""
    has_mask = probability.max(axis=(1, 2)) > mask_threshold
    for index in np.flatnonzero(has_mask[:-2] & has_mask[2:]) + 1:
        intersection = np.minimum(probability[index - 1], probability[index + 1])
        components, count = ndimage.label(intersection > mask_threshold)
        missed = np.setdiff1d(np.arange(1, count + 1), components[probability[index] > mask_threshold])
        np.copyto(probability[index], intersection, where=np.isin(components, missed))


def _build_connectivity() -> Array:
    """Return a structuring element with 8 in-plane neighbours and 2 neighbours across slices."""
    neighbours = ndimage.generate_binary_structure(3, 1)
    neighbours[1] = True
    return neighbours


def _compute_lesion_score(slice_scores: Array, grid: Grid, thresholds: Thresholds) -> float:
    """Return the mean of the top `slice_scores` over the score span, which penalizes single-slice false positives."""
    span = _compute_score_span(grid, thresholds)
    weights = (span - np.arange(len(slice_scores))).clip(0, 1)
    return float(np.sort(slice_scores)[::-1] @ weights / span)


def _pad_bounding_box(bounding_box: tuple[slice, ...], grid: Grid) -> BoundingBox:
    slices, rows, columns = (
        slice(max(span.start - 1, 0), min(span.stop + 1, size))
        for span, size in zip(bounding_box, grid.shape, strict=True)
    )
    return slices, rows, columns
