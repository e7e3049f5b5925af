"""Streaming HTTP requests to configured peers, with a transfer deadline."""

import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from workers.delivery.transfer import PeerError, TransferDeadline, describe_connection_error, limit_send_buffer
from workers.settings import HttpPeerSettings, Settings

BLOCK_BYTES = 2**16


class PeerUnreachableError(PeerError):
    """The connection failed, or no response headers arrived."""


class IncompleteResponseError(PeerError):
    """The response body was truncated or timed out."""


class PeerStatusError(PeerError):
    def __init__(self, status: int) -> None:
        super().__init__(f"The server responded with HTTP {status}.")
        self.status = status


@dataclass(frozen=True)
class StreamedResponse:
    status: int
    content_type: str
    chunks: Iterator[bytes]

    def read(self, max_bytes: int) -> bytes:
        content = bytearray()
        for chunk in self.chunks:
            content += chunk
            if len(content) > max_bytes:
                raise PeerError(f"The response exceeds the maximum of {max_bytes} bytes.")
        return bytes(content)


@contextmanager
def stream_request(
    settings: Settings,
    peer: HttpPeerSettings,
    method: str,
    path: str,
    headers: dict[str, str],
    body: bytes = b"",
    query: dict[str, str] | None = None,
) -> Iterator[StreamedResponse]:
    """Send a request to `path` under the peer's URL and yield the streamed response. Raise PeerError unless it is 2xx.

    Proxies and redirects are disabled, since either would connect to an address that is not configured.
    """
    url = httpx.URL(str(peer.url))
    url = url.copy_with(path=url.path.rstrip("/") + path) if path else url
    if query:  # encode only where necessary, and never a space as "+": not every server decodes a query
        parameters = [*url.params.multi_items(), *query.items()]
        url = url.copy_with(query=urlencode(parameters, safe="/*,", quote_via=quote).encode())
    # Request no compression: a compressed body could inflate beyond the size limits before it is counted.
    request_headers = httpx.Headers(headers | {"Accept-Encoding": "identity", "Content-Length": str(len(body))})
    request_headers.update({name: value.get_secret_value() for name, value in peer.headers.items()})
    blocks = (body[start : start + BLOCK_BYTES] for start in range(0, len(body), BLOCK_BYTES))
    response = None
    try:
        with (
            httpx.Client(
                verify=peer.create_tls_context(), timeout=settings.peer_timeout_seconds, trust_env=False
            ) as client,
            closing(_Watchdog(TransferDeadline(settings.peer_timeout_seconds))) as watchdog,
            client.stream(
                method,
                url,
                headers=request_headers,
                content=watchdog.track_chunks(blocks),
                extensions={"trace": watchdog.trace},
            ) as response,
        ):
            if not response.is_success:
                raise PeerStatusError(response.status_code)
            chunks = watchdog.track_chunks(response.iter_raw())
            yield StreamedResponse(response.status_code, response.headers.get("Content-Type", ""), chunks)
    except httpx.HTTPError as error:
        if response is None:
            raise PeerUnreachableError(
                f"The connection to the server failed: {describe_connection_error(error)}."
            ) from error
        raise IncompleteResponseError(f"The response was truncated or timed out ({type(error).__name__}).") from error


class _Watchdog:
    """Shuts down the connection when `deadline` passes. httpx's own timeouts restart with every byte."""

    def __init__(self, deadline: TransferDeadline) -> None:
        self._deadline = deadline
        self._closed = threading.Event()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # Duplicate the socket, since the TLS wrapper takes over the original's file descriptor.
            connection = details["return_value"].get_extra_info("socket").dup()
            limit_send_buffer(connection)
            threading.Thread(target=self._watch_connection, args=(connection,), daemon=True).start()

    def track_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self._deadline.record_bytes(len(chunk))

    def close(self) -> None:
        self._closed.set()

    def _watch_connection(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while self._deadline.remaining_seconds:
                if self._closed.wait(self._deadline.remaining_seconds):
                    return
            connection.shutdown(socket.SHUT_RDWR)
