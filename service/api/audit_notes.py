"""Collect the content of the current request's audit event, which `AuditMiddleware` writes."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from service.roles import Caller
from workers.audit import AuditDetail, AuditSubject, AuditTrail
from workers.jobs.record import Job


@dataclass
class AuditNotes:
    trail: AuditTrail
    user_fields: dict[str, str | None] = field(default_factory=dict)  # of the AuditEvent
    subjects: dict[str, AuditSubject] = field(default_factory=dict)  # by job ID
    details: dict[str, AuditDetail] = field(default_factory=dict)
    error_code: str | None = None


current_notes: ContextVar[AuditNotes] = ContextVar("current_notes")


def note_user(user: str, name: str, login: str | None, role: str | None = None) -> None:
    current_notes.get().user_fields = {"user": user, "name": name, "login": login, "role": role}


def note_caller(caller: Caller) -> None:
    note_user(caller.name, caller.display_name, caller.login, caller.role)


def note_jobs(*jobs: Job) -> None:
    """Add the jobs that the request reveals or changes."""
    notes = current_notes.get()
    notes.subjects |= {job.id: notes.trail.build_job_subject(job) for job in jobs}


def note_details(**details: AuditDetail | None) -> None:
    """Add numbers and validated names, but never a caller's text or study data. Empty values are omitted."""
    current_notes.get().details |= {name: value for name, value in details.items() if value}


def note_error_code(code: str) -> None:
    if notes := current_notes.get(None):  # an unhandled exception is converted outside of the middleware
        notes.error_code = code
