"""The CLI's entry point. An McifError is printed to standard error and gives exit code 1."""

import gc
import io
import sys
from typing import Annotated

import typer

from model_core import __version__
from model_core.errors import McifError
from model_core.errors.files import FileError
from service.cli import analysis, cohorts, console, remote, serving, training

GC_THRESHOLD = 50_000  # allocations between collections. Fewer collections shorten the imports

app = typer.Typer(
    help="Find and measure lung tumours on PET/CT. For research use.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # Error messages use the API's option names, so --patient_weight_kg is accepted as well as --patient-weight-kg.
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for group in (remote, serving, analysis, cohorts, training):
    app.add_typer(group.commands)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        console.print_output(f"mcif {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    serving.check_platform(context.invoked_subcommand)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # redirected output on Windows uses a legacy code page
    gc.set_threshold(GC_THRESHOLD)
    try:
        app(prog_name="mcif")
    except McifError as error:
        _exit_with_error(error)
    except OSError as error:
        _exit_with_error(FileError(str(error)))


def _exit_with_error(error: McifError) -> None:
    for line in f"error {error}".splitlines():
        console.stderr.print(console.sanitize_text(line))
    sys.exit(1)
