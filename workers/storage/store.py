"""The Store interface and its filesystem implementation. Keys consist of ids and fixed names, never user input."""

import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from model_core.system.files import sync_to_disk

MAX_ERASE_ATTEMPTS = 100
PARALLEL_REQUESTS = 8


class StoreOutageError(OSError):
    """The store is full or unavailable."""


class Store(ABC):
    """A key-value store of files. A missing key raises FileNotFoundError, and an outage raises another OSError."""

    @abstractmethod
    def put_copies(self, files: Mapping[str, Path]) -> None:
        """Store `files`, a mapping from key to scratch file. Each write is atomic, and all are durable on return."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO: ...

    @abstractmethod
    def list_files(self, prefix: str) -> list[str]:
        """Return the names of the files directly under `prefix`, which ends in a slash."""

    @abstractmethod
    def fetch(self, prefix: str, scratch_directory: Path) -> list[Path]:
        """Return local paths of the files under `prefix`, downloading them to `scratch_directory` if necessary."""

    @abstractmethod
    def copy(self, names: list[str], source: str, target: str) -> None:
        """Copy the files `names` from the prefix `source` to the prefix `target`."""

    @abstractmethod
    def list_directories(self, prefix: str) -> list[str]:
        """Return the names of the prefixes directly under `prefix`, without the trailing slash."""

    @abstractmethod
    def remove(self, keys: list[str]) -> None:
        """Delete `keys`, ignoring those that do not exist."""

    @abstractmethod
    def erase(self, prefix: str) -> bool:
        """Delete everything under `prefix`, including incomplete uploads. Return whether anything existed."""

    @abstractmethod
    def check_health(self) -> None:
        """Raise OSError if the store is unavailable."""

    def put(self, key: str, path: Path) -> None:
        """Store the scratch file `path` under `key`, then delete `path`."""
        self.put_copies({key: path})
        path.unlink()

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def copy_missing(self, source: str, target: str) -> None:
        self.copy(sorted(set(self.list_files(source)) - set(self.list_files(target))), source, target)


def run_concurrently[Item](request: Callable[[Item], object], items: Collection[Item]) -> None:
    """Call `request` for each item in a thread pool, to overlap fsync calls or S3 round trips."""
    if len(items) == 1:  # avoid the cost of starting a thread
        request(*items)
        return
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(request, items))


class FilesystemStore(Store):
    def __init__(self, root: Path) -> None:
        self._root = root

    def put_copies(self, files: Mapping[str, Path]) -> None:
        targets = {self._root / key: path for key, path in files.items()}
        run_concurrently(sync_to_disk, targets.values())
        for directory in (directories := {target.parent for target in targets}):
            self._make_directory(directory)
        for target, path in targets.items():
            _link_atomically(target, path)
        run_concurrently(sync_to_disk, directories)

    def open(self, key: str) -> BinaryIO:
        return (self._root / key).open("rb")

    def list_files(self, prefix: str) -> list[str]:
        # Unlike glob, iterdir raises on I/O errors, so an outage is not mistaken for an empty directory.
        try:
            return sorted(path.name for path in (self._root / prefix).iterdir())
        except FileNotFoundError:
            return []

    def fetch(self, prefix: str, scratch_directory: Path) -> list[Path]:
        return [self._root / prefix / name for name in self.list_files(prefix)]

    def copy(self, names: list[str], source: str, target: str) -> None:
        self._make_directory(self._root / target)
        for name in names:
            with suppress(FileExistsError):
                (self._root / target / name).hardlink_to(self._root / source / name)
        sync_to_disk(self._root / target)

    def list_directories(self, prefix: str) -> list[str]:
        return self.list_files(prefix)

    def remove(self, keys: list[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)

    def erase(self, prefix: str) -> bool:
        directory = self._root / prefix
        if _is_absent(directory):
            return False
        for _ in range(MAX_ERASE_ATTEMPTS):  # another process may be adding or deleting files concurrently
            try:
                shutil.rmtree(directory)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise
            if _is_absent(directory):
                sync_to_disk(directory.parent)
                return True
        raise StoreOutageError(f"The directory {prefix} is not empty after {MAX_ERASE_ATTEMPTS} attempts to delete it.")

    def check_health(self) -> None:
        if not os.access(self._root, os.W_OK):
            raise PermissionError("The data directory is not writable.")

    def _make_directory(self, directory: Path) -> None:
        if not directory.is_dir():
            self._make_directory(directory.parent)
            directory.mkdir(mode=0o700, exist_ok=True)
            sync_to_disk(directory.parent)


def _link_atomically(target: Path, path: Path) -> None:
    """Hard-link `path` as `target`, atomically replacing an existing file."""
    try:
        target.hardlink_to(path)
    except FileExistsError:
        (temporary_link := path.with_name(f"{path.name}.stored")).hardlink_to(path)
        try:
            temporary_link.replace(target)
        finally:
            temporary_link.unlink(missing_ok=True)


def _is_absent(path: Path) -> bool:
    """Return whether `path` does not exist. Unlike Path.exists, raise on I/O errors."""
    try:
        path.stat()
    except FileNotFoundError:
        return True
    return False
