"""Write a scan's original voxels and geometry, uncompressed, so that masks drawn in the viewer need no resampling."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field

from model_core.dicom.series.image_series import Series
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.outputs import artifact_names as names
from model_core.result import Point, Record, Result
from model_core.scan import Scan

MAX_VOXELS = 250_000_000  # the largest CT that a browser can keep in memory
KEY_SLICE_COUNT = 15
CT_DTYPE, SUV_DTYPE = np.dtype("<i2"), np.dtype("<f4")


class ViewerGrid(Record):
    """The geometry of a raw voxel file, whose voxels are ordered by slice, row and column."""

    origins: list[Point] = Field(description="The centre of each slice's first pixel.")
    row_step: Point
    column_step: Point
    rows: int
    columns: int
    thickness: float
    first_slice: int = Field(description="The slice_index of the first origin.")
    instance_numbers: list[int | None]

    @classmethod
    def from_grid(cls, grid: Grid, slices: slice, series: Series | None) -> Self:
        origins = grid.origins[slices].tolist()
        numbers = [frame.number or frame.get_number("InstanceNumber") for frame in series.frames] if series else []
        return cls(
            origins=origins,
            row_step=grid.row_step.tolist(),
            column_step=grid.column_step.tolist(),
            rows=grid.rows,
            columns=grid.columns,
            thickness=grid.thickness,
            first_slice=slices.start,
            instance_numbers=[None if number is None else int(number) for number in numbers[slices]]
            or [None] * len(origins),
        )

    def to_grid(self) -> Grid:
        steps = np.array(self.row_step), np.array(self.column_step)
        return Grid(np.array(self.origins), *steps, self.rows, self.columns, self.thickness)


class ViewerGrids(Record):
    """The schema of grid.json."""

    ct: ViewerGrid
    suv: ViewerGrid | None


class KeySlicesHeader(Record):
    """The header of key_slices.raw. A range is [start, stop), as indices of its grid's `origins`."""

    grids: ViewerGrids
    ct_range: tuple[int, int]
    suv_range: tuple[int, int] | None = None
    mip: ViewerGrid | None = None


def write_viewer_image(scan: Scan, path: Path) -> None:
    """Write grid.json, ct.raw or suv.raw, as identified by `path.name`."""
    if path.name == names.CT_VOXELS:
        scan.ct.voxels[_select_viewer_slices(scan)].astype(CT_DTYPE, copy=False).tofile(path)
    elif path.name == names.SUV_VOXELS:
        assert scan.suv is not None
        scan.suv.voxels.astype(SUV_DTYPE, copy=False).tofile(path)
    else:
        path.write_text(_build_grids(scan).model_dump_json(), encoding="utf-8")


def write_key_slices(scan: Scan, result: Result, path: Path) -> None:
    """Write what the viewer shows first: the slices around the first lesion, and the PET's frontal MIP.

    The file is one line of JSON (`KeySlicesHeader`), followed by the voxels of the CT, the PET and the MIP.
    """
    grids = _build_grids(scan)
    ct_grid = grids.ct.to_grid()
    slices = _centre_slices(_find_key_slice(ct_grid, scan, result), KEY_SLICE_COUNT, len(ct_grid.origins))
    header = KeySlicesHeader(grids=grids, ct_range=(slices.start, slices.stop))
    arrays: list[Array] = [scan.ct.voxels[_select_viewer_slices(scan)][slices].astype(CT_DTYPE, copy=False)]
    if scan.suv:
        slab_grid = ct_grid.crop((slices, slice(0, ct_grid.rows), slice(0, ct_grid.columns)))
        overlap = scan.suv.grid.get_bounding_box(slab_grid.get_bounding_points())[0]
        slice_count, mip = len(scan.suv.voxels), _project_frontally(scan.suv)
        start, stop = max(overlap.start - 1, 0), min(overlap.stop + 1, slice_count)  # interpolation reads neighbours
        mip_grid = ViewerGrid.from_grid(mip.grid, slice(0, slice_count), None)
        header = header.model_copy(update={"suv_range": (start, stop), "mip": mip_grid})
        arrays += [voxels.astype(SUV_DTYPE, copy=False) for voxels in (scan.suv.voxels[start:stop], mip.voxels)]
    with path.open("wb") as file:
        file.write(header.model_dump_json().encode() + b"\n")
        file.writelines(array.tobytes() for array in arrays)


def _build_grids(scan: Scan) -> ViewerGrids:
    pet = scan.pair.pet.series if scan.pair and scan.pair.pet else None
    return ViewerGrids(
        ct=ViewerGrid.from_grid(scan.ct.grid, _select_viewer_slices(scan), scan.pair.ct if scan.pair else None),
        suv=ViewerGrid.from_grid(scan.suv.grid, slice(0, len(scan.suv.voxels)), pet) if scan.suv else None,
    )


def _project_frontally(suv: Volume) -> Volume:
    """Return the maximum along the in-plane axis closest to y, as a volume whose one voxel spans that axis."""
    grid = suv.grid
    if abs(grid.row_step[1]) >= abs(grid.column_step[1]):
        axis, step, projected_grid = 1, grid.row_step, replace(grid, rows=1, row_step=grid.row_step * grid.rows)
    else:
        axis, step = 2, grid.column_step
        projected_grid = replace(grid, columns=1, column_step=step * grid.columns)
    origins = grid.origins + step * (grid.shape[axis] - 1) / 2
    return Volume(suv.voxels.max(axis=axis, keepdims=True), replace(projected_grid, origins=origins))


def _find_key_slice(grid: Grid, scan: Scan, result: Result) -> int:
    """Return the index in `grid` of the slice on which the page opens `result`."""
    if not result.lesions:
        return _find_lung_centre_slice(grid, scan)
    point = result.lesions[0].suv_max_mm or result.lesions[0].centroid_mm
    return int(np.abs(grid.slice_positions - grid.normal @ point).argmin())


def _find_lung_centre_slice(grid: Grid, scan: Scan) -> int:
    if not scan.lungs:
        return len(grid.origins) // 2
    return int(np.abs(grid.origins[:, 2] - np.mean(scan.lungs.z_range_mm)).argmin())


def _centre_slices(centre_index: int, max_count: int, total_count: int) -> slice:
    count = min(total_count, max_count)
    first = int(np.clip(centre_index - count // 2, 0, total_count - count))
    return slice(first, first + count)


def _select_viewer_slices(scan: Scan) -> slice:
    """Return all CT slices or, if they exceed MAX_VOXELS, the largest range that fits, centred on the lungs."""
    grid = scan.ct.grid
    max_count = MAX_VOXELS // (grid.rows * grid.columns)
    return _centre_slices(_find_lung_centre_slice(grid, scan), max_count, len(grid.origins))
