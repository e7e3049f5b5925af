"""Per-process scratch directories. Each is locked while its process lives, and removed by another process later."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "mcif-process-"  # distinguishes these directories from unrelated ones under the same root
LOCK_GRACE_SECONDS = 2  # a directory younger than this may not be locked yet


class ScratchSpace:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self._root = root
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=root))
        fcntl.flock(os.open(self.path / "lock", os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
        self.remove_abandoned()

    @contextmanager
    def create_directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.path) as directory:
            yield Path(directory)

    def remove_abandoned(self) -> None:
        for directory in self._root.glob(f"{PREFIX}*/"):
            with suppress(BlockingIOError, FileNotFoundError):
                if time.time() - directory.stat().st_mtime > LOCK_GRACE_SECONDS:
                    with (directory / "lock").open("w") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(directory, ignore_errors=True)
