"""Reader for DICOM studies that are labelled with a SEG or an RTSTRUCT."""

import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset as DicomDataset

from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.instances import MODALITY_BY_SOP_CLASS, ParsedInstances, read_instances
from model_core.dicom.parsing.unpacking import Unpacker
from model_core.dicom.segmentations.structures import (
    DicomStructure,
    get_structure_names,
    group_by_study,
    has_matching_name,
    is_unreviewed_prediction,
    is_written_by_mcif,
    select_label_objects,
    select_latest_revision,
)
from model_core.dicom.study import Study
from model_core.dicom.writing.derived import NO_FINDING
from model_core.errors.study import NoLungsError
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.mask_resampling import resample_mask_parts
from model_core.options import AnatomicalModality, Options
from model_core.result import AnalysisWarning
from model_core.scan import CT_ONLY_WARNING, Scan, load_dicom_scan
from model_core.training.datasets.cases import (
    Case,
    Dataset,
    DatasetOptions,
    LabelledScan,
    require_labels_inside_ct,
    split_structure_patterns,
)

OWN_SEGMENTATION_WARNING = AnalysisWarning(
    code="own_outlines",
    detail="The labels are an MCIF result saved by a reader. Model-generated masks inflate that model's Dice.",
)
DUPLICATE_STRUCTURE_WARNING = AnalysisWarning(
    code="several_outlines",
    detail="The same structure is in several SEG or RTSTRUCT files, such as from two readers. Their union is used.",
)


def read_dicom_dataset(directory: Path, options: DatasetOptions) -> Dataset:
    """Read each study as one case. `directory` may have any layout and may contain zip archives."""
    temporary_directory = tempfile.TemporaryDirectory(prefix="mcif-")
    instances = read_instances(
        Unpacker(Path(temporary_directory.name), enforce_limits=False).iter_files([directory])
    ).datasets
    if not instances:
        raise InvalidDatasetError(f"{directory} has no dataset.json, no Labelme or COCO file and no DICOM file.")
    if not options.structures:
        available_structures = _format_structure_names(select_label_objects(instances))
        raise InvalidDatasetError(
            f"Pass --structure to select the lesion structure. Available structures: {available_structures}."
        )
    modalities = {MODALITY_BY_SOP_CLASS.get(instance.SOPClassUID) for instance in instances}
    anatomy: AnatomicalModality = "MR" if "MR" in modalities and "CT" not in modalities else "CT"
    studies = [study for _, study in sorted(group_by_study(instances).items())]
    cases = tuple(
        Case(
            name,
            options.match_patient(name, study[0].filename or "") or get_value(study[0], "PatientID") or None,
            partial(_read_case, study, options, anatomy, temporary_directory),
        )
        for name, study in zip(_build_case_names([study[0] for study in studies]), studies, strict=True)
    )
    return Dataset(directory.resolve().name, options.structures, cases, anatomy=anatomy)


def _build_case_names(first_instances: list[DicomDataset]) -> list[str]:
    """Return "PatientID StudyDate" per study, with the StudyInstanceUID appended if that is empty or not unique."""
    names = [
        " ".join(str(get_value(instance, tag) or "") for tag in ("PatientID", "StudyDate")).strip()
        for instance in first_instances
    ]
    name_counts = Counter(names)
    return [
        name if name and name_counts[name] == 1 else f"{name} {instance.StudyInstanceUID}".strip()
        for name, instance in zip(names, first_instances, strict=True)
    ]


def _format_structure_names(label_instances: list[DicomDataset]) -> str:
    return (
        ", ".join(sorted({name for instance in label_instances for name in get_structure_names(instance).values()}))
        or "none"
    )


def _select_ground_truth(label_instances: list[DicomDataset]) -> list[DicomDataset]:
    """Return the third-party SEG and RTSTRUCT instances or, if there are none, MCIF's latest reviewed revision."""
    if not label_instances:
        raise InvalidDatasetError("The study has no SEG or RTSTRUCT.")
    if third_party := [instance for instance in label_instances if not is_written_by_mcif(instance)]:
        return third_party
    reviewed = [instance for instance in label_instances if not is_unreviewed_prediction(instance)]
    if (latest := select_latest_revision(reviewed)) is not None:
        return [latest]
    raise InvalidDatasetError(
        "The study's only segmentations are MCIF's own unreviewed predictions. Review them, or add other labels."
    )


def _read_case(
    instances: list[DicomDataset], options: DatasetOptions, anatomy: AnatomicalModality, _temporary_directory: object
) -> LabelledScan:
    ground_truth = _select_ground_truth(select_label_objects(instances))
    study = Study.from_instances(ParsedInstances(instances), Options(use_pet=options.use_pet), anatomy)
    pair, drawn_structures = study.select_labelled_pair(ground_truth)
    label_instances = list({id(structure.labels): structure.labels for structure in drawn_structures}.values())
    image_grids = [series.grid for series in pair.series]
    labels = _rasterize_labels(drawn_structures, options.structures, image_grids)
    scan = _load_validated_scan(replace(study, cts=[pair.ct]))
    warnings = [warning for warning in scan.warnings if warning != CT_ONLY_WARNING]
    if is_written_by_mcif(label_instances[0]):
        warnings.append(OWN_SEGMENTATION_WARNING)
    if _has_duplicate_structure(label_instances, options.structures):
        warnings.append(DUPLICATE_STRUCTURE_WARNING)
    return LabelledScan(scan.ct, scan.suv, labels, tuple(warnings), scan.study.suv.tracer if scan.study.suv else None)


def _has_duplicate_structure(label_instances: list[DicomDataset], structures: tuple[str, ...]) -> bool:
    """Return whether a name that matches `structures` occurs in more than one of `label_instances`."""
    patterns = [pattern for structure in structures for pattern in split_structure_patterns(structure)]
    name_counts = Counter(
        name for instance in label_instances for name in set(map(str.casefold, get_structure_names(instance).values()))
    )
    return any(count > 1 and has_matching_name(name, patterns) for name, count in name_counts.items())


def _load_validated_scan(study: Study) -> Scan:
    """Load `study` with the same validation as a job, but accept a CT without lungs."""
    try:
        return load_dicom_scan(study, "lungs" if study.anatomy == "CT" else "all", tracers=None)
    except NoLungsError:
        return load_dicom_scan(study, "all", tracers=None)


def _rasterize_labels(
    drawn_structures: list[DicomStructure], structures: tuple[str, ...], image_grids: list[Grid]
) -> Volume:
    matches = [
        (label, drawn)
        for label, structure in enumerate(structures, start=1)
        for drawn in drawn_structures
        if has_matching_name(drawn.name, split_structure_patterns(structure))
    ]
    names, grid = ", ".join(sorted({drawn.name for drawn in drawn_structures})) or "none", image_grids[0]
    # A segmentation with only the NO_FINDING segment labels the study as lesion-free.
    if not matches and names != NO_FINDING:
        raise InvalidDatasetError(
            f"The study has no structure {' or '.join(structures)}. Available structures: {names}."
        )
    labels = np.zeros(grid.shape, np.uint8)
    for label, drawn in matches:
        if parts := drawn.read_masks(image_grids):
            mask = resample_mask_parts(parts, grid, drawn.name)
            require_labels_inside_ct(mask.fraction_outside)
            labels[mask.bounding_box][mask.voxels] = label
    return Volume(labels, grid)
