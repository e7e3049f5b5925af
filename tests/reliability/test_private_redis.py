import errno
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from service import private_redis
from tests.jobs.harness import is_redis_up
from tests.processes import ROOT, Service, require_executable, run_cli, run_command, run_in_background, wait_until
from workers.jobs.connection import JobsUnavailableError, connect_redis


@contextmanager
def run_redis(directory, command=None):
    private_redis.prepare_start(directory)
    with (
        run_in_background(*command or private_redis.build_command(directory, "redis.sock")) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(directory)  # the whole path may be too long for a socket
        url = "unix:///proc/self/cwd/redis.sock"
        wait_until(lambda: process.poll() is not None or is_redis_up(url))
        yield connect_redis(url)


def test_redis_starts_with_zero_padded_aof(tmp_path):
    with run_redis(tmp_path) as redis:
        redis.set("job", "kept")
    (aof_path,) = tmp_path.glob("appendonlydir/*.incr.aof")
    aof_path.write_bytes(aof_path.read_bytes() + b"*3\r\n$3\r\nSE" + bytes(100_000))
    with run_redis(tmp_path) as redis:
        assert redis.get("job") == b"kept"


def test_data_of_newer_redis_opens_and_is_rewritten_for_any_server(tmp_path):
    """Redis 8.8 wrote the stored files, with RDB version 14."""
    shutil.copytree(ROOT / "tests" / "stored" / "redis-8", tmp_path / "appendonlydir")
    system_options = ["--dir", tmp_path, "--port", 0, "--unixsocket", "redis.sock", "--appendonly", "yes"]
    for command in (None, [require_executable("redis-server"), *system_options]):
        with run_redis(tmp_path, command) as redis:
            assert (redis.mget("job", "later"), redis.dbsize()) == ([b"kept", b"kept"], 6)
            redis.bgrewriteaof()
            wait_until(lambda: not redis.info("persistence")["aof_rewrite_in_progress"])


def test_doctor_reports_damaged_data_with_working_repair_command(tmp_path):
    (directory := Path(os.environ["MCIF_DATA_DIR"], "redis")).mkdir(parents=True)
    with run_redis(directory) as redis:
        redis.set("job", "kept")
    (aof_path,) = directory.glob("appendonlydir/*.incr.aof")
    aof_path.write_bytes(aof_path.read_bytes() + b"*3\r\ndamaged\r\n")
    cli_result = run_cli("doctor")
    (line,) = (line for line in cli_result.stdout.splitlines() if line.startswith("FAIL"))
    run_command("sh", "-c", line.partition("with: ")[2], input="y\n")
    assert private_redis.find_load_error(directory) is None
    with run_redis(directory) as redis:
        assert redis.get("job") == b"kept"


def test_job_can_be_erased_on_full_disk(small_zip, tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size=96m,mode=700 tmpfs "{disk}" && exec "$@"'
    tmpfs_command = [require_executable("unshare"), "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*tmpfs_command, "true"], capture_output=True, check=False).returncode:
        pytest.skip("This machine does not allow mounting a tmpfs in a user namespace")
    monkeypatch.setattr(Service, "command", tmpfs_command + Service.command)
    with Service(disk, workers=0, min_free_bytes=32 * 2**20) as service:
        job, mount_path = service.submit(small_zip), Path(f"/proc/{service.process.pid}/root{disk}")
        with (mount_path / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError) as raised:
            for _ in range(100):  # more than the tmpfs holds, and harmless on any other disk
                filler.write(bytes(2**20))
        assert raised.value.errno == errno.ENOSPC
        with suppress(JobsUnavailableError), connect_redis(f"unix://{mount_path}/redis.sock") as redis:
            while not list(service.read_events("child_died")):  # until the last block of the AOF is full too
                redis.set("padding", "")
        wait_until(lambda: list(service.read_events("child_died")))
        wait_until(lambda: service.http.delete(job["links"]["self"]).status_code == 204)
        assert service.http.get("/readyz").json()["code"] == "disk_low"
        assert [event["job"] for event in service.read_events("job_erased")] == [job["id"]]
        assert not list(mount_path.glob("jobs/*"))
