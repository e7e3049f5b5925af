"""The commands that act as a client of a service: demo, submit and dataset."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from service.cli import console, options
from service.cli.options import (
    MODEL_OPTIONS,
    PET_OPTIONS,
    SERIES_OPTIONS,
    THRESHOLD_OPTIONS,
    CaOption,
    KeyOption,
    add_job_options,
    drop_unset,
)

if TYPE_CHECKING:
    from mcif.analysis import Analysis
    from mcif.client import RemoteAnalysis

DEFAULT_URL = "http://127.0.0.1:8000"

commands = typer.Typer()

UrlOption = Annotated[str, Option(help="The service's base URL.")]


@commands.command()
def demo(out: options.OutOption = Path("mcif-demo")) -> None:
    """Analyse a synthetic PET/CT, through a temporary service except on Windows, and save the results."""
    from model_core.phantom.study import write_phantom_study

    with (
        tempfile.TemporaryDirectory(prefix="mcif-") as directory,
        _open_demo_analyser(Path(directory) / "data") as analyse,
        console.open_result_writer(out, []) as (progress, write),
    ):
        write(analyse(write_phantom_study(Path(directory) / "phantom"), progress=progress))
    console.print_output("The input was a synthetic chest phantom with two lesions. For real studies, see mcif --help.")


@contextmanager
def _open_demo_analyser(data_directory: Path) -> Iterator[Callable[..., Analysis | RemoteAnalysis]]:
    if sys.platform == "win32":
        from mcif.analysis import analyse

        yield analyse
    else:
        from mcif.client import Client
        from service.temporary import TemporaryService

        with TemporaryService(data_directory) as service:  # the caller writes the phantom while the service starts
            yield lambda files, progress: Client(service.url, service.api_key).analyse(files, progress=progress)


@commands.command()
@add_job_options(MODEL_OPTIONS, THRESHOLD_OPTIONS, SERIES_OPTIONS, PET_OPTIONS)
def submit(
    paths: options.PathsArgument,
    out: options.OutOption,
    url: UrlOption = DEFAULT_URL,
    api_key: KeyOption = None,
    ca_file: CaOption = None,
    deliver_to: Annotated[
        list[str] | None, Option(help="Also deliver the result to this destination configured on the service.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    **option_values: Any,
) -> None:
    """Upload one study, wait for its job, and download the artifacts."""
    from mcif.client import Client

    with console.open_result_writer(out, paths, overwrite) as (progress, write):
        client = Client(url, api_key, ca_file)
        write(client.analyse(paths, deliver_to=deliver_to or [], progress=progress, **drop_unset(**option_values)))


@commands.command()
def dataset(
    out: options.OutOption, url: UrlOption = DEFAULT_URL, api_key: KeyOption = None, ca_file: CaOption = None
) -> None:
    """Export the reviewed jobs, without patient identifiers, as a dataset for mcif train."""
    from mcif.client import Client
    from service.review_dataset import export_reviewed_jobs

    with console.show_progress() as progress:
        study_count = export_reviewed_jobs(Client(url, api_key, ca_file), out, progress)
    console.print_output(f"Wrote {study_count} reviewed {'study' if study_count == 1 else 'studies'} to {out}.")
