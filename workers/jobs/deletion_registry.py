"""The registry, in Redis, of job files that are waiting to be deleted from the store."""

from typing import Any

from workers.jobs.clock import get_utc_now
from workers.jobs.record import Erasure

SCHEDULED_DELETIONS = "mcif:due:stray-files"  # sorted set: ids of files without a job, scored by deletion time
PENDING_DELETIONS = "mcif:erasing"  # hash: id of files to delete now -> Erasure JSON for the audit log
ERASURE_COUNT = "mcif:count:erasures"  # an increase triggers the next AOF rewrite
RETENTION_CHECKED_AT = "mcif:retention-seen-at"

SECOND_DELETION_DELAY_SECONDS = 60  # a second pass deletes files that a worker or receiver wrote after the erasure


class DeletionRegistry:
    """Tracks scheduled and pending deletions. Methods with a `pipeline` parameter join the caller's transaction."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis

    def schedule_deletion(self, job_id: str, delay_seconds: float) -> None:
        """Schedule the files under `job_id` for deletion after `delay_seconds`, unless the job is created first."""
        self._redis.zadd(SCHEDULED_DELETIONS, {job_id: get_utc_now().timestamp() + delay_seconds}, nx=True)

    def is_scheduled(self, job_id: str) -> bool:
        return self._redis.zscore(SCHEDULED_DELETIONS, job_id) is not None

    def list_overdue_ids(self) -> list[str]:
        return [
            job_id.decode()
            for job_id in self._redis.zrangebyscore(SCHEDULED_DELETIONS, "-inf", get_utc_now().timestamp())
        ]

    def cancel_scheduled_deletion(self, job_id: str, pipeline: Any) -> None:
        pipeline.zrem(SCHEDULED_DELETIONS, job_id)

    def mark_for_deletion(self, job_id: str, erasure: Erasure, pipeline: Any) -> None:
        pipeline.hsetnx(PENDING_DELETIONS, job_id, erasure.model_dump_json())

    def record_erasure(self, job_id: str, erasure: Erasure, pipeline: Any) -> None:
        self.mark_for_deletion(job_id, erasure, pipeline)
        pipeline.zadd(SCHEDULED_DELETIONS, {job_id: get_utc_now().timestamp() + SECOND_DELETION_DELAY_SECONDS})
        pipeline.incr(ERASURE_COUNT)

    def list_marked_ids(self) -> list[str]:
        return [job_id.decode() for job_id in self._redis.hkeys(PENDING_DELETIONS)]

    def get_erasure(self, job_id: str) -> Erasure | None:
        stored = self._redis.hget(PENDING_DELETIONS, job_id)
        return Erasure.model_validate_json(stored) if stored else None

    def mark_deleted(self, job_id: str) -> None:
        self._redis.hdel(PENDING_DELETIONS, job_id)

    def get_seconds_since_retention_check(self) -> float:
        return get_utc_now().timestamp() - float(self._redis.get(RETENTION_CHECKED_AT) or 0)

    def record_retention_check(self, timestamp: float) -> None:
        self._redis.set(RETENTION_CHECKED_AT, timestamp)
