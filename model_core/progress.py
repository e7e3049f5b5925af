"""Progress callbacks for long-running operations."""

from collections.abc import Callable

# Called with the stage name and the completed fraction of the whole operation, from 0 to 1.
ProgressCallback = Callable[[str, float], None]


def ignore_progress(stage: str, completed_fraction: float) -> None:
    """Do nothing. This is the default `ProgressCallback`."""
