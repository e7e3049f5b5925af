"""Expand directories into the files below them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from model_core.errors.files import PathNotFoundError


def walk_paths(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise PathNotFoundError(f"{path} does not exist.")
        yield from _list_files(path) if path.is_dir() else [path]


def _list_files(directory: Path) -> list[Path]:
    """List files recursively. Symlinks are followed, and each real directory is visited once."""
    files, seen = [], set()
    for parent, subdirectories, names in directory.walk(on_error=_handle_walk_error, follow_symlinks=True):
        if (real := parent.resolve()) in seen:
            subdirectories.clear()
            continue
        seen.add(real)
        files += [path for name in names if (path := parent / name).is_file()]
    return sorted(files)


def _handle_walk_error(error: OSError) -> None:
    if Path(error.filename).name not in ("lost+found", "System Volume Information"):
        raise error
