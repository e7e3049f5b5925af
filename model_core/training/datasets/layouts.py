"""Detect a dataset's layout from its files and call the matching reader."""

from pathlib import Path

from model_core.errors.files import PathNotFoundError
from model_core.training.datasets.cases import Dataset, DatasetOptions
from model_core.training.datasets.dicom_studies import read_dicom_dataset
from model_core.training.datasets.json_files import load_json
from model_core.training.datasets.nifti_volumes import read_nifti_dataset
from model_core.training.datasets.slice_images import read_coco, read_labelme


def read_dataset(directory: Path, options: DatasetOptions) -> Dataset:
    if not directory.exists():
        raise PathNotFoundError(f"{directory} does not exist.")
    if (dataset := _read_labelled_images(directory, options)) is None:
        return read_dicom_dataset(directory, options)
    return dataset.select_structures(options.structures) if options.structures else dataset


def _read_labelled_images(directory: Path, options: DatasetOptions) -> Dataset | None:
    if (directory / "imagesTr").is_dir():
        return read_nifti_dataset(directory, options)
    keys_by_path = {path: _read_json_keys(path) for path in sorted(directory.rglob("[!.]*.json", case_sensitive=False))}
    if coco_files := [path for path, keys in keys_by_path.items() if "annotations" in keys]:
        return read_coco(directory, coco_files, options)
    if labelme_files := [path for path, keys in keys_by_path.items() if "shapes" in keys]:
        return read_labelme(directory, labelme_files, options)
    return None


def _read_json_keys(path: Path) -> set[str]:
    content = load_json(path)
    return set(content) if isinstance(content, dict) else set()
