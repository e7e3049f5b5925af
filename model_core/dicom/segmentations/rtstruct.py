"""Rasterize the contours of an RTSTRUCT ROI into masks in patient coordinates."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset

from model_core.errors.study import InvalidMaskError
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.mask_planes import MAX_STEP_MM, group_coplanar, infer_slabs, match_slices, stack_planes
from model_core.imaging.polygons import fill_polygons
from model_core.limits import MAX_EXTENT_MM, MAX_WIDTH_MM

# INTERPOLATED_PLANAR is non-standard, but treatment planning systems write it for interpolated slices.
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
PLANARITY_TOLERANCE_MM = 0.5
RASTER_PIXEL_MM = 0.2
MAX_RASTER_VOXELS = 16_000_000  # a larger structure gets coarser pixels
MAX_COORDINATE_MM = 100 * MAX_EXTENT_MM


def rasterize_contours(
    rtstruct: Dataset, roi_number: int, name: str, image_grids: Sequence[Grid], is_on_every_slice: bool
) -> list[Volume]:
    """Return a finely sampled mask for each run of adjoining contour planes. `image_grids` starts with the CT's.

    `is_on_every_slice` states that the writer never skips a slice of the structure.
    """
    contours, ct = _get_closed_contours(rtstruct, roi_number, name), image_grids[0]
    if not contours:
        return []
    axes = _compute_plane_axes(contours, ct)
    normal = np.cross(*axes)
    if any(np.ptp(points @ normal) > PLANARITY_TOLERANCE_MM for points in contours):
        raise InvalidMaskError(f"The contours of {name} do not lie in parallel planes. Export them slice by slice.")
    if (extent_mm := np.ptp(np.concatenate(contours) @ axes.T, axis=0)).max() > MAX_WIDTH_MM:
        raise InvalidMaskError(f"The contours of {name} are more than {MAX_WIDTH_MM} mm wide.")
    positions, plane_indices = group_coplanar(np.array([(points @ normal).mean() for points in contours]))
    contour_area = sum(np.ptp(points @ axes.T, axis=0).prod() for points in contours)
    raster_area = max((extent_mm + 1).prod() * len(positions), contour_area)
    pixel_mm = max(RASTER_PIXEL_MM, (raster_area / MAX_RASTER_VOXELS) ** 0.5)
    # Subdivide the CT's pixels, so that a contour along their edges is exact.
    steps = axes * (ct.pixel_mm / np.ceil(ct.pixel_mm / pixel_mm)).clip(min=pixel_mm / 2)[:, None]
    corner = ct.origins[0] + (steps.sum(axis=0) - ct.row_step - ct.column_step) / 2
    is_exclusive = any(
        contour.get("ContourGeometricType") == "CLOSEDPLANAR_XOR" for contour in list_contours(rtstruct, roi_number)
    )
    planes = [
        _rasterize_plane(
            [contours[index] for index in np.flatnonzero(plane_indices == plane_index)],
            corner + (position - corner @ normal) * normal,
            steps,
            is_exclusive,
        )
        for plane_index, position in enumerate(positions)
    ]
    slabs = _compute_slabs(positions, normal, image_grids[:1] if is_on_every_slice else image_grids, is_on_every_slice)
    return [mask for mask in stack_planes(planes, slabs, normal) if mask.voxels.any()]


def _compute_slabs(positions: Array, normal: Array, image_grids: Sequence[Grid], is_on_every_slice: bool) -> Array:
    """Use the slabs of the image that the planes lie on, unless the author skipped its slices regularly."""
    matches = [match for grid in image_grids if (match := match_slices(positions, normal, grid))]
    for index_steps, slabs in sorted(matches, key=lambda match: int(match[0].sum())):
        is_skip = (index_steps > 1) & (np.diff(positions) <= MAX_STEP_MM)
        if is_on_every_slice or not (is_skip[:-1] & is_skip[1:]).any():
            return slabs
    return infer_slabs(positions, float(np.median(image_grids[0].slab_thicknesses)))


def read_roi_names(rtstruct: Dataset) -> dict[int, str]:
    rois = rtstruct.get("StructureSetROISequence") or []
    names = {int(roi.ROINumber): str(roi.get("ROIName") or roi.ROINumber) for roi in rois}
    if len(names) < len(rois):
        raise ValueError("two structures have the same ROI Number (3006,0022)")
    return names


def has_closed_contours(rtstruct: Dataset, roi_number: int) -> bool:
    """Return whether the ROI encloses an area. False for point markers, rulers and empty ROIs."""
    return any(_is_closed(contour) for contour in list_contours(rtstruct, roi_number))


def list_contours(rtstruct: Dataset, roi_number: int) -> list[Dataset]:
    rois = (roi for roi in rtstruct.get("ROIContourSequence") or [] if roi.get("ReferencedROINumber") == roi_number)
    return [contour for roi in rois for contour in roi.get("ContourSequence") or []]


def _is_closed(contour: Dataset) -> bool:
    if contour.get("ContourGeometricType") in (*CLOSED_CONTOUR_TYPES, "", None):
        return True
    points = _read_points(contour)
    return len(points) > 3 and bool((points[0] == points[-1]).all())  # a polyline that ends at its first point


def _read_points(contour: Dataset) -> Array:
    """Parse Contour Data from its bytes, since its VR is UN if it exceeds 64 KiB in explicit VR (PS3.5 6.2.2)."""
    values = getattr(contour.get_item("ContourData"), "value", None) or []
    points = np.array(values.rstrip(b"\0 ").split(b"\\") if isinstance(values, bytes) else values, float)
    if points.size % 3 or not (np.abs(points) < MAX_COORDINATE_MM).all():
        raise ValueError("Contour Data (3006,0050) is not a list of x, y, z coordinates in mm")
    return points.reshape(-1, 3)


def _get_closed_contours(rtstruct: Dataset, roi_number: int, name: str) -> list[Array]:
    contours = list_contours(rtstruct, roi_number)
    # A POINT among closed contours is a centre marker. Ignoring an open contour would silently drop a slice.
    open_types = {str(contour.ContourGeometricType) for contour in contours if not _is_closed(contour)}
    closed = [_read_points(contour) for contour in contours if _is_closed(contour)]
    if open_types - {"POINT"} or (open_types and not closed):
        raise InvalidMaskError(
            f"{name} has contours of type {', '.join(sorted(open_types))} (3006,0042), which enclose no area. "
            "Export it as closed contours, or choose another structure."
        )
    return [points for points in closed if len(points) >= 3]


def _compute_plane_axes(contours: list[Array], ct: Grid) -> Array:
    """Return (2, 3) unit vectors spanning the contour plane: the CT's axes if the contours are parallel to it."""
    if all(np.ptp(points @ ct.normal) <= PLANARITY_TOLERANCE_MM for points in contours):
        return np.stack([ct.row_step, ct.column_step]) / ct.pixel_mm[:, None]
    centred = np.concatenate([points - points.mean(axis=0) for points in contours])
    return np.linalg.svd(centred, full_matrices=False)[2][:2]


def _rasterize_plane(contours: list[Array], lattice_point: Array, steps: Array, is_exclusive: bool) -> Volume:
    """Rasterize coplanar `contours` on the pixel lattice through `lattice_point` with (2, 3) `steps`."""
    to_pixels = np.linalg.pinv(steps)
    polygons = [(points - lattice_point) @ to_pixels for points in contours]
    low = np.floor(np.concatenate(polygons).min(axis=0))
    rows, columns = (np.ceil(np.concatenate(polygons).max(axis=0) - low) + 1).astype(int).tolist()
    mask = fill_polygons([polygon - low for polygon in polygons], (rows, columns), is_exclusive)
    return Volume(mask[None], Grid((lattice_point + low @ steps)[None], steps[0], steps[1], rows, columns, 1))
