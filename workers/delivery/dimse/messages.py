"""Encode and decode DIMSE command sets (PS3.7, 9.3), and encode File Meta Information (PS3.10, 7.1).

They are packed with `struct`, because building them as pydicom datasets takes longer than storing the instance.
"""

import io
import struct
from dataclasses import dataclass
from typing import Self

from pydicom.filereader import data_element_generator

from workers.delivery.dimse.connection import ProtocolError

C_STORE, C_ECHO, RESPONSE_FLAG, NO_DATA_SET = 0x0001, 0x0030, 0x8000, 0x0101
# Element numbers in the command group, 0000.
GROUP_LENGTH, SOP_CLASS, COMMAND, MESSAGE_ID, RESPONDING_TO = 0x0000, 0x0002, 0x0100, 0x0110, 0x0120
PRIORITY, DATA_SET_TYPE, STATUS, SOP_INSTANCE = 0x0700, 0x0800, 0x0900, 0x1000
MAX_UID_BYTES = 128  # twice the standard's limit
# A resent instance is recognized by the hash of its stored file, so these values must not change between releases.
FILE_IMPLEMENTATION_UID, FILE_IMPLEMENTATION_VERSION = "1.2.826.0.1.3680043.9.3811.3.0.4", "PYNETDICOM_304"

_pack_uint16, _pack_uint32 = struct.Struct("<H").pack, struct.Struct("<L").pack


@dataclass(frozen=True)
class DimseRequest:
    command: int
    message_id: bytes
    sop_class_uid: bytes
    sop_instance_uid: bytes
    has_data_set: bool

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        values = _decode_command_set(encoded, COMMAND, MESSAGE_ID, DATA_SET_TYPE)
        uids = (values.get(tag, b"").rstrip(b"\0 ")[:MAX_UID_BYTES] for tag in (SOP_CLASS, SOP_INSTANCE))
        command, has_data_set = (
            int.from_bytes(values[COMMAND], "little"),
            values[DATA_SET_TYPE] != _pack_uint16(NO_DATA_SET),
        )
        return cls(command, values[MESSAGE_ID], next(uids), next(uids), has_data_set)

    def encode(self) -> bytes:
        values = {COMMAND: _pack_uint16(self.command), MESSAGE_ID: self.message_id}
        storage_values = {PRIORITY: _pack_uint16(0), DATA_SET_TYPE: _pack_uint16(1)} if self.has_data_set else {}
        return self._encode_command_set(values | storage_values)

    def encode_response(self, status: int) -> bytes:
        values = {COMMAND: _pack_uint16(self.command | RESPONSE_FLAG), RESPONDING_TO: self.message_id}
        return self._encode_command_set(values | {STATUS: _pack_uint16(status)})

    def _encode_command_set(self, values: dict[int, bytes]) -> bytes:
        defaults = {
            SOP_CLASS: _pad_to_even_length(self.sop_class_uid),
            DATA_SET_TYPE: _pack_uint16(NO_DATA_SET),
            SOP_INSTANCE: _pad_to_even_length(self.sop_instance_uid),
        }
        group = b"".join(_encode_command_element(*item) for item in sorted((defaults | values).items()) if item[1])
        return _encode_command_element(GROUP_LENGTH, _pack_uint32(len(group))) + group

    def encode_file_header(self, transfer_syntax: str) -> bytes:
        """Return the preamble and File Meta Information to write before this request's data set."""
        group = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\0\1") + b"".join(
            [
                _encode_meta_element(0x0002, b"UI", _pad_to_even_length(self.sop_class_uid)),
                _encode_meta_element(0x0003, b"UI", _pad_to_even_length(self.sop_instance_uid)),
                _encode_meta_element(0x0010, b"UI", _pad_to_even_length(transfer_syntax.encode("latin-1"))),
                _encode_meta_element(0x0012, b"UI", _pad_to_even_length(FILE_IMPLEMENTATION_UID.encode())),
                _encode_meta_element(0x0013, b"SH", _pad_to_even_length(FILE_IMPLEMENTATION_VERSION.encode(), b" ")),
            ]
        )
        return bytes(128) + b"DICM" + _encode_meta_element(GROUP_LENGTH, b"UL", _pack_uint32(len(group))) + group


def decode_status(encoded: bytes, request: DimseRequest) -> int:
    """Return the status of the response `encoded`. Raise ProtocolError if it responds to another request."""
    values = _decode_command_set(encoded, RESPONDING_TO, STATUS)
    if values[RESPONDING_TO] != request.message_id:
        raise ProtocolError("Its Message ID Being Responded To (0000,0120) is not that of the request.")
    return int.from_bytes(values[STATUS], "little")


def is_success_or_warning(status: int) -> bool:
    return status in (0x0000, 0x0001, 0x0107, 0x0116) or status >> 12 == 0xB  # PS3.7, annex C


def _decode_command_set(encoded: bytes, *required_tags: int) -> dict[int, bytes]:
    """Return the elements' values by tag. Each of `required_tags` must hold one unsigned short."""
    try:
        elements = data_element_generator(io.BytesIO(encoded), is_implicit_VR=True, is_little_endian=True)
        values = {int(element.tag): bytes(element.value or b"") for element in elements}
    except Exception as error:  # pydicom raises many exception types on malformed input
        raise ProtocolError("A command set cannot be parsed.") from error
    for tag in required_tags:
        if len(values.get(tag, b"")) != 2:
            raise ProtocolError(f"A command set lacks the element (0000,{tag:04X}), or it is not 2 bytes long.")
    return values


def _encode_command_element(tag: int, value: bytes) -> bytes:
    return struct.pack("<HHL", 0, tag, len(value)) + value


def _encode_meta_element(tag: int, vr: bytes, value: bytes) -> bytes:
    return struct.pack("<HH2sH", 2, tag, vr, len(value)) + value


def _pad_to_even_length(text: bytes, padding: bytes = b"\0") -> bytes:
    return text + padding * (len(text) % 2)
