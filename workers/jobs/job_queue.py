"""The RQ queues. A message carries only a job id. Duplicates are harmless, since a job runs only under its lease."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

import rq.job
from redis import Redis, RedisError
from redis.client import Pipeline
from rq import Queue, SimpleWorker
from rq.exceptions import StopRequested
from rq.serializers import JSONSerializer
from rq.worker import DequeueStrategy

from workers.jobs.connection import connect_redis
from workers.jobs.record import Job

# Consumed round-robin, so that neither new studies nor artifacts of ended jobs starve. KEDA uses these names.
STUDIES_QUEUE, FILES_QUEUE = "mcif", "mcif-files"


class JobQueue:
    def __init__(self, redis: Redis) -> None:
        self.studies, self.files = (
            Queue(name, redis, serializer=JSONSerializer) for name in (STUDIES_QUEUE, FILES_QUEUE)
        )

    def enqueue_job(self, job: Job, at_front: bool, pipeline: Pipeline | None = None) -> None:
        (self.files if job.has_ended else self.studies).enqueue_call(
            "run_job",
            (job.id,),
            timeout=-1,
            result_ttl=0,
            failure_ttl=60,
            job_id=f"{job.id}-{secrets.token_hex(4)}",
            at_front=at_front,
            pipeline=pipeline,
        )

    def get_job_ids(self) -> set[str]:
        return {
            message_id.partition("-")[0] for queue in (self.studies, self.files) for message_id in queue.get_job_ids()
        }


class QueueConsumer:
    """Calls `handle_job` with the job id of each message. A process can have only one active consumer."""

    current: ClassVar[QueueConsumer]

    def __init__(self, redis_url: str, handle_job: Callable[[str], None]) -> None:
        self.redis_url, self.handle_job = redis_url, handle_job
        self.is_idle = self.is_stopped = False

    def consume_messages(self) -> None:
        """Block until `stop` is called, or until RQ exits because Redis is unavailable."""
        QueueConsumer.current = self
        with suppress(RedisError, StopRequested):
            _RqWorker(self).work(logging_level="WARNING", dequeue_strategy=DequeueStrategy.ROUND_ROBIN)
        self.is_idle = False

    def stop(self) -> None:
        """Stop after the current message. Call this in the consuming thread, for example from a signal handler."""
        self.is_stopped = True
        if self.is_idle:
            self.is_idle = False
            raise StopRequested


class _QueueMessage(rq.job.Job):
    """An RQ job that ignores its stored function path, so that messages from any release reach `handle_job`."""

    @property
    def func(self) -> Callable[[str], None]:
        return QueueConsumer.current.handle_job


class _RqWorker(SimpleWorker):
    max_connection_wait_time = 1.0

    def __init__(self, consumer: QueueConsumer) -> None:
        # RQ raises its connection's socket timeout, so it gets a separate connection.
        connection = connect_redis(consumer.redis_url)
        super().__init__(
            [STUDIES_QUEUE, FILES_QUEUE],
            connection=connection,
            job_class=_QueueMessage,
            serializer=JSONSerializer,
            worker_ttl=45,
        )
        self._consumer = consumer

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None):  # type: ignore[no-untyped-def]
        self._consumer.is_idle = True
        try:
            return None if self._consumer.is_stopped else super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)
        finally:
            self._consumer.is_idle = False

    def _install_signal_handlers(self) -> None:
        """Disabled: RQ's handlers need Redis to be available, and abort the running job on a second signal."""

    def subscribe(self) -> None:
        """Disabled: RQ's remote commands are not used."""
