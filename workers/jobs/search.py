"""Filtering and searching of the job list."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from workers.jobs import indexes
from workers.jobs.record import ID_PATTERN, Job, Status
from workers.jobs.repository import JobRepository
from workers.jobs.search_text import is_search_match, split_words
from workers.settings import CommaSeparated


class JobFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    status: Annotated[list[Status], CommaSeparated] = Field([], description="Only jobs with one of these statuses.")
    reviewed: bool | None = Field(None, description="Only succeeded jobs whose latest revision is signed, or not.")
    patient_id: str | None = Field(None, max_length=64)
    accession_number: str | None = Field(None, max_length=64)
    study_instance_uid: str | None = Field(None, max_length=64)
    search: str = Field(
        "",
        max_length=200,
        description="Words that must all occur in the job's row of the worklist, or a complete job id or study UID.",
    )
    limit: int = Field(50, ge=1, le=1000)
    cursor: str | None = Field(None, pattern=ID_PATTERN, description="The `next` value of the previous page.")

    def find_jobs(self, jobs: JobRepository, owner: str | None) -> Iterator[Job]:
        """Yield the matching jobs of `owner`, or of all owners if it is None, newest first."""
        index = indexes.get_listing_index(owner, self.status[0] if len(self.status) == 1 else None)
        if self.study_instance_uid:
            index = indexes.get_study_index(self.study_instance_uid)
        # A word with a digit is no fixed label, so the record contains it. Dates are stored without hyphens.
        words = split_words(self.search)
        stored_parts = [part for word in words if re.search(r"\d", word) for part in word.split("-")]
        substring = max(stored_parts, key=len, default="") or self.patient_id or self.accession_number or ""
        return (
            job
            for job in jobs.iter_newest_first(index, self.cursor, substring)
            if owner in (None, job.owner) and self._is_match(job) and is_search_match(job, words)
        )

    def _is_match(self, job: Job) -> bool:
        return (
            (not self.status or job.status in self.status)
            and (self.reviewed is None or (job.status == "succeeded" and job.is_signed == self.reviewed))
            and self.patient_id in (None, job.study and job.study.patient_id)
            and self.accession_number in (None, (job.study and job.study.accession_number) or None)
        )
