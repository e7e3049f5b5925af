"""Structured logging: JSON lines on standard error, without patient data."""

import json
import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path

_logger = logging.getLogger("mcif")


def log_event(event: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    """Log one event. `fields` may contain IDs, error codes and names from the settings, but no study data."""
    _logger.log(level, event, exc_info=error, extra={"fields": fields})


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)
    # These loggers can include uploaded content, and therefore patient data, in their messages.
    for name in ("pydicom", "highdicom", "python_multipart", "py.warnings"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": record.process,
            "event": record.getMessage().strip(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message may contain patient data, so only its type and traceback are logged.
            frames = traceback.extract_tb(error.__traceback__)[-8:]
            locations = [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames]
            line |= {"exception": type(error).__name__, "at": locations}
        return json.dumps(line, default=str)
