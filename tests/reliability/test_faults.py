import random
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from model_core.outputs.artifact_names import ARTIFACTS
from tests import studies
from tests.processes import Service, find_free_port, run_shared_redis, wait_until
from tests.studies import RELATED_HEADERS, ZIP_HEADERS


def get_lesions_without_uids(result):
    return [{name: value for name, value in lesion.items() if name != "tracking_uid"} for lesion in result["lesions"]]


def list_start_events(service, job):
    return [event for event in service.read_events("work_started") if event["job"] == job["id"]]


def list_descendants(service):
    return psutil.Process(service.process.pid).children(recursive=True)


def are_all_terminated(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.slow
def test_no_job_is_lost_when_processes_are_killed_at_random(full_run, small_zip, tmp_path):
    job_count, client_count, rng, done, kills = 200 if full_run else 16, 16, random.Random(0), threading.Event(), []
    with Service(tmp_path / "data", workers=2, lease_seconds=15 if full_run else 4) as service:
        expected_lesions = get_lesions_without_uids(service.fetch(service.analyse(small_zip), "result").json())

        def request_with_retry(method, path, **arguments):
            while True:
                with suppress(httpx.TransportError):
                    if (response := service.http.request(method, path, **arguments)).status_code != 503:
                        return response.raise_for_status()
                time.sleep(0.2)

        def run_job(_):
            job = request_with_retry(
                "POST", "/v1/jobs", content=small_zip, headers=ZIP_HEADERS | {"Idempotency-Key": uuid.uuid4().hex}
            ).json()
            while not job["finished_at"]:
                job = request_with_retry("GET", job["links"]["self"], params={"wait": 20}).json()
            assert job["error"] is None
            assert all(request_with_retry("GET", job["links"][name]).content for name in ARTIFACTS)
            return get_lesions_without_uids(request_with_retry("GET", job["links"]["result"]).json())

        def kill_random_children():
            while True:
                for name in rng.sample(["worker", "api", "redis"], 3):
                    if done.wait(rng.uniform(2, 8) if full_run else rng.uniform(0.3, 1.0)) or (
                        not full_run and len(kills) == 6
                    ):
                        return
                    pids = [event["pid"] for event in service.read_events("child_started") if event["child"] == name]
                    with suppress(psutil.NoSuchProcess):
                        rng.choice(
                            [process for process in list_descendants(service) if process.pid in pids]
                            or [psutil.Process(pids[-1])]
                        ).kill()
                        kills.append(name)

        with ThreadPoolExecutor(client_count + 1) as pool:
            pool.submit(kill_random_children)
            try:
                results = list(pool.map(run_job, range(job_count)))
            finally:
                done.set()
        assert results == [expected_lesions] * job_count
        assert len(request_with_retry("GET", "/v1/jobs", params={"limit": 1000}).json()["jobs"]) == job_count + 1
        assert set(kills) == {"worker", "api", "redis"}
        print(f"{job_count} jobs, {len(kills)} kills")  # noqa: T201


def test_service_recovers_from_sigkill_without_orphan_processes(phantom_zip, tmp_path):
    with Service(tmp_path / "data", lease_seconds=3) as service:
        jobs = [service.submit(phantom_zip) for _ in range(2)]
        wait_until(lambda: list_start_events(service, jobs[0]))
        children = list_descendants(service)
        service.process.kill()
        wait_until(lambda: are_all_terminated(children))
    with Service(tmp_path / "data") as service:
        assert [service.wait_for_job(job)["lesion_count"] for job in jobs] == [2, 2]
        with Service(tmp_path / "data") as second:
            assert second.process.wait() == 1
        assert "data_dir_in_use" in second.log_path.read_text()


@pytest.mark.slow
def test_sigint_finishes_running_job(phantom_zip, tmp_path):
    with Service(tmp_path / "data") as service:
        job = service.submit(phantom_zip)
        wait_until(lambda: list_start_events(service, job))
        children = list_descendants(service)
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait() == 0
        wait_until(lambda: are_all_terminated(children))
    assert [event["status"] for event in service.read_events("work_ended")] == ["succeeded"]


@pytest.mark.slow
def test_crashing_or_hanging_job_fails_without_blocking_others(phantom_zip, small_zip, tmp_path):
    with Service(tmp_path / "data", max_attempts=2, stall_seconds=6) as service:
        for signals, code in (
            ([signal.SIGSEGV] * 2, "worker_crashed"),
            ([signal.SIGKILL, signal.SIGSTOP], "worker_timeout"),
        ):
            with service.pause_worker():
                poison_job, other_job = service.submit(phantom_zip), service.submit(small_zip)
            for attempt, signal_number in enumerate(signals, start=1):
                wait_until(lambda: len(list_start_events(service, poison_job)) == attempt)  # noqa: B023
                service.find_inference_process().send_signal(signal_number)
            assert service.wait_for_job(poison_job)["error"]["code"] == code
            assert service.wait_for_job(other_job)["finished_at"] < service.get_job(poison_job)["finished_at"]


@pytest.mark.slow
def test_cancellation_stops_running_job(phantom_zip, small_zip, tmp_path):
    with Service(tmp_path / "data") as service:
        assert service.url
        (subprocess := service.find_inference_process()).suspend()
        job = service.submit(phantom_zip)
        wait_until(lambda: list_start_events(service, job))
        assert service.http.delete(job["links"]["self"]).status_code == 204
        wait_until(lambda: are_all_terminated([subprocess]))
        assert service.wait_for_job(job)["status"] == "cancelled"
        assert service.http.get(job["links"]["result"]).json()["code"] == "job_cancelled"
        service.analyse(small_zip)
        assert not (service.data_dir / "jobs" / job["id"]).exists()


def test_upload_is_rejected_without_disk_space_queue_capacity_or_redis(small_zip, tmp_path):
    def collect_errors(service):
        responses = (
            service.http.post("/v1/jobs", content=small_zip, headers=ZIP_HEADERS),
            service.http.post(
                "/dicomweb/studies",
                content=studies.build_multipart_related(studies.make_slab_study()[:1]),
                headers=RELATED_HEADERS,
            ),
        )
        return {
            (response.status_code, response.json()["code"], "Retry-After" in response.headers) for response in responses
        }

    with Service(tmp_path / "full-disk", workers=0, min_free_bytes=2**60) as service:
        assert collect_errors(service) == {(507, "disk_low", True)}
    port = find_free_port()
    with Service(tmp_path / "data", workers=0, max_queued_jobs=1, redis_url=f"redis://127.0.0.1:{port}") as service:
        with run_shared_redis(tmp_path / "redis", port):
            job = service.submit(small_zip)
            assert collect_errors(service) == {(429, "queue_full", True)}
            assert service.http.get("/readyz").json()["code"] == "no_worker"
        assert collect_errors(service) == {(503, "queue_unavailable", True)}
        assert [service.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert [path.name for path in tmp_path.glob("*/jobs/*")] == [job["id"]]


def test_retention_keeps_only_undelivered_jobs(small_zip, tmp_path):
    unreachable = {"type": "stow-rs", "url": f"http://127.0.0.1:{find_free_port()}"}
    with Service(tmp_path / "data", retention_hours=1 / 3600, destinations={"down": unreachable}) as service:
        undelivered, without_delivery = service.analyse(small_zip, deliver_to="down"), service.submit(small_zip)
        wait_until(lambda: service.http.get(without_delivery["links"]["self"]).status_code == 404)
        wait_until(lambda: [path.name for path in service.data_dir.glob("jobs/*")] == [undelivered["id"]])
        assert service.fetch(undelivered, "seg.dcm").content
