"""Encode and decode A-ASSOCIATE-RQ and A-ASSOCIATE-AC PDUs, which have the same layout (PS3.8, 9.3.2 and 9.3.3).

The decoder reads only the fields that MCIF uses. It skips every other item, as PS3.8 9.3.1 requires.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Self

from model_core.dicom.uids import derive_uid
from workers.delivery.dimse.connection import MAX_PDU_BYTES, ProtocolError

FIXED_FIELDS = struct.Struct(">H2x16s16s32x")  # protocol version, called AE title, calling AE title
ITEM_HEADER = struct.Struct(">BxH")  # type, length
CONTEXT_HEADER = struct.Struct(">BxBx")  # presentation context ID, result
APPLICATION_CONTEXT, PROPOSED_CONTEXT, NEGOTIATED_CONTEXT = 0x10, 0x20, 0x21
ABSTRACT_SYNTAX, TRANSFER_SYNTAX = 0x30, 0x40
USER_INFORMATION, MAXIMUM_LENGTH, IMPLEMENTATION_CLASS, IMPLEMENTATION_VERSION = 0x50, 0x51, 0x52, 0x55
ACCEPTED, CLASS_NOT_SUPPORTED, SYNTAX_NOT_SUPPORTED = 0, 3, 4
DICOM_APPLICATION_CONTEXT = "1.2.840.10008.3.1.1.1"
VERIFICATION = "1.2.840.10008.1.1"
IMPLEMENTATION_NAME = "MCIF"


class RejectionReason(Enum):
    """Each value is the result, source and reason of an A-ASSOCIATE-RJ."""

    CALLING_AE_TITLE_NOT_RECOGNIZED = (1, 1, 3)
    CALLED_AE_TITLE_NOT_RECOGNIZED = (1, 1, 7)
    TEMPORARY_CONGESTION = (2, 3, 1)
    LOCAL_LIMIT_EXCEEDED = (2, 3, 2)


@dataclass(frozen=True)
class PresentationContext:
    """A proposed context, or a negotiated one, which has a `result`, one transfer syntax and no `sop_class`."""

    id: int
    sop_class: str
    transfer_syntaxes: list[str]
    result: int = ACCEPTED


@dataclass(frozen=True)
class AssociatePdu:
    called_ae_title: str
    calling_ae_title: str
    contexts: list[PresentationContext]
    max_pdu_bytes: int = MAX_PDU_BYTES

    @classmethod
    def decode(cls, content: bytes) -> Self:
        contexts, max_pdu_bytes = [], 0
        try:
            _, called, calling = FIXED_FIELDS.unpack_from(content)
            for item_type, item in _iter_items(content[FIXED_FIELDS.size :]):
                if item_type in (PROPOSED_CONTEXT, NEGOTIATED_CONTEXT):
                    contexts.append(_decode_context(item))
                elif item_type == USER_INFORMATION:
                    max_pdu_bytes = int.from_bytes(dict(_iter_items(item)).get(MAXIMUM_LENGTH, b""))
        except struct.error as error:
            raise ProtocolError("An A-ASSOCIATE PDU or one of its items is truncated.") from error
        # A maximum length of 0 means unlimited.
        return cls(_decode_text(called), _decode_text(calling), contexts, min(max_pdu_bytes or 2**32, MAX_PDU_BYTES))

    def encode(self, context_item_type: int) -> bytes:
        """Return a request's content if `context_item_type` is `PROPOSED_CONTEXT`, otherwise an acceptance's."""
        titles = (title.encode("latin-1").ljust(16) for title in (self.called_ae_title, self.calling_ae_title))
        user_information = (
            _encode_item(MAXIMUM_LENGTH, self.max_pdu_bytes.to_bytes(4))
            + _encode_text_items(IMPLEMENTATION_CLASS, [derive_uid(IMPLEMENTATION_NAME)])
            + _encode_text_items(IMPLEMENTATION_VERSION, [IMPLEMENTATION_NAME])
        )
        return (
            FIXED_FIELDS.pack(1, *titles)
            + _encode_text_items(APPLICATION_CONTEXT, [DICOM_APPLICATION_CONTEXT])
            + b"".join(_encode_item(context_item_type, _encode_context(context)) for context in self.contexts)
            + _encode_item(USER_INFORMATION, user_information)
        )

    def get_accepted_syntaxes(self) -> dict[int, str]:
        """Return the transfer syntax of each accepted presentation context, by its ID."""
        return {
            context.id: context.transfer_syntaxes[0]
            for context in self.contexts
            if context.result == ACCEPTED and context.transfer_syntaxes
        }


def _iter_items(content: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(content):
        item_type, length = ITEM_HEADER.unpack_from(content, offset)
        yield item_type, struct.unpack_from(f"{length}s", content, offset + ITEM_HEADER.size)[0]
        offset += ITEM_HEADER.size + length


def _decode_context(item: bytes) -> PresentationContext:
    context_id, result = CONTEXT_HEADER.unpack_from(item)
    sub_items = [(item_type, _decode_text(text)) for item_type, text in _iter_items(item[CONTEXT_HEADER.size :])]
    syntaxes = [text for item_type, text in sub_items if item_type == TRANSFER_SYNTAX and text]
    return PresentationContext(context_id, dict(sub_items).get(ABSTRACT_SYNTAX, ""), syntaxes, result)


def _decode_text(encoded: bytes) -> str:
    """Decode an AE title or a UID. Some peers send a C string, with arbitrary bytes after its NUL terminator."""
    return encoded.partition(b"\0")[0].decode("latin-1").strip(" ")


def _encode_context(context: PresentationContext) -> bytes:
    return (
        CONTEXT_HEADER.pack(context.id, context.result)
        + _encode_text_items(ABSTRACT_SYNTAX, [context.sop_class] if context.sop_class else [])
        + _encode_text_items(TRANSFER_SYNTAX, context.transfer_syntaxes)
    )


def _encode_text_items(item_type: int, texts: list[str]) -> bytes:
    return b"".join(_encode_item(item_type, text.encode("latin-1")) for text in texts)


def _encode_item(item_type: int, content: bytes) -> bytes:
    return ITEM_HEADER.pack(item_type, len(content)) + content
