"""The commands that process several studies: batch and compare."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from service.cli import console, options
from service.cli.interpreter import configure_short_lived_process
from service.cli.options import MODEL_OPTIONS, PET_OPTIONS, THRESHOLD_OPTIONS, add_job_options, build_job_options

commands = typer.Typer()


@commands.command()
@add_job_options(MODEL_OPTIONS, THRESHOLD_OPTIONS, PET_OPTIONS)
def batch(
    folder: Annotated[Path, Argument(help="A directory of DICOM files and archives in any layout, or of NIfTI cases.")],
    out: options.OutOption,
    url: Annotated[str | None, Option(help="Submit the studies to this service instead of running locally.")] = None,
    api_key: options.KeyOption = None,
    ca_file: options.CaOption = None,
    at_once: Annotated[
        int | None,
        Option(
            min=1, help="The number of studies to process concurrently.", show_default="2, or a service's workers + 1"
        ),
    ] = None,
    study_options: Annotated[
        Path | None, Option(help="A CSV of heights, weights, sexes or series, by patient or study.", metavar="FILE")
    ] = None,
    **option_values: Any,
) -> None:
    """Analyse every study under a directory, and write cohort tables. Run it again to resume."""
    from mcif.batch.executors import LocalExecutor, RemoteExecutor, StudyExecutor
    from mcif.batch.runner import run_batch
    from mcif.batch.study_options import StudyOptions
    from mcif.client import Client
    from model_core.outputs.tables import LESIONS, STUDIES, WORKBOOK

    default_options = build_job_options(**option_values)
    options_by_study = (
        StudyOptions.read_csv(study_options, default_options) if study_options else StudyOptions(default_options)
    )
    if url:
        executor: StudyExecutor = RemoteExecutor(Client(url, api_key, ca_file), default_options.model, at_once)
    else:
        executor = LocalExecutor(default_options.model, at_once)
    with console.show_progress() as progress:
        status_counts = run_batch(folder, out, options_by_study, executor, progress, console.print_diagnostic)
    succeeded_count, failed_count = status_counts["succeeded"], status_counts["failed"]
    console.print_output(f"Of {status_counts.total()} studies, {succeeded_count} succeeded and {failed_count} failed.")
    console.print_output(f"The tables are {STUDIES}, {LESIONS} and {WORKBOOK}, in {out}.")
    raise typer.Exit(0 if succeeded_count == status_counts.total() else 1)


@commands.command()
@configure_short_lived_process()
def compare(
    baseline: Annotated[Path, Argument(help="A study's output directory from predict, measure, submit or batch.")],
    follow_up: Annotated[Path, Argument(help="The output directory of a later study of the same patient.")],
    out: options.OutOption,
    others: Annotated[
        list[Path] | None,
        Argument(help="Further studies, for a timeline. All are then sorted by date.", show_default=False),
    ] = None,
    allow_different_patients: Annotated[
        bool,
        Option(
            "--allow-different-patients", help="Compare the studies even if their patient IDs differ or are missing."
        ),
    ] = False,
) -> None:
    """Match the lesions of a patient's studies, report their changes, and propose a PERCIST response."""
    from mcif import comparison
    from model_core.comparison.schemas import TABLE_HEADINGS
    from model_core.outputs.artifact_names import RESULT
    from model_core.outputs.directory import open_output_directory

    directories = baseline, follow_up, *(others or ())
    with open_output_directory(
        out, comparison.COMPARISON_FILES, [directory / RESULT for directory in directories], console.print_diagnostic
    ) as output_directory:
        change = comparison.compare(*directories, allow_different_patients=allow_different_patients)
        change.write_to(output_directory)
    for caveat in change.percist.caveats:
        console.print_diagnostic(f"caveat {caveat.code}: {caveat.detail}")
    console.print_output(change.format_headline())
    if timeline := change.timeline:
        console.show_table(timeline.format_table_headings(), timeline.format_table_rows())
    else:
        console.show_table(TABLE_HEADINGS, change.format_table_rows())
    console.print_output(f"The files are in {out}.")
