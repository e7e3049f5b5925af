"""Reader for the nnU-Net raw layout and the Medical Segmentation Decathlon layout."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, RootModel, field_validator

from model_core.dicom.frame_of_reference import check_pet_alignment
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Volume
from model_core.imaging.hounsfield import scale_mr_to_hu
from model_core.imaging.plausibility import check_nifti_units
from model_core.imaging.resampling import resample_labels
from model_core.io.nifti import read_nifti
from model_core.io.nnunet import DESCRIPTION_FILE, IGNORE_NAME, ChannelDescription
from model_core.training.datasets.cases import (
    IGNORE_LABEL,
    Case,
    Dataset,
    DatasetOptions,
    LabelledScan,
    PredefinedFold,
    require_labels_inside_ct,
)
from model_core.training.datasets.json_files import find_json_file, read_json

SPLITS_FILE = "splits_final.json"
# The formats that nnU-Net accepts. A case in a format other than NIfTI is reported as unreadable.
IMAGE_SUFFIX_PATTERN = re.compile(r"\.(nii(\.gz)?|nrrd|mha|png|tiff?)$", re.IGNORECASE)


def _parse_case_name(file_name: str) -> str:
    return IMAGE_SUFFIX_PATTERN.sub("", file_name.strip())


Name = Annotated[str, AfterValidator(str.strip)]
CaseNames = frozenset[Annotated[str, AfterValidator(_parse_case_name)]]


class DatasetDescription(ChannelDescription):
    labels: dict[Name, Annotated[list[NonNegativeInt], Field(min_length=1)]]  # a list of values is an nnU-Net region

    @field_validator("labels", mode="before")
    @classmethod
    def _normalize_labels(cls, labels: Any) -> Any:
        """Convert nnU-Net's {name: values} or the Decathlon's {value: name} to {name: [values]}."""
        if not isinstance(labels, dict):
            return labels
        if not all(key.strip().isdecimal() for key in labels):
            return {name: values if isinstance(values, list) else [values] for name, values in labels.items()}
        if not all(isinstance(name, str) and name.strip() for name in labels.values()):
            raise ValueError("a label value has no name")
        return {name: [value for value in labels if labels[value] == name] for name in labels.values()}

    @field_validator("labels")
    @classmethod
    def _validate_label_values(cls, labels: dict[str, list[int]]) -> dict[str, list[int]]:
        values = [value for region in labels.values() for value in set(region)]
        if len(set(values)) < len(values):
            raise ValueError("two labels or regions have the same value, but a voxel can have only one class")
        if any(name.lower() == "background" and 0 not in region for name, region in labels.items()):
            raise ValueError("the background must be 0")
        return labels

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(name for name in sorted(self.labels, key=self.labels.__getitem__) if self._is_class(name))

    def build_label_map(self) -> dict[int, int]:
        """Map each value in the label files to 0, a class label or IGNORE_LABEL."""
        non_class_values = {
            value: 0 if 0 in region else IGNORE_LABEL for region in self.labels.values() for value in region
        }
        classes = {value: label for label, name in enumerate(self.classes, start=1) for value in self.labels[name]}
        return {0: 0} | non_class_values | classes

    def _is_class(self, name: str) -> bool:
        return 0 not in self.labels[name] and name.upper() != IGNORE_NAME


class SplitEntry(BaseModel):
    val: CaseNames
    train: CaseNames = frozenset()


def read_nifti_dataset(directory: Path, options: DatasetOptions) -> Dataset:
    if (path := find_json_file(directory, DESCRIPTION_FILE)) is None:
        raise InvalidDatasetError(f"{directory} has imagesTr but no {DESCRIPTION_FILE}.")
    description = read_json(path, DatasetDescription)
    anatomy = description.select_channels()[0]
    label_paths, image_paths = _list_image_files(directory / "labelsTr"), _list_image_files(directory / "imagesTr")
    if not image_paths:
        raise InvalidDatasetError(f"{directory / 'imagesTr'} has no image.")
    unlabelled = {re.sub(r"_\d{4}$", "", name) for name in image_paths.keys() - label_paths.keys()}
    cases = tuple(
        # A case named NAME_z123 is a range of slices of patient NAME.
        Case(
            name,
            options.match_patient(name) or re.sub(r"_z\d+$", "", name),
            partial(_read_case, name, label_paths, image_paths, description, options),
        )
        for name in sorted({*label_paths, *unlabelled})
    )
    folds = _read_predefined_folds(directory)
    exclusion_notes = ["Only imagesTr is read, and not imagesTs."] if _list_image_files(directory / "imagesTs") else []
    split_names = {name for fold in folds or () for name in fold.validation | fold.training}
    if missing_names := split_names - {case.name for case in cases}:
        exclusion_notes.append(
            f"{len(missing_names)} of the cases in {SPLITS_FILE} are missing, such as {min(missing_names)!r}."
        )
    return Dataset(directory.resolve().name, description.classes, cases, folds, anatomy, tuple(exclusion_notes))


def _read_predefined_folds(directory: Path) -> tuple[PredefinedFold, ...] | None:
    if (path := find_json_file(directory, SPLITS_FILE)) is None:
        return None
    if not (folds := read_json(path, RootModel[list[SplitEntry]]).root):
        raise InvalidDatasetError(f"{SPLITS_FILE} lists no fold. Delete it to use the default 5-fold patient split.")
    return tuple(PredefinedFold(fold.val, fold.train) for fold in folds)


def _list_image_files(directory: Path) -> dict[str, Path]:
    # Skip hidden files: the Decathlon archives contain macOS metadata files named ._case.nii.gz.
    return {
        _parse_case_name(path.name): path for path in directory.glob("[!.]*") if IMAGE_SUFFIX_PATTERN.search(path.name)
    }


def _read_case(
    name: str,
    label_paths: dict[str, Path],
    image_paths: dict[str, Path],
    description: DatasetDescription,
    options: DatasetOptions,
) -> LabelledScan:
    def read_channel(channel: int) -> Volume:
        if path := image_paths.get(f"{name}_{channel:04}"):
            return read_nifti(path).volume
        if name not in image_paths:
            raise InvalidDatasetError(f"imagesTr has no {name}_{channel:04}.nii.gz.")
        return read_nifti(image_paths[name], channel if len(description.channels) > 1 else None).volume

    if name not in label_paths:
        raise InvalidDatasetError(f"labelsTr has no {name}.nii.gz.")
    anatomy, channel, pet_channel = description.select_channels()
    ct = read_channel(channel) if anatomy == "CT" else scale_mr_to_hu(read_channel(channel))
    suv = read_channel(pet_channel) if pet_channel is not None and options.use_pet else None
    suv = suv if suv and suv.voxels.any() else None  # an all-zero channel means that the case has no PET
    warnings = check_nifti_units(ct, suv) + (check_pet_alignment(None, ct, None, suv)[1] if suv else [])
    remapped = _map_label_values(read_nifti(label_paths[name]).volume, description.build_label_map())
    return LabelledScan(ct, suv, _resample_labels_to_ct(remapped, ct), tuple(warnings))


def _map_label_values(labels: Volume, label_map: dict[int, int]) -> Volume:
    values = np.unique(labels.voxels[labels.voxels != 0]).tolist()
    if unknown := set(values) - set(label_map):
        raise InvalidDatasetError(
            f"The label file has the value {min(unknown):g}, which {DESCRIPTION_FILE} does not list."
        )
    remapped = np.zeros(labels.grid.shape, np.uint8)
    for value in values:
        remapped[labels.voxels == value] = label_map[value]
    return Volume(remapped, labels.grid)


def _resample_labels_to_ct(labels: Volume, ct: Volume) -> Volume:
    labelled_points = labels.grid.to_points(np.argwhere((labels.voxels > 0) & (labels.voxels != IGNORE_LABEL)))
    if len(labelled_points):
        require_labels_inside_ct(1 - ct.grid.contains(ct.grid.to_indices(labelled_points)).mean())
    return resample_labels(labels, ct.grid)
