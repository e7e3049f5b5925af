"""The audit trail: append-only JSON lines, one file per UTC day, in a directory that all processes share.

Patient IDs and study UIDs are stored only as keyed hashes (pseudonyms). The trail is not in Redis, because it grows for
years, and because `mcif keys` and `mcif audit` must work while the service is stopped.
"""

import fcntl
import hmac
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, Field, ValidationError

from model_core.errors.commands import InvalidSettingsError
from model_core.system.files import sync_to_disk, write_atomically
from workers.jobs.clock import get_utc_now
from workers.jobs.record import Job
from workers.logs import log_event
from workers.settings import Settings

SERVICE_USER = "service:mcif"  # the user of the events that workers cause
SECRET_FILE_NAME = "pseudonym.key"
DAY_FILE_PATTERN = "????-??-??.jsonl"
REPEAT_WINDOW_SECONDS = 300
MAX_REPEATED_REJECTIONS = 100  # per window, so that a client that retries in a loop cannot fill the disk

type AuditDetail = str | int | list[str]


class AuditSubject(BaseModel):
    """A study that an event concerns."""

    job: str | None = None
    patient: str | None = Field(None, description="A keyed hash of the patient ID.")
    study: str | None = Field(None, description="A keyed hash of the Study Instance UID.")


class AuditEvent(BaseModel):
    time: datetime = Field(default_factory=get_utc_now)
    event: str = Field(examples=["file_read"])
    user: str | None = Field(
        None, description="An API key's name, oidc:SUBJECT, dicom:AE_TITLE, os:USER or service:mcif. Null if unknown."
    )
    name: str | None = Field(None, description="The person's name, the key's name, the AE title or the OS user.")
    login: str | None = Field(None, description="The user name at the OpenID Connect provider.")
    role: str | None = None
    address: str | None = Field(None, description="The caller's IP address.")
    details: dict[str, AuditDetail] = {}
    subjects: list[AuditSubject] = []

    def format_line(self) -> str:
        return self.model_dump_json(exclude_none=True)


class AuditTrail:
    def __init__(self, settings: Settings) -> None:
        self._directory, self._retention_days = settings.audit_path, settings.audit_retention_days
        self._repeat_counts: Counter[int] = Counter()  # by event hash, within the current window
        self._window_started_at = time.monotonic()

    def build_subject(self, job_id: str | None, patient_id: str | None, study_uid: str | None) -> AuditSubject:
        return AuditSubject(job=job_id, patient=self._pseudonymize(patient_id), study=self._pseudonymize(study_uid))

    def build_job_subject(self, job: Job) -> AuditSubject:
        return self.build_subject(job.id, job.study.patient_id if job.study else None, job.study_instance_uid)

    def record(self, event: AuditEvent) -> None:
        """Append `event` durably. On an OSError, write it to the log instead, and re-raise."""
        try:
            self._append_line(f"{event.time.astimezone(UTC):%Y-%m-%d}.jsonl", event.format_line().encode())
        except OSError as error:
            log_event("audit_write_failed", logging.ERROR, error, audit_event=event.model_dump(exclude_none=True))
            raise

    def record_repeated(self, event: AuditEvent, max_count: int) -> None:
        """Record `event`, unless this process has recorded `max_count` identical ones in the current window."""
        if time.monotonic() - self._window_started_at > REPEAT_WINDOW_SECONDS:
            self._repeat_counts, self._window_started_at = Counter(), time.monotonic()
        event_hash = hash(event.model_dump_json(exclude={"time"}))
        if self._repeat_counts[event_hash] < max_count:
            self.record(event)
            self._repeat_counts[event_hash] += 1

    def record_worker_event(self, event: str, subject: AuditSubject, **details: AuditDetail) -> None:
        """Record what a worker has already done. A write failure is only logged, since it cannot undo the action."""
        with suppress(OSError):
            self.record(AuditEvent(event=event, user=SERVICE_USER, details=details, subjects=[subject]))

    def require_writable(self) -> None:
        """Create the directory and the pseudonym secret. Raise `InvalidSettingsError` if that is impossible."""
        try:
            self._create_secret()
        except OSError as error:
            raise InvalidSettingsError(
                f"The audit trail cannot be written to {self._directory}: {error.strerror}. Set MCIF_AUDIT_DIR."
            ) from error

    def iter_events(self, start: str = "", substrings: list[str] | None = None) -> Iterator[tuple[str, AuditEvent]]:
        """Yield each event from the position `start` on, oldest first, with its position (DATE or DATE:OFFSET).

        If `substrings` is set, lines that contain none of them are skipped unparsed.
        """
        start_day, _, start_offset = start.partition(":")
        needles = [substring.encode() for substring in substrings or [""]]
        for path in (path for path in self._list_files() if path.stem >= start_day):
            with suppress(FileNotFoundError), path.open("rb") as file:  # it may expire concurrently
                next_offset = file.seek(int(start_offset or 0) if path.stem == start_day else 0)
                for line in file:
                    offset, next_offset = next_offset, next_offset + len(line)
                    if any(needle in line for needle in needles):
                        with suppress(ValidationError):  # a write that a power failure or a full disk interrupted
                            yield f"{path.stem}:{offset}", AuditEvent.model_validate_json(line)

    def delete_expired_files(self) -> None:
        """Delete the days that ended more than MCIF_AUDIT_RETENTION_DAYS ago."""
        oldest_day = f"{get_utc_now() - timedelta(days=self._retention_days):%Y-%m-%d}"
        for path in self._list_files():
            if path.stem < oldest_day:
                path.unlink(missing_ok=True)
                self.record(AuditEvent(event="audit_expired", user=SERVICE_USER, details={"day": path.stem}))

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob(DAY_FILE_PATTERN))

    def _pseudonymize(self, identifier: str | None) -> str | None:
        if not identifier or not identifier.strip():
            return None
        message = identifier.strip().casefold().encode(errors="replace")
        return hmac.new(self._secret, message, "sha256").hexdigest()[:32]

    @cached_property
    def _secret(self) -> bytes:
        if not (path := self._directory / SECRET_FILE_NAME).exists():
            self._create_secret()
        return path.read_bytes()

    def _create_secret(self) -> None:
        with self._open_locked("pseudonym.lock"):
            if not (path := self._directory / SECRET_FILE_NAME).exists():
                write_atomically(path, secrets.token_hex(32).encode())

    def _append_line(self, file_name: str, line: bytes) -> None:
        with self._open_locked(file_name) as file:
            size = file.seek(0, os.SEEK_END)
            is_interrupted = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * is_interrupted + line + b"\n")
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # lets concurrent writers share one disk flush
            os.fsync(file.fileno())
        if not size:
            sync_to_disk(self._directory)

    @contextmanager
    def _open_locked(self, file_name: str) -> Iterator[BinaryIO]:
        """Open a private file for appending, with an exclusive lock: O_APPEND alone is not atomic on NFS."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._directory / file_name, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
