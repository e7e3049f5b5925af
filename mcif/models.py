"""Find and load a model by its name in the catalog or by its bundle's path."""

from functools import lru_cache
from pathlib import Path

from model_core.inference.bundle import MANIFEST_FILE, Bundle, Manifest
from model_core.inference.model_cache import ModelCache
from model_core.inference.runtime import Model
from model_core.inference.settings import InferenceSettings
from model_core.system.cores import limit_cores


def find_bundle(name_or_path: str | None) -> Path:
    """Return the bundle's directory. None selects the default model."""
    if name_or_path and (len(Path(name_or_path).parts) > 1 or (Path(name_or_path) / MANIFEST_FILE).exists()):
        return Path(name_or_path)
    return InferenceSettings.from_environment().catalog.find_directory(name_or_path)


def read_manifest(name_or_path: str | None) -> Manifest:
    """Return the bundle's manifest after verifying its checksums, without loading the model."""
    return Bundle.open(find_bundle(name_or_path).resolve()).manifest


def load_model(name_or_path: str | None) -> Model:
    """Return the model from this process's cache, and apply MCIF_THREADS."""
    settings = InferenceSettings.from_environment()
    limit_cores(settings.threads)
    return _get_model_cache(settings).get(str(find_bundle(name_or_path)))


@lru_cache(1)
def _get_model_cache(settings: InferenceSettings) -> ModelCache:
    """Return a cache keyed by bundle path. It is replaced when the settings change."""
    return ModelCache(settings, find_directory=Path)
