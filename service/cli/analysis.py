"""The commands that process one study locally: predict, measure, inspect and convert."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from service.cli import console, options
from service.cli.interpreter import configure_short_lived_process
from service.cli.options import (
    MODEL_OPTIONS,
    PET_OPTIONS,
    SERIES_OPTIONS,
    THRESHOLD_OPTIONS,
    add_job_options,
    build_job_options,
    drop_unset,
)

commands = typer.Typer()


@commands.command()
@add_job_options(MODEL_OPTIONS, THRESHOLD_OPTIONS, SERIES_OPTIONS, PET_OPTIONS)
@configure_short_lived_process()
def predict(
    out: options.OutOption,
    paths: options.StudyArgument = None,
    ct: options.NiftiCtOption = None,
    pet: options.NiftiPetOption = None,
    overwrite: options.OverwriteOption = False,
    **option_values: Any,
) -> None:
    """Detect and measure one study's lesions locally."""
    with console.open_result_writer(out, [*(paths or []), ct, pet], overwrite) as (progress, write):
        from mcif.models import load_model

        # Loading the model releases the GIL, so it overlaps the import. If it fails, `analyse` raises the same error.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(load_model, option_values["model"])
            from mcif.analysis import analyse
        write(analyse(paths or [], ct=ct, pet=pet, progress=progress, **drop_unset(**option_values)))


@commands.command()
@add_job_options(SERIES_OPTIONS, PET_OPTIONS)
@configure_short_lived_process()
def measure(
    out: options.OutOption,
    paths: options.StudyArgument = None,
    mask: Annotated[
        Path | None, Option(help="The mask to measure: NIfTI or NRRD on any grid, SEG or RTSTRUCT.", metavar="FILE")
    ] = None,
    structure: Annotated[
        list[str] | None,
        Option(help="Measure only this segment name or label value. Repeatable; * is a wildcard.", metavar="NAME"),
    ] = None,
    at: Annotated[
        list[str] | None, Option(help="Segment from this seed point in LPS mm. Repeatable.", metavar="X,Y,Z")
    ] = None,
    rule: Annotated[
        str | None,
        Option(
            help="The threshold rule for --at: a percentage of SUVmax, suv4, suv2.5 or ct.",
            show_default="41% with a PET, else ct",
        ),
    ] = None,
    ct: options.NiftiCtOption = None,
    pet: options.NiftiPetOption = None,
    **option_values: Any,
) -> None:
    """Measure your own mask, or segment and measure from seed points, without a model."""
    with console.open_result_writer(out, [*(paths or []), ct, pet, mask], overwrite=True) as (progress, write):
        from mcif import analysis
        from mcif.batch.outcomes import read_outcome
        from model_core.errors.files import OutputExistsError

        # In a study's directory of a batch, the study's options apply unless the command line overrides them.
        outcome = read_outcome(out.resolve())
        study_values = outcome.options.model_dump(include=set(option_values), exclude_defaults=True) if outcome else {}
        points = [point.strip("()[] ").split(",") for point in at or []]
        mask_arguments: dict[str, Any] = {"mask": mask, "structure": structure or [], "at": points, "rule": rule}
        option_values = study_values | drop_unset(**option_values)
        measurement = analysis.measure(
            paths or [], ct=ct, pet=pet, progress=progress, **mask_arguments, **option_values
        )
        study_uid = measurement.result.study.study_instance_uid
        if outcome and study_uid and outcome.study_instance_uid not in (None, study_uid):
            raise OutputExistsError(f"{out} is a batch's directory for another study. Choose another --out.")
        write(measurement)


@commands.command()
@add_job_options(MODEL_OPTIONS, SERIES_OPTIONS, PET_OPTIONS)
@configure_short_lived_process()
def inspect(
    paths: options.PathsArgument,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    **option_values: Any,
) -> None:
    """List each series, and why it would be used or skipped."""
    from mcif.models import read_manifest
    from model_core.dicom.study import open_study
    from model_core.outputs.inspection import inspect_study

    requested_options = build_job_options(**option_values)
    manifest = read_manifest(requested_options.model)
    with console.show_progress(), open_study(paths, requested_options, manifest.anatomy) as study:
        inspection = inspect_study(study, manifest)
    if as_json:
        return typer.echo(json.dumps(inspection.model_dump(mode="json"), indent=2))
    for series in inspection.series:
        decision = "use " if series.used else "skip"
        console.print_output(
            f"{decision} {series.modality} {series.series_instance_uid}, {series.images} images: {series.description}"
        )
        console.print_output(f"     {series.reason}")
    console.print_output(f"Files that are not DICOM instances: {inspection.ignored_files}.")
    console.show_warnings(inspection.warnings)
    if inspection.refusal:
        console.print_output(f"A job would fail with {inspection.refusal.code}: {inspection.refusal.detail}")
    return None


@commands.command()
@add_job_options(SERIES_OPTIONS, PET_OPTIONS)
@configure_short_lived_process()
def convert(paths: options.PathsArgument, out: options.OutOption, **option_values: Any) -> None:
    """Write the CT in HU and the PET in SUVbw as NIfTI, each on its own grid."""
    from model_core.dicom.study import open_study
    from model_core.outputs.artifact_names import CT_IMAGE, SUV_IMAGE
    from model_core.outputs.conversion import convert_study
    from model_core.outputs.directory import open_output_directory

    with (
        open_output_directory(out, (CT_IMAGE, SUV_IMAGE), paths, console.print_diagnostic) as output_directory,
        console.show_progress(),
        open_study(paths, build_job_options(**option_values)) as study,
    ):
        output_directory.set_study(study.uid, study.series[0].first_frame.get_text("PatientID"))
        written_paths, warnings = convert_study(study, output_directory.staging_path)
    console.show_warnings(warnings)
    console.print_output(f"Wrote {' and '.join(str(out / path.name) for path in written_paths)}.")
