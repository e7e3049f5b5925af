"""Rasterize polygons by sampling pixel centres. OpenCV also fills the pixels on the outline, which inflates areas."""

import numpy as np

from model_core.imaging.geometry import Array
from model_core.limits import check_input_limit

MAX_ROW_CROSSINGS = 2_000_000  # of one polygon; a body outline has a few thousand
NESTED_FRACTION = 0.99  # of a polygon's area; allows for a hole whose outline touches the outer one


def fill_polygons(polygons: list[Array], shape: tuple[int, int], is_exclusive: bool) -> Array:
    """Return the mask of `polygons`, each an (n, 2) array of (row, column) within `shape`.

    A nested polygon is a hole, a duplicate is ignored, and intersecting polygons are united. With `is_exclusive`,
    they are instead combined by exclusive or.
    """
    mask = np.zeros(shape, bool)
    rasters = sorted(map(_fill_polygon, polygons), key=lambda raster: -np.count_nonzero(raster[1]))
    owners, areas = np.zeros(shape, np.int32), [0]  # the last polygon that covered each pixel, counted from 1
    for box, inside in rasters:
        areas.append(area := int(np.count_nonzero(inside)))
        if not area:
            continue
        owner_counts = np.bincount(owners[box][inside])
        owner = int(owner_counts.argmax())
        is_nested = owner > 0 and owner_counts[owner] >= NESTED_FRACTION * area
        if is_nested and area >= NESTED_FRACTION * areas[owner]:
            continue
        if is_exclusive:
            mask[box] ^= inside
        else:
            mask[box][inside] = not (is_nested and mask[box][inside].mean() > 0.5)
        owners[box][inside] = len(areas) - 1
    return mask


def _fill_polygon(points: Array) -> tuple[tuple[slice, slice], Array]:
    """Return a bounding box, and the pixels in it whose centres lie inside the polygon by the even-odd rule."""
    (top, left), (bottom, right) = np.ceil([points.min(axis=0), points.max(axis=0)]).astype(int)
    starts, ends = points, np.roll(points, -1, axis=0)
    first_rows, stop_rows = np.sort(np.ceil([starts[:, 0], ends[:, 0]]).astype(int), axis=0)
    row_counts = stop_rows - first_rows
    check_input_limit(row_counts.sum(), MAX_ROW_CROSSINGS, "pixels along a contour")
    edges = np.repeat(np.arange(len(points)), row_counts)
    rows = np.arange(len(edges)) + (stop_rows - row_counts.cumsum())[edges]
    vectors = (ends - starts)[edges]
    crossings = starts[edges, 1] + (rows - starts[edges, 0]) / vectors[:, 0] * vectors[:, 1]
    toggles = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(toggles, (rows - top, np.ceil(crossings).astype(int).clip(left, right) - left), True)
    return (slice(top, bottom), slice(left, right)), np.logical_xor.accumulate(toggles, axis=1)[:, :-1]
