"""Reading and validation of user-supplied JSON files."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from model_core.errors.training import InvalidDatasetError
from model_core.errors.validation import format_validation_errors


def find_json_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, matched case-insensitively, or None."""
    return max(directory.glob(name, case_sensitive=False), default=None)


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_build_unique_key_dict)
    except (ValueError, RecursionError) as error:
        raise InvalidDatasetError(f"{path.name} is not valid JSON in UTF-8: {error}") from error


def _build_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise ValueError on a duplicate key with different values. By default, `json` silently keeps the last."""
    content = dict(pairs)
    if conflicting_keys := [key for key, value in pairs if content[key] is not value and content[key] != value]:
        raise ValueError(f"the key {conflicting_keys[0]} has two values")
    return content


def read_json[ModelT: BaseModel](path: Path, model_class: type[ModelT]) -> ModelT:
    try:
        return model_class.model_validate(load_json(path))
    except ValidationError as error:
        raise InvalidDatasetError(f"{path.name}: {format_validation_errors(error.errors()[:3])}") from error
