"""The project's own parsers neither crash, hang nor exhaust memory on any input."""

import os
import subprocess
import sys

import pytest

from tests.fuzzing.targets import TARGETS

DURATION_SECONDS = int(os.environ.get("MCIF_TEST_FUZZ_SECONDS", "600"))
MEMORY_LIMIT_MB, INPUT_TIMEOUT_SECONDS = 2048, 30


@pytest.mark.parametrize("name", TARGETS)
def test_target_accepts_its_seeds(name):
    for seed in TARGETS[name].make_seeds():
        TARGETS[name].parse(seed)


@pytest.mark.parametrize("name", TARGETS)
def test_fuzzer_finds_no_failure(name, full_run, tmp_path):
    if not full_run:
        pytest.skip("Fuzzing needs --full")
    options = {
        "seed": 1,
        "max_total_time": DURATION_SECONDS,
        "rss_limit_mb": MEMORY_LIMIT_MB,
        "timeout": INPUT_TIMEOUT_SECONDS,
        "artifact_prefix": f"{tmp_path}/",
    }
    command = [
        sys.executable,
        "-m",
        "tests.fuzzing",
        name,
        tmp_path,
        *(f"-{key}={value}" for key, value in options.items()),
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False)
    assert process.returncode == 0, process.stdout[-6000:]
    sys.stdout.write(process.stdout[-300:])  # the run count and duration
