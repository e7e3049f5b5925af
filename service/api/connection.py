"""Timeouts and limits for an HTTP connection.

uvicorn only has a keep-alive timeout, and `RequestValidationMiddleware` has the timeout for the request body. This
module adds timeouts for receiving the headers and for sending the response.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.api.file_descriptors import get_open_files_limit

MAX_HEADER_BYTES = 2**16
MAX_DESCRIPTOR_FRACTION = 0.7  # of the open files limit; the remainder is for files, Redis and DICOM


class HttpConnection(HttpToolsProtocol):
    """Aborts the connection if the client is too slow to send its headers, or stops reading the response."""

    # The timeout timers of all connections that are waiting for their client, oldest first.
    _timers: dict[HttpConnection, asyncio.TimerHandle] = {}

    def __init__(self, timeout_seconds: float, **uvicorn_state: Any) -> None:
        super().__init__(**uvicorn_state)
        self._timeout_seconds = timeout_seconds
        self._header_bytes: int | None = None  # None unless request headers are being received

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Record the real addresses, because an X-Forwarded-For header can override scope["client"].
        self.app_state = self.app_state | {"socket_addresses": (self.client, self.server)}
        self._start_timer()
        if len(self.connections) > MAX_DESCRIPTOR_FRACTION * get_open_files_limit():
            next(iter(self._timers))._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_bytes is not None:
            if self._header_bytes > MAX_HEADER_BYTES:
                return self._abort()
            self._header_bytes += len(data)
        return super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None
        if not self.flow.write_paused:
            self._cancel_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_idle:
            self._start_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self._is_idle:
            self._cancel_timer()

    @property
    def _is_idle(self) -> bool:
        return self.cycle.response_complete or self.transport.is_closing()  # `cycle` is the most recent request

    def _start_timer(self) -> None:
        self._cancel_timer()
        if self in self.connections:
            buffered_bytes = self.transport.get_write_buffer_size()
            self._timers[self] = self.loop.call_later(self._timeout_seconds, self._abort_unless_reading, buffered_bytes)

    def _cancel_timer(self) -> None:
        if timer := self._timers.pop(self, None):
            timer.cancel()

    def _abort_unless_reading(self, previous_buffered_bytes: int) -> None:
        if self.transport.get_write_buffer_size() < previous_buffered_bytes:
            self._start_timer()
        else:
            self._abort()

    def _abort(self) -> None:
        self._cancel_timer()
        self.transport.abort()
