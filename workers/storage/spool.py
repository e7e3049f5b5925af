"""Write a streamed HTTP body to disk, in constant memory."""

import hashlib
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import imagecodecs
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from model_core.errors import McifError
from model_core.errors.commands import InvalidOptionError
from model_core.errors.study import InvalidZipError
from model_core.io.input_files import InputFile
from model_core.limits import MAX_FILES, check_input_limit
from model_core.system.files import sync_to_disk
from workers.errors import EmptyUploadError, InvalidMultipartError, TruncatedUploadError
from workers.settings import Settings
from workers.storage.disk_space import check_free_space

FILES_FIELD = b"files"
MAX_PREAMBLE_BYTES = 4096
SYNC_INTERVAL_BYTES = 32 * 2**20
FINGERPRINT_TAIL_BYTES = 4 * 2**20  # contains a zip's central directory, which has the size and CRC-32 of each member

# libdeflate's CRC-32 is ten times as fast as zlib's, which would take as long as the rest of an upload.
zipfile.crc32 = imagecodecs.deflate_crc32  # type: ignore[attr-defined]

_sync_executor = ThreadPoolExecutor(thread_name_prefix="spool-sync")


class Spool(ABC):
    """Writes a body to `path` chunk by chunk, enforcing the upload size limit and the minimum free disk space."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings, self._size = path, settings, 0
        self._synced_size = 0
        self._sync: Future[None] | None = None

    def write_chunk(self, chunk: bytes) -> None:
        self._size += len(chunk)
        check_input_limit(self._size, self._settings.max_upload_bytes, "bytes")
        check_free_space(self._settings)
        self._consume_chunk(chunk)
        # Flush to disk in the background, so that storing the file has little left to wait for.
        if self._size - self._synced_size >= SYNC_INTERVAL_BYTES and (self._sync is None or self._sync.done()):
            self._wait_for_sync()
            self._sync, self._synced_size = _sync_executor.submit(sync_to_disk, self.path), self._size

    def finish(self) -> None:
        """Close the files. Raise a McifError if the body is empty or incomplete."""
        if not self._size:
            raise EmptyUploadError("The request has no body.")
        self.close()
        self._wait_for_sync()

    def compute_fingerprint(self) -> str:
        """Return a hash of the zip's end, to recognize a repeated upload. Hashing all of it would take seconds."""
        with self.path.open("rb") as file:
            file.seek(-min(self._size, FINGERPRINT_TAIL_BYTES), os.SEEK_END)
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _wait_for_sync(self) -> None:
        """Raise the error of the last background fsync, which the kernel does not report to a later one."""
        if self._sync:
            self._sync.result()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _consume_chunk(self, chunk: bytes) -> None: ...


class ZipSpool(Spool):
    """Writes a zip body unchanged."""

    def __init__(self, path: Path, settings: Settings) -> None:
        super().__init__(path, settings)
        self._file = path.open("wb")

    def finish(self) -> None:
        super().finish()
        if not zipfile.is_zipfile(self.path):
            raise InvalidZipError("The request body is not a zip archive, or is truncated. Send it again.")

    def close(self) -> None:
        self._file.close()

    def _consume_chunk(self, chunk: bytes) -> None:
        self._file.write(chunk)


class _PartsSpool(Spool):
    """Parses a multipart body. Subclasses implement `_open_part` to give each part's output file."""

    def __init__(self, path: Path, settings: Settings, content_type: str) -> None:
        super().__init__(path, settings)
        media_type, parameters = parse_options_header(content_type)
        if not (boundary := parameters.get(b"boundary")):
            raise _build_multipart_error("its Content-Type has no boundary parameter")
        callbacks: dict[str, Callable[..., None]] = {
            "on_header_begin": lambda: self._headers.append([b"", b""]),
            "on_header_field": lambda data, start, end: self._append_to_header(0, data[start:end]),
            "on_header_value": lambda data, start, end: self._append_to_header(1, data[start:end]),
            "on_headers_finished": self._start_part,
            "on_part_data": self._write_part_data,
            "on_part_end": self._close_part,
            "on_end": self._mark_complete,
        }
        try:
            self._parser = MultipartParser(boundary, callbacks, max_header_count=32)  # type: ignore[arg-type]
        except FormParserError as error:
            raise _build_multipart_error("its boundary is too long") from error
        self._is_form = media_type.lower() == b"multipart/form-data"
        self._delimiter = b"--" + boundary
        self._preamble: bytes | None = b""  # None after the first boundary
        self._headers: list[list[bytes]] = []
        self._part: IO[bytes] | None = None
        self._part_count = 0
        self._is_complete = False

    def finish(self) -> None:
        super().finish()
        if not self._is_complete:
            raise TruncatedUploadError("The body ends before its closing boundary. Send it again.")
        if not self._part_count:
            raise EmptyUploadError("The body has no file.")

    def close(self) -> None:
        self._close_part()

    @abstractmethod
    def _open_part(self, name: str) -> IO[bytes]: ...

    def _consume_chunk(self, chunk: bytes) -> None:
        if self._preamble is not None:
            # RFC 2046 allows a preamble before the first boundary, but the parser rejects it.
            self._preamble += chunk
            start = self._preamble.find(self._delimiter, 0, MAX_PREAMBLE_BYTES)
            if start < 0 and len(self._preamble) < MAX_PREAMBLE_BYTES:
                return
            chunk, self._preamble = self._preamble[max(start, 0) :], None
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _build_multipart_error("its boundary does not match, or a part's headers are malformed") from error

    def _append_to_header(self, field_index: int, text: bytes) -> None:
        self._headers[-1][field_index] += text

    def _start_part(self) -> None:
        headers, self._headers = {name.lower(): value for name, value in self._headers}, []
        disposition = parse_options_header(headers.get(b"content-disposition"))[1]
        if self._is_form and disposition.get(b"name") != FILES_FIELD:
            # Silently ignoring an option sent as a form field would give a result with the wrong options.
            raise InvalidOptionError("The form may have only the field 'files'. Options go in the query string.")
        self._part_count += 1
        check_input_limit(self._part_count, MAX_FILES, "files")
        name = disposition.get(b"filename", b"").decode(errors="replace")[-200:]
        self._part = self._open_part(f"{name} (part {self._part_count})".replace("\0", "").strip())

    def _write_part_data(self, data: bytes, start: int, end: int) -> None:
        assert self._part is not None
        self._part.write(memoryview(data)[start:end])

    def _close_part(self) -> None:
        if self._part:
            self._part.close()

    def _mark_complete(self) -> None:
        self._is_complete = True


class MultipartSpool(_PartsSpool):
    """Writes a multipart body as a zip with one member per part."""

    def __init__(self, path: Path, settings: Settings, content_type: str) -> None:
        super().__init__(path, settings, content_type)
        self._archive = zipfile.ZipFile(path, "w")

    def close(self) -> None:
        with self._archive:
            super().close()

    def compute_fingerprint(self) -> str:
        """Return a hash of the parts' content that is independent of their names, their order and the boundary."""
        members = sorted((member.CRC, member.file_size) for member in self._archive.infolist())
        return hashlib.sha256(repr(members).encode()).hexdigest()

    def _open_part(self, name: str) -> IO[bytes]:
        return self._archive.open(name, "w", force_zip64=True)


class DirectorySpool(_PartsSpool):
    """Writes a multipart body to a directory, with one numbered file per part."""

    def __init__(self, path: Path, settings: Settings, content_type: str) -> None:
        super().__init__(path, settings, content_type)
        path.mkdir(exist_ok=True)
        self.files: list[InputFile] = []

    def _open_part(self, name: str) -> IO[bytes]:
        path = self.path / str(self._part_count)
        self.files.append(InputFile(name, path))
        return path.open("wb")


def _build_multipart_error(cause: str) -> McifError:
    return InvalidMultipartError(f"The multipart body cannot be parsed: {cause}.")
