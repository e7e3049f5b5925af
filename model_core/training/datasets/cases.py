"""Labelled cases, and the patient-level split into training and validation cases."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat

from model_core.dicom.segmentations.structures import has_matching_name
from model_core.errors import McifError
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Array, Volume
from model_core.options import AnatomicalModality
from model_core.result import AnalysisWarning

FOLD_COUNT = 5
MAX_LISTED_CASES = 200
MAX_FRACTION_OUTSIDE_CT = 0.1
IGNORE_LABEL = 255  # label value of voxels that are neither lesion nor background


class DatasetOptions(BaseModel):
    """Options for reading a dataset. Field names are stored in run.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    structures: tuple[str, ...] = ()  # names of the segments, structures or labels that are lesions, one per class
    patient_pattern: re.Pattern[str] | None = None  # extracts the patient ID from a case name
    window_hu: tuple[float, float] = (-1000, 400)  # HU of black and of white in slice images
    image_width_mm: PositiveFloat = 356
    use_pet: bool = True

    def match_patient(self, name: str, path: str = "") -> str | None:
        """Return the patient ID that `patient_pattern` matches in `path` or else in `name`, or None if it is unset."""
        if self.patient_pattern is None:
            return None
        if not (match := (path and self.patient_pattern.search(path)) or self.patient_pattern.search(name)):
            raise InvalidDatasetError(f"--patient-pattern does not match the case name {name}.")
        return match.group(1 if match.groups() else 0)


@dataclass(frozen=True)
class LabelledScan:
    ct: Volume
    suv: Volume | None
    labels: Volume  # on the CT grid: 0 for background, class labels starting at 1, or IGNORE_LABEL
    warnings: tuple[AnalysisWarning, ...] = ()
    tracer: str | None = None

    @property
    def lesions(self) -> Array:
        return (self.labels.voxels > 0) & (self.labels.voxels != IGNORE_LABEL)


@dataclass(frozen=True)
class Case:
    name: str
    patient: str | None  # None if the files do not identify the patient
    read: Callable[[], LabelledScan]


@dataclass(frozen=True)
class PredefinedFold:
    """The case names that splits_final.json lists for one fold."""

    validation: frozenset[str]
    training: frozenset[str]  # if empty, all cases that are not held out are used for training


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: tuple[str, ...]
    cases: tuple[Case, ...]
    predefined_folds: tuple[PredefinedFold, ...] | None = None
    anatomy: AnatomicalModality = "CT"
    exclusion_notes: tuple[str, ...] = ()  # messages about files or names that were not read as cases

    def select_structures(self, structures: tuple[str, ...]) -> Self:
        """Return a dataset with one class per entry of `structures`. Classes that match none become background."""
        label_lookup = np.zeros(IGNORE_LABEL + 1, np.uint8)
        label_lookup[IGNORE_LABEL] = IGNORE_LABEL
        for label, structure in enumerate(structures, start=1):
            source_labels = [
                source_label
                for source_label, name in enumerate(self.classes, start=1)
                if has_matching_name(name, split_structure_patterns(structure))
            ]
            if not source_labels:
                raise InvalidDatasetError(
                    f"{self.name} has no label {structure}. Available labels: {', '.join(self.classes)}."
                )
            label_lookup[source_labels] = label

        def read_relabelled(case: Case) -> LabelledScan:
            scan = case.read()
            return replace(scan, labels=Volume(label_lookup[scan.labels.voxels], scan.labels.grid))

        return replace(
            self,
            classes=structures,
            cases=tuple(replace(case, read=partial(read_relabelled, case)) for case in self.cases),
        )

    def select_training_cases(self, fold: int | None) -> list[Case]:
        """Return the cases of patients outside `fold`, limited to its predefined training list if it has one."""
        if fold is None:
            return list(self.cases)
        held_out = self._find_held_out_patients(fold)
        predefined_cases = (
            self._select_named_cases(self.predefined_folds[fold].training, fold) if self.predefined_folds else []
        )
        return [case for case in predefined_cases or self.cases if case.patient not in held_out]

    def select_validation_cases(self, fold: int | None) -> list[Case]:
        if fold is None:
            return list(self.cases)
        held_out = self._find_held_out_patients(fold)
        return [case for case in self.cases if case.patient in held_out]

    def _find_held_out_patients(self, fold: int) -> set[str | None]:
        """Return the validation patients of `fold`. A patient is held out even if only some cases are listed."""
        fold_count = FOLD_COUNT if self.predefined_folds is None else len(self.predefined_folds)
        if not 0 <= fold < fold_count:
            raise InvalidDatasetError(f"--fold must be 0 to {fold_count - 1} for {self.name}, got {fold}.")
        if self.predefined_folds is not None:
            return {case.patient for case in self._select_named_cases(self.predefined_folds[fold].validation, fold)}
        if case_without_patient := next((case for case in self.cases if case.patient is None), None):
            raise InvalidDatasetError(
                f"{self.name} cannot be split by patient: case {case_without_patient.name} has no patient ID. "
                "Put each patient's files in a separate directory, or pass --patient-pattern or --fold all.",
            )
        # Dice is undefined for a dataset without lesions, so no patient is held out.
        if not any(map(_has_readable_lesion, self.cases)):
            return set()
        return set(sorted({str(case.patient) for case in self.cases})[fold::FOLD_COUNT])

    def _select_named_cases(self, names: frozenset[str], fold: int) -> list[Case]:
        named_cases = [case for case in self.cases if case.name in names]
        if names and not named_cases:
            raise InvalidDatasetError(
                f"A list in fold {fold} of splits_final.json matches no case of {self.name}. "
                f"The list has names like {min(names)}, but the dataset has names like {self.cases[0].name}."
            )
        return named_cases


def read_cases(cases: Iterable[Case]) -> Iterator[tuple[Case, LabelledScan]]:
    """Yield each valid case with its scan, then raise InvalidDatasetError that lists the invalid cases, if any."""
    errors = {}
    for case in cases:
        try:
            scan = case.read()
        except McifError as error:
            errors[case.name] = error.detail
        else:
            yield case, scan
    if errors:
        raise build_invalid_cases_error(errors)


def build_invalid_cases_error(errors: dict[str, str]) -> InvalidDatasetError:
    lines = [f"\n  {case}: {cause}" for case, cause in errors.items()]
    count = f"{len(errors)} cases" if len(errors) > 1 else "1 case"
    return InvalidDatasetError(f"{count} cannot be used:{''.join(lines[:MAX_LISTED_CASES])}")


def require_labels_inside_ct(fraction_outside: float) -> None:
    """Raise if more than MAX_FRACTION_OUTSIDE_CT of the labelled voxels are outside the CT. The grids may differ."""
    if fraction_outside > MAX_FRACTION_OUTSIDE_CT:
        raise InvalidDatasetError(
            f"{fraction_outside:.0%} of the labelled voxels are outside the CT (limit {MAX_FRACTION_OUTSIDE_CT:.0%}). "
            "Check the origins of the labels and the CT."
        )


def split_structure_patterns(structure: str) -> list[str]:
    """Split a --structure value at `|` into the name patterns of one class."""
    return [pattern.strip() for pattern in structure.split("|")]


def _has_readable_lesion(case: Case) -> bool:
    try:
        return bool(case.read().lesions.any())
    except McifError:
        return False  # read_cases reports the error later, together with those of other cases
