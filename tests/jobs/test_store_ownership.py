import pytest

from model_core.errors.commands import StoreInUseError
from service.doctor import _check_store
from workers.execution.maintenance import scan_for_orphans
from workers.storage.ownership import OWNER_FILE, StoreOwnership


def test_store_of_another_redis_is_never_garbage_collected(harness):
    redis, store = harness.jobs.redis, harness.store
    scan_for_orphans(harness.backend, owner := StoreOwnership(redis, store))
    job = harness.upload(1)
    redis.flushall()
    with pytest.raises(StoreInUseError):
        _check_store(harness.settings)
    with pytest.raises(StoreInUseError):
        scan_for_orphans(harness.backend, newcomer := StoreOwnership(redis, store))
    assert not harness.jobs.deletions.is_scheduled(job.id)

    redis.flushall()
    scan_for_orphans(harness.backend, owner)  # a running worker restores the ID that Redis has lost
    assert harness.jobs.deletions.is_scheduled(job.id)

    redis.flushall()
    store.remove([OWNER_FILE])
    scan_for_orphans(harness.backend, newcomer)
    _check_store(harness.settings)
