"""Lung segmentation on CT, and the search region for lesions."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy import ndimage

from model_core.imaging.body import COARSE_VOXEL_MM, downsample_ct, find_contours, make_disc_kernel
from model_core.imaging.geometry import Array, Volume, find_bounding_box
from model_core.system.cores import map_in_parallel_chunks

AERATED_HU = -400  # upper bound of aerated lung, including at end expiration
GAS_HU = -965  # bowel gas and the trachea average below this, and emphysematous lung above
MIN_LUNG_CM2 = 12  # a lung component's largest cross-section must reach this area
MIN_BOUNDARY_TISSUE_FRACTION = 0.3  # of the FOV boundary, for a slice to count as truncated
MIN_BOUNDARY_PADDING_FRACTION = 0.5  # of a candidate FOV boundary that must adjoin padding
MIN_HOLLOW_SOLIDITY = 0.92  # area / convex hull area: about 0.7 for two lungs and 0.8 for one
TRACHEA_HALF_WIDTH_MM = 20
MIN_CHEST_FOV_MM = (180, 260)  # height and width of the smallest FOV that can contain both lungs
SEARCH_MARGIN_MM = 16  # includes the pleura and a mass above a lung apex


@dataclass(frozen=True)
class Lungs:
    """Lung masks, all on the grid of `coarse_ct`."""

    aerated: Volume
    region: Volume  # search region: the lungs, hila, mediastinum and pleura
    midline_mm: float  # x coordinate of the patient's midline
    coarse_ct: Volume  # the downsampled CT that was segmented

    @cached_property
    def z_range_mm(self) -> tuple[float, float]:
        grid, air = self.aerated.grid, self.aerated.voxels
        # z varies linearly within a slice, so its extrema lie on the contours.
        contours = (
            (index, contour) for index, plane in enumerate(air) for contour in find_contours(plane.astype(np.uint8))
        )
        z = grid.to_points(
            np.concatenate([np.insert(contour[:, 0, ::-1], 0, index, axis=1) for index, contour in contours])
        )[:, 2]
        return float(z.min()), float(z.max())

    @property
    def search_z_range_mm(self) -> tuple[float, float]:
        return self.z_range_mm[0] - SEARCH_MARGIN_MM, self.z_range_mm[1] + SEARCH_MARGIN_MM


def segment_lungs(ct: Volume) -> Lungs | None:
    """Segment the lungs by thresholding and connected components. Return None if `ct` shows no lungs."""
    coarse_ct = downsample_ct(ct)
    fov_boundary = _find_fov_boundary(coarse_ct.voxels)
    body = np.stack(
        map_in_parallel_chunks(
            lambda plane: segment_trunk(_close_truncated_fov(plane, fov_boundary), COARSE_VOXEL_MM), coarse_ct.voxels
        )
    )
    aerated = _select_lung_components(body & (coarse_ct.voxels < AERATED_HU), coarse_ct.voxels)
    if not aerated.any() or _is_hollow(aerated, body):
        return None
    has_lung = aerated.any(axis=(1, 2))
    centroid = _compute_centroid_index(body & has_lung[:, None, None])
    region, margin_slices = np.zeros_like(aerated), round(SEARCH_MARGIN_MM / coarse_ct.grid.thickness)
    first, last = np.flatnonzero(has_lung)[[0, -1]]
    chest = slice(max(first - margin_slices, 0), last + margin_slices + 1)
    region[chest] = _build_search_region(aerated[chest], centroid[2], margin_slices)
    # In a tight crop, a lung that touches the border is mistaken for outside air, so search the whole image.
    region |= bool((np.multiply(region.shape[1:], COARSE_VOXEL_MM) < MIN_CHEST_FOV_MM).any())
    midline_mm = float(coarse_ct.grid.to_points(centroid[None])[0, 0])
    return Lungs(Volume(aerated, coarse_ct.grid), Volume(region, coarse_ct.grid), midline_mm, coarse_ct)


def _compute_centroid_index(mask: Array) -> Array:
    """Return the centroid of `mask` as a fractional (slice, row, column) index."""
    projection = mask.sum(axis=0, dtype=np.uint16)
    profiles = np.array(list(map(np.count_nonzero, mask))), projection.sum(axis=1), projection.sum(axis=0)
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])


def _find_fov_boundary(hu: Array) -> Array:
    """Return the (n, 2) pixel indices just inside the boundary of a field of view (FOV) that truncates the body."""
    max_hu = hu.max(axis=0)
    fov = cv2.erode(fill_convex_hull(max_hu > AERATED_HU), make_disc_kernel(1))
    contours = cv2.findContours(fov, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    fov_boundary = contours[0][:, 0, ::-1] if contours else np.zeros((0, 2), int)
    # A true FOV boundary adjoins constant padding. A body surface adjoins noisy air, which must not be enclosed.
    padding = (max_hu - hu.min(axis=0) < 1) & (hu[0] < GAS_HU)
    is_near_padding = cv2.dilate(padding.astype(np.uint8), make_disc_kernel(3))[tuple(fov_boundary.T)] > 0
    return (
        fov_boundary
        if np.count_nonzero(is_near_padding) > MIN_BOUNDARY_PADDING_FRACTION * len(fov_boundary)
        else fov_boundary[:0]
    )


def _close_truncated_fov(plane: Array, fov_boundary: Array) -> Array:
    """Draw a 0 HU barrier where `fov_boundary` crosses a lung, to disconnect the lung from the outside air."""
    if not len(fov_boundary):
        return plane
    hu = plane[tuple(fov_boundary.T)]
    is_lung = (hu > GAS_HU) & (hu <= AERATED_HU)
    if np.count_nonzero(hu > AERATED_HU) < MIN_BOUNDARY_TISSUE_FRACTION * len(hu) or not is_lung.any():
        return plane
    barrier = np.zeros(plane.shape, np.uint8)
    barrier[tuple(fov_boundary[is_lung].T)] = 1
    return np.where(cv2.dilate(barrier, make_disc_kernel(1)), 0, plane)


def segment_trunk(plane: Array, pixel_mm: float) -> Array:
    """Return the trunk mask of one slice in HU, with holes filled and the scanner table excluded."""
    tissue = (plane > AERATED_HU).astype(np.uint8)
    # Close the chest wall where the image border truncates it, or the lung would connect to the outside air.
    for border in (tissue[0], tissue[-1], tissue[:, 0], tissue[:, -1]):
        tissue_indices = border.nonzero()[0]
        if len(tissue_indices) * pixel_mm > 30:
            border[tissue_indices[0] : tissue_indices[-1]] = 1
    filled = cv2.drawContours(tissue, find_contours(tissue), -1, (1,), cv2.FILLED)
    contours = find_contours(cv2.morphologyEx(filled, cv2.MORPH_OPEN, make_disc_kernel(12 / pixel_mm)))
    largest = sorted(contours, key=cv2.contourArea)[-1:]
    return cv2.drawContours(np.zeros_like(tissue), largest, -1, (1,), cv2.FILLED).astype(bool)


def fill_convex_hull(mask: Array) -> Array:
    hull = np.zeros(mask.shape, np.uint8)
    if mask.any():
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(find_contours(mask.astype(np.uint8)))), (1,))
    return hull


def _select_lung_components(air: Array, hu: Array) -> Array:
    lungs, candidates = np.zeros_like(air), []
    if not air.any():
        return lungs
    air_box = find_bounding_box(air)
    min_pixel_count = MIN_LUNG_CM2 * 100 / COARSE_VOXEL_MM**2
    labels, _ = ndimage.label(air[air_box])
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        if (box[1].stop - box[1].start) * (box[2].stop - box[2].start) < min_pixel_count:
            continue
        component = labels[box] == label
        if max(map(np.count_nonzero, component)) < min_pixel_count:
            continue
        eroded = [cv2.erode(plane, np.ones((3, 3)), borderValue=(0,)) for plane in component.view(np.uint8)]
        interior_hu = hu[air_box][box][np.stack(eroded).view(bool)]
        if np.count_nonzero(interior_hu > GAS_HU) > len(interior_hu) / 2:
            candidates.append((np.count_nonzero(component), box, component))
    largest = max((size for size, *_ in candidates), default=0)
    for size, box, component in candidates:
        if size > largest / 10:
            lungs[air_box][box] |= component
    return lungs


def _is_hollow(aerated: Array, body: Array) -> bool:
    """Return whether `aerated` is the cavity of a hollow object, such as a head phantom or a pipe.

    Such a cavity is convex and centred in `body`, whereas lungs are concave around the heart and the spine.
    """
    for index in np.argsort(list(map(np.count_nonzero, aerated)))[-3:]:
        air, trunk = aerated[index], body[index]
        if not air.any():
            continue
        filled = cv2.drawContours(air.astype(np.uint8), find_contours(air.astype(np.uint8)), -1, (1,), cv2.FILLED)
        centroid_distance = np.linalg.norm(np.argwhere(filled).mean(axis=0) - np.argwhere(trunk).mean(axis=0))
        is_central = centroid_distance < 0.25 * np.sqrt(trunk.sum() / np.pi)
        if not is_central or filled.sum() < MIN_HOLLOW_SOLIDITY * fill_convex_hull(air).sum():
            return False
    return True


def _build_search_region(aerated: Array, midline_column: float, margin_slices: int) -> Array:
    # Mirror the lungs across the midline to include lobes that are airless due to a mass, atelectasis or effusion.
    mirrored_columns = np.rint(2 * midline_column - np.arange(aerated.shape[2])).astype(int)
    symmetric = aerated | aerated.take(mirrored_columns, axis=2, mode="clip")
    symmetric = _remove_airways(symmetric, midline_column)
    projections = (
        symmetric[max(index - margin_slices, 0) : index + margin_slices + 1].any(axis=0)
        for index in range(len(symmetric))
    )
    kernel = make_disc_kernel(SEARCH_MARGIN_MM / COARSE_VOXEL_MM)
    return np.stack([cv2.dilate(fill_convex_hull(plane), kernel) for plane in projections]) > 0


def _remove_airways(air: Array, midline_column: float) -> Array:
    """Remove the trachea and pharynx from `air`, so that the search region excludes the larynx and its uptake."""
    lateral = air & (np.abs(np.arange(air.shape[2]) - midline_column) * COARSE_VOXEL_MM >= TRACHEA_HALF_WIDTH_MM)
    areas = np.array(list(map(np.count_nonzero, lateral)))
    # The pharynx is wider than the trachea, but trachea-only slices disconnect it from the lungs.
    lateral[~ndimage.binary_propagation(areas > areas.max() / 10, mask=areas > 0)] = False
    return lateral if lateral.any() else air
