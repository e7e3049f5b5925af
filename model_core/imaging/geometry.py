"""Voxel grids and volumes. Positions are DICOM patient coordinates (LPS), in millimetres."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BoundingBox = tuple[slice, slice, slice]  # index ranges along (slice, row, column)

LEFT = np.array([1.0, 0.0, 0.0])
POSTERIOR = np.array([0.0, 1.0, 0.0])

# DICOM stores slice positions as rounded decimal strings. Smaller deviations are treated as rounding error.
POSITION_JITTER_MM = 0.1


@dataclass(frozen=True, eq=False)
class Grid:
    """A stack of parallel slices. Each slice has its own origin, which represents gantry tilt and uneven spacing.

    Indices are (slice, row, column). Slices are sorted along the normal, in either direction. A slice's slab is the
    space between the midplanes to its two neighbours.
    """

    origins: Array  # (slices, 3): the centre of each slice's first pixel
    row_step: Array  # (3,): displacement from one row to the next
    column_step: Array  # (3,): displacement from one column to the next
    rows: int
    columns: int
    thickness: float  # slab thickness in mm, used if the grid has a single slice
    end_face_points: Array | None = None  # (2, 3): a point on each end face; preserves slab boundaries in a crop

    @classmethod
    def from_affine(cls, affine: Array, shape: tuple[int, ...]) -> Self:
        """Build a regular grid from a 4 × 4 `affine` that maps (slice, row, column, 1) to patient coordinates."""
        slice_step, row_step, column_step, origin = affine[:3].T
        origins = origin + np.arange(shape[0])[:, None] * slice_step
        return cls(origins, row_step, column_step, shape[1], shape[2], float(np.linalg.norm(slice_step)))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.origins), self.rows, self.columns

    @cached_property
    def pixel_mm(self) -> Array:
        """The pixel spacing: (between rows, between columns)."""
        return np.linalg.norm([self.row_step, self.column_step], axis=1)

    @cached_property
    def normal(self) -> Array:
        """The unit normal of the slices, pointing from the first slice to the last."""
        normal = _normalize_vector(np.cross(self.column_step, self.row_step))
        return -normal if normal @ (self.origins[-1] - self.origins[0]) < 0 else normal

    @cached_property
    def slice_positions(self) -> Array:
        """(slices,): the position of each slice along `normal`, in mm."""
        return self.origins @ self.normal

    @cached_property
    def slab_boundaries(self) -> Array:
        """(slices + 1,): the positions along `normal` of the slab boundaries, including both end faces."""
        steps = np.diff(self.slice_positions) if len(self.slice_positions) > 1 else np.array([self.thickness])
        padded = np.r_[self.slice_positions[0] - steps[0], self.slice_positions, self.slice_positions[-1] + steps[-1]]
        boundaries = (padded[:-1] + padded[1:]) / 2
        if self.end_face_points is not None:
            boundaries[[0, -1]] = np.sort(self.end_face_points @ self.normal)
        return boundaries

    @cached_property
    def slab_thicknesses(self) -> Array:
        return np.diff(self.slab_boundaries)

    @cached_property
    def voxel_ml(self) -> Array:
        """(slices,): the volume of one voxel in each slice."""
        return self.slab_thicknesses * self.pixel_mm.prod() / 1000

    @cached_property
    def pixel_transform(self) -> Array:
        """(2, 3): the matrix that maps an offset in mm from a slice's origin to (row, column)."""
        return np.linalg.pinv(np.stack([self.row_step, self.column_step], axis=1))

    @property
    def affine(self) -> Array:
        """The 4 × 4 matrix from (slice, row, column, 1) to patient coordinates. Exact only for a regular grid."""
        slice_step = self.normal * self.slab_thicknesses.mean()
        affine = np.eye(4)
        affine[:3] = np.stack([slice_step, self.row_step, self.column_step, self.origins[0]], axis=1)
        return affine

    def to_points(self, indices: Array) -> Array:
        """Convert (n, 3) `indices` to patient coordinates. Row and column indices may be fractional."""
        in_plane_offsets = indices[:, 1:] @ np.stack([self.row_step, self.column_step])
        return self.origins[indices[:, 0].astype(int)] + in_plane_offsets

    points = to_points  # the name that the Python API documents

    def to_indices(self, points: Array) -> Array:
        """Return the index of the voxel that contains each of (n, 3) `points`. Indices may be out of bounds."""
        slices = np.searchsorted(self.slab_boundaries, points @ self.normal, side="right") - 1
        offsets = points - self.origins[slices.clip(0, len(self.origins) - 1)]
        return np.column_stack([slices, np.floor(offsets @ self.pixel_transform.T + 0.5).astype(int)])

    def contains(self, indices: Array) -> Array:
        """Return whether each of (n, 3) `indices` is within bounds."""
        return np.asarray(((indices >= 0) & (indices < self.shape)).all(axis=1))

    def get_slice_corners(self) -> Array:
        """Return the outer corners of each slice, with shape (slices, 4, 3)."""
        pixels = np.array(list(product((-0.5, self.rows - 0.5), (-0.5, self.columns - 0.5))))
        return self.origins[:, None] + pixels @ np.stack([self.row_step, self.column_step])

    def get_bounding_points(self) -> Array:
        """Return the corners of every slab as (n, 3) points, whose convex hull encloses the grid."""
        half_thicknesses = (self.slab_thicknesses[:, None] / 2 * self.normal)[:, None]
        corners = self.get_slice_corners()
        return np.concatenate([corners - half_thicknesses, corners + half_thicknesses]).reshape(-1, 3)

    def get_bounding_box(self, points: Array) -> BoundingBox:
        """Return the bounding box of (n, 3) `points`, clipped to the grid. It may be empty."""
        first, last = np.searchsorted(self.slab_boundaries, np.sort(points @ self.normal)[[0, -1]])
        slices = slice(max(int(first) - 1, 0), min(int(last), len(self.origins)))
        if slices.start >= slices.stop:
            return slice(0, 0), slice(0, 0), slice(0, 0)
        pixels, shifts = points @ self.pixel_transform.T, self.origins[slices] @ self.pixel_transform.T
        low = np.floor(pixels.min(axis=0) - shifts.max(axis=0)).clip(0, self.shape[1:]).astype(int)
        high = np.ceil(pixels.max(axis=0) - shifts.min(axis=0) + 1).clip(0, self.shape[1:]).astype(int)
        return slices, slice(int(low[0]), int(high[0])), slice(int(low[1]), int(high[1]))

    def crop(self, box: BoundingBox) -> Self:
        """Return the subgrid inside `box`, whose rows and columns may extend beyond this grid."""
        slices, rows, columns = box
        return replace(
            self,
            origins=self.origins[slices] + rows.start * self.row_step + columns.start * self.column_step,
            rows=rows.stop - rows.start,
            columns=columns.stop - columns.start,
            thickness=float(self.slab_thicknesses[slices].mean()),
            end_face_points=np.outer(self.slab_boundaries[[slices.start, slices.stop]], self.normal),
        )

    def to_regular(self) -> Self:
        """Return `self` if it is evenly spaced and unsheared, or else such a grid at the smallest slice spacing."""
        even_origins = self.origins[0] + np.outer(np.arange(len(self.origins)), self.affine[:3, 0])
        deviations = self.origins - even_origins
        normal_deviation = np.abs(deviations @ self.normal).max()
        in_plane_deviation = np.abs(deviations @ self.pixel_transform.T).max()
        if (
            normal_deviation <= max(POSITION_JITTER_MM, self.slab_thicknesses.mean() / 20)
            and in_plane_deviation <= 0.25
        ):
            return self
        steps = np.diff(self.slice_positions)
        step = float(max(steps.min(), np.median(steps) / 8))  # limit the effect of a tiny step between acquisitions
        positions = np.arange(self.slice_positions[0], self.slice_positions[-1] + step / 2, step)
        return self._build_covering_grid(self.row_step, self.column_step, positions, step)

    def to_upright(self, pixel_mm: float, min_step_mm: float) -> Self:
        """Return a regular grid over the same space in radiological orientation: anterior on top, feet to head.

        Its slices are parallel to this grid's, and coincide with them if those are evenly spaced by `min_step_mm`
        or more.
        """
        left = _normalize_vector(LEFT - (LEFT @ self.normal) * self.normal)
        posterior = _normalize_vector(POSTERIOR - (POSTERIOR @ self.normal) * self.normal - (POSTERIOR @ left) * left)
        extent = self.slab_boundaries[-1] - self.slab_boundaries[0]
        slice_count = max(1, round(extent / max(float(np.median(self.slab_thicknesses)), min_step_mm)))
        positions = self.slab_boundaries[0] + (np.arange(slice_count) + 0.5) * extent / slice_count
        positions = positions if self.normal[2] > 0 else positions[::-1]
        return self._build_covering_grid(posterior * pixel_mm, left * pixel_mm, positions, extent / slice_count)

    def _build_covering_grid(self, row_step: Array, column_step: Array, positions: Array, thickness: float) -> Self:
        steps = np.stack([row_step, column_step])
        pixels = self.get_slice_corners().reshape(-1, 3) @ np.linalg.pinv(steps)
        low, high = pixels.min(axis=0), pixels.max(axis=0)
        size = np.ceil(high - low - 0.01).astype(int).clip(1)
        origins = ((low + high - size + 1) / 2) @ steps + np.outer(positions, self.normal)
        return type(self)(origins, row_step, column_step, int(size[0]), int(size[1]), thickness)


@dataclass(frozen=True, eq=False)
class Volume:
    """A voxel array, indexed (slice, row, column), and its grid."""

    voxels: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.voxels.shape != self.grid.shape:
            raise ValueError(f"expected voxels of shape {self.grid.shape}, found {self.voxels.shape}")

    def crop(self, box: BoundingBox) -> Volume:
        return Volume(self.voxels[box], self.grid.crop(box))

    def sample_nearest(self, points: Array) -> Array:
        """Return the nearest-neighbour value at each of (n, 3) `points`, or zero outside the grid."""
        indices = self.grid.to_indices(points)
        inside = self.grid.contains(indices)
        values = np.zeros(len(points), self.voxels.dtype)
        values[inside] = self.voxels[tuple(indices[inside].T)]
        return values


def find_bounding_box(mask: Array) -> BoundingBox:
    """Return the bounding box of the nonzero voxels of `mask`, which must not be empty."""
    slices, rows, columns = (np.flatnonzero(mask.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    return _to_slice(slices), _to_slice(rows), _to_slice(columns)


def get_padded_bounding_box(grid: Grid, points: Array, margin_mm: float) -> BoundingBox:
    """Return the bounding box of (n, 3) `points` padded by `margin_mm`, clipped to `grid`. It may be empty."""
    axes = np.r_[[grid.row_step, grid.column_step] / grid.pixel_mm[:, None], [grid.normal]]
    return grid.get_bounding_box((points[:, None] + margin_mm * np.r_[axes, -axes]).reshape(-1, 3))


def get_spacing_mm(grid: Grid) -> Array:
    """Return the (slice, row, column) spacing, using the median slab thickness."""
    return np.r_[np.median(grid.slab_thicknesses), grid.pixel_mm]


def compute_voxel_centres(grid: Grid) -> Array:
    """Return the patient coordinates of every voxel centre, with shape (slices, rows, columns, 3)."""
    return grid.to_points(np.indices(grid.shape).reshape(3, -1).T).reshape(*grid.shape, 3)


def compute_pairwise_distances(points: Array, other_points: Array) -> Array:
    """Return the (n, m) Euclidean distances. This replaces SciPy's `cdist`, whose import takes 0.1 s."""
    return np.asarray(np.linalg.norm(points[:, None] - other_points, axis=2))


def _to_slice(indices: Array) -> slice:
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _normalize_vector(vector: Array) -> Array:
    return vector / np.linalg.norm(vector)
