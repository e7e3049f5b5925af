"""Read NRRD files, including the layers and segment names of a 3D Slicer .seg.nrrd."""

import bz2
import gzip
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from model_core.errors import McifError
from model_core.errors.study import InvalidNiftiError
from model_core.imaging.geometry import Array
from model_core.io.nifti import NiftiFile, check_scalar_volume, check_size_limits, read_nifti, to_axial_stack
from model_core.limits import MAX_IMAGE_BYTES, MAX_MASK_PARTS, check_input_limit

MAX_HEADER_BYTES = 4 * 2**20
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "gz": gzip.open,
    "bzip2": bz2.open,
    "bz2": bz2.open,
}
# Axis signs that convert each NRRD space to LPS.
NRRD_SPACES = {
    "left-posterior-superior": (1, 1, 1),
    "right-anterior-superior": (-1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
    "lps": (1, 1, 1),
    "ras": (-1, -1, 1),
    "las": (1, -1, 1),
}


class NrrdFile(NamedTuple):
    layers: list[NiftiFile]  # several layers allow segments to overlap
    segment_names: dict[tuple[int, int], str]  # by (layer, label value)


def is_nrrd_file(path: Path) -> bool:
    return path.name.lower().endswith(".nrrd")


def read_image_file(path: Path) -> NiftiFile:
    """Read a CT, MR or PET from a NIfTI or NRRD file."""
    if not is_nrrd_file(path):
        return read_nifti(path)
    layers = read_nrrd(path, MAX_IMAGE_BYTES, InvalidNiftiError).layers
    if len(layers) != 1:
        raise InvalidNiftiError(f"{path.name} must have 3 dimensions; it holds {len(layers)} volumes.")
    check_scalar_volume(layers[0].volume.voxels, path.name)
    return layers[0]


def read_nrrd(path: Path, max_bytes: int, error_type: type[McifError]) -> NrrdFile:
    """Read at most `max_bytes` of voxels. Raise `error_type` if the file is invalid."""
    import nrrd

    try:
        with path.open("rb") as file:
            header: dict[str, Any] = nrrd.read_header(_read_header_lines(file))
            if "data file" in header or "datafile" in header:
                raise ValueError("it stores its voxels in another file. Save it as a single .nrrd")
            affine, is_spatial = _parse_affine(header)
            check_size_limits(tuple(header["sizes"][is_spatial]), affine)
            check_input_limit(header["sizes"][~is_spatial].prod(dtype=float), MAX_MASK_PARTS, "layers in a mask")
            voxels = _read_voxels(file, header, max_bytes)
        voxels = np.moveaxis(voxels, np.flatnonzero(is_spatial).tolist(), (-3, -2, -1))
        layers = [to_axial_stack(voxels[index], affine) for index in np.ndindex(voxels.shape[:-3])]
        return NrrdFile(layers, _parse_segment_names(header, len(layers)))
    except (nrrd.NRRDError, OSError, EOFError, LookupError, ValueError, TypeError, OverflowError, zlib.error) as error:
        raise error_type(f"{path.name} cannot be read as NRRD: {error!s:.200}.") from error


def _read_header_lines(file: BinaryIO) -> list[str]:
    """Decode the header here, since pynrrd drops non-ASCII bytes. Slicer writes UTF-8, and older tools Latin-1."""
    head_bytes = file.read(MAX_HEADER_BYTES)
    if not (end := re.search(rb"\n\r?\n", head_bytes)):
        raise ValueError("its header has no end, or it stores its voxels in another file")
    file.seek(end.end())
    try:
        return head_bytes[: end.start()].decode().split("\n")
    except UnicodeDecodeError:
        return head_bytes[: end.start()].decode("latin-1").split("\n")


def _read_voxels(file: BinaryIO, header: dict[str, Any], max_bytes: int) -> Array:
    from nrrd.reader import _determine_datatype, read_data

    dtype, sizes = _determine_datatype(header), header["sizes"]
    if sizes.min() < 1 or any(header.get(field, 0) for field in ("line skip", "lineskip")):
        raise ValueError("its sizes must be positive, and its line skip 0")
    check_input_limit(sizes.prod(dtype=float) * dtype.itemsize, max_bytes, "bytes of voxels in a file")
    if header["encoding"] not in DECOMPRESSORS:
        return np.asarray(read_data(header, file))
    # pynrrd decompresses the whole stream, whatever size the header states.
    voxels = np.empty(sizes.prod(), dtype)
    with DECOMPRESSORS[header["encoding"]](file) as stream:
        if stream.readinto(voxels.view(np.uint8)) != voxels.nbytes or stream.read(1):
            raise ValueError(f"its data does not decompress to the {voxels.nbytes:,} bytes that its sizes state")
    return voxels.reshape(sizes, order="F")


def _parse_affine(header: dict[str, Any]) -> tuple[Array, Array]:
    """Return the affine to LPS, and a boolean array that marks the file's spatial axes."""
    signs = NRRD_SPACES.get(str(header.get("space")).lower())
    if signs is None or "space directions" not in header or "space origin" not in header:
        raise ValueError("it states no anatomical space, directions or origin, so its position is unknown")
    if set(header.get("space units", ())) - {"mm", ""}:
        raise ValueError(f"its space units are {header['space units']}; expected mm")
    directions = np.asarray(header["space directions"], float)
    is_spatial = np.isfinite(directions).all(axis=1)
    affine = np.eye(4)
    affine[:3] = np.c_[directions[is_spatial].T, header["space origin"]] * np.array(signs)[:, None]
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-9:
        raise ValueError("it has no valid voxel spacing or orientation")
    return affine, is_spatial


def _parse_segment_names(header: dict[str, Any], layer_count: int) -> dict[tuple[int, int], str]:
    numbers = [int(match[1]) for key in header if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    names = {}
    for number in numbers:
        # Before Slicer 4.11, each segment had a separate layer and there were no Layer or LabelValue fields.
        layer = int(header.get(f"Segment{number}_Layer", number if layer_count > 1 else 0))
        value = int(header.get(f"Segment{number}_LabelValue", 1 if layer_count > 1 else number + 1))
        names[layer, value] = header[f"Segment{number}_Name"]
    return names
