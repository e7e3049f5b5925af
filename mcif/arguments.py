"""Argument types and conversions that the local API and the client share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypedDict

from model_core.errors.commands import InvalidOptionError
from model_core.errors.files import FileError
from model_core.errors.validation import validate_model
from model_core.measurement.requests import MAX_SEED_POINTS, MeasurementRequest

type AnyPath = str | PathLike[str]
type Paths = AnyPath | Iterable[AnyPath]
type Structures = str | int | Iterable[str | int]  # names, or label values


class StudyKwargs(TypedDict, total=False):
    """The job options that select a study's series or override values in its headers."""

    ct_series_uid: str | None
    pet_series_uid: str | None
    use_pet: bool
    patient_weight_kg: float | None
    patient_height_m: float | None
    patient_sex: Literal["M", "F", "O"] | None


class AnalysisKwargs(StudyKwargs, total=False):
    model: str | None
    score_threshold: float | None
    region: Literal["lungs", "all"] | None


def flatten_paths(arguments: Iterable[Paths]) -> list[Path]:
    return [
        Path(path)
        for argument in arguments
        for path in ([argument] if isinstance(argument, str | PathLike) else argument)
    ]


def to_optional_path(argument: AnyPath | None) -> Path | None:
    return None if argument is None else Path(argument)


def build_measurement_request(
    structure: Structures, at: Iterable[Any], rule: str | None, has_mask: bool
) -> MeasurementRequest:
    """Validate the arguments of `measure`. `structure` and `at` each accept a single value or an iterable."""
    points = list(at)
    is_single_point = bool(points) and isinstance(points[0], Real)
    structures = [str(name) for name in ([structure] if isinstance(structure, str | int | Integral) else structure)]
    try:
        at = validate_model(MeasurementRequest, at=[points] if is_single_point else points).at
    except InvalidOptionError:
        detail = f"at takes up to {MAX_SEED_POINTS} points, each three numbers in LPS millimetres, such as -40,-26,-99."
        raise InvalidOptionError(detail) from None
    request = validate_model(MeasurementRequest, at=at, rule=rule, structures=structures)
    request.check_consistency(has_mask)
    return request


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Re-raise OSError as FileError, so that callers only need to catch `mcif.Error`."""
    try:
        yield
    except OSError as error:
        raise FileError(str(error)) from error
