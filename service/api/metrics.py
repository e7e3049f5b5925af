"""Prometheus metrics, read from Redis at each scrape."""

import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from service.api.oversight import collect_model_metrics
from workers.backend import Backend
from workers.jobs import counters, indexes
from workers.jobs.clock import get_utc_now
from workers.jobs.indexes import POSTPONED, UNDELIVERED, WAITING

ALERTED_CODES = ("worker_crashed", "worker_lost", "worker_timeout", "analysis_error")


class ServiceMetrics:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._redis = backend, backend.jobs.redis

    def collect(self) -> Iterator[Metric]:
        jobs, free_bytes = self._backend.jobs, shutil.disk_usage(self._backend.settings.data_dir).free
        gauges = {
            "queue_depth": ("Jobs waiting for a worker.", jobs.count(WAITING)),
            "queue_oldest_seconds": ("Age of the oldest waiting job.", self._get_oldest_age_seconds(WAITING)),
            "jobs_running": ("Jobs being processed.", jobs.count(indexes.get_listing_index(None, "running"))),
            "jobs_postponed": ("Jobs deferred because of an outage.", jobs.count(POSTPONED)),
            "jobs_undelivered": ("Finished jobs with a pending, held or failed delivery.", jobs.count(UNDELIVERED)),
            "undelivered_oldest_seconds": (
                "Time since the oldest undelivered job finished.",
                self._get_oldest_age_seconds(UNDELIVERED),
            ),
            "reviews_unexported": (
                "Signed reviews that were neither downloaded nor delivered, and so do not expire.",
                jobs.count(indexes.UNEXPORTED),
            ),
            "workers": ("Live workers.", len(counters.get_live_workers(self._redis))),
            "workers_cuda_fallback": (
                "Live workers that found a GPU but run on the CPU.",
                len(counters.get_live_workers(self._redis, counters.CUDA_FALLBACK_WORKERS)),
            ),
            "disk_free_bytes": ("Free disk space in this API process's data directory.", free_bytes),
        }
        yield from (
            GaugeMetricFamily(f"mcif_{name}", description, value) for name, (description, value) in gauges.items()
        )
        yield from self._collect_job_counters()
        yield self._collect_stage_histogram()
        yield from collect_model_metrics(self._backend)

    def _collect_job_counters(self) -> Iterator[Metric]:
        ended = CounterMetricFamily("mcif_jobs_ended", "Finished jobs by status.", labels=["status"])
        failures = CounterMetricFamily("mcif_job_failures", "Failed jobs by error code.", labels=["code"])
        counts_by_status = Counter(dict.fromkeys(("succeeded", "failed", "cancelled"), 0))
        # Start these series at 0: Prometheus's increase() ignores the first sample of a series.
        initial_counts: dict[tuple[str, ...], float] = {("failed", code): 0.0 for code in ALERTED_CODES}
        for (status, code), count in (initial_counts | counters.read_counters(self._redis, counters.ENDED)).items():
            counts_by_status[status] += int(count)
            if code:
                failures.add_metric([code], count)
        for status, count in counts_by_status.items():
            ended.add_metric([status], count)
        yield from (ended, failures)

    def _collect_stage_histogram(self) -> Metric:
        histogram = HistogramMetricFamily(
            "mcif_stage_seconds", "Duration of each stage of successful jobs.", labels=["stage"]
        )
        counts = counters.read_counters(self._redis, counters.STAGE_BUCKETS)
        for (stage,), seconds in counters.read_counters(self._redis, counters.STAGE_SECONDS).items():
            cumulative_counts = accumulate(
                counts.get((stage, str(upper_bound)), 0) for upper_bound in counters.BUCKETS_SECONDS
            )
            histogram.add_metric(
                [stage],
                list(zip(map(floatToGoString, counters.BUCKETS_SECONDS), cumulative_counts, strict=True)),
                seconds,
            )
        return histogram

    def _get_oldest_age_seconds(self, index: str) -> float:
        oldest_timestamp = self._backend.jobs.get_min_score(index)
        return 0.0 if oldest_timestamp is None else max(get_utc_now().timestamp() - oldest_timestamp, 0.0)
