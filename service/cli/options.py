"""Command-line arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from model_core.inference.runtime import Model
    from model_core.options import Options


class RegionName(StrEnum):
    lungs = "lungs"
    all = "all"


PathsArgument = Annotated[list[Path], Argument(help="One study's DICOM directories, files or zips.", metavar="PATH...")]
OutOption = Annotated[Path, Option(help="The output directory.")]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace a reader's segmentation in --out, and move it to a backup directory.")
]
ModelOption = Annotated[str | None, Option(help="An installed model's name or, for a local run, a bundle's path.")]
ThresholdOption = Annotated[
    float | None, Option(help="Report lesions with at least this score.", show_default="the model's")
]
RegionOption = Annotated[
    RegionName | None, Option(help="The region to search for lesions.", show_default="the model's")
]
UsePetOption = Annotated[str, Option(metavar="true|false", help="false ignores the PET and uses only the CT.")]
StudyArgument = Annotated[
    list[Path] | None, Argument(help="One study's DICOM directories, files or zips.", metavar="[PATH...]")
]
NiftiCtOption = Annotated[
    Path | None, Option(help="A NIfTI CT in HU, instead of DICOM. For an MR model, the MR image.")
]
NiftiPetOption = Annotated[Path | None, Option(help="A NIfTI PET in SUVbw, to use with --ct.")]
KeyOption = Annotated[
    str | None,
    Option(envvar="MCIF_API_KEY", help="The API key. Prefer the variable: other users can see a command line."),
]
CaOption = Annotated[Path | None, Option(help="A CA certificate to verify the service's TLS certificate with.")]

# Groups of job options, keyed by their field names in Options.
MODEL_OPTIONS = {"model": ModelOption, "region": RegionOption}
THRESHOLD_OPTIONS = {"score_threshold": ThresholdOption}
SERIES_OPTIONS = {
    "ct_series_uid": Annotated[str | None, Option(help="Use this CT series.")],
    "pet_series_uid": Annotated[str | None, Option(help="Use this PET series.")],
}
PET_OPTIONS = {
    "use_pet": Annotated[str | None, Option(metavar="true|false", help="false ignores the PET and uses only the CT.")],
    "patient_weight_kg": Annotated[float | None, Option(help="Overrides the weight in the PET header.")],
    "patient_height_m": Annotated[float | None, Option(help="Overrides the height in the header. SUL needs it.")],
    "patient_sex": Annotated[
        str | None, Option(metavar="F|M|O", help="Overrides the sex in the header. SUL needs it.")
    ],
}


def add_job_options[Command: Callable[..., None]](*groups: dict[str, Any]) -> Callable[[Command], Command]:
    """Return a decorator that adds `groups` of options to a command. It gets them as **kwargs, None if not given."""

    def extend_signature(command: Command) -> Command:
        declared = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for group in groups
            for name, annotation in group.items()
        ]
        command.__signature__ = inspect.Signature(declared + added)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in declared + added}
        return command

    return extend_signature


def drop_unset(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def build_job_options(**values: object) -> Options:
    from model_core.errors.validation import validate_model
    from model_core.options import Options

    return validate_model(Options, **drop_unset(**values))


def find_bundle(name_or_path: str | None) -> Path:
    from mcif import models

    return models.find_bundle(name_or_path)


def load_model(name_or_path: str | None) -> Model:
    from mcif import models

    return models.load_model(name_or_path)
