"""Stream request bodies to scratch files, and limit the number of concurrent uploads."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from model_core.limits import check_input_limit
from service.errors import TooManyUploadsError, UnsupportedMediaTypeError
from workers.backend import Backend
from workers.storage.disk_space import check_free_space
from workers.storage.spool import DirectorySpool, MultipartSpool, Spool, ZipSpool

FORM, RELATED, ZIP = "multipart/form-data", "multipart/related", "application/zip"
MEDIA_TYPE_ALIASES = {"application/x-zip-compressed": ZIP}  # sent by browsers on Windows
MAX_UPLOADS = 128
BLOCK_BYTES = 2**20
MAX_BUFFERED_BYTES = 8 * 2**20  # total for all uploads


class UploadLimiter:
    """Counts the uploads that one API process is receiving."""

    def __init__(self) -> None:
        self._active_count = self._pending_job_count = 0

    @property
    def block_bytes(self) -> int:
        return min(BLOCK_BYTES, MAX_BUFFERED_BYTES // self._active_count)

    @contextmanager
    def acquire_slot(self, starts_job: bool) -> Iterator[int]:
        """Count this upload as active, and yield the number of other active uploads that will create a job."""
        if self._active_count >= MAX_UPLOADS:
            raise TooManyUploadsError(f"The limit of {MAX_UPLOADS} concurrent uploads is reached. Try again shortly.")
        pending_job_count = self._pending_job_count
        self._active_count += 1
        self._pending_job_count += starts_job
        try:
            yield pending_job_count
        finally:
            self._active_count -= 1
            self._pending_job_count -= starts_job


@asynccontextmanager
async def spool_request_body(
    request: Request,
    backend: Backend,
    media_types: tuple[str, ...],
    check_capacity: Callable[[int], object] | None = None,
    spool_class: type[MultipartSpool | DirectorySpool] = MultipartSpool,
) -> AsyncIterator[Spool]:
    """Write the request body to a scratch directory and yield its spool. The directory is deleted on exit.

    Pass `check_capacity` for an upload that creates a job. Before the body is read, it is called with the number of
    other such uploads in progress, and may raise to reject the request.
    """
    content_type, settings = request.headers.get("content-type", ""), backend.settings
    media_type = content_type.partition(";")[0].strip().lower()
    if (media_type := MEDIA_TYPE_ALIASES.get(media_type, media_type)) not in media_types:
        raise UnsupportedMediaTypeError(
            f"Content-Type must be {' or '.join(media_types)}, but is {media_type[:100]!r}."
        )
    content_length = int(request.headers.get("content-length", 0))
    check_input_limit(content_length, settings.max_upload_bytes, "bytes")
    check_free_space(settings, content_length)
    request.state.body.is_spooled = True
    upload_limiter: UploadLimiter = request.app.state.upload_limiter
    with (
        upload_limiter.acquire_slot(starts_job=check_capacity is not None) as pending_job_count,
        ExitStack() as scratch,
    ):
        if check_capacity:
            await run_in_threadpool(check_capacity, pending_job_count)
        path = scratch.enter_context(backend.scratch.create_directory()) / "body"
        spool = ZipSpool(path, settings) if media_type == ZIP else spool_class(path, settings, content_type)
        try:
            with closing(spool):
                async for block in _iter_blocks(request, upload_limiter):
                    await run_in_threadpool(spool.write_chunk, block)
                await run_in_threadpool(spool.finish)
            yield spool
        finally:
            await run_in_threadpool(scratch.close)  # deleting thousands of files would block the event loop


async def _iter_blocks(request: Request, upload_limiter: UploadLimiter) -> AsyncIterator[bytes]:
    """Join the body's chunks into larger blocks, to reduce the overhead of thread pool calls."""
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size >= upload_limiter.block_bytes:
            block, chunks, size = b"".join(chunks), [], 0
            yield block
    yield b"".join(chunks)
