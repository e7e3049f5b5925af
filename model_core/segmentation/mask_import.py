"""Import masks from NIfTI, NRRD, DICOM SEG or RTSTRUCT files onto the CT grid of a scan.

Each format's reader yields masks on their own grid. They are then validated, split and resampled in the same way.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from pydantic import ValidationError
from pydicom import Dataset

from model_core.dicom.segmentations.structures import (
    has_matching_name,
    is_written_by_mcif,
    list_structures,
    open_label_objects,
    select_latest_revision,
)
from model_core.errors.files import InvalidMaskEncodingError, PathNotFoundError
from model_core.errors.study import InvalidMaskError, StructureNotFoundError
from model_core.imaging.body import MIN_TISSUE_HU
from model_core.imaging.geometry import POSITION_JITTER_MM, Array, Grid, Volume, find_bounding_box
from model_core.imaging.mask_resampling import (
    ResampledMask,
    compute_fraction_outside,
    has_same_bounds,
    resample_mask,
    resample_mask_parts,
    sample_mask_points,
)
from model_core.io.label_maps import is_label_map_file, read_labels
from model_core.io.rle import are_masks_equal
from model_core.limits import MAX_MASK_BYTES, MAX_MASK_PARTS
from model_core.result import AnalysisWarning, Lesion, Result
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask

RESULT_FILE_NAME, LABELS_FILE_NAME = "result.json", "labels.nii.gz"
NEGLIGIBLE_FRACTION = 0.01
MIN_FRACTION_IN_BODY = 0.5
BRIDGED_RADIUS_MM = 0.45  # rasterizing the sharp tip of a contour leaves isolated pixels, which are no separate part
SAME_BOUNDS_TOLERANCE_MM = 5


@dataclass
class ImportedMasks:
    masks: list[LesionMask] = field(default_factory=list)  # may overlap
    warnings: list[AnalysisWarning] = field(default_factory=list)

    def record_skipped(self, subject: str, reason: str) -> None:
        detail = f"{subject} {reason}, and was not measured."
        self.warnings.append(AnalysisWarning(code="structure_skipped", detail=detail))


@dataclass(frozen=True)
class _Structure:
    names: tuple[str, ...]  # the display name, followed by aliases that patterns may also match
    read_masks: Callable[[], list[Volume]]  # disjoint and nonempty, on the structure's own grid
    is_written_by_mcif: bool
    is_marker: bool = False  # points or open contours: skipped by default, and an error if selected
    is_drawn_on_scan: bool = True
    is_from_ct_voxels: bool = False  # a DICOM object of MCIF, whose mask on the CT grid is the original


def import_masks(path: Path, scan: Scan, patterns: Sequence[str] = ()) -> ImportedMasks:
    """Return a lesion mask for each connected part of each structure in `path` that matches `patterns` (default: all).

    The lesions of an MCIF result are not split. Patterns are case-insensitive and may contain * and ?. An unnamed label
    is named by its value. `path` may also be a result's directory, or a directory or archive with a SEG or RTSTRUCT.
    """
    if not path.exists():
        raise PathNotFoundError(f"{path} does not exist.")
    image_grids = [image.grid for image in (scan.ct, scan.suv) if image]
    if is_label_map_file(path):
        return _import_structures(_list_labels(path, image_grids), patterns, scan)
    result_path, labels_path = path / RESULT_FILE_NAME, path / LABELS_FILE_NAME
    if not scan.pair and result_path.is_file() and labels_path.is_file():  # a result of NIfTI input has no SEG
        imported = _import_structures(_list_labels(labels_path, image_grids), patterns, scan)
    else:
        with open_label_objects(path) as datasets:
            imported = _import_structures(_list_dicom_structures(datasets, scan, image_grids), patterns, scan)
    if result_path.is_file():
        imported.masks = _restore_stored_lesions(imported.masks, result_path, scan)
    return imported


def _restore_stored_lesions(masks: list[LesionMask], result_path: Path, scan: Scan) -> list[LesionMask]:
    """Give each mask that equals a lesion of the result its geometry and PET offset, which a SEG does not hold."""
    try:
        result = Result.model_validate_json(result_path.read_bytes())
    except ValidationError as error:
        raise InvalidMaskError(f"{result_path} is not an MCIF result. Give the mask's own file.") from error
    is_same_pet, restored = result.is_measured_on(scan.study), []
    for mask in masks:
        mask_slices = mask.cropped.to_rle(scan.ct.grid)
        if lesion := next((item for item in result.lesions if are_masks_equal(item.slices, mask_slices)), None):
            geometry = lesion.get_geometry(is_same_pet and _has_same_pet_grid(lesion, scan))
            restored.append(
                replace(mask, geometry=geometry, pet_offset_mm=lesion.get_mask_offset() if is_same_pet else None)
            )
        else:
            restored.append(mask)
    return restored


def _has_same_pet_grid(lesion: Lesion, scan: Scan) -> bool:
    """Return whether the PET of `scan` has the size of the metabolic mask, and a voxel in it at `suv_max_mm`."""
    if not (scan.suv and lesion.pet_slices and lesion.suv_max_mm):
        return scan.pair is not None  # the series UID identifies the PET
    try:
        mask = CroppedMask.from_rle(lesion.pet_slices, scan.suv.grid).mask
    except InvalidMaskEncodingError:
        return False
    distances_mm = np.linalg.norm(mask.grid.to_points(np.argwhere(mask.voxels)) - lesion.suv_max_mm, axis=1)
    return bool(distances_mm.min() < POSITION_JITTER_MM)


def _list_labels(path: Path, image_grids: list[Grid]) -> list[_Structure]:
    labels = read_labels(path, max(MAX_MASK_BYTES, 8 * int(np.prod(image_grids[0].shape))))
    if labels and _has_default_affine(labels[0].layer.grid, image_grids):
        raise InvalidMaskError(
            f"{path.name} has the size of the image, but its origin is 0, 0, 0 and it covers another space. "
            "Save it with the image's affine."
        )
    return [_Structure((label.name, str(label.value)), label.read_masks, label.is_written_by_mcif) for label in labels]


def _has_default_affine(grid: Grid, image_grids: list[Grid]) -> bool:
    """Return whether `grid` belongs to an array that was saved without the geometry of its image."""
    candidates = [image_grid for image_grid in image_grids if sorted(image_grid.shape) == sorted(grid.shape)]
    is_aligned = any(has_same_bounds(grid, candidate, SAME_BOUNDS_TOLERANCE_MM) for candidate in candidates)
    return bool(candidates) and not grid.origins[0].any() and not is_aligned


def _list_dicom_structures(datasets: list[Dataset], scan: Scan, image_grids: list[Grid]) -> list[_Structure]:
    structures = list_structures(datasets)
    applicable = {item for item in structures if not scan.pair or item.is_drawn_on(scan.pair.ct, scan.all_series)}
    # A result holds its lesions as both a SEG and an RTSTRUCT, and again in each revision.
    own_objects = [item.labels for item in structures if item in applicable and is_written_by_mcif(item.labels)]
    latest = select_latest_revision(own_objects)
    return [
        _Structure(
            (item.name,), partial(item.read_masks, image_grids), is_own, item.is_marker(), item in applicable, is_own
        )
        for item in structures
        if not (is_own := is_written_by_mcif(item.labels)) or latest is None or item.labels is latest
    ]


def _import_structures(structures: list[_Structure], patterns: Sequence[str], scan: Scan) -> ImportedMasks:
    imported, selected = ImportedMasks(), _select_structures(structures, patterns)
    if selected and not any(structure.is_drawn_on_scan for structure in selected):
        raise InvalidMaskError(
            f"The mask {selected[0].names[0]} was drawn on other images: it refers to another series, or has another "
            "Frame of Reference UID (0020,0052) or Patient ID. Send the images that it was drawn on."
        )
    for structure in selected:
        name = structure.names[0]
        if not structure.is_drawn_on_scan:
            imported.record_skipped(f"The mask {name}", "was drawn on other images")
        elif masks := structure.read_masks():
            _import_structure(structure, masks, scan, imported)
        elif not structure.is_written_by_mcif:  # a result without lesions has one empty structure
            imported.record_skipped(f"The mask {name}", "is empty")
    if patterns and not imported.masks:
        raise InvalidMaskError(f"The mask of {' or '.join(patterns)} is empty. Choose another structure.")
    return imported


def _import_structure(structure: _Structure, masks: list[Volume], scan: Scan, imported: ImportedMasks) -> None:
    name, grid, points = structure.names[0], scan.ct.grid, sample_mask_points(masks)
    if (fraction_outside := compute_fraction_outside(points, grid)) == 1:
        raise InvalidMaskError(
            f"The mask {name} lies outside the CT. It was drawn on other images, or its origin is wrong."
        )
    if not structure.is_from_ct_voxels and not _is_in_body(points, scan):
        raise InvalidMaskError(
            f"The mask {name} lies outside the body. It was drawn on other images, its origin or orientation is wrong, "
            "or it is no lesion. Correct it, or select the other structures by name."
        )
    if fraction_outside >= NEGLIGIBLE_FRACTION:
        detail = f"{fraction_outside:.0%} of the mask {name} lies outside the CT, and is not included in its size."
        imported.warnings.append(AnalysisWarning(code="outline_cut_off", detail=detail))
    if structure.is_from_ct_voxels:
        parts = iter([resample_mask_parts(masks, grid, name)])
    else:
        components = masks if structure.is_written_by_mcif else _iter_components(masks)
        parts = _resample_components(components, name, scan, imported)
    for part in parts:
        cropped = CroppedMask(part.bounding_box, Volume(part.voxels, grid.crop(part.bounding_box)))
        is_cut_off = part.fraction_outside >= NEGLIGIBLE_FRACTION
        imported.masks.append(LesionMask(cropped, label=name, source_mask=part.source_mask, is_cut_off=is_cut_off))
        _check_part_count(len(imported.masks))


def _resample_components(
    components: Iterable[Volume], name: str, scan: Scan, imported: ImportedMasks
) -> Iterator[ResampledMask]:
    """Yield each component on the CT grid, unless it lies outside the CT or the body."""
    for component in components:
        points = sample_mask_points([component])
        if compute_fraction_outside(points, scan.ct.grid) == 1:
            imported.record_skipped(f"A separate part of the mask {name}", "lies outside the CT")
        elif _is_in_body(points, scan):
            yield resample_mask(component, scan.ct.grid, name)
        else:
            imported.record_skipped(f"A separate part of the mask {name}", "lies outside the body")


def _is_in_body(points: Array, scan: Scan) -> bool:
    """Return whether most of those `points` that lie within the CT are in the body. True if no body was found."""
    if scan.body is None or not scan.body.voxels.any():
        return True
    points = points[scan.ct.grid.contains(scan.ct.grid.to_indices(points))]
    # The body mask omits thin parts, such as fingers.
    is_inside = scan.body.sample_nearest(points) | (scan.ct.sample_nearest(points) > MIN_TISSUE_HU)
    return bool(is_inside.mean() >= MIN_FRACTION_IN_BODY)


def _iter_components(masks: list[Volume]) -> Iterator[Volume]:
    """Yield the 26-connected components of `masks`, each cropped to its bounding box."""
    from scipy import ndimage

    for mask in masks:
        kernel = np.ones(2 * (BRIDGED_RADIUS_MM / mask.grid.pixel_mm).astype(int) + 1, np.uint8)
        bridged = np.stack([cv2.dilate(plane.astype(np.uint8), kernel) for plane in mask.voxels])
        components, component_count = ndimage.label(bridged, np.ones((3, 3, 3)))
        _check_part_count(component_count)
        for number, box in enumerate(ndimage.find_objects(components), start=1):
            component = Volume((components[box] == number) & mask.voxels[box], mask.grid.crop(box))
            yield component.crop(find_bounding_box(component.voxels))


def _check_part_count(part_count: int) -> None:
    if part_count > MAX_MASK_PARTS:
        raise InvalidMaskError(
            f"The masks have more than {MAX_MASK_PARTS:,} separate parts, and each would be a lesion. "
            "Remove the isolated voxels, or select fewer structures."
        )


def _select_structures(structures: list[_Structure], patterns: Sequence[str]) -> list[_Structure]:
    if not patterns:
        return [structure for structure in structures if not structure.is_marker] or structures
    for pattern in patterns:
        if not any(has_matching_name(name, [pattern]) for structure in structures for name in structure.names):
            names = ", ".join(dict.fromkeys(structure.names[0] for structure in structures)) or "none"
            raise StructureNotFoundError(f"No structure is named {pattern}. There are: {names}.")
    return [structure for structure in structures if any(has_matching_name(name, patterns) for name in structure.names)]
