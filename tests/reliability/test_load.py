"""Corrupt input, large input and many jobs. --full increases the sizes and counts."""

import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import studies
from tests.processes import Service
from tests.studies import RELATED_HEADERS, ZIP_HEADERS

HEADER_BYTES = 1100
EDGE_VALUES = ["", "0", "-1", "1e308", "1e-300", "99999999999"]
NUMERIC_KEYWORDS = [
    "PixelSpacing",
    "SliceThickness",
    "RescaleSlope",
    "RescaleIntercept",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PatientWeight",
]
MB = 10**6


def corrupt_bytes(content, rng, max_offset):
    content, offset = bytearray(content), rng.randrange(min(max_offset, len(content)))
    content[offset : rng.choice([offset, offset + 1, offset + 1, offset + 4, len(content)])] = rng.randbytes(
        rng.choice([0, 1, 1, 4])
    )
    return bytes(content)


def make_corrupt_request(files, rng):
    files, selector = list(files), rng.random()
    selected_indexes = rng.choice([[rng.randrange(len(files))], range(len(files))])
    if selector < 0.25:
        keyword, value = rng.choice(NUMERIC_KEYWORDS), rng.choice(EDGE_VALUES)
        for index, instance in zip(
            selected_indexes, studies.copy_instances(files[index] for index in selected_indexes), strict=True
        ):
            setattr(instance, keyword, [value, *instance[keyword].value[1:]] if instance[keyword].VM > 1 else value)
            files[index] = studies.encode_instance(instance)
    elif selector < 0.75:
        seed = rng.random()
        for index in selected_indexes:
            files[index] = corrupt_bytes(files[index], random.Random(seed), HEADER_BYTES)
    path, headers = rng.choice(
        [("/v1/jobs", ZIP_HEADERS), ("/v1/jobs", RELATED_HEADERS), ("/dicomweb/studies", RELATED_HEADERS)]
    )
    body = studies.build_zip(files) if headers is ZIP_HEADERS else studies.build_multipart_related(files)
    if selector >= 0.93:
        headers = {
            "Content-Type": "".join(
                rng.choice(' ;="\\x') if rng.random() < 0.05 else character for character in headers["Content-Type"]
            ).strip()
        }
    elif selector >= 0.75:
        body = corrupt_bytes(body, rng, 80) if rng.random() < 0.5 else corrupt_bytes(body[::-1], rng, 900)[::-1]
    return {"url": path, "content": body, "headers": headers}


@pytest.mark.slow
def test_corrupt_requests_cause_no_server_error_or_stuck_job(full_run, tmp_path):
    instances, seeds_by_outcome = studies.make_slab_study(), defaultdict(list)
    files = [studies.encode_instance(instance) for instance in instances if abs(studies.get_z(instance) - 20) < 6]
    with Service(tmp_path / "data", quiet_seconds=0.2, max_attempts=1) as service:
        for seed in range(1000 if full_run else 30):
            response = service.http.post(**make_corrupt_request(files, random.Random(seed)))
            assert response.status_code < 500, (seed, response.text)
            if "Location" in response.headers:
                job = service.wait_for_job({"id": response.headers["Location"][-32:]})
                seeds_by_outcome[job["error"]["code"] if job["error"] else "succeeded"].append(seed)
        assert service.http.get("/v1/jobs", params={"status": "running"}).json()["jobs"] == []
        assert list(service.read_events("analysis_error")) == []
    assert not seeds_by_outcome.keys() & {"worker_crashed", "worker_timeout"}, seeds_by_outcome
    print({outcome: len(seeds) for outcome, seeds in seeds_by_outcome.items()})  # noqa: T201


@pytest.mark.slow
def test_api_responds_with_bounded_memory_during_large_upload(full_run, tmp_path):
    with Service(tmp_path / "data", workers=0) as service, ThreadPoolExecutor(1) as pool:
        api, part, rss_samples = (
            service.get_child_process("api"),
            b"--part\r\nContent-Type: application/dicom\r\n\r\n" + bytes(20 * MB) + b"\r\n",
            [],
        )
        body = iter([*[part] * (100 if full_run else 20), b"--part--\r\n"])
        upload = pool.submit(service.http.post, "/v1/jobs", content=body, headers=RELATED_HEADERS)
        while not upload.done():
            service.http.get("/v1/jobs", timeout=10).raise_for_status()
            rss_samples.append(api.memory_info().rss)
        service.http.delete(upload.result().headers["Location"])
    assert len(rss_samples) > 5
    assert max(rss_samples) < 300 * MB
    print(f"API peak {max(rss_samples) / MB:.0f} MB, {len(rss_samples)} polls")  # noqa: T201


@pytest.mark.slow
def test_worker_memory_does_not_grow(full_run, small_zip, tmp_path):
    rss_samples = []
    with Service(tmp_path / "data") as service:
        for _ in range(200 if full_run else 8):
            service.fetch(service.analyse(small_zip), "summary.dcm")
            rss_samples.append(
                sum(
                    process.memory_info().rss
                    for process in (service.get_child_process("worker"), service.find_inference_process())
                )
            )
    _, early, _, late = (np.median(quarter) for quarter in np.array_split(rss_samples, 4))
    assert late - early < 20 * MB
    print(f"worker {early / MB:.0f} MB, then {late / MB:.0f} MB")  # noqa: T201
