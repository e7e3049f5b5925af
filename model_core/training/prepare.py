"""Read and validate the training cases, and resample them to the network's pixel spacing."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from model_core.errors import McifError
from model_core.errors.commands import InvalidOptionError
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.resampling import resample
from model_core.inference.preprocessing import Preprocessing
from model_core.progress import ProgressCallback
from model_core.training.classes import map_class_labels, merge_classes
from model_core.training.datasets.cases import IGNORE_LABEL, Case, Dataset, LabelledScan, read_cases
from model_core.training.datasets.layouts import read_dataset
from model_core.training.runs import RunConfig, TrainingRun
from model_core.training.samples.pools import PreparedCase

REGION_SAMPLE_CASE_COUNT = 20  # number of cases with lesions that determine TrainingRun.has_lungs


def select_training_cases(config: RunConfig, datasets: list[Dataset]) -> dict[Case, Dataset]:
    """Return the cases outside the held-out folds, each with its dataset."""
    if unknown := config.extra_folds.keys() - {dataset.name for dataset in datasets}:
        raise InvalidOptionError(f"--hold-out names {min(unknown)}, which is not one of the datasets.")
    dataset_by_case: dict[Case, Dataset] = {}
    for dataset in datasets:
        extra_folds = config.extra_folds.get(dataset.name, [])
        held_out = {case for fold in extra_folds for case in dataset.select_validation_cases(fold)}
        dataset_by_case |= {
            case: dataset for case in dataset.select_training_cases(config.fold) if case not in held_out
        }
    if not dataset_by_case:
        raise InvalidDatasetError("The split leaves no training cases. With very few patients, use --fold all.")
    return dataset_by_case


def prepare_cases(
    config: RunConfig,
    parent_classes: tuple[str, ...],
    scratch_directory: Path,
    progress: ProgressCallback,
    log_note: Callable[[str], None],
) -> tuple[list[PreparedCase], TrainingRun]:
    """Return the training cases and a new run. Voxels are memory-mapped, so a dataset can be larger than RAM."""
    datasets = [read_dataset(directory, config.reading) for directory in config.datasets]
    for dataset in datasets:
        for exclusion_note in dataset.exclusion_notes:
            log_note(f"{dataset.name}: {exclusion_note}")
    classes, anatomy = merge_classes(datasets, parent_classes), datasets[0].anatomy
    if any(dataset.anatomy != anatomy for dataset in datasets):
        raise InvalidDatasetError("The datasets mix CT and MR. Train a separate model for each modality.")
    dataset_by_case = select_training_cases(config, datasets)
    stored_cases: list[_StoredCase] = []
    in_lungs: list[bool] = []
    with tempfile.TemporaryFile(dir=scratch_directory) as file:
        for case_index, (case, scan) in enumerate(read_cases(dataset_by_case)):
            progress("check data", case_index / len(dataset_by_case))
            stored_cases.append(
                _write_case(
                    datasets.index(dataset_by_case[case]),
                    f"{dataset_by_case[case].name}/{case.patient or case.name}",
                    scan,
                    map_class_labels(classes, dataset_by_case[case]),
                    config.preset.preprocessing,
                    file,
                )
            )
            if len(in_lungs) < REGION_SAMPLE_CASE_COUNT and scan.lesions.any():
                in_lungs.append(_has_lesion_in_lungs(scan))
        file.flush()
        buffer = np.asarray(np.memmap(file, mode="r"))
    cases = [case.load(buffer) for case in stored_cases]
    for index, dataset in enumerate(datasets):
        has_training_pet = any(case.suv for case in cases if case.dataset_index == index)
        for note in _describe_missing_examples(dataset, cases, has_training_pet, classes, config.fold):
            log_note(f"{dataset.name}: {note}")
    run = TrainingRun(
        plan=config,
        classes=classes,
        patients=len({case.patient for case in cases}),
        has_real_pet=any(case.suv for case in cases),
        anatomy=anatomy,
        has_lungs=anatomy == "CT" and sum(in_lungs) > len(in_lungs) / 2,
    )
    return cases, run


def _describe_missing_examples(
    dataset: Dataset,
    training_cases: list[PreparedCase],
    has_training_pet: bool,
    classes: tuple[str, ...],
    fold: int | None,
) -> Iterator[str]:
    """Yield a note for each class of `dataset` that no dataset trains, and one if all of its PET is held out."""
    advice = "" if fold is None else " Choose another --fold, or --fold all."
    for index, label in enumerate(map_class_labels(classes, dataset)):
        if label > 0 and not any(case.lesions[index].voxels.any() for case in training_cases):
            yield f"No training case has the class {dataset.classes[label - 1]}, so none of it is learned.{advice}"
    if fold is not None and not has_training_pet and any(map(_has_pet, dataset.select_validation_cases(fold))):
        yield f"Fold {fold} holds out every case with PET, so no real PET is learned.{advice}"


def _has_pet(case: Case) -> bool:
    try:
        return case.read().suv is not None
    except McifError:
        return False  # an invalid held-out case does not affect training


def _has_lesion_in_lungs(scan: LabelledScan) -> bool:
    lungs = segment_lungs(scan.ct)
    return lungs is not None and bool(
        lungs.region.sample_nearest(scan.labels.grid.to_points(np.argwhere(scan.lesions))).any()
    )


@dataclass(frozen=True)
class _StoredCase:
    dataset_index: int
    patient: str
    grid: Grid
    ct_offset: int  # byte offsets into the scratch file
    suv_offset: int | None
    lesion_offsets: list[int]
    ignored_offset: int | None

    def load(self, buffer: Array) -> PreparedCase:
        def make_volume_view(offset: int, dtype: type) -> Volume:
            return Volume(np.ndarray(self.grid.shape, dtype, buffer, offset), self.grid)

        suv = None if self.suv_offset is None else make_volume_view(self.suv_offset, np.float32)
        lesions = [make_volume_view(offset, np.uint8) for offset in self.lesion_offsets]
        ignored = None if self.ignored_offset is None else make_volume_view(self.ignored_offset, np.uint8)
        return PreparedCase(
            self.dataset_index, self.patient, make_volume_view(self.ct_offset, np.int16), suv, lesions, ignored
        )


def _write_case(
    dataset_index: int,
    patient: str,
    scan: LabelledScan,
    labels: list[int],
    preprocessing: Preprocessing,
    file: IO[bytes],
) -> _StoredCase:
    def write_voxels(voxels: Array) -> int:
        offset = file.seek(-file.tell() % 8, 1)  # align to 8 bytes
        file.write(voxels.tobytes())
        return offset

    # Use thinner slices than the network's, so that augmentation can vary the slice thickness.
    grid = scan.ct.grid.to_upright(preprocessing.pixel_mm, preprocessing.min_step_mm / 2)

    def write_label_fraction(label: int) -> int:
        fraction = resample(Volume(scan.labels.voxels == label, scan.labels.grid), grid).voxels
        return write_voxels(np.rint(fraction * 255).astype(np.uint8))

    return _StoredCase(
        dataset_index,
        patient,
        grid,
        write_voxels(resample(scan.ct, grid, AIR_HU).voxels.clip(max=2**15 - 1).astype(np.int16)),
        write_voxels(resample(scan.suv, grid).voxels) if scan.suv else None,
        [write_label_fraction(label) for label in labels],
        write_label_fraction(IGNORE_LABEL) if IGNORE_LABEL in scan.labels.voxels else None,
    )
