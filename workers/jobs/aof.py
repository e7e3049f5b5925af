"""Rewrite Redis's append-only file (AOF), which otherwise keeps the patient data of erased jobs on disk."""

import time
from typing import Any

from workers.jobs.deletion_registry import ERASURE_COUNT

ERASURE_COUNT_AT_REWRITE = "mcif:count:erasures-at-rewrite"
POLL_SECONDS = 0.1


def rewrite_after_erasure(redis: Any) -> None:
    """Rewrite the AOF if a job was erased since the last rewrite. Block until the rewrite finishes."""
    erasure_count, count_at_rewrite = redis.mget(ERASURE_COUNT, ERASURE_COUNT_AT_REWRITE)
    if (erasure_count or b"0") == count_at_rewrite or not _wait_for_rewrite(redis)["aof_enabled"]:
        return
    redis.bgrewriteaof()
    if _wait_for_rewrite(redis)["aof_last_bgrewrite_status"] != "ok":
        raise OSError("Redis could not rewrite its append-only file.")
    redis.set(ERASURE_COUNT_AT_REWRITE, erasure_count or 0)


def _wait_for_rewrite(redis: Any) -> dict[str, Any]:
    """Block until no rewrite is running or scheduled, and return the output of INFO persistence."""
    while True:
        persistence = redis.info("persistence")
        if not (persistence["aof_rewrite_in_progress"] or persistence.get("aof_rewrite_scheduled")):
            return dict(persistence)
        time.sleep(POLL_SECONDS)
