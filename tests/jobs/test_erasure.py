import os
import threading
from contextlib import suppress
from unittest import mock

import pytest

from model_core.errors.jobs import JobNotFoundError, StoreUnavailableError
from model_core.options import Options
from service.doctor import CheckError, _check_file_consistency
from tests.jobs.harness import DAY, get_patient_id
from tests.processes import wait_until
from workers.jobs import aof, erasure, submissions


def test_erasure_is_logged_after_file_deletion_and_failures_are_isolated(harness, get_log_fields):
    undeletable, other, erase = harness.upload(1), harness.upload(2), harness.store.erase
    with mock.patch.object(harness.store, "erase", side_effect=PermissionError):
        for job in (undeletable, other):
            with pytest.raises(StoreUnavailableError):
                harness.erase(job)
    assert get_log_fields("job_erased") == []

    def erase_all_but_one(prefix):
        if prefix == undeletable.prefix:
            raise PermissionError
        return erase(prefix)

    with mock.patch.object(harness.store, "erase", erase_all_but_one), pytest.raises(PermissionError):
        harness.run_cleanup()
    assert (get_log_fields("job_erased"), harness.list_stored_ids()) == (
        [{"job": other.id, "key": "admin"}],
        {undeletable.id},
    )
    harness.run_cleanup()
    assert (len(get_log_fields("job_erased")), harness.list_stored_ids()) == (2, set())


def test_erasure_succeeds_during_concurrent_write(harness):
    job, rmdir, added = harness.process_all(harness.upload(1)), os.rmdir, threading.Event()

    def add_then_remove(*arguments, **options):
        if not added.is_set():
            added.set()
            (harness.settings.data_dir / job.prefix / "late").touch()
        rmdir(*arguments, **options)

    with mock.patch("os.rmdir", add_then_remove):
        harness.erase(job)
    assert (added.is_set(), harness.list_stored_ids()) == (True, set())


def test_file_written_after_erasure_is_deleted(harness):
    job = harness.upload(1)
    events = harness.iter_events(job.id)
    next(events)
    harness.erase(job)
    next(events)
    assert harness.list_stored_ids() == {job.id}
    harness.advance_retention_clock(61)
    assert harness.list_stored_ids() == set()


def test_rerun_of_concurrently_erased_job_is_rejected(harness):
    job = harness.process_all(harness.upload(1))
    rerun = submissions.build_job(harness.backend, "operator", Options(), [])
    with mock.patch.object(harness.store, "copy", lambda *_: harness.erase(job)), pytest.raises(JobNotFoundError):
        submissions.submit_rerun(harness.backend, rerun, job)
    assert harness.jobs.get(rerun.id) is None


def test_aof_rewrite_removes_erased_patient_id(harness, redis_directory):
    def is_on_disk():
        with suppress(FileNotFoundError):
            return [any(get_patient_id(77).encode() in path.read_bytes() for path in redis_directory.glob("append*/*"))]

    harness.jobs.redis.config_set("rdbcompression", "no")
    aof.rewrite_after_erasure(harness.jobs.redis)
    harness.erase(harness.process_all(harness.upload(77)))
    assert is_on_disk() == [True]
    aof.rewrite_after_erasure(harness.jobs.redis)
    wait_until(lambda: is_on_disk() == [False])


def test_orphaned_files_are_reported_and_deleted_after_grace_period(harness, get_log_fields, monkeypatch):
    monkeypatch.setattr("service.doctor.RECHECK_DELAY_SECONDS", 0)
    orphaned = harness.upload(1)
    harness.jobs.redis.flushall()
    retained = harness.upload(2)
    with pytest.raises(CheckError, match=f"1 jobs that Redis does not know, such as {orphaned.id}"):
        _check_file_consistency(harness.settings)
    for _ in range(2):
        assert harness.list_stored_ids() == {orphaned.id, retained.id}
        erasure.schedule_orphan_deletion(harness.backend)
        harness.advance_retention_clock(4 * DAY)
    assert (harness.list_stored_ids(), get_log_fields("files_swept")) == ({retained.id}, [{"job": orphaned.id}])
    assert "same jobs" in _check_file_consistency(harness.settings)
    harness.store.erase(harness.process_all(retained).prefix)
    with pytest.raises(CheckError, match="lost their files"):
        _check_file_consistency(harness.settings)


def test_upload_fails_if_its_files_were_garbage_collected(harness):
    put = harness.store.put

    def put_and_advance_clock(key, path):
        put(key, path)
        harness.advance_retention_clock(DAY)

    with mock.patch.object(harness.store, "put", put_and_advance_clock), pytest.raises(StoreUnavailableError):
        harness.upload(1)


def test_restored_job_gets_one_day_retention_grace(harness):
    job = harness.process_all(harness.upload(1))
    harness.run_cleanup()
    for downtime_seconds, is_retained in ((8 * DAY, True), (DAY / 2, True), (DAY, False)):
        harness.wall_time += downtime_seconds
        harness.run_cleanup()
        assert (harness.jobs.get(job.id) is not None, bool(harness.list_stored_ids())) == (is_retained, is_retained)


def test_transactions_are_idempotent_after_lost_redis_reply(harness):
    harness.drop_next_redis_reply()
    job = harness.upload(1)
    assert harness.jobs.queue.studies.count == 1
    job = harness.process_all(job)
    harness.drop_next_redis_reply()
    assert len(harness.add_review(job, ["lesion"]).revisions) == 2
    queued = harness.upload(2)
    harness.drop_next_redis_reply()
    harness.erase(queued)
    assert harness.jobs.get(queued.id).status == "cancelled"
