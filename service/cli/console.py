"""Console output: progress and diagnostics on standard error, results on standard output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from model_core.progress import ProgressCallback

if TYPE_CHECKING:
    from mcif.analysis import Analysis
    from mcif.client import RemoteAnalysis
    from model_core.result import AnalysisWarning, Result

MAX_LISTED_FOCI = 10

# Series descriptions and file names are untrusted text, and must not be parsed as Rich markup.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


@contextmanager
def show_progress(log_line_count: int = 0) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on a terminal, and otherwise prints `log_line_count` lines in all."""
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
    logged_count = 0
    with bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
    ) as bar:
        task = bar.add_task("starting", total=1)

        def report_progress(stage: str, fraction: float) -> None:
            nonlocal logged_count
            bar.update(task, description=stage, completed=fraction)
            if not stderr.is_terminal and int(fraction * log_line_count) != logged_count:
                logged_count = int(fraction * log_line_count)
                stderr.print(f"{fraction:4.0%} {stage}")

        yield report_progress


def sanitize_text(text: str) -> Text:
    """Replace non-printable characters, such as terminal escape codes, with spaces."""
    return Text("".join(character if character.isprintable() else " " for character in text))


def show_warnings(warnings: Iterable[AnalysisWarning]) -> None:
    for warning in warnings:
        stderr.print(sanitize_text(f"warning {warning.code}: {warning.detail}"))


def print_output(text: str) -> None:
    stdout.print(sanitize_text(text), soft_wrap=True)


def print_diagnostic(text: str) -> None:
    stderr.print(sanitize_text(text))


def show_table(headings: Iterable[str], rows: list[tuple[str, ...]]) -> None:
    # Only the headings wrap: a table that is wider than the terminal overflows, so that no cell is cut.
    columns = (
        Column(heading, min_width=max(map(cell_len, (*heading.split(), *cells))))
        for heading, *cells in zip(headings, *rows, strict=True)
    )
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    if rows:
        stdout.print(table, crop=False)


@contextmanager
def open_result_writer(
    path: Path, inputs: list[Path | None] | list[Path], overwrite: bool = False
) -> Iterator[tuple[ProgressCallback, Callable[[Analysis | RemoteAnalysis], None]]]:
    """Open the output directory `path`, and yield a progress callback and a function that saves an analysis there.

    The function must be called exactly once. A summary of its result is printed on exit.
    """
    from model_core.outputs.artifact_names import ARTIFACTS
    from model_core.outputs.directory import open_output_directory
    from model_core.result import TABLE_HEADINGS

    results: list[Result] = []
    with (
        open_output_directory(path, ARTIFACTS, inputs, print_diagnostic, overwrite) as output_directory,
        show_progress() as progress,
    ):
        yield progress, lambda analysis: results.append(analysis.write_to(output_directory))
    (result,) = results
    show_warnings(result.warnings)
    print_output(result.format_headline())
    show_table(TABLE_HEADINGS, [lesion.format_table_row() for lesion in result.lesions])
    _show_foci(result)
    print_output(f"The files are in {path}.")


def _show_foci(result: Result) -> None:
    from model_core.dicom.writing import report_text

    if foci := report_text.get_unexplained_foci(result):
        print_output(report_text.format_focus_count(result))
        rows: list[tuple[str, ...]] = [
            (
                label,
                report_text.format_focus_location(focus),
                "-" if focus.image_number is None else str(focus.image_number),
                f"{focus.suv_max:.2f}",
                ",".join(f"{mm:.0f}" for mm in focus.suv_max_mm),
            )
            for label, focus in foci.items()
        ]
        show_table(("Focus", "Location", "Image", "SUVmax", "Position mm"), rows[:MAX_LISTED_FOCI])
        if len(rows) > MAX_LISTED_FOCI:
            print_output(f"result.json lists {len(rows) - MAX_LISTED_FOCI} more.")
    for line in report_text.format_physiological_lines(result):
        print_output(line)
