"""Run the API process: the HTTP server and, if it is enabled, the DICOM listener."""

import socket
from contextlib import ExitStack
from functools import partial

import uvicorn

from service.api.app import create_app
from service.api.connection import HttpConnection
from service.api.file_descriptors import raise_open_files_limit
from service.dimse.listener import run_listener
from workers.backend import Backend

DRAIN_SECONDS = 25


def run_api(backend: Backend, server_socket: socket.socket) -> None:
    raise_open_files_limit()
    settings, app = backend.settings, create_app(backend)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.long_polls.close()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        http=partial(HttpConnection, settings.sender_timeout_seconds),  # type: ignore[arg-type]
        log_config=None,
        access_log=False,  # URLs contain study UIDs
        server_header=False,
        proxy_headers=bool(settings.trusted_proxies),
        forwarded_allow_ips=list(map(str, settings.trusted_proxies)),
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert_file,
        ssl_keyfile=settings.tls_key_file,
    )
    with ExitStack() as stack:
        if settings.dicom_port:
            app.state.listener = stack.enter_context(run_listener(backend))
        Server(config).run([server_socket])
