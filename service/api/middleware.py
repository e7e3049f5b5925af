"""ASGI middleware that checks a request's origin, limits its body, and adds security headers to the response."""

import asyncio
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from model_core.errors.study import InputTooLargeError
from service.api.problems import build_problem_response
from service.errors import ForbiddenOriginError, TooManyUploadsError, UploadStalledError
from service.keys import KeyStore
from workers.delivery.transfer import TransferDeadline
from workers.settings import is_loopback

MAX_JSON_BYTES = 2**20
MAX_MASKS_BYTES = 16 * 2**20
PATHS_WITH_MASKS = ("/revisions", "/outlines")
SMALL_BODY_BYTES = 2**14
MAX_BUFFERED_BYTES = 48 * 2**20  # total for all in-memory bodies larger than SMALL_BODY_BYTES
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
}
# Swagger UI requires an inline script.
DOCS_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


class RequestValidationMiddleware:
    def __init__(self, app: ASGIApp, keys: KeyStore, timeout_seconds: float) -> None:
        self._app, self._keys, self._timeout_seconds = app, keys, timeout_seconds
        self._buffered_bytes: dict[RequestBody, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                docs_headers = (
                    {"Content-Security-Policy": DOCS_CONTENT_SECURITY_POLICY} if scope["path"] == "/docs" else {}
                )
                MutableHeaders(scope=message).update(SECURITY_HEADERS | docs_headers)
            await send(message)

        app = self._app
        if not self._keys.are_required and not _is_local_request(Headers(scope=scope)):
            app = build_problem_response(
                ForbiddenOriginError(
                    "The service has no API key, so it accepts only same-origin requests to a loopback address."
                )
            )
        max_bytes = MAX_MASKS_BYTES if scope["path"].endswith(PATHS_WITH_MASKS) else MAX_JSON_BYTES
        body = scope.setdefault("state", {})["body"] = RequestBody(
            receive, self._timeout_seconds, max_bytes, self._buffered_bytes
        )
        try:
            return await app(scope, body.receive, send_with_headers)
        finally:
            self._buffered_bytes.pop(body, None)


class RequestBody:
    """Wraps ASGI `receive` with a transfer timeout and, unless the route sets `is_spooled`, with size limits.

    `buffered_bytes` is shared by all requests, and has the size of each body that is being read into memory.
    """

    def __init__(
        self, receive: Receive, timeout_seconds: float, max_bytes: int, buffered_bytes: dict[RequestBody, int]
    ) -> None:
        self.is_spooled = False
        self._receive = receive
        self._deadline = TransferDeadline(timeout_seconds)
        self._max_bytes = max_bytes
        self._buffered_bytes = buffered_bytes
        self._received_bytes, self._has_ended = 0, False

    async def receive(self) -> Message:
        if self._has_ended:
            return await self._receive()
        if not self._received_bytes:
            self._deadline.reset()  # the client may have been waiting for "100 Continue"
        try:
            async with asyncio.timeout(self._deadline.remaining_seconds):
                message = await self._receive()
        except TimeoutError:
            raise UploadStalledError(
                f"The request body stalled for {self._deadline.timeout_seconds:g} seconds. Send it again."
            ) from None
        self._has_ended = not message.get("more_body")
        self._record_bytes(len(message.get("body", b"")))
        return message

    def _record_bytes(self, byte_count: int) -> None:
        self._received_bytes += byte_count
        self._deadline.record_bytes(byte_count)
        if self.is_spooled or self._received_bytes <= SMALL_BODY_BYTES:
            return
        if self._received_bytes > self._max_bytes:
            raise InputTooLargeError(f"The request body exceeds the limit of {self._max_bytes:,} bytes.")
        self._buffered_bytes[self] = self._received_bytes
        if sum(self._buffered_bytes.values()) > MAX_BUFFERED_BYTES:
            raise TooManyUploadsError("Too many large requests are in progress. Try again shortly.")


def _is_local_request(headers: Headers) -> bool:
    """Return whether the request has a loopback Host header and is not cross-origin."""
    # Another website can POST to a loopback port (CSRF), and can read its responses through DNS rebinding.
    try:
        hostname = urlsplit(f"//{headers.get('host', 'localhost')}").hostname
    except ValueError:
        return False
    return is_loopback(hostname or "") and is_same_origin(headers)


def is_same_origin(headers: Headers) -> bool:
    """Return False if a browser sent the request for another origin's page, except by following a link."""
    host = headers.get("host", "localhost")
    try:
        origin = urlsplit(headers.get("origin", f"//{host}")).netloc
    except ValueError:
        return False
    is_cross_site = (
        headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"
    )
    return origin == host and not is_cross_site
