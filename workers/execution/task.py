"""The request that a worker sends to its inference subprocess."""

from dataclasses import dataclass

from workers.jobs.record import Job


@dataclass(frozen=True)
class Task:
    job: Job
    lease: str  # the lease token, which every event of this attempt carries
    content_hashes: dict[str, str]  # one per instance of a pushed study; otherwise empty
