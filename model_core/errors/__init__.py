"""The base class of errors that have a stable code. The submodules group the errors by subject."""

import pkgutil
from importlib import import_module
from typing import Self


class McifError(Exception):
    """An expected failure, caused by the input, the settings or a temporary outage. Exported as `mcif.Error`.

    Each subclass sets `code`. Its docstring is the cause that docs/errors.md lists.
    `detail` is the message for the caller. Never log it: it may contain patient data.
    """

    code: str
    is_transient = False  # whether the same operation may succeed if it is retried later

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"

    @classmethod
    def from_code(cls, code: str, detail: str) -> Self:
        """Reconstruct an error that another process reported.

        If no subclass in this process has `code`, return an instance of `cls` with that code. This is the case for
        the service's HTTP errors in a client, and for the codes of a newer release.
        """
        error = next((error_class for error_class in cls.list_subclasses() if error_class.code == code), cls)(detail)
        error.code = code
        return error

    @classmethod
    def list_subclasses(cls) -> list[type[Self]]:
        """Return the error classes of this package, and those of any other module that has been imported."""
        for module in pkgutil.iter_modules(__path__, f"{__name__}."):
            import_module(module.name)
        return cls.__subclasses__()
