"""Replace several files of a directory all or nothing, even if the process is killed."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from model_core.errors.files import OutputExistsError
from model_core.outputs.artifact_names import RESULT
from model_core.system.files import lock_directory, sync_to_disk, write_atomically

STAGING_DIRECTORY = ".mcif-staging"
JOURNAL_FILE = ".journal.json"  # in the staging directory; once it exists, the transaction is committed

# A file's SHA-256 digest. Release 0.2.0 recorded its size and modification time in ns, or a word such as "unknown".
type FileSignature = str | tuple[int, int]
type FileName = Annotated[str, Field(pattern=r"^\.?[^./\\:][^/\\:]*$")]


class Journal(BaseModel):
    staged_names: list[FileName]
    outgoing_files: dict[FileName, FileSignature | None]
    backup_name: FileName


class Transaction:
    """Write the new files to `staging_path`, then call `commit`. Until then, `path` keeps its previous files."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self.path, self.staging_path, self._notify = path, path / STAGING_DIRECTORY, notify

    def commit(self, outgoing_files: Mapping[str, FileSignature | None]) -> None:
        """Remove `outgoing_files` from the directory, and move the staged files into it.

        An outgoing file is deleted if it has the given signature. Otherwise it moves to `<path>.earlier`.
        """
        journal = Journal(
            staged_names=[file.name for file in self.staging_path.iterdir()],
            outgoing_files=dict(outgoing_files),
            backup_name=f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}",
        )
        for name in journal.staged_names:
            sync_to_disk(self.staging_path / name)
        if any(self._needs_backup(name, signature) for name, signature in outgoing_files.items()):
            self._create_backup_directory(journal)  # if this fails, nothing has changed yet
        write_atomically(self.staging_path / JOURNAL_FILE, journal.model_dump_json().encode())
        self._apply_journal(journal)

    def recover(self) -> None:
        """Complete the previous transaction if it was committed, and otherwise discard its staged files."""
        if (self.staging_path / JOURNAL_FILE).exists():
            self._apply_journal(Journal.model_validate_json((self.staging_path / JOURNAL_FILE).read_bytes()))
        with suppress(FileNotFoundError):
            shutil.rmtree(self.staging_path)

    def _apply_journal(self, journal: Journal) -> None:
        """Idempotent. result.json is removed first and added last, so it is never beside another run's files."""
        moved_names = {name for name in journal.staged_names if not (self.staging_path / name).exists()}
        backup_directory = None
        for name in sorted(journal.outgoing_files.keys() - moved_names, key=lambda name: name != RESULT):
            if self._needs_backup(name, journal.outgoing_files[name]):
                backup_directory = self._create_backup_directory(journal)
                shutil.move(self.path / name, backup_directory / name)
            else:
                (self.path / name).unlink(missing_ok=True)
        for name in sorted(set(journal.staged_names) - moved_names, key=lambda name: name == RESULT):
            (self.staging_path / name).replace(self.path / name)
        sync_to_disk(self.path)
        (self.staging_path / JOURNAL_FILE).unlink()
        if backup_directory:
            self._notify(f"The earlier files of {self.path} are now in {backup_directory}.")

    def _needs_backup(self, name: str, signature: FileSignature | None) -> bool:
        file = self.path / name
        if file.is_symlink() or not file.is_file():
            return file.exists(follow_symlinks=False)
        status = file.stat()
        return signature not in ((status.st_size, status.st_mtime_ns), compute_digest(file))

    def _create_backup_directory(self, journal: Journal) -> Path:
        directory = self.path.resolve()
        # The parent of a container's volume is read-only or not persistent, so back up inside the directory then.
        can_use_parent = os.access(directory.parent, os.W_OK) and not directory.is_mount()
        backup_root = (directory.parent if can_use_parent else directory) / f"{directory.name}.earlier"
        (backup_root / journal.backup_name).mkdir(mode=0o700, parents=True, exist_ok=True)
        return backup_root / journal.backup_name


@contextmanager
def open_transaction(path: Path, notify: Callable[[str], None]) -> Iterator[Transaction]:
    """Create and lock the directory `path`. If the block does not commit, the directory is left as it was."""
    created_directories = list(takewhile(lambda directory: not directory.exists(), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    with lock_directory(path), ExitStack() as cleanup:
        cleanup.callback(_remove_empty_directories, created_directories)
        transaction = Transaction(path, notify)
        transaction.recover()
        transaction.staging_path.mkdir()
        cleanup.callback(transaction.recover)
        yield transaction


def recover_directory(path: Path, notify: Callable[[str], None]) -> None:
    """Complete or discard what a killed command was writing to `path`. A running command is left alone."""
    if (path / STAGING_DIRECTORY).exists():
        with suppress(OutputExistsError), lock_directory(path):
            Transaction(path, notify).recover()


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove_empty_directories(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
