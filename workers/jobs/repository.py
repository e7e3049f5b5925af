"""Job storage in Redis. A record, its index entries and its queue message are updated in one transaction."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from redis import Redis

from model_core.errors.jobs import QueueFullError, StoreUnavailableError
from workers.jobs import counters, indexes, oversight
from workers.jobs.deletion_registry import DeletionRegistry
from workers.jobs.job_queue import JobQueue
from workers.jobs.record import Erasure, Job, generate_job_id
from workers.jobs.states.event import JobEvent
from workers.settings import Settings

JOB_UPDATES_CHANNEL = "mcif:changes"  # pub/sub channel: each message is the id of an updated job
PAGE_SIZE = 200


class JobRepository:
    def __init__(self, redis: Redis, settings: Settings | None = None) -> None:
        self.redis: Any = redis  # redis-py types each reply as a possible awaitable
        self.queue, self.deletions = JobQueue(redis), DeletionRegistry(redis)
        self._settings = settings or Settings()

    def get(self, job_id: str) -> Job | None:
        return _parse_record(self.redis.get(_get_record_key(job_id)))

    def get_latest(self, index: str) -> Job | None:
        return next(self._load_jobs(self.redis.zrange(index, -1, -1)), None)

    def list_by_score(self, index: str, min_score: float | str = "-inf", max_score: float | str = "+inf") -> list[Job]:
        """Return the jobs in `index` with `min_score` <= score <= `max_score`."""
        return list(self._load_jobs(self.redis.zrangebyscore(index, min_score, max_score)))

    def get_ids(self, index: str) -> set[str]:
        return {job_id.decode() for job_id in self.redis.zrange(index, 0, -1)}

    def iter_newest_first(self, index: str, before_id: str | None = None, substring: str = "") -> Iterator[Job]:
        """Yield the jobs in `index` that are older than `before_id`.

        `substring` is only an optimization: records whose JSON lacks it, ignoring case, may be skipped unparsed.
        """
        prefilter = substring.lower().encode() if substring.isascii() and not {'"', "\\"} & set(substring) else b""
        while job_ids := self.redis.zrevrangebylex(index, f"({before_id}" if before_id else "+", "-", 0, PAGE_SIZE):
            yield from self._load_jobs(job_ids, prefilter)
            before_id = job_ids[-1].decode()

    def count(self, index: str) -> int:
        return int(self.redis.zcard(index))

    def get_min_score(self, index: str) -> float | None:
        return next((score for _, score in self.redis.zrange(index, 0, 0, withscores=True)), None)

    def get_content_hashes(self, job_id: str) -> dict[str, str]:
        """Return a mapping from file name to SHA-256 for the instances pushed to the job."""
        return {name.decode(): value.decode() for name, value in self.redis.hgetall(_get_hashes_key(job_id)).items()}

    def has_received(self, job_id: str, name: str, content_hash: str) -> bool:
        return bool(self.redis.hget(_get_hashes_key(job_id), name) == content_hash.encode())

    def count_received(self, job_id: str) -> int:
        return int(self.redis.hlen(_get_hashes_key(job_id)))

    def subscribe_to_updates(self, timeout_seconds: float = 1.0) -> Generator[str | None]:
        """Yield "" once subscribed, then the id of each updated job, or None after `timeout_seconds` without one."""
        with self.redis.pubsub() as subscription:
            subscription.subscribe(JOB_UPDATES_CHANNEL)
            while True:
                message = subscription.get_message(timeout=timeout_seconds)
                yield message and (message["data"].decode() if message["type"] == "message" else "")

    def generate_id(self) -> str:
        return generate_job_id(
            *(job_id.decode() for job_id in self.redis.zrange(indexes.get_listing_index(None, None), -1, -1))
        )

    def check_queue_capacity(self, pending_count: int = 0) -> None:
        if self.count(_QUEUED_INDEX) + pending_count >= self._settings.max_queued_jobs:
            raise QueueFullError(
                f"The queue is full (MCIF_MAX_QUEUED_JOBS is {self._settings.max_queued_jobs}). Try again later."
            )

    def create(self, job: Job, has_files: bool = False) -> Job | None:
        """Store `job` and return it, or return the existing job that has the same idempotency key.

        For a pushed study, return None if `job.earlier_job` is no longer the study's latest job.
        With `has_files`, raise StoreUnavailableError if the job's files were garbage-collected in the meantime.
        """
        conflict_index = indexes.get_idempotency_index(job.id)  # an empty index
        if job.idempotency_key:
            conflict_index = indexes.get_idempotency_index(job.idempotency_key)
        elif job.push:
            conflict_index = indexes.get_push_index(job.owner, str(job.study_instance_uid))

        def write(pipeline: Any) -> Job | None:
            if stored := self.get(job.id):  # a retry after a lost Redis reply
                return stored
            conflicting_job = self.get_latest(conflict_index)
            if job.idempotency_key and conflicting_job:
                return conflicting_job
            if job.push and job.earlier_job != (conflicting_job.id if conflicting_job else None):
                return None
            if has_files and not self.deletions.is_scheduled(job.id):
                raise StoreUnavailableError("Storing the study timed out. Send it again.")
            self.check_queue_capacity()
            self._write_job(pipeline, None, job)
            return job

        return self.redis.transaction(
            write, _get_record_key(job.id), conflict_index, _QUEUED_INDEX, value_from_callable=True
        )

    def apply(self, job_id: str, event: JobEvent, content_hashes: Mapping[str, str] | None = None) -> Job | None:
        """Apply `event` atomically. Return the updated job, or None if it does not exist or the event deleted it.

        `content_hashes` of pushed instances are stored in the same transaction, if the event changes the record.
        """

        def write(pipeline: Any) -> Job | None:
            record = pipeline.get(_get_record_key(job_id))
            if (job := _parse_record(record)) is None:
                return None
            event.apply(job, self._settings)
            if job != (previous := _parse_record(record)):
                self._write_job(pipeline, previous, job, event.requeues_at_front)
                if content_hashes:
                    pipeline.hset(_get_hashes_key(job_id), mapping=content_hashes)
            return None if job.is_deleted else job

        return self.redis.transaction(write, _get_record_key(job_id), value_from_callable=True)

    def schedule_expiry(self, job_id: str) -> None:
        """Add the job to the expiry index if it belongs there. The first release omitted jobs with a held delivery."""

        def write(pipeline: Any) -> None:
            score = indexes.compute_scores(_parse_record(pipeline.get(_get_record_key(job_id)))).get(indexes.EXPIRY)
            pipeline.multi()
            if score is not None:
                pipeline.zadd(indexes.EXPIRY, {job_id: score})

        self.redis.transaction(write, _get_record_key(job_id))

    def mark_files_for_deletion(self, job_id: str, is_overdue: bool = False) -> None:
        """Mark the files under `job_id` for deletion, unless a job that is not cancelled owns them.

        `is_overdue` also removes their scheduled deletion, after which `create` rejects a job for these files.
        """

        def write(pipeline: Any) -> None:
            job = _parse_record(pipeline.get(_get_record_key(job_id)))
            pipeline.multi()
            if is_overdue:
                self.deletions.cancel_scheduled_deletion(job_id, pipeline)
            if job is None or job.status == "cancelled":
                self.deletions.mark_for_deletion(job_id, Erasure(change="", event="files_swept"), pipeline)
            if job is None:  # touch the watched key, so that a concurrent `create` transaction retries
                pipeline.set(_get_record_key(job_id), "").delete(_get_record_key(job_id))

        self.redis.transaction(write, _get_record_key(job_id))

    def _load_jobs(self, job_ids: Iterable[bytes], prefilter: bytes = b"") -> Iterator[Job]:
        keys = [_get_record_key(job_id.decode()) for job_id in job_ids]
        records = self.redis.mget(keys) if keys else []
        return (Job.model_validate_json(record) for record in records if record and prefilter in record.lower())

    def _write_job(self, pipeline: Any, previous: Job | None, job: Job, at_front: bool = False) -> None:
        old_scores = indexes.compute_scores(previous)
        new_scores = indexes.compute_scores(None if job.is_deleted else job)
        is_erased = previous is not None and job.erasure != previous.erasure
        obsolete_push_index = self._find_obsolete_push_index(previous, pipeline) if previous and is_erased else None
        pipeline.multi()
        if job.is_deleted:
            pipeline.delete(_get_record_key(job.id))
        else:
            pipeline.set(_get_record_key(job.id), job.model_dump_json())
        for index in old_scores.keys() - new_scores.keys():
            pipeline.zrem(index, job.id)
        for index, score in new_scores.items() - old_scores.items():
            pipeline.zadd(index, {job.id: score})
        if previous is None:
            self.deletions.cancel_scheduled_deletion(job.id, pipeline)
        if is_erased and job.erasure:
            pipeline.delete(_get_hashes_key(job.id), *filter(None, [obsolete_push_index]))
            self.deletions.record_erasure(job.id, job.erasure, pipeline)
        if indexes.WAITING in new_scores and indexes.WAITING not in old_scores:
            self.queue.enqueue_job(job, at_front, pipeline)
        if job.has_ended and not (previous and previous.has_ended):
            counters.record_ended_job(pipeline, job)
        oversight.record_changes(pipeline, previous, job)
        pipeline.publish(JOB_UPDATES_CHANNEL, job.id)

    def _find_obsolete_push_index(self, job: Job, pipeline: Any) -> str | None:
        """Return the key of the study's push index if `job` is the latest job in it, otherwise None."""
        # After the latest job is erased, a new push must not inherit or be deduplicated against earlier jobs' images.
        if not (job.push and job.study_instance_uid and self.count_received(job.id)):
            return None
        index = indexes.get_push_index(job.owner, job.study_instance_uid)
        pipeline.watch(index)
        return index if pipeline.zrange(index, -1, -1) == [job.id.encode()] else None


_QUEUED_INDEX = indexes.get_listing_index(None, "queued")


def _get_record_key(job_id: str) -> str:
    return f"mcif:job:{job_id}"


def _get_hashes_key(job_id: str) -> str:
    return f"mcif:received:{job_id}"


def _parse_record(record: bytes | None) -> Job | None:
    return Job.model_validate_json(record) if record else None
