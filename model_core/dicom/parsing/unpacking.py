"""Expand files, directories and nested archives into a flat sequence of input files."""

import bz2
import errno
import gzip
import lzma
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import imagecodecs

from model_core.dicom.parsing.deflated import BLOCK_BYTES, is_deflated, iter_inflated_blocks
from model_core.dicom.parsing.headers import has_dicom_prefix, is_possibly_dicom
from model_core.errors.study import InvalidZipError
from model_core.io.input_files import HEAD_SIZE_BYTES, InputFile
from model_core.io.paths import walk_paths
from model_core.limits import MAX_FILES, MAX_UNPACKED_BYTES, MAX_ZIP_NESTING, check_input_limit
from model_core.system.cores import map_in_parallel_chunks

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
TAR_MAGIC_OFFSET = 257
COMPRESSIONS: dict[bytes, tuple[str, Callable[..., Any]]] = {
    b"\x1f\x8b\x08": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("Zstandard", zstd.open),
}
MAX_IN_MEMORY_BYTES = 256 * 2**20  # unpacked data beyond this total is written to disk
STREAMING_THRESHOLD_BYTES = 32 * 2**20  # larger zip members are inflated in blocks, which is slower
RESERVED_DISK_BYTES = 64 * 2**20  # a disk that is full even briefly stops a Redis server that uses it
LOCAL_HEADER = struct.Struct("<4s22xHH")  # zip local file header: magic, name length, extra field length


class Unpacker:
    """Unpacks into memory or into numbered files in `scratch`. Member names are never used as paths."""

    def __init__(self, scratch: Path, enforce_limits: bool = True) -> None:
        self._scratch = scratch
        self._enforce_limits = enforce_limits  # MAX_FILES and MAX_UNPACKED_BYTES
        self._file_count = 0
        self._unpacked_bytes = 0
        self._in_memory_bytes = 0

    def iter_files(self, paths: Iterable[Path]) -> Iterator[InputFile]:
        for path in walk_paths(paths):
            self._record_usage(files=1)
            yield from self._expand_file(InputFile(path.name, path), nesting=0)

    def _expand_file(self, file: InputFile, nesting: float) -> Iterator[InputFile]:
        if is_deflated(file):
            yield self._spool_blocks(file.name, iter_inflated_blocks(file))
        elif _is_zip(file.head_bytes):
            yield from self._expand_archive(self._unpack_zip, file, nesting + 1)
        elif _is_tar(file.head_bytes):
            yield from self._expand_archive(self._unpack_tar, file, nesting + 1)
        elif (
            file.head_bytes.startswith(tuple(COMPRESSIONS))
            and not has_dicom_prefix(file.head_bytes)
            and _can_contain_dicom(file)
        ):
            yield from self._expand_archive(self._decompress, file, nesting + 0.5)  # compression counts as half a level
        else:
            yield file

    def _expand_archive(
        self, unpack: Callable[..., list[InputFile]], file: InputFile, nesting: float
    ) -> Iterator[InputFile]:
        check_input_limit(nesting, MAX_ZIP_NESTING, "levels of nested archives")
        members = unpack(file)[::-1]
        while members:
            yield from self._expand_file(members.pop(), nesting)

    def _unpack_zip(self, file: InputFile) -> list[InputFile]:
        with _translate_archive_errors("zip", file), file.open() as stream, zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            # Extraction stops at each member's declared size, so the sum is a reliable upper bound.
            self._record_usage(len(members), sum(member.file_size for member in members))
            extractors = [self._make_extractor(file, archive, member, number) for number, member in enumerate(members)]
            return map_in_parallel_chunks(lambda extract: extract(), extractors)

    def _make_extractor(
        self, file: InputFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo, number: int
    ) -> Callable[[], InputFile]:
        if member.compress_type == zipfile.ZIP_STORED:
            return partial(_read_stored_member, file, member)
        if member.compress_type != zipfile.ZIP_DEFLATED:
            raise ValueError(f"unsupported compress_type {member.compress_type}: zipfile cannot limit its output size")
        target = self._scratch / f"{self._file_count}-{number}"
        if max(member.file_size, member.compress_size) > STREAMING_THRESHOLD_BYTES:
            return partial(_inflate_member_in_blocks, archive, member, target)
        return partial(_inflate_member, file, member, None if self._reserve_memory(member.file_size) else target)

    def _unpack_tar(self, file: InputFile) -> list[InputFile]:
        members = []
        with (
            _translate_archive_errors("tar", file),
            file.open() as stream,
            tarfile.open(fileobj=stream, mode="r:") as archive,
        ):
            for member in archive:
                self._record_usage(files=1)
                if member.isreg():
                    members.append(file.slice_member(member.name, member.offset_data, member.size))
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("no end-of-archive block: tarfile stopped at a truncated or damaged header")
        return members

    def _decompress(self, file: InputFile) -> list[InputFile]:
        with _open_decompressed(file) as stream:
            return [self._spool_blocks(file.name, iter(partial(stream.read, BLOCK_BYTES), b""))]

    def _spool_blocks(self, name: str, blocks: Iterator[bytes]) -> InputFile:
        """Collect `blocks` of unknown total size in memory, spilling to the scratch directory if they are too large."""
        self._record_usage(files=1)
        counted = (block for block in blocks if self._record_usage(size=len(block)))
        buffered_blocks: list[bytes] = []
        for block in counted:
            buffered_blocks.append(block)
            # Joining the blocks temporarily doubles their memory use.
            if len(buffered_blocks) * BLOCK_BYTES > MAX_IN_MEMORY_BYTES / 8 or not self._reserve_memory(len(block)):
                return _write_blocks(name, chain(buffered_blocks, counted), self._scratch / str(self._file_count))
        return InputFile(name, b"".join(buffered_blocks))

    def _reserve_memory(self, size: int) -> bool:
        self._in_memory_bytes += size
        return self._in_memory_bytes <= MAX_IN_MEMORY_BYTES

    def _record_usage(self, files: int = 0, size: int = 0) -> int:
        self._file_count += files
        self._unpacked_bytes += size
        if self._enforce_limits:
            check_input_limit(self._file_count, MAX_FILES, "files")
            check_input_limit(self._unpacked_bytes, MAX_UNPACKED_BYTES, "bytes when unpacked")
        return size


def compute_unpacked_size(file: InputFile, limit: int) -> int:
    """Return the size of `file` in bytes, inflated if it is deflated. Raise as soon as it exceeds `limit`."""
    total = 0
    for size in map(len, iter_inflated_blocks(file)) if is_deflated(file) else [file.size]:
        total += size
        check_input_limit(total, limit, "bytes when unpacked")
    return total


def _is_zip(head_bytes: bytes) -> bool:
    return head_bytes.startswith(ZIP_MAGIC) and not has_dicom_prefix(head_bytes)


def _is_tar(head_bytes: bytes) -> bool:
    return head_bytes.startswith(b"ustar", TAR_MAGIC_OFFSET) and not has_dicom_prefix(head_bytes)


def _can_contain_dicom(file: InputFile) -> bool:
    with _open_decompressed(file) as stream:
        head_bytes = stream.read(HEAD_SIZE_BYTES)
    return is_possibly_dicom(head_bytes) or _is_tar(head_bytes) or head_bytes.startswith((*ZIP_MAGIC, *COMPRESSIONS))


@contextmanager
def _open_decompressed(file: InputFile) -> Iterator[Any]:
    format_name, open_stream = next(
        compression for magic, compression in COMPRESSIONS.items() if file.head_bytes.startswith(magic)
    )
    with (
        _translate_archive_errors(f"{format_name} file", file),
        file.open() as compressed,
        open_stream(compressed) as stream,
    ):
        yield stream


@contextmanager
def _translate_archive_errors(format_name: str, file: InputFile) -> Iterator[None]:
    archive_errors = zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError, struct.error
    try:
        yield
    except (*archive_errors, EOFError, RuntimeError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # an I/O error, not an invalid archive
        raise InvalidZipError(
            f"The {format_name} {file.name} is truncated, damaged, encrypted or uses an unsupported method. "
            "Create it again as a zip with Deflate compression.",
        ) from error


def _slice_raw_member(archive: InputFile, member: zipfile.ZipInfo) -> InputFile:
    magic, *lengths = LOCAL_HEADER.unpack(archive.read(member.header_offset, LOCAL_HEADER.size))
    if magic != ZIP_MAGIC[0]:
        raise zipfile.BadZipFile(f"no local file header at offset {member.header_offset}")
    offset = member.header_offset + LOCAL_HEADER.size + sum(lengths)
    return archive.slice_member(member.filename, offset, member.compress_size)


def _verify_crc(member: zipfile.ZipInfo, blocks: Iterable[bytes]) -> None:
    """Raise if the CRC-32 of `blocks` differs from the member's. libdeflate is several times faster than zlib."""
    if reduce(lambda checksum, block: imagecodecs.deflate_crc32(block, checksum), blocks, 0) != member.CRC:
        raise zipfile.BadZipFile("CRC-32 mismatch: a member is damaged or encrypted")


def _read_stored_member(archive: InputFile, member: zipfile.ZipInfo) -> InputFile:
    """Verify an uncompressed member and return it as a byte range of `archive`."""
    file = _slice_raw_member(archive, member)
    if file.size != member.file_size:
        raise zipfile.BadZipFile(f"a stored member has {file.size} bytes, expected {member.file_size}")
    blocks = file.iter_blocks(BLOCK_BYTES)
    if not _is_zip(first_block := next(blocks, b"")):  # the members of a nested zip have their own CRC-32
        _verify_crc(member, chain([first_block], blocks))
    return file


def _inflate_member(archive: InputFile, member: zipfile.ZipInfo, target: Path | None) -> InputFile:
    compressed = _slice_raw_member(archive, member).read(0, member.compress_size)
    content = bytes(imagecodecs.deflate_decode(compressed, raw=True, out=member.file_size)) if member.file_size else b""
    _verify_crc(member, [content])
    return _write_blocks(member.filename, [content], target) if target else InputFile(member.filename, content)


def _inflate_member_in_blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> InputFile:
    with archive.open(member) as stream:
        return _write_blocks(member.filename, iter(partial(stream.read, BLOCK_BYTES), b""), target)


def _write_blocks(name: str, blocks: Iterable[bytes], target: Path) -> InputFile:
    with target.open("wb") as unpacked:
        for block in blocks:
            if shutil.disk_usage(target.parent).free - len(block) < RESERVED_DISK_BYTES:
                raise OSError(errno.ENOSPC, "Not enough free disk space to unpack the study", str(target.parent))
            unpacked.write(block)
    return InputFile(name, target)
