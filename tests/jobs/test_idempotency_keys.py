import hashlib
from unittest import mock

import pytest

from model_core.errors.jobs import IdempotencyKeyReusedError
from tests.studies import build_zip
from workers.storage import spool

LARGE_FILE = bytes(spool.FINGERPRINT_TAIL_BYTES)


def test_large_zip_that_differs_only_in_its_first_member_is_a_different_upload(harness):
    content = build_zip([b"first", LARGE_FILE])
    job = harness.submit(content, idempotency_key="once")
    assert harness.submit(content, idempotency_key="once").id == job.id
    with pytest.raises(IdempotencyKeyReusedError):
        harness.submit(build_zip([b"other", LARGE_FILE]), idempotency_key="once")


def test_job_with_a_stored_hash_of_the_whole_zip_is_recognized(harness):
    content = build_zip([b"first", LARGE_FILE])
    with mock.patch.object(spool.ZipSpool, "compute_fingerprint", return_value=hashlib.sha256(content).hexdigest()):
        job = harness.submit(content, idempotency_key="once")
    assert harness.submit(content, idempotency_key="once").id == job.id
