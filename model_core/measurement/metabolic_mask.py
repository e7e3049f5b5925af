"""A lesion's metabolic mask: the PET voxels that its uptake is measured on."""

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Array, Volume, get_padded_bounding_box, get_spacing_mm
from model_core.imaging.mask_geometry import sample_mask_on_grid, shift_volume
from model_core.result import NO_OFFSET, Point
from model_core.segmentation.lesion_masks import CroppedMask
from model_core.segmentation.threshold_rules import COLD_SUV
from model_core.segmentation.watershed import WatershedBasins, denoise_suv, get_connected_component

NEIGHBOUR_MARGIN_MM = 24  # of PET around the mask, in which a neighbour's maximum and extent are found
RIM_MM = 12  # a maximum deeper than this within the mask is always the lesion's
STRUCTURE_LEVEL_FRACTION = 0.7  # of a maximum; the connected voxels above it are the structure that it belongs to
MIN_OWN_FRACTION = 1 / 3  # of a structure within the mask


def build_metabolic_mask(mask: Volume, suv: Volume, offset_mm: Point | None) -> CroppedMask:
    """Return the voxels of `suv`, which must cover it, in `mask` moved by `offset_mm`, less a neighbour's uptake.

    If `offset_mm` is None, `mask` is sampled exactly where it was drawn.
    """
    mask = shift_volume(mask, np.array(offset_mm or NO_OFFSET))
    box = get_padded_bounding_box(suv.grid, mask.grid.get_bounding_points(), NEIGHBOUR_MARGIN_MM * bool(offset_mm))
    inside = sample_mask_on_grid(mask, suv.grid.crop(box))
    return CroppedMask.from_array(_exclude_neighbours(inside, suv.crop(box)) if offset_mm else inside, box, suv.grid)


def _exclude_neighbours(inside: Array, suv: Volume) -> Array:
    """Return the mask `inside` without the voxels that ascend to a neighbour's maximum and exceed the lesion's own.

    A lesion on the flank of a hot organ may have no maximum of its own. The value at its centre then stands for it.
    """
    spacing = get_spacing_mm(suv.grid)
    depths_mm = ndimage.distance_transform_edt(np.pad(inside, 1), spacing)[1:-1, 1:-1, 1:-1]
    indices = np.argwhere(inside)
    deepest = np.argwhere(depths_mm >= depths_mm.max() - spacing.max() / 2)
    centre = deepest[np.linalg.norm((deepest - indices.mean(axis=0)) * spacing, axis=1).argmin()]
    own_max = suv.voxels[tuple(centre)]
    is_hotter = inside & (suv.voxels > own_max)
    if not is_hotter.any():
        return inside
    smoothed = denoise_suv(suv)
    basins = WatershedBasins.from_image(
        smoothed, smoothed >= STRUCTURE_LEVEL_FRACTION * smoothed[is_hotter].min(), spacing
    )
    labels, values = basins.labels[is_hotter], suv.voxels[is_hotter]
    for label in dict.fromkeys(labels[np.argsort(-values)].tolist()):
        if _is_own_maximum(label, basins, smoothed, depths_mm):
            own_max = values[labels == label].max()
            break
    return np.asarray(inside & (suv.voxels <= own_max))


def _is_own_maximum(label: int, basins: WatershedBasins, smoothed: Array, depths_mm: Array) -> bool:
    """A maximum in the mask's rim is a neighbour's if it is part of an equally hot structure, mostly outside."""
    peak, value = tuple(basins.peak_indices[label]), basins.peak_values[label]
    if value < COLD_SUV:
        return True
    if not 0 < depths_mm[peak] <= RIM_MM:
        return bool(depths_mm[peak])
    # Omit the basins of a much hotter organ, or the wall of a necrotic mass would be one structure with it.
    is_similar = basins.get_mask(STRUCTURE_LEVEL_FRACTION * basins.peak_values <= value)
    structure = get_connected_component(is_similar & (smoothed >= STRUCTURE_LEVEL_FRACTION * value), peak)
    return bool((depths_mm[structure] > 0).mean() >= MIN_OWN_FRACTION)
