"""The error type and the deadline shared by HTTP and DIMSE transfers."""

import os
import socket
import ssl
import time

MIN_BYTES_PER_SECOND = 1000
SEND_BUFFER_BYTES = 2**16


class PeerError(Exception):
    """A request to a peer failed. Clients see the message, so it must contain no address and no secret."""


class TransferDeadline:
    """An idle timeout with a minimum transfer rate.

    Each byte extends the deadline by 1 / MIN_BYTES_PER_SECOND seconds, up to `timeout_seconds` from now.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.reset()

    @property
    def remaining_seconds(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def reset(self) -> None:
        self._deadline = time.monotonic() + self.timeout_seconds

    def record_bytes(self, byte_count: int) -> None:
        self._deadline = min(
            self._deadline + byte_count / MIN_BYTES_PER_SECOND, time.monotonic() + self.timeout_seconds
        )


def limit_send_buffer(connection: socket.socket) -> None:
    """Make `send` proceed at the peer's pace. Otherwise the kernel buffers megabytes, whose transfer appears idle."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)


def describe_connection_error(error: BaseException) -> str:
    """Return the root cause of a failed connection as a phrase, without the peer's address."""
    match error:
        case ssl.SSLCertVerificationError():
            reason = error.verify_message.partition(", certificate is not valid for")[0]
            return f"the TLS certificate could not be verified ({reason})"
        case ssl.SSLError():
            return f"TLS failed ({(error.reason or 'connection closed').lower().replace('_', ' ')})"
        case TimeoutError():
            return "it timed out"
        case socket.gaierror():
            return "the host name could not be resolved"
        case OSError():
            return os.strerror(error.errno).lower() if error.errno else "the peer closed it"
    cause = error.__cause__ or error.__context__
    return describe_connection_error(cause) if cause else type(error).__name__
