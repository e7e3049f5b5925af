"""Long polling: hold a request open until its job changes."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from model_core.errors import McifError
from service.api.file_descriptors import get_open_files_limit
from workers.jobs.connection import JobsUnavailableError
from workers.jobs.record import Job
from workers.jobs.repository import JobRepository
from workers.jobs.submissions import build_not_found_error

MAX_POLLS = 1000
RETRY_SECONDS = 1.0
RESUBSCRIBE_SECONDS = 30  # a half-open Redis connection would otherwise never deliver another notification


async def wait_for_job(request: Request, job: Job, until: Callable[[Job], object], timeout_seconds: float) -> Job:
    """Return the current job once `until(job)` is true, `timeout_seconds` have elapsed or the client disconnects."""
    long_polls: LongPollRegistry = request.app.state.long_polls
    return await long_polls.wait(job, until, timeout_seconds, request)


class _LongPoll:
    def __init__(self) -> None:
        self.wake_event, self.has_ended = asyncio.Event(), False

    def finish(self) -> None:
        self.has_ended = True
        self.wake_event.set()

    async def finish_on_disconnect(self, request: Request) -> None:
        with suppress(McifError):
            while (await request.receive())["type"] != "http.disconnect":
                pass
        self.finish()


class LongPollRegistry:
    """The long polls of one API process.

    A poll reads its job only after a Redis notification, and all polls of one job share that read.
    """

    def __init__(self, jobs: JobRepository) -> None:
        self._jobs = jobs
        self._max_polls = min(MAX_POLLS, get_open_files_limit() // 2)
        self._polls_oldest_first: dict[_LongPoll, None] = {}
        self._polls_by_job: dict[str, set[_LongPoll]] = defaultdict(set)
        self._read_tasks: dict[str, asyncio.Task[Job | None]] = {}
        self._is_closing = False
        self._on_change: Callable[[str], object] = lambda _: None

    def start(self, on_change: Callable[[str], object]) -> None:
        """Listen for job updates. Call `on_change` with each updated job's ID, or with "" if any may have changed."""
        self._on_change = on_change
        threading.Thread(target=self._listen_for_changes, args=(asyncio.get_running_loop(),), daemon=True).start()

    def close(self) -> None:
        """Finish every poll immediately, so that none delays shutdown."""
        self._is_closing = True
        for poll in self._polls_oldest_first:
            poll.finish()

    async def wait(self, job: Job, until: Callable[[Job], object], timeout_seconds: float, request: Request) -> Job:
        if until(job) or not timeout_seconds or self._is_closing:
            return job
        poll = self._add_poll(job.id)
        timer = asyncio.get_running_loop().call_later(timeout_seconds, poll.finish)
        disconnect_watcher = asyncio.create_task(poll.finish_on_disconnect(request))
        try:
            while True:
                poll.wake_event.clear()
                if (current_job := await self._read_job(job.id)) is None:
                    raise build_not_found_error()
                if until(current_job) or poll.has_ended:
                    return current_job
                await poll.wake_event.wait()
        finally:
            timer.cancel()
            disconnect_watcher.cancel()
            self._remove_poll(job.id, poll)

    def _add_poll(self, job_id: str) -> _LongPoll:
        if len(self._polls_oldest_first) >= self._max_polls:
            # Finish the oldest poll early instead of rejecting the new one. Long-poll clients repeat their request.
            oldest = next(iter(self._polls_oldest_first))
            del self._polls_oldest_first[oldest]
            oldest.finish()
        self._polls_oldest_first[poll := _LongPoll()] = None
        self._polls_by_job[job_id].add(poll)
        self._read_tasks.pop(job_id, None)  # the cached read may be older than the job that this request loaded
        return poll

    def _remove_poll(self, job_id: str, poll: _LongPoll) -> None:
        self._polls_oldest_first.pop(poll, None)
        self._polls_by_job[job_id].remove(poll)
        if not self._polls_by_job[job_id]:
            del self._polls_by_job[job_id]
            self._read_tasks.pop(job_id, None)

    async def _read_job(self, job_id: str) -> Job | None:
        if job_id not in self._read_tasks:
            self._read_tasks[job_id] = asyncio.create_task(run_in_threadpool(self._jobs.get, job_id))
        return await asyncio.shield(self._read_tasks[job_id])

    def _wake_polls(self, changed_job_id: str) -> None:
        """Wake the polls of `changed_job_id`, or all polls if it is empty."""
        self._on_change(changed_job_id)
        for job_id in [changed_job_id] if changed_job_id else self._polls_by_job:
            self._read_tasks.pop(job_id, None)
            for poll in self._polls_by_job.get(job_id, ()):
                poll.wake_event.set()

    def _listen_for_changes(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closing:
            resubscribe_at = time.monotonic() + RESUBSCRIBE_SECONDS
            try:
                with closing(self._jobs.subscribe_to_updates()) as notifications:
                    for job_id in notifications:
                        if job_id is not None:
                            loop.call_soon_threadsafe(self._wake_polls, job_id)
                        if self._is_closing or time.monotonic() > resubscribe_at:
                            break
            except JobsUnavailableError:
                loop.call_soon_threadsafe(self._wake_polls, "")  # each poll then reports the outage
                time.sleep(RETRY_SECONDS)
