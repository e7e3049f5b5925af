"""Read and write NIfTI files, converting between NIfTI's RAS and DICOM's LPS coordinates."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from model_core.errors.study import InvalidNiftiError
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.resampling import resample, resample_labels
from model_core.limits import (
    MAX_EXTENT_MM,
    MAX_IMAGE_BYTES,
    MAX_SERIES_VOXELS,
    MAX_WIDTH_MM,
    check_input_limit,
    check_spacing,
)

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # by xyzt_units code: metres and microns
FORM_TOLERANCE = 0.005  # for direction cosines and voxel sizes; the qform is a single-precision quaternion
ORIGIN_TOLERANCE_MM = 1.0

# The file axis that corresponds to each of (slice, row, column).
AxisOrder = tuple[int, ...]
DEFAULT_AXIS_ORDER: AxisOrder = (2, 1, 0)


@dataclass(frozen=True)
class NiftiFile:
    volume: Volume  # transposed so that the first axis indexes axial slices
    axis_order: AxisOrder
    description: str = ""


def read_nifti(path: Path, channel: int | None = None, max_bytes: int = MAX_IMAGE_BYTES) -> NiftiFile:
    """Read a 3D volume and its geometry. `channel` selects one volume of a 4D file."""
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        loaded = nibabel.load(path)
        if not isinstance(loaded, nibabel.Nifti1Pair):
            raise InvalidNiftiError(f"{path.name} is not NIfTI, so its orientation is unreliable.")
        affine = _parse_affine(loaded.header, path.name)
        check_size_limits(loaded.shape, affine)
        byte_count = np.prod(loaded.shape, dtype=float) * loaded.get_data_dtype().itemsize
        check_input_limit(byte_count, max_bytes, "bytes of voxels in a file")
        image = nibabel.squeeze_image(loaded)
        voxels = np.asarray(image.dataobj if channel is None else image.dataobj[:, :, :, channel])
    except (OSError, EOFError, ValueError, IndexError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise InvalidNiftiError(f"{path.name} cannot be read as NIfTI: {error}") from error
    check_scalar_volume(voxels, path.name)
    description = loaded.header["descrip"].item().decode("latin-1")
    return replace(to_axial_stack(voxels, affine), description=description)


def check_scalar_volume(voxels: Array, name: str) -> None:
    if voxels.ndim != 3 or not voxels.size:
        raise InvalidNiftiError(f"{name} must have 3 dimensions; its shape is {voxels.shape}.")
    if voxels.dtype.kind not in "iuf":
        raise InvalidNiftiError(f"{name} contains colours or complex numbers; expected real scalar values.")
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise InvalidNiftiError(f"{name} contains NaN or infinite values.")


def to_axial_stack(voxels: Array, affine: Array) -> NiftiFile:
    """Transpose `voxels` so that the first axis indexes axial slices. `affine` maps file indices to LPS."""
    axial = _find_axial_axis(affine)
    order = (axial, *(axis for axis in DEFAULT_AXIS_ORDER if axis != axial))
    voxels = np.ascontiguousarray(voxels.transpose(order), voxels.dtype.newbyteorder("="))
    return NiftiFile(Volume(voxels, Grid.from_affine(affine[:, [*order, 3]], voxels.shape)), order)


def _find_axial_axis(affine: Array) -> int:
    return int(np.argmax(np.abs(affine[2, :3]) / np.linalg.norm(affine[:3, :3], axis=0)))


def check_size_limits(shape: tuple[int, ...], affine: Array) -> None:
    """Raise `InputTooLargeError` for an excessive size, or ValueError for an implausible spacing."""
    check_input_limit(np.prod(shape, dtype=float), MAX_SERIES_VOXELS, "voxels in a series")
    extents = np.linalg.norm(affine[:3, :3], axis=0) * (*shape, 1, 1)[:3]
    check_input_limit(extents.max(), MAX_EXTENT_MM, "mm in a series")
    check_input_limit(np.delete(extents, _find_axial_axis(affine)).max(), MAX_WIDTH_MM, "mm across a slice")
    check_spacing(np.linalg.norm(affine[:3, :3], axis=0))


def _parse_affine(header: Any, name: str) -> Array:
    """Return the affine from file indices to LPS millimetres. Raise if the sform and qform are missing or conflict."""
    to_lps = np.diag([*[MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3, 1]) @ RAS_TO_LPS
    header_forms = [header.get_sform(coded=True)[0], header.get_qform(coded=True)[0]]
    forms = [to_lps @ form for form in header_forms if form is not None]
    if not forms:
        raise InvalidNiftiError(f"{name} states no orientation, so left and right are unknown.")
    forms = [form for form in forms if np.isfinite(form).all() and abs(np.linalg.det(form)) > 1e-9]
    if not forms:
        raise InvalidNiftiError(f"{name} has no valid voxel size or orientation.")
    if not _are_forms_consistent(forms[0], forms[-1]):
        sform, qform = map(_format_affine, forms)
        raise InvalidNiftiError(
            f"{name} has two orientations that disagree: its sform ({sform}) and its qform ({qform}). Programs differ "
            "in which they use, so positions and sides are ambiguous. Set the code of the incorrect one to 0."
        )
    return forms[0]


def _are_forms_consistent(sform: Array, qform: Array) -> bool:
    """Compare the two affines. A qform cannot represent gantry tilt, so the tolerance grows with the sform's shear."""
    sizes = [np.linalg.norm(form[:3, :3], axis=0) for form in (sform, qform)]
    sform_axes, qform_axes = sform[:3, :3] / sizes[0], qform[:3, :3] / sizes[1]
    shear = np.abs(sform_axes.T @ sform_axes - np.eye(3)).max()
    return bool(
        np.abs(sform_axes - qform_axes).max() <= FORM_TOLERANCE + shear
        and np.allclose(sizes[0], sizes[1], rtol=FORM_TOLERANCE + shear**2)
        and np.linalg.norm(sform[:3, 3] - qform[:3, 3]) <= ORIGIN_TOLERANCE_MM
    )


def _format_affine(affine: Array) -> str:
    axes = affine[:3, :3].T
    codes = "".join(("RAI", "LPS")[int(axis[k] > 0)][k] for axis in axes for k in [np.abs(axis).argmax()])
    sizes = " × ".join(f"{size:.3g}" for size in np.linalg.norm(axes, axis=1))
    return f"axes {codes}, {sizes} mm, from LPS {', '.join(f'{coordinate:.0f}' for coordinate in affine[:3, 3])}"


def write_image(volume: Volume, path: Path, fill: float) -> None:
    grid = volume.grid.to_regular()
    _write_nifti(volume if grid is volume.grid else resample(volume, grid, fill), path, DEFAULT_AXIS_ORDER)


def write_labels(volume: Volume, path: Path, axis_order: AxisOrder = DEFAULT_AXIS_ORDER, description: str = "") -> None:
    """Write a label map, resampled to a regular grid if necessary. `description` is truncated to 79 characters."""
    grid = volume.grid.to_regular()
    _write_nifti(volume if grid is volume.grid else resample_labels(volume, grid), path, axis_order, description)


def _write_nifti(volume: Volume, path: Path, axis_order: AxisOrder, description: str = "") -> None:
    import nibabel

    file_axes = np.argsort(axis_order).tolist()
    affine = RAS_TO_LPS @ volume.grid.affine[:, [*file_axes, 3]]
    image = nibabel.Nifti1Image(volume.voxels.transpose(file_axes), affine)
    image.set_qform(affine, code="scanner")
    image.set_sform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description.encode("ascii", "replace")[:79]
    nibabel.save(image, path)
