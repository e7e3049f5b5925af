"""Atomic, durable file writes, and directory locks."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from model_core.errors.files import OutputExistsError

WINDOWS_LOCK_FILE = ".mcif.lock"


def write_atomically(path: Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as temporary_file:
        temporary_file.write(content)
    sync_to_disk(Path(temporary_file.name))
    Path(temporary_file.name).replace(path)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk with fsync."""
    is_windows = sys.platform == "win32"  # Windows cannot open a directory, and flushes only writable files
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Hold an exclusive lock that leaves no file behind. Raise OutputExistsError if it is already held."""
    with ExitStack() as stack:
        try:
            if sys.platform == "win32":
                from filelock import FileLock  # it deletes its lock file only on Windows

                stack.enter_context(FileLock(path / WINDOWS_LOCK_FILE, blocking=False))
            else:
                import fcntl

                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, TimeoutError:
            raise OutputExistsError(f"Another mcif command is writing to {path}. Wait until it has ended.") from None
        yield
