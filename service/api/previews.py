"""Cache the scans under review, so that segmentation previews do not reload the study."""

import asyncio
import gc
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, BinaryIO

from anyio import CapacityLimiter, to_thread
from fastapi import Request

from model_core.errors.jobs import ArtifactNotFoundError
from model_core.outputs.artifact_names import CT_VOXELS, GRID, SUV_VOXELS, VIEWER_IMAGES
from service.api.file_routes import wait_for_file_key
from workers.backend import Backend
from workers.jobs.connection import JobsUnavailableError
from workers.jobs.record import Job
from workers.jobs.submissions import read_result, require_result
from workers.storage.disk_space import check_free_space

if TYPE_CHECKING:
    from model_core.outputs.preview import MeasurementPreview

MAX_SCANS = 4
IDLE_SECONDS = 600
MAX_THREADS = 2  # more threads would take CPU time from other requests


class PreviewCache:
    """A per-process LRU cache of scans. Each scan is memory-mapped from unlinked temporary files."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._thread_limiter = backend, CapacityLimiter(MAX_THREADS)
        self._entries: dict[str, tuple[asyncio.Task[MeasurementPreview], asyncio.TimerHandle]] = {}
        self._erasure_checks: set[asyncio.Task[None]] = set()  # the event loop has only weak references to tasks

    async def run[Output](
        self, request: Request, job: Job, operation: Callable[[MeasurementPreview], Output]
    ) -> Output:
        """Call `operation` on the job's scan in a thread. Generate the job's viewer images first if necessary."""
        require_result(job)
        names = [name for name in VIEWER_IMAGES if name in job.image_names]
        keys = {name: await wait_for_file_key(request, self._backend, job, 1, name) for name in names}
        try:
            preview = await asyncio.shield(self._get_load_task(job, keys))
        except Exception:
            self._evict(job.id)
            raise
        try:
            return await to_thread.run_sync(operation, preview, limiter=self._thread_limiter)
        finally:
            self.handle_job_change(job.id)  # the job may have been erased before its scan was cached

    def handle_job_change(self, changed_job_id: str) -> None:
        """Discard the scan of `changed_job_id`, or of any job if that is empty, if the job has been erased."""
        for job_id in self._entries.keys() & ({changed_job_id} if changed_job_id else self._entries):
            self._erasure_checks.add(task := asyncio.create_task(self.discard_if_erased(job_id)))
            task.add_done_callback(self._erasure_checks.discard)

    async def discard_if_erased(self, job_id: str) -> None:
        with suppress(JobsUnavailableError):  # every job is checked again when Redis responds
            if job_id in self._entries and await to_thread.run_sync(self._backend.jobs.get, job_id) is None:
                self._evict(job_id)
                gc.collect()  # the traceback of a failed preview references the scan, in a cycle

    def _get_load_task(self, job: Job, keys: dict[str, str]) -> asyncio.Task[MeasurementPreview]:
        task = self._evict(job.id) or asyncio.create_task(
            to_thread.run_sync(self._load_preview, job, keys, limiter=self._thread_limiter)
        )
        self._entries[job.id] = task, asyncio.get_running_loop().call_later(IDLE_SECONDS, self._evict, job.id)
        if len(self._entries) > MAX_SCANS:
            self._evict(next(iter(self._entries)))
        return task

    def _evict(self, job_id: str) -> asyncio.Task[MeasurementPreview] | None:
        if job_id not in self._entries:
            return None
        task, expiry_timer = self._entries.pop(job_id)
        expiry_timer.cancel()
        return task

    def _load_preview(self, job: Job, keys: dict[str, str]) -> MeasurementPreview:
        # Imported lazily, so that the API loads the imaging libraries only when a preview is requested.
        from model_core.outputs.preview import MeasurementPreview
        from model_core.outputs.viewer_images import ViewerGrids

        store = self._backend.store
        check_free_space(self._backend.settings)
        with ExitStack() as files:

            def copy_to_scratch(name: str) -> BinaryIO:
                copy = files.enter_context(tempfile.TemporaryFile(dir=self._backend.scratch.path))
                shutil.copyfileobj(files.enter_context(store.open(keys[name])), copy)
                copy.flush()
                return copy

            try:
                grids = ViewerGrids.model_validate_json(store.read(keys[GRID]))
                result = read_result(self._backend, job.revisions[0])
                return MeasurementPreview.from_viewer_files(
                    grids, copy_to_scratch(CT_VOXELS), copy_to_scratch(SUV_VOXELS) if grids.suv else None, result
                )
            except FileNotFoundError:
                raise ArtifactNotFoundError("The job's images are no longer in the store.") from None


def get_preview_cache(request: Request) -> PreviewCache:
    preview_cache: PreviewCache = request.app.state.preview_cache
    return preview_cache
