"""Search the audit trail by patient, study, job, user and time."""

from collections.abc import Iterator
from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict, Field, field_validator

from workers.audit import AuditEvent, AuditSubject, AuditTrail
from workers.jobs.record import ID_PATTERN


class AuditFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    patient_id: str | None = Field(None, pattern=r"\S", max_length=64, description="Letter case is ignored.")
    study_instance_uid: str | None = Field(None, pattern=r"\S", max_length=64)
    job: str | None = Field(None, pattern=ID_PATTERN)
    user: str | None = Field(None, max_length=300, description="An event's `user`, `name` or `login`, in any case.")
    since: datetime | None = Field(None, description="A date or a time in ISO 8601. The default time zone is UTC.")

    @field_validator("since")
    @classmethod
    def _set_default_time_zone(cls, since: datetime | None) -> datetime | None:
        return since and since.replace(tzinfo=since.tzinfo or UTC)

    def find_events(self, trail: AuditTrail, cursor: str | None = None) -> Iterator[tuple[str, AuditEvent]]:
        """Yield the matching events with their cursors, oldest first. Each keeps only its matching subjects."""
        target = trail.build_subject(self.job, self.patient_id, self.study_instance_uid)
        identifiers = list(target.model_dump(exclude_none=True).values())
        # An upload's patient is unknown until a worker reads it, so its earlier events have only the job ID.
        job_ids = _find_job_ids(trail, target, identifiers) if identifiers else set()
        # The day before `since`, because the files are named by UTC date.
        first_day = datetime.fromordinal(max(self.since.toordinal() - 1, 1)).date().isoformat() if self.since else ""
        for position, event in trail.iter_events(cursor or first_day, [*identifiers, *job_ids]):
            if identifiers:
                event.subjects = [
                    subject for subject in event.subjects if subject.job in job_ids or _is_match(subject, target)
                ]
            if (event.subjects or not identifiers) and self._is_user_and_time_match(event):
                yield position, event

    def _is_user_and_time_match(self, event: AuditEvent) -> bool:
        names = {name.casefold() for name in (event.user, event.name, event.login) if name}
        return (not self.user or self.user.casefold() in names) and (not self.since or event.time >= self.since)


def _find_job_ids(trail: AuditTrail, target: AuditSubject, identifiers: list[str]) -> set[str]:
    subjects = (subject for _, event in trail.iter_events(substrings=identifiers) for subject in event.subjects)
    return {subject.job for subject in subjects if subject.job and _is_match(subject, target)}


def _is_match(subject: AuditSubject, target: AuditSubject) -> bool:
    return all(value in (None, getattr(subject, field)) for field, value in target)
