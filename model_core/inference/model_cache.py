"""An LRU cache of loaded models that reloads a bundle when its files change."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from model_core.errors import McifError
from model_core.errors.commands import ModelCorruptError
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY
from model_core.inference.runtime import Model
from model_core.inference.settings import InferenceSettings

MAX_CACHED_MODELS = 2

type BundleSignature = list[tuple[Path, int, int, int]]  # each file's path, size, mtime and ctime


class _CacheEntry(NamedTuple):
    signature: BundleSignature
    model: Model


class ModelCache:
    """Loads models on first use. It is thread-safe.

    Args:
        settings: The default model, the device and the precision.
        find_directory: Maps a model's name to its bundle directory.
        staging_directory: If set, a bundle is loaded from a temporary copy in this directory. ONNX Runtime
            memory-maps the weights, so overwriting the original files would otherwise alter a loaded model.
        on_reload_error: If set, a cached model stays in use when its bundle is missing or partly written, and this is
            called with the model's name and the error. Otherwise the error is raised.
    """

    def __init__(
        self,
        settings: InferenceSettings,
        find_directory: Callable[[str], Path],
        staging_directory: Path | None = None,
        on_reload_error: Callable[[str, Exception], None] | None = None,
    ) -> None:
        self._settings = settings
        self._find_directory = find_directory
        self._staging_directory = staging_directory
        self._on_reload_error = on_reload_error
        self._entries: dict[str, _CacheEntry] = {}  # least recently used first
        self._lock = threading.Lock()

    def get(self, name: str | None) -> Model:
        """Return the model called `name`, or the default model for None."""
        name = name or self._settings.default_model or BUNDLED_MODEL_DIRECTORY.name
        with self._lock:
            entry = self._entries.pop(name, None)
            try:
                entry = self._refresh_entry(name, entry)
            except McifError as error:
                if entry is None or self._on_reload_error is None:
                    raise
                self._on_reload_error(name, error)
            self._entries = dict([*self._entries.items(), (name, entry)][-MAX_CACHED_MODELS:])
            return entry.model

    def _refresh_entry(self, name: str, entry: _CacheEntry | None) -> _CacheEntry:
        """Return `entry` if the bundle's files are unchanged, or else a newly loaded entry."""
        try:
            directory = self._find_directory(name).resolve()
            files = sorted(filter(Path.is_file, directory.iterdir()))
            statuses = {path: path.stat() for path in files}  # on Windows, ctime is the creation time
            signature = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in statuses.items()]
            if entry and entry.signature == signature:
                return entry
            return _CacheEntry(signature, self._load_model(directory, files))
        except OSError as error:
            raise ModelCorruptError(f"The bundle {name} cannot be read. Export or copy it again.") from error

    def _load_model(self, directory: Path, files: list[Path]) -> Model:
        device, precision = self._settings.device, self._settings.precision
        if self._staging_directory is None or directory == BUNDLED_MODEL_DIRECTORY.resolve():
            return Model(directory, device, precision)
        with tempfile.TemporaryDirectory(dir=self._staging_directory) as parent:
            (staged_directory := Path(parent, directory.name)).mkdir()
            for path in files:
                shutil.copyfile(path, staged_directory / path.name)
            return Model(staged_directory, device, precision)
