"""An input file whose content is a file on disk, bytes in memory, or a byte range of an archive on disk."""

import io
import os
from collections.abc import Buffer, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

HEAD_SIZE_BYTES = 8192  # enough for format detection and for most DICOM headers


@dataclass(frozen=True)
class FileSpan:
    """A byte range of a file on disk."""

    path: Path
    offset: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes at `offset`. Reopens the file per call, since a study has thousands of spans."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + offset)
            return file.read(max(0, min(size, self.size - offset)))


@dataclass(frozen=True)
class InputFile:
    name: str  # for messages only
    content: Path | bytes | FileSpan

    @cached_property
    def size(self) -> int:
        if isinstance(self.content, Path):
            return self.content.stat().st_size
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    @cached_property
    def head_bytes(self) -> bytes:
        return self.read(0, HEAD_SIZE_BYTES)

    @cached_property
    def _span(self) -> FileSpan:
        assert not isinstance(self.content, bytes)
        return self.content if isinstance(self.content, FileSpan) else FileSpan(self.content, 0, self.size)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        return (
            self.content[offset : offset + size] if isinstance(self.content, bytes) else self._span.read(offset, size)
        )

    def iter_blocks(self, block_bytes: int) -> Iterator[bytes]:
        """Yield the content in blocks of `block_bytes`, at least HEAD_SIZE_BYTES. The first also sets `head_bytes`."""
        for offset in range(0, self.size, block_bytes):
            block = self.read(offset, block_bytes)
            vars(self).setdefault("head_bytes", block[:HEAD_SIZE_BYTES])
            yield block

    def open(self) -> BinaryIO:
        if isinstance(self.content, FileSpan):
            return io.BufferedReader(FileSpanReader(self.content), HEAD_SIZE_BYTES)
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb", HEAD_SIZE_BYTES)

    def slice_member(self, name: str, offset: int, size: int) -> InputFile:
        """Return a byte range of this archive as the member `name`, without copying it to disk."""
        if isinstance(self.content, bytes):
            return InputFile(name, self.content[offset : offset + size])
        span = self._span
        return InputFile(name, FileSpan(span.path, span.offset + offset, max(0, min(size, span.size - offset))))


class FileSpanReader(io.RawIOBase):
    """A seekable binary stream over a FileSpan."""

    def __init__(self, span: FileSpan) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining_bytes = max(0, self._span.size - self._position)
        size, blocks = remaining_bytes if size < 0 else min(size, remaining_bytes), []
        # One read call returns at most 2 GB, and a multi-frame image can be larger.
        while size and (block := self._span.read(self._position, size)):
            blocks.append(block)
            self._position, size = self._position + len(block), size - len(block)
        return b"".join(blocks)

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
