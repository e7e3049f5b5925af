"""Convert pydantic validation errors to a single-line `InvalidOptionError`."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from model_core.errors.commands import InvalidOptionError


def validate_model[ModelType: BaseModel](model_class: type[ModelType], **values: object) -> ModelType:
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        raise InvalidOptionError(format_validation_errors(error.errors())) from error


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format each error as "field: message". The input value is omitted, because it may be a secret."""
    return " ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}.".lstrip(": ") for error in errors)
