"""The inference subprocess. It holds the model and decodes the images, so a native crash fails only one study."""

import gc
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from model_core.errors import McifError
from model_core.system.cores import DeviceStatus
from model_core.system.memory import configure_allocator
from model_core.system.processes import set_parent_death_signal

STOP_POLL_SECONDS = 0.2  # how often a wait checks its stop event


class RequestHandler[Request, Response](NamedTuple):
    """What the subprocess's setup function returns once it has loaded a model."""

    device_status: DeviceStatus
    handle: Callable[[Request, Callable[[Response], None]], None]  # takes a request, and a function to send responses


class InferenceProcess[Request, Response]:
    """The parent's handle on a subprocess that handles one request at a time.

    The subprocess ignores SIGINT and SIGTERM, so its owner must call `kill`. On Linux it is also killed when the
    thread that started it exits.
    """

    def __init__(
        self,
        setup: Callable[[], RequestHandler[Request, Response]],
        timeout_seconds: float,
        stop_event: threading.Event,
    ) -> None:
        """Start the subprocess and wait until `setup`, which must be picklable, has returned in it.

        Raise what `receive` raises, or the McifError that `setup` raised.
        """
        context = multiprocessing.get_context("spawn")  # CUDA cannot be used after a fork
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(child_connection, setup), daemon=True)
        self._process.start()
        child_connection.close()
        try:
            message: DeviceStatus | McifError = self._receive_message(timeout_seconds, stop_event)
            if isinstance(message, McifError):
                raise message
        except BaseException:
            self.kill()
            raise
        self.device_status = message

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send(self, request: Request) -> None:
        with suppress(ConnectionError):  # the next `receive` reports that the subprocess has exited
            self._connection.send(request)

    def receive(self, timeout_seconds: float, stop_event: threading.Event | None = None) -> Response:
        """Return the next response.

        Raises:
            TimeoutError: No response arrived within `timeout_seconds`.
            ChildProcessError: The subprocess exited.
            InterruptedError: `stop_event` was set while waiting.
        """
        response: Response = self._receive_message(timeout_seconds, stop_event)
        return response

    def kill(self) -> None:
        """Kill the subprocess. The pipe is left for the garbage collector, as another thread may be in `receive`."""
        self._process.kill()
        self._process.join()

    def _receive_message(self, timeout_seconds: float, stop_event: threading.Event | None) -> Any:
        deadline = time.monotonic() + timeout_seconds
        # On Windows, Connection.poll raises BrokenPipeError after the subprocess has exited, and wait does not.
        while not wait([self._connection], max(0, min(STOP_POLL_SECONDS, deadline - time.monotonic()))):
            if stop_event and stop_event.is_set():
                raise InterruptedError("Stopped while waiting for the inference subprocess.")
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The inference subprocess did not respond within {timeout_seconds:g} seconds.")
        try:
            return self._connection.recv()
        except (EOFError, OSError) as error:
            raise ChildProcessError("The inference subprocess exited.") from error


def _serve_requests(connection: Connection, setup: Callable[[], RequestHandler[Any, Any]]) -> None:
    """The subprocess's entry point. Its first message is the DeviceStatus, or the McifError from `setup`."""
    set_parent_death_signal()
    if (parent := multiprocessing.parent_process()) and not parent.is_alive():  # it died before the signal was set
        return
    configure_allocator()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # the parent controls shutdown
    gc.disable()  # collect only between requests
    try:
        handler = setup()
    except McifError as error:
        connection.send(error)
        return
    connection.send(handler.device_status)
    gc.freeze()  # excludes the imported libraries' objects from later collections
    with suppress(EOFError):
        while True:
            handler.handle(connection.recv(), connection.send)
            gc.collect()  # DICOM datasets form reference cycles that keep their files' bytes in memory
