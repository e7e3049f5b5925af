"""Inflate files in the Deflated transfer syntax in blocks. pydicom would inflate the whole file in memory."""

import re
import zlib
from collections.abc import Iterator

from model_core.dicom.parsing.headers import get_file_meta_offset
from model_core.errors.study import DamagedFileError
from model_core.io.input_files import InputFile

BLOCK_BYTES = 2**20
DEFLATED_SYNTAX, INFLATED_SYNTAX = (
    b"1.2.840.10008.1.2.1.99",
    b"1.2.840.10008.1.2.1\0\0\0",
)  # equal lengths
TRANSFER_SYNTAX_TAG = b"\x02\x00\x10\x00"
# Matches a file meta element's header. The length field has 4 bytes for OB, UN and UR, and 2 for other VRs.
META_ELEMENT = re.compile(rb"\x02\x00..(?:(?:OB|UN|UR)..(....)|[A-Z]{2}(..))", re.DOTALL)


def is_deflated(file: InputFile) -> bool:
    head_bytes = file.head_bytes
    position = head_bytes.find(TRANSFER_SYNTAX_TAG, get_file_meta_offset(head_bytes))
    element = META_ELEMENT.match(head_bytes, position) if position >= 0 else None
    if element is None or not head_bytes.startswith(DEFLATED_SYNTAX, element.end()):
        return False
    return element.end() + len(DEFLATED_SYNTAX) <= _find_file_meta_end(head_bytes)


def iter_inflated_blocks(file: InputFile) -> Iterator[bytes]:
    """Yield the bytes of `file` converted to Explicit VR Little Endian."""
    end = _find_file_meta_end(file.head_bytes)
    yield file.head_bytes[:end].replace(DEFLATED_SYNTAX, INFLATED_SYNTAX)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    with file.open() as stream:
        stream.seek(end)
        try:
            while not inflater.eof:
                compressed = inflater.unconsumed_tail or stream.read(BLOCK_BYTES)
                block = inflater.decompress(compressed, BLOCK_BYTES)
                if not compressed and not block and not inflater.eof:
                    raise zlib.error("unexpected end of the deflate stream")
                yield block
        except zlib.error as error:
            raise DamagedFileError(f"{file.name} is deflated, and is truncated or damaged. Export it again.") from error


def _find_file_meta_end(head_bytes: bytes) -> int:
    position = get_file_meta_offset(head_bytes)
    while element := META_ELEMENT.match(head_bytes, position):
        position = element.end() + int.from_bytes(element[1] or element[2], "little")
    return position
