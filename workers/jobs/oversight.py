"""Cumulative counts, by model version, of findings, warnings and readers' decisions. They outlive the jobs."""

import json
from collections import Counter, defaultdict
from typing import Any

from workers.jobs.record import Job

OVERSIGHT = "mcif:count:oversight"  # hash: JSON [model name, model version, count name] -> count
DECISIONS = ("accepted", "edited", "rejected", "added")
WARNING_PREFIX = "warning_"

type ModelKey = tuple[str, str]  # name, version


def record_changes(pipeline: Any, previous: Job | None, job: Job) -> None:
    """Add the difference between two states of a job, so that a later signature replaces the earlier one's counts."""
    if job.model is None or job.options.score_threshold is not None:
        return
    differences = _count_job(job)
    differences.subtract(_count_job(previous) if previous else {})
    for name, difference in differences.items():
        if difference:
            pipeline.hincrby(OVERSIGHT, json.dumps([job.model.name, job.model.version, name]), difference)


def read_counts(redis: Any) -> dict[ModelKey, Counter[str]]:
    counts: dict[ModelKey, Counter[str]] = defaultdict(Counter)
    for field, count in sorted(redis.hgetall(OVERSIGHT).items()):
        model_name, version, name = json.loads(field)
        counts[model_name, version][name] = int(count)
    return counts


def _count_job(job: Job) -> Counter[str]:
    if not job.revisions:
        return Counter()
    finding_count = job.revisions[0].lesion_count
    counts = Counter(studies=1, findings=finding_count, studies_with_warnings=int(bool(job.warnings)))
    counts.update({WARNING_PREFIX + code for code in job.warnings})
    if signed := next((revision for revision in reversed(job.revisions) if revision.is_signed), None):
        edited, rejected = len(signed.edited), len(signed.rejected)
        accepted = finding_count - edited - rejected
        counts.update(signed_studies=1, accepted=accepted, edited=edited, rejected=rejected, added=len(signed.added))
    return counts
