"""Metric counters and worker heartbeats, stored in Redis so that any API process can report them."""

from typing import Any

from workers.jobs.record import Job

ENDED, STAGE_SECONDS, STAGE_BUCKETS = ("mcif:count:ended", "mcif:count:stage-seconds", "mcif:count:stage-buckets")
WORKERS = "mcif:workers"
CUDA_FALLBACK_WORKERS = "mcif:workers:cuda-fallback"  # the subset of WORKERS that found a GPU and cannot use it
BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, float("inf"))
HEARTBEAT_SECONDS = 1.0
HEARTBEAT_TTL_SECONDS = 6.0


def record_ended_job(redis: Any, job: Job) -> None:
    redis.hincrby(ENDED, f"{job.status} {job.error.code if job.error else ''}")
    for stage, milliseconds in job.timings_ms.items():
        seconds = milliseconds / 1000
        redis.hincrbyfloat(STAGE_SECONDS, stage, seconds)
        bucket = next(upper_bound for upper_bound in BUCKETS_SECONDS if seconds <= upper_bound)
        redis.hincrby(STAGE_BUCKETS, f"{stage} {bucket}")


def read_counters(redis: Any, key: str) -> dict[tuple[str, ...], float]:
    return {tuple(field.decode().split(" ")): float(value) for field, value in redis.hgetall(key).items()}


def record_heartbeat(redis: Any, worker: str, provider: str, is_cuda_fallback: bool) -> None:
    now = _get_redis_time(redis)
    with redis.pipeline() as pipeline:
        for key in (WORKERS, CUDA_FALLBACK_WORKERS) if is_cuda_fallback else (WORKERS,):
            pipeline.zremrangebyscore(key, "-inf", now)
            # Entries this far in the future were written before the clock stepped back.
            pipeline.zremrangebyscore(key, now + 2 * HEARTBEAT_TTL_SECONDS, "+inf")
            pipeline.zadd(key, {f"{provider} {worker}": now + HEARTBEAT_TTL_SECONDS})
        pipeline.execute()


def remove_worker(redis: Any, worker: str) -> None:
    if provider := get_live_workers(redis).get(worker):
        for key in (WORKERS, CUDA_FALLBACK_WORKERS):
            redis.zrem(key, f"{provider} {worker}")


def get_live_workers(redis: Any, key: str = WORKERS) -> dict[str, str]:
    """Return worker name -> execution provider for the workers with a current heartbeat in the sorted set `key`."""
    now = _get_redis_time(redis)
    entries = (entry.decode().split(" ", 1) for entry in redis.zrangebyscore(key, now, now + 2 * HEARTBEAT_TTL_SECONDS))
    return {worker: provider for provider, worker in entries}


def _get_redis_time(redis: Any) -> float:
    """Return the Redis server's Unix time, so that the workers' clocks need not be synchronized."""
    seconds, microseconds = redis.time()
    return float(seconds + microseconds / 1e6)
