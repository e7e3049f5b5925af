"""The code that runs in a worker's inference subprocess: its setup, and one attempt per task."""

import logging
from collections.abc import Callable

from model_core.errors import McifError
from model_core.errors.jobs import AnalysisError, DiskLowError, StoreUnavailableError
from model_core.inference.model_cache import ModelCache
from model_core.inference.process import RequestHandler
from model_core.system.cores import limit_cores
from workers.backend import Backend
from workers.execution.attempt import Attempt
from workers.execution.task import Task
from workers.jobs.record import Failure
from workers.jobs.states.worker_events import AttemptFailed, AttemptFinished, Deferred, FailedPermanently, WorkerEvent
from workers.logs import configure_logging, log_event
from workers.settings import Settings
from workers.storage.disk_space import is_disk_full_error
from workers.storage.store import StoreOutageError


def create_handler(settings: Settings, is_study_waiting: Callable[[], bool]) -> RequestHandler[Task, WorkerEvent]:
    """Open the backend, load the default model, and return the handler of the worker's tasks."""
    configure_logging()
    limit_cores(settings.threads)
    backend = Backend.open(settings)
    models = create_model_cache(backend)
    return RequestHandler(
        models.get(None).device_status, lambda task, send: run_task(task, backend, models, send, is_study_waiting)
    )


def create_model_cache(backend: Backend) -> ModelCache:
    """Return a cache that accepts only catalog names, and tolerates a bundle being replaced while jobs run."""
    return ModelCache(
        backend.settings,
        backend.settings.catalog.find_directory,
        staging_directory=backend.scratch.path,
        on_reload_error=lambda name, error: log_event("model_kept", logging.WARNING, error, model=name),
    )


def run_task(
    task: Task,
    backend: Backend,
    models: ModelCache,
    send: Callable[[WorkerEvent], None],
    is_study_waiting: Callable[[], bool],
) -> None:
    """Run one attempt of `task`. The last event passed to `send` is always a final one: success or failure."""
    try:
        with backend.scratch.create_directory() as scratch_directory:
            Attempt(task, backend, models, scratch_directory, send, is_study_waiting).run()
    except Exception as error:
        if not isinstance(error, McifError):
            log_event("analysis_error", logging.ERROR, error, job=task.job.id)
        return send(_classify_failure(task.lease, error, backend))
    return send(AttemptFinished(task.lease))


def _classify_failure(lease: str, error: Exception, backend: Backend) -> WorkerEvent:
    """Return the event for `error`: Deferred for an outage, FailedPermanently for bad input, else AttemptFailed."""
    if is_disk_full_error(error):
        detail = "The worker has too little free disk space for this study."
        return Deferred(lease, Failure.from_error(DiskLowError(detail)))
    if isinstance(error, McifError):
        return (Deferred if error.is_transient else FailedPermanently)(lease, Failure.from_error(error))
    if isinstance(error, StoreOutageError) or (isinstance(error, OSError) and not _is_store_available(backend)):
        return Deferred(lease, Failure.from_error(StoreUnavailableError("The store is full or unreachable.")))
    detail = (
        f"The analysis failed with an unexpected {type(error).__name__}. "
        "Search the worker's log for the job ID to find the traceback."
    )
    return AttemptFailed(lease, Failure.from_error(AnalysisError(detail)))


def _is_store_available(backend: Backend) -> bool:
    try:
        backend.store.check_health()
    except OSError:
        return False
    return True
