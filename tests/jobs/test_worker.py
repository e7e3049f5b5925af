"""The real worker and analysis, run one attempt at a time."""

import errno
import multiprocessing
import os
import shutil
import signal
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.context import SpawnProcess
from types import SimpleNamespace
from unittest import mock

import pytest

from model_core.errors.commands import StartFailedError
from model_core.errors.study import InvalidZipError
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY, MANIFEST_FILE, WEIGHTS_FILE, Bundle, write_manifest
from model_core.options import Options
from model_core.outputs.artifact_names import ARTIFACTS, KEY_SLICES
from model_core.system.cores import DeviceStatus
from service.api.metrics import ServiceMetrics
from tests import studies
from workers.execution.task import Task
from workers.execution.task_process import TaskProcess
from workers.execution.task_runner import create_model_cache, run_task
from workers.execution.worker import Worker
from workers.jobs import submissions
from workers.jobs.counters import get_live_workers, remove_worker
from workers.jobs.job_queue import QueueConsumer
from workers.jobs.states.worker_events import Claimed
from workers.settings import DicomWebSource
from workers.storage.store import StoreOutageError


@pytest.fixture
def run_attempt(harness, model):
    """A function that runs one attempt in this process and returns the updated job."""

    def run(job, backend=harness.backend, models=None, is_study_waiting=False):
        task = Task(harness.jobs.apply(job.id, claim := Claimed()), claim.id, {})
        models = models or SimpleNamespace(get=lambda _: model)
        run_task(task, backend, models, lambda event: harness.jobs.apply(job.id, event), lambda: is_study_waiting)
        return harness.jobs.get(job.id)

    return run


def assert_deferred(harness, job, code):
    assert (job.status, job.attempts, job.waiting_for.code, job.awaits_worker) == ("queued", 0, code, False)
    harness.advance_clock(3)
    assert harness.jobs.get(job.id).awaits_worker


def test_worker_error_does_not_leak_result_into_next_job(harness):
    first, second = (
        harness.submit(studies.build_zip(studies.set_attributes(studies.make_slab_study(), PatientID=name)))
        for name in "AB"
    )
    worker = Worker(harness.backend)
    try:
        with mock.patch.object(TaskProcess, "receive_event", side_effect=RuntimeError):
            worker.process_job(first.id)
        worker.process_job(second.id)
    finally:
        worker._kill_task_process()
    first, second = harness.jobs.get(first.id), harness.jobs.get(second.id)
    assert (first.awaits_worker, second.status, second.study.patient_id) == (True, "succeeded", "B")
    assert harness.read_result(second)["study"]["patient_id"] == "B"


def test_model_load_timeout_stops_worker_without_heartbeat(harness, monkeypatch):
    start, existing_children = SpawnProcess.start, multiprocessing.active_children()
    worker = Worker(replace(harness.backend, settings=harness.settings.model_copy(update={"stall_seconds": 0.3})))

    def start_and_freeze(process):
        start(process)
        os.kill(process.pid, signal.SIGSTOP)
        worker._send_heartbeat()

    monkeypatch.setattr(SpawnProcess, "start", start_and_freeze)
    monkeypatch.setattr("workers.execution.task_process.MIN_LOAD_TIMEOUT_SECONDS", 0)
    with pytest.raises(StartFailedError, match="did not load"):
        worker._ensure_task_process()
    assert (worker.stop_event.is_set(), get_live_workers(harness.jobs.redis)) == (True, {})
    assert multiprocessing.active_children() == existing_children


def test_worker_reports_cuda_fallback_in_log_and_metric(harness, monkeypatch, caplog):
    process = mock.Mock(device_status=DeviceStatus("CPUExecutionProvider", "libcudnn.so.9 did not load."))
    monkeypatch.setattr("workers.execution.task_process.InferenceProcess", lambda *_: process)
    (worker := Worker(harness.backend))._ensure_task_process()
    worker._send_heartbeat()

    def read_gauge():
        metrics = ServiceMetrics(harness.backend).collect()
        return next(metric.samples[0].value for metric in metrics if metric.name == "mcif_workers_cuda_fallback")

    (record,) = (record for record in caplog.records if record.message == "cuda_fallback")
    assert (record.levelname, record.fields, read_gauge()) == ("WARNING", {"detail": "libcudnn.so.9 did not load."}, 1)
    remove_worker(harness.jobs.redis, worker.name)
    assert read_gauge() == 0


def make_wrapped_disk_full_error():
    error = InvalidZipError("The zip cannot be unpacked.")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    return error


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "disk_low"),
        (make_wrapped_disk_full_error(), "disk_low"),
        (StoreOutageError("The bucket's quota is used up."), "store_unavailable"),
    ],
)
def test_full_disk_or_bucket_defers_job(error, code, harness, run_attempt):
    with mock.patch.object(harness.store, "fetch", side_effect=error):
        assert_deferred(harness, run_attempt(harness.upload(1)), code)


def test_unavailable_source_defers_job(harness, run_attempt):
    class UnavailableHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        sources = {"pacs": DicomWebSource(url=f"http://127.0.0.1:{server.server_port}")}
        backend = replace(harness.backend, settings=harness.settings.model_copy(update={"sources": sources}))
        job = submissions.build_job(backend, "operator", Options(), [])
        job = run_attempt(submissions.submit_from_source(backend, job, "pacs", "1.2"), backend)
        server.shutdown()
    assert_deferred(harness, job, "source_outage")


def test_bundle_replacement_keeps_loaded_model_or_defers_job(harness, run_attempt):
    site = shutil.copytree(BUNDLED_MODEL_DIRECTORY, harness.settings.models_dir / "site")
    models, manifest = create_model_cache(harness.backend), Bundle.open(site).manifest
    job, loaded = harness.upload(1, model="site"), models.get("site")
    (site / WEIGHTS_FILE).write_bytes(b"the first part")
    write_manifest(site, manifest.model_copy(update={"version": "new"}))
    assert models.get("site") is loaded
    assert_deferred(harness, run_attempt(job, models=create_model_cache(harness.backend)), "model_unavailable")
    (site / MANIFEST_FILE).rename(site / "aside")
    assert models.get("site") is loaded
    (site / "aside").rename(site / MANIFEST_FILE)
    shutil.copyfile(BUNDLED_MODEL_DIRECTORY / WEIGHTS_FILE, site / WEIGHTS_FILE)
    assert (models.get("site").name, models.get("site").manifest.version) == ("site", "new")


def test_artifact_writing_yields_to_queued_study(harness, run_attempt, small_zip, monkeypatch):
    monkeypatch.setattr("workers.execution.attempt.Attempt._compute_time_slice_deadline", lambda _: 0)
    job = run_attempt(harness.submit(small_zip), is_study_waiting=True)
    assert (len(job.revisions[0].files), job.awaits_worker, job.attempts) == (3, True, 0)
    assert run_attempt(job).revisions[0].files.keys() == {*ARTIFACTS, KEY_SLICES}


def test_study_and_file_queues_are_consumed_round_robin(harness):
    reviewed = [harness.add_review(job, []).id for job in [harness.process_all(harness.upload(1)) for _ in range(3)]]
    new_ids, order = [harness.upload(2).id for _ in range(2)], []

    def record_job_id(job_id):
        order.append(job_id)
        if len(order) == 5:
            consumer.stop()

    (consumer := QueueConsumer(harness.settings.redis_url.get_secret_value(), record_job_id)).consume_messages()
    assert order == [new_ids[0], reviewed[0], new_ids[1], reviewed[1], reviewed[2]]
