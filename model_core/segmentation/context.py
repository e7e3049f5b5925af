"""Restrict a segmentation to the voxels that do not belong to other lesions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from model_core.errors.files import NothingToSegmentError
from model_core.imaging.geometry import Array, Grid, Volume, get_spacing_mm
from model_core.imaging.mask_geometry import sample_mask_on_grid
from model_core.segmentation.threshold_rules import COLD_SUV
from model_core.segmentation.watershed import VoxelIndex, find_local_maximum, propagate_labels_downhill

OWN_LABEL = -1  # in a label map whose positive labels are 1-based indices into `SegmentationContext.excluded`


@dataclass(frozen=True)
class SegmentationContext:
    """The existing masks around a segmentation. All are crops of the CT grid."""

    excluded: Sequence[Volume] = ()  # other lesions, and parts that were cut away
    current: Volume | None = None  # the mask that the segmentation replaces; None for a new lesion

    def find_allowed_uptake(self, smoothed_suv: Volume, seed_index: VoxelIndex) -> Array:
        """Return the PET voxels that are neither in an excluded mask nor part of its spill-out.

        A voxel is spill-out if its steepest ascent reaches an excluded mask before it reaches `current`.
        """
        labels, values = self._build_label_map(smoothed_suv.grid), smoothed_suv.voxels
        if labels.max() > 0:
            labels = propagate_labels_downhill(labels, values, values > COLD_SUV, get_spacing_mm(smoothed_suv.grid))
        if self.current is None:
            _check_unassigned(labels[seed_index] or labels[find_local_maximum(values, seed_index)])
        return labels <= 0

    def subtract_excluded(self, mask: Volume, includes_margin: bool) -> Array:
        """Return `mask` without the excluded voxels. Raise `NothingToSegmentError` if it duplicates another lesion.

        With `includes_margin`, also remove the voxels that are nearer to an excluded mask than to `current`.
        """
        labels = self._build_label_map(mask.grid)
        overlap_counts = np.bincount(labels[mask.voxels].clip(0))
        if self.current is None and overlap_counts[0] < overlap_counts.sum() / 2:
            _check_unassigned(int(overlap_counts[1:].argmax()) + 1)
        if includes_margin and overlap_counts[1:].any() and (labels == OWN_LABEL).any():
            nearest = ndimage.distance_transform_edt(
                labels == 0, get_spacing_mm(mask.grid), return_distances=False, return_indices=True
            )
            labels = labels[tuple(nearest)]
        return np.asarray(mask.voxels & (labels <= 0))

    def _build_label_map(self, grid: Grid) -> Array:
        labels = np.zeros(grid.shape, np.int16)
        for label, mask in [(OWN_LABEL, self.current), *enumerate(self.excluded, start=1)]:
            if mask and labels[box := grid.get_bounding_box(mask.grid.get_bounding_points())].size:
                labels[box][sample_mask_on_grid(mask, grid.crop(box))] = label
        return labels


def find_seed_in_mask(mask: Volume, suv: Volume | None) -> Array:
    """Return the position of the highest SUV in `mask` or, if `suv` is None, of its innermost voxel."""
    if suv and suv.voxels[box := suv.grid.get_bounding_box(mask.grid.get_bounding_points())].size:
        grid = suv.grid.crop(box)
        values = np.where(sample_mask_on_grid(mask, grid), suv.voxels[box], -np.inf)
    else:
        grid = mask.grid
        values = ndimage.distance_transform_edt(np.pad(mask.voxels, 1), get_spacing_mm(grid))[1:-1, 1:-1, 1:-1]
    return np.asarray(grid.to_points(np.array([np.unravel_index(values.argmax(), grid.shape)]))[0])


def _check_unassigned(label: int) -> None:
    if label > 0:
        raise NothingToSegmentError(f"That focus is part of lesion {label} already. To enlarge the lesion, redraw it.")
