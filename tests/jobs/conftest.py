import logging
import tempfile
from pathlib import Path

import pytest

from service import private_redis
from tests.jobs.harness import JobHarness, is_redis_up
from tests.processes import run_in_background, wait_until


@pytest.fixture(scope="package")
def redis_directory():
    """The directory of a running Redis server, with fsync disabled."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # short enough for a Unix socket path
        directory = Path(name)
        with run_in_background(
            *private_redis.build_command(directory, private_redis.get_socket_path(directory)), "--appendfsync", "no"
        ):
            wait_until(lambda: is_redis_up(private_redis.get_url(directory)))
            yield directory


@pytest.fixture
def harness(redis_directory, tmp_path):
    with JobHarness(private_redis.get_url(redis_directory), tmp_path / "data") as harness:
        yield harness


@pytest.fixture
def get_log_fields(caplog):
    """A function that returns the fields of every log record with a given event name."""
    caplog.set_level(logging.INFO, "mcif")
    return lambda event: [record.fields for record in caplog.records if record.msg == event]
