"""Read NIfTI and NRRD label maps as one named mask per label, and write a result's label map."""

import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from model_core.errors.study import InvalidMaskError
from model_core.imaging.geometry import Array, Volume, find_bounding_box
from model_core.imaging.resampling import resample_labels
from model_core.io.nifti import AxisOrder, read_nifti, write_labels
from model_core.io.nrrd import is_nrrd_file, read_nrrd
from model_core.limits import MAX_MASK_PARTS

NIFTI_SUFFIXES = (".nii", ".nii.gz")
OWN_DESCRIPTION_PATTERN = re.compile(r"MCIF(?: crc=(?P<checksum>\w+))?")  # release 0.2.0 wrote no checksum


@dataclass(frozen=True)
class Label:
    name: str  # the segment name in the file, or else str(value)
    value: int
    layer: Volume
    slice_indices: list[int]  # of the slices that contain `value`
    is_written_by_mcif: bool

    def read_masks(self) -> list[Volume]:
        """Return a cropped mask for each run of adjacent slices, or a single one for a lesion of an MCIF result."""
        indices = np.array(self.slice_indices)
        runs = [indices] if self.is_written_by_mcif else np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        return [self._read_slices(slice(run[0], run[-1] + 1)) for run in runs if len(run)]

    def _read_slices(self, slices: slice) -> Volume:
        block = self.layer.crop((slices, slice(0, self.layer.grid.rows), slice(0, self.layer.grid.columns)))
        inside = np.stack([_round_labels(plane) == self.value for plane in block.voxels])
        box = find_bounding_box(inside)
        return Volume(inside[box].copy(), block.grid.crop(box))


def is_label_map_file(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES) or is_nrrd_file(path)


def read_labels(path: Path, max_bytes: int) -> list[Label]:
    """List the nonzero labels of a file, and the named segments of a 3D Slicer .seg.nrrd even if they are empty."""
    names: dict[tuple[int, int], str] = {}
    if is_nrrd_file(path):
        layers, names = read_nrrd(path, max_bytes, InvalidMaskError)
    else:
        layers = [read_nifti(path, max_bytes=max_bytes)]
    labels = []
    for index, layer in enumerate(layers):
        slices_by_value = _index_label_values(layer.volume.voxels, path)
        is_own = _is_unedited_result(layer.description, layer.volume.voxels)
        labels += [
            Label(names.get((index, value), str(value)), value, layer.volume, slices_by_value[value], is_own)
            for value in sorted({*slices_by_value, *(value for number, value in names if number == index)} - {0})
        ]
    return labels


def write_result_labels(labels: Volume, path: Path, axis_order: AxisOrder, warning_codes: list[str]) -> None:
    """Write a NIfTI label map. Its description has a checksum, since editors keep the description."""
    if (grid := labels.grid.to_regular()) is not labels.grid:
        labels = resample_labels(labels, grid)
    warnings = f" warnings: {' '.join(warning_codes)}" if warning_codes else ""
    write_labels(labels, path, axis_order, f"MCIF crc={_compute_checksum(labels.voxels)}{warnings}")


def _is_unedited_result(description: str, voxels: Array) -> bool:
    match = OWN_DESCRIPTION_PATTERN.match(description)
    return match is not None and match["checksum"] in (None, _compute_checksum(voxels))


def _compute_checksum(voxels: Array) -> str:
    """Return the CRC-32 of the sorted nonzero labels, which does not depend on the axis order or the data type."""
    values = np.concatenate([_round_labels(plane[plane != 0]).astype("<u4") for plane in voxels])
    return f"{zlib.crc32(np.sort(values).tobytes()):08x}"


def _round_labels(values: Array) -> Array:
    return np.rint(values) if values.dtype.kind == "f" else values


def _index_label_values(voxels: Array, path: Path) -> defaultdict[int, list[int]]:
    """Return the indices of the slices that contain each label value."""
    slices_by_value = defaultdict(list)
    for index, plane in enumerate(voxels):
        values = np.unique(plane[plane != 0])
        # The tolerance allows for rounding error from the file's scale factor.
        is_valid = ((values >= 0) & (np.abs(values - _round_labels(values)) <= 0.01)).all()
        for value in np.unique(_round_labels(values)).tolist() if is_valid else []:
            slices_by_value[int(value)].append(index)
        if not is_valid or len(slices_by_value) > MAX_MASK_PARTS:
            raise InvalidMaskError(
                f"{path.name} has values from {voxels.min():g} to {voxels.max():g}, so it is an image or a map of "
                f"probabilities. Give a label map of up to {MAX_MASK_PARTS:,} whole numbers, with 0 for the background."
            )
    return slices_by_value
