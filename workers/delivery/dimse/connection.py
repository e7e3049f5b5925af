"""Read and write PDUs (PS3.8, 9.3) and the message fragments in them, with a deadline."""

import socket
import struct
from collections.abc import Container, Iterator
from dataclasses import dataclass

from workers.delivery.transfer import TransferDeadline, limit_send_buffer

ASSOCIATE_REQUEST, ASSOCIATE_ACCEPT, ASSOCIATE_REJECT, DATA, RELEASE_REQUEST, RELEASE_REPLY, ABORT = range(1, 8)
PDU_HEADER = struct.Struct(">BxL")  # type, length
FRAGMENT_HEADER = struct.Struct(">LBB")  # length of the rest of the item, presentation context ID, flags
IS_COMMAND, IS_LAST = 1, 2
MAX_PDU_BYTES = 2**20  # the maximum length announced in association negotiation
TOLERATED_PDU_BYTES = 2 * MAX_PDU_BYTES  # some peers do not count the headers in the PDU length
MAX_COMMAND_BYTES = 2**16


class AssociationEndedError(Exception):
    """The peer released or aborted the association."""


class ConnectionLostError(Exception):
    """The connection failed or timed out. Not an OSError, so that callers can distinguish it from a disk error."""


class ProtocolError(Exception):
    """The peer sent a malformed or unexpected PDU. The message is logged, so it must not quote the PDU's content."""


@dataclass(frozen=True)
class Fragment:
    context_id: int
    flags: int
    content: memoryview


class PduConnection:
    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        # Without both TCP_NODELAY and TCP_QUICKACK, each instance can wait 40 ms for a delayed ACK.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        limit_send_buffer(connection)
        self._socket, self.deadline = connection, TransferDeadline(timeout_seconds)
        self.accepted_context_ids: Container[int] = ()
        self.max_send_bytes = MAX_PDU_BYTES  # the peer's maximum PDU length
        self._fragments = self._read_fragments()

    def read_pdu(self, *expected_types: int) -> tuple[int, bytearray]:
        """Return the type and the content of the next PDU. A release request is confirmed, and ends the association."""
        pdu_type, length = PDU_HEADER.unpack(self._read_bytes(PDU_HEADER.size))
        if pdu_type not in (*expected_types, RELEASE_REQUEST, ABORT):
            raise ProtocolError(f"Expected PDU type {expected_types[0]}, got {pdu_type}. Do both sides agree on TLS?")
        if length > TOLERATED_PDU_BYTES:
            raise ProtocolError(f"The PDU length of {length} bytes exceeds the maximum of {MAX_PDU_BYTES}.")
        content = self._read_bytes(length)
        if pdu_type == RELEASE_REQUEST:
            self.write_pdu(RELEASE_REPLY)
        if pdu_type not in expected_types:
            raise AssociationEndedError
        return pdu_type, content

    def write_pdu(self, pdu_type: int, content: bytes = bytes(4)) -> None:
        """Send one PDU, or raise OSError. The default `content` is that of a release or an abort."""
        remaining = memoryview(PDU_HEADER.pack(pdu_type, len(content)) + content)
        while remaining:
            self.deadline.record_bytes(byte_count := self._apply_deadline().send(remaining))
            remaining = remaining[byte_count:]
        if hasattr(socket, "TCP_QUICKACK"):  # Linux only; sending resets the option
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def read_command(self) -> tuple[int, bytes]:
        """Return the presentation context ID and the encoded command set of the next message."""
        encoded = bytearray()
        for fragment in self._read_message(IS_COMMAND):
            encoded += fragment.content
            if len(encoded) > MAX_COMMAND_BYTES:
                raise ProtocolError(f"A command set exceeds the maximum of {MAX_COMMAND_BYTES} bytes.")
        return fragment.context_id, bytes(encoded)

    def read_data_set(self) -> Iterator[memoryview]:
        return (fragment.content for fragment in self._read_message(0))

    def write_message(self, context_id: int, command: bytes, data_set: bytes = b"") -> None:
        step = max(self.max_send_bytes - FRAGMENT_HEADER.size, 2) // 2 * 2  # a fragment's length must be even
        for command_flag, encoded in ((IS_COMMAND, command), (0, data_set)):
            for start in range(0, len(encoded), step):
                content = encoded[start : start + step]
                flags = command_flag | (IS_LAST if start + step >= len(encoded) else 0)
                self.write_pdu(DATA, FRAGMENT_HEADER.pack(len(content) + 2, context_id, flags) + content)

    def _read_message(self, command_flag: int) -> Iterator[Fragment]:
        """Yield the fragments of one command if `command_flag` is `IS_COMMAND`, or of one data set if it is 0."""
        while True:
            fragment = next(self._fragments)
            if fragment.flags & IS_COMMAND != command_flag:
                raise ProtocolError("Expected a command fragment and got a data set fragment, or the reverse.")
            if fragment.context_id not in self.accepted_context_ids:
                raise ProtocolError(f"Presentation context {fragment.context_id} was not accepted.")
            yield fragment
            if fragment.flags & IS_LAST:
                return

    def _read_fragments(self) -> Iterator[Fragment]:
        while True:
            remaining = memoryview(self.read_pdu(DATA)[1])
            while remaining:
                if not FRAGMENT_HEADER.size <= (end := int.from_bytes(remaining[:4]) + 4) <= len(remaining):
                    raise ProtocolError("The length of a fragment does not fit its PDU.")
                _, context_id, flags = FRAGMENT_HEADER.unpack_from(remaining)
                yield Fragment(context_id, flags, remaining[FRAGMENT_HEADER.size : end])
                remaining = remaining[end:]

    def _read_bytes(self, size: int) -> bytearray:
        remaining = memoryview(received := bytearray(size))
        try:
            while remaining:
                if not (byte_count := self._apply_deadline().recv_into(remaining)):
                    raise ConnectionError
                self.deadline.record_bytes(byte_count)
                remaining = remaining[byte_count:]
        except OSError as error:
            raise ConnectionLostError from error
        return received

    def _apply_deadline(self) -> socket.socket:
        if not (seconds := self.deadline.remaining_seconds):
            raise TimeoutError
        self._socket.settimeout(seconds)
        return self._socket
