"""CPU core and GPU counts, and thread-pool maps that respect the core limit."""

import ctypes
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32"]

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # inside a container, this is the container's own cgroup
# The files that hold a quota and its period, in cgroup v2 and v1. An unlimited quota is "max" or "-1".
CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))

_core_limit: int | None = None


class DeviceStatus(NamedTuple):
    provider: str  # the model's ONNX Runtime execution provider
    cuda_error: str | None  # why the model runs on the CPU although there is a GPU


def limit_cores(count: int | None) -> None:
    global _core_limit
    _core_limit = count


def count_usable_cores() -> int:
    core_count = os.process_cpu_count() or 1
    return _core_limit or min(core_count, read_quota_core_count(CGROUP_DIRECTORY) or core_count)


@cache
def read_quota_core_count(cgroup_directory: Path) -> int | None:
    """Return the cgroup's CPU quota, rounded up to whole cores, or None if it has no quota."""
    for names in CPU_QUOTA_FILES:
        with suppress(OSError):
            quota, period = b" ".join((cgroup_directory / name).read_bytes() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


def map_in_parallel[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Yield the results in input order. `function` should release the GIL, as codecs, OpenCV and ONNX Runtime do."""
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        yield from pool.map(function, items)


def map_in_parallel_chunks[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Return the results in input order. One chunk is submitted per core, which is cheaper for many small items."""
    item_list = list(items)
    chunks = [item_list[offset :: count_usable_cores()] for offset in range(min(count_usable_cores(), len(item_list)))]
    chunk_results = list(
        (map_in_parallel if len(chunks) > 1 else map)(lambda chunk: [function(item) for item in chunk], chunks)
    )
    return [chunk_results[index % len(chunk_results)][index // len(chunk_results)] for index in range(len(item_list))]


def count_gpus() -> int:
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
