"""The periodic tasks that every worker runs. Each is idempotent, and safe to run on several workers concurrently."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from workers.backend import Backend
from workers.delivery.dispatcher import DeliveryDispatcher, check_destinations
from workers.jobs import aof, erasure, indexes, pushes
from workers.jobs.clock import StalenessDetector
from workers.jobs.states.maintenance_events import LeaseExpired, Resumed, compute_backoff_seconds
from workers.logs import log_event
from workers.storage.ownership import StoreOwnership


def start_periodic_tasks(backend: Backend, ownership: StoreOwnership, stop_event: threading.Event) -> None:
    """Start one thread per task, so that a slow destination blocks no other task."""
    tasks: list[tuple[Callable[[], None], float]] = [
        (partial(close_inactive_studies, backend, StalenessDetector()), 0.05),
        (partial(recover_expired_leases, backend, StalenessDetector()), 0.5),
        (partial(resume_deferred_jobs, backend, StalenessDetector()), 0.5),
        (partial(requeue_orphaned_jobs, backend, StalenessDetector()), 2.0),
        (partial(check_destinations, backend), 600.0),
        (partial(erasure.expire_jobs, backend), 2.0),
        (partial(erasure.collect_garbage, backend), 5.0),
        (partial(scan_for_orphans, backend, ownership), 600.0),
        (partial(aof.rewrite_after_erasure, backend.jobs.redis), 60.0),
        (backend.audit.delete_expired_files, 3600.0),
        (backend.scratch.remove_abandoned, 60.0),
        *((DeliveryDispatcher(backend, name).deliver_due, 0.25) for name in backend.settings.destinations),
    ]
    for task, interval_seconds in tasks:
        start_periodic_task(task, interval_seconds, stop_event)


def start_periodic_task(
    task: Callable[[], None], interval_seconds: float, stop_event: threading.Event
) -> threading.Thread:
    """Call `task` in a daemon thread until `stop_event` is set. Only the first of consecutive failures is logged."""

    def run_loop() -> None:
        was_failing = False
        while not stop_event.is_set():
            try:
                task()
                was_failing = False
            except Exception as error:
                if not was_failing:
                    log_event("chore_failed", logging.WARNING, error)
                was_failing = True
            stop_event.wait(interval_seconds)

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    return thread


def scan_for_orphans(backend: Backend, ownership: StoreOwnership) -> None:
    ownership.claim(backend.scratch.path)  # in another service's store, all its files would count as orphans
    erasure.schedule_orphan_deletion(backend)


def close_inactive_studies(backend: Backend, detector: StalenessDetector[tuple[str, str]]) -> None:
    """Close each pushed study that has received no instance for MCIF_QUIET_SECONDS."""
    receiving = {job.id: job for job in backend.jobs.list_by_score(indexes.RECEIVING)}
    inactive = detector.find_expired(
        {(job.id, job.last_arrival): backend.settings.quiet_seconds for job in receiving.values()}
    )
    erasure.apply_to_jobs(
        [job_id for job_id, _ in inactive], lambda job_id: pushes.close_study(backend, receiving[job_id])
    )


def recover_expired_leases(backend: Backend, detector: StalenessDetector[tuple[str, str, str]]) -> None:
    leases = (
        (job.id, job.lease.token, job.lease.renewal) for job in backend.jobs.list_by_score(indexes.LEASED) if job.lease
    )
    for job_id, token, renewal in detector.find_expired(dict.fromkeys(leases, backend.settings.lease_seconds)):
        log_event("lease_lapsed", logging.WARNING, job=job_id)
        backend.jobs.apply(job_id, LeaseExpired(token, renewal))


def resume_deferred_jobs(backend: Backend, detector: StalenessDetector[tuple[str, int]]) -> None:
    backoffs = {
        (job.id, job.postponements): compute_backoff_seconds(job)
        for job in backend.jobs.list_by_score(indexes.POSTPONED)
    }
    for job_id, postponements in detector.find_expired(backoffs):
        backend.jobs.apply(job_id, Resumed(postponements))


def requeue_orphaned_jobs(backend: Backend, detector: StalenessDetector[str]) -> None:
    """Requeue each job whose worker died after dequeuing its message but before claiming it."""
    jobs = backend.jobs
    for job_id in detector.find_expired(dict.fromkeys(jobs.get_ids(indexes.WAITING) - jobs.queue.get_job_ids(), 1.0)):
        if (job := jobs.get(job_id)) and job.awaits_worker:
            jobs.queue.enqueue_job(job, at_front=True)
