"""The MCIF_* environment variables that select a model and control how it runs."""

import difflib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from model_core.errors.commands import InvalidSettingsError
from model_core.errors.validation import format_validation_errors
from model_core.system.cores import Device, Precision

if TYPE_CHECKING:
    from model_core.inference.bundle import ModelCatalog

ENV_PREFIX = "MCIF_"


class InferenceSettings(BaseSettings):
    """The settings of a local analysis. The service's settings extend them."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    data_dir: Path = Field(default_factory=lambda: Path.home() / ".local" / "share" / "mcif")
    models_dir: Path | None = None
    default_model: str | None = None
    device: Device = "auto"
    precision: Precision = "auto"
    threads: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _strip_whitespace(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Strip the whitespace that an env file leaves around a value. It may be part of a directory's name."""
        stripped = {
            name: value.strip() if isinstance(value, str) and not name.endswith("_dir") else value
            for name, value in values.items()
        }
        return {name: value for name, value in stripped.items() if value != "" or values[name] == ""}

    @classmethod
    def from_environment(cls) -> Self:
        """Read this class's variables. Raise InvalidSettingsError if one is invalid or misspelled."""
        cls._reject_misspelled_variables()
        try:
            return cls()
        except ValidationError as error:
            field_errors = [entry | {"loc": _to_variable_location(entry["loc"])} for entry in error.errors()]
            raise InvalidSettingsError(format_validation_errors(field_errors)) from None
        except SettingsError as error:
            raise InvalidSettingsError(f"{error}: it must be JSON.") from None

    @property
    def catalog(self) -> ModelCatalog:
        from model_core.inference.bundle import ModelCatalog  # imports NumPy, which `mcif keys` does not need

        return ModelCatalog(self.models_dir or self.data_dir / "models", self.default_model)

    @classmethod
    def _reject_misspelled_variables(cls) -> None:
        """Reject a variable whose name is close to a setting's, because that setting would silently use its default."""
        for variable in os.environ:
            name = variable.removeprefix(ENV_PREFIX).lower()
            if variable.startswith(ENV_PREFIX) and name not in cls.model_fields:
                for match in difflib.get_close_matches(name, cls.model_fields, 1, cutoff=0.85):
                    suggestion = ENV_PREFIX + match.upper()
                    raise InvalidSettingsError(f"{variable} is not a setting. Did you mean {suggestion}?")


def _to_variable_location(location: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Replace the field name in a pydantic error location with the name of its environment variable."""
    return (ENV_PREFIX + str(location[0]).upper(), *location[1:]) if location else location
