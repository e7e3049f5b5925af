"""Input loading, timing and memory measurement for the benchmarks."""

import io
import statistics
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import pydicom

from service.temporary import TemporaryService


def time_call(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure_median_seconds(
    function: Callable[[], object], repeats: int, after_run: Callable[[], object] = lambda: None
) -> float:
    """Return the median duration of `repeats` calls of `function`, after one warm-up call."""
    times = []
    for _ in range(repeats + 1):
        times.append(time_call(function))
        after_run()
    return statistics.median(times[1:])


def read_decompressed_instances(study: Path) -> list[pydicom.Dataset]:
    with zipfile.ZipFile(study) as archive:
        files = [archive.read(member) for member in archive.infolist() if not member.is_dir()]
    instances = [pydicom.dcmread(io.BytesIO(file)) for file in files if file[128:132] == b"DICM"]
    for instance in instances:
        if instance.file_meta.TransferSyntaxUID.is_compressed:
            instance.decompress(generate_instance_uid=False)
    return instances


class ChunkedBody:
    """A request body in 1 MiB chunks, because httpx copies the remainder of a large body after every write."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        return (self._content[offset : offset + 2**20] for offset in range(0, len(self._content), 2**20))


def create_client(service: TemporaryService) -> httpx.Client:
    return httpx.Client(base_url=service.url, headers={"Authorization": f"Bearer {service.api_key}"}, timeout=600)


def wait_for_seg(http: httpx.Client, job_path: str) -> dict:
    job = http.get(job_path, params={"wait": 600}).json()
    assert job["status"] == "succeeded", job["error"]
    http.get(job["links"]["seg.dcm"]).raise_for_status()
    return job


def read_peak_megabytes(pid: int) -> float:
    """Return the sum of the peak resident memory of process `pid` and its descendants. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000 + sum(
        read_peak_megabytes(int(child)) for child in children
    )
