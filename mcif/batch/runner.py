"""Run a batch: discover the studies, update those that are pending, and keep the tables current."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from mcif.batch.cohort_tables import TABLE_NAMES, write_tables
from mcif.batch.discovery import StudyFinder
from mcif.batch.executors import StudyExecutor
from mcif.batch.outcomes import STATE_DIRECTORY
from mcif.batch.study_options import StudyOptions
from mcif.batch.study_task import StudyTask
from model_core.errors.commands import InvalidOptionError
from model_core.errors.files import OutputExistsError
from model_core.errors.study import NoDicomError
from model_core.outputs.tables import TableEntry
from model_core.progress import ProgressCallback
from model_core.system.files import lock_directory

MAX_TABLE_TIME_FRACTION = 0.1  # of a run's time; rewriting the tables after every study would be quadratic


def run_batch(
    input_directory: Path,
    output_directory: Path,
    options: StudyOptions,
    executor: StudyExecutor,
    progress: ProgressCallback,
    notify: Callable[[str], None],
) -> Counter[str]:
    """Analyse the studies under `input_directory`, and return the row count of studies.csv by status."""
    if input_directory.resolve() == output_directory.resolve():
        raise InvalidOptionError("--out must differ from the input directory. It may be a subdirectory of it.")
    with _lock_output_directory(output_directory) as scratch_directory:
        finder = StudyFinder(scratch_directory)
        finder.search(input_directory, output_directory, progress)
        if not finder.studies and not finder.unreadable:
            raise NoDicomError(f"There is no DICOM study or NIfTI case under {input_directory}.")
        for warning in options.validate_for_studies(finder.studies):
            notify(f"warning: {warning}")
        for source, error in finder.unreadable.items():
            notify(f"{source}: error {error}")
        tasks = [
            StudyTask(study, output_directory / key.directory_name, options.resolve_for_study(key), executor, notify)
            for key, study in sorted(finder.studies.items(), key=lambda item: item[0].directory_name)
        ]
        for index, task in enumerate(tasks):
            progress("Checking the previous results", index / len(tasks))
            task.plan()
        pending = [task for task in tasks if task.is_pending]
        notify(f"Found {len(tasks)} studies, of which {len(pending)} need analysis.")

        def update_tables() -> Counter[str]:
            return write_tables(output_directory, _iter_entries(tasks, finder), scratch_directory, notify)

        try:
            next_update_time = _run_throttled(update_tables, 0)
            progress(f"0 of {len(pending)} studies", 0)
            with _start_tasks(pending, executor, scratch_directory) as completed_tasks:
                for count, task in enumerate(completed_tasks, 1):
                    next_update_time = _run_throttled(update_tables, next_update_time)
                    notify(f"{count}/{len(pending)} {_format_entry(task.build_entry())}")
                    progress(f"{count} of {len(pending)} studies", count / len(pending))
        finally:
            status_counts = update_tables()
        return status_counts


@contextmanager
def _start_tasks(
    tasks: list[StudyTask], executor: StudyExecutor, scratch_directory: Path
) -> Iterator[Iterator[StudyTask]]:
    """Run `tasks` in threads, and yield an iterator over them in order of completion. On exit, cancel the rest."""

    def run_task(task: StudyTask) -> StudyTask:
        task.run(scratch_directory)
        return task

    thread_pool = ThreadPoolExecutor(executor.concurrency)
    try:
        yield (future.result() for future in as_completed([thread_pool.submit(run_task, task) for task in tasks]))
    finally:
        thread_pool.shutdown(wait=False, cancel_futures=True)
        executor.stop()
        thread_pool.shutdown()


def _run_throttled(function: Callable[[], object], earliest_time: float) -> float:
    """Call `function` unless it is before `earliest_time`, and return the earliest time of the next call."""
    if (start_time := time.monotonic()) < earliest_time:
        return earliest_time
    function()
    return start_time + (time.monotonic() - start_time) / MAX_TABLE_TIME_FRACTION


def _iter_entries(tasks: list[StudyTask], finder: StudyFinder) -> Iterator[TableEntry]:
    """Read one result at a time, so that memory does not grow with the cohort."""
    yield from (task.build_entry() for task in tasks)
    for source, error in finder.unreadable.items():
        yield TableEntry("failed", error_code=error.code, error_detail=error.detail, source=str(source))


def _format_entry(entry: TableEntry) -> str:
    if entry.error_code:
        return f"{entry.source}: error {entry.error_code}: {entry.error_detail}"
    return f"{entry.source}: {entry.result.format_headline() if entry.result else entry.status}"


@contextmanager
def _lock_output_directory(output_directory: Path) -> Iterator[Path]:
    """Lock the output directory against other batches, and yield an empty scratch directory inside it."""
    state_directory = output_directory / STATE_DIRECTORY
    scratch_directory = state_directory / "scratch"
    for name in TABLE_NAMES:
        if (output_directory / name).exists() and not state_directory.is_dir():
            raise OutputExistsError(
                f"{output_directory / name} was not written by MCIF, and would be overwritten. Choose another --out."
            )
    state_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(state_directory):
        shutil.rmtree(scratch_directory, ignore_errors=True)
        scratch_directory.mkdir(mode=0o700)
        try:
            yield scratch_directory
        finally:
            shutil.rmtree(scratch_directory, ignore_errors=True)
