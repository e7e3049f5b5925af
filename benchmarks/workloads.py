"""Time other input sizes, requests, commands and the Python API. Usage: python -m benchmarks.workloads STUDY.zip"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mcif
from benchmarks.generated_studies import resample_ct_slices
from benchmarks.inputs import ChunkedBody, read_decompressed_instances, time_call, wait_for_seg
from benchmarks.submission import SubmissionTimer, create_benchmark_service, time_command
from model_core.outputs.artifact_names import ARTIFACTS, IMAGES
from model_core.phantom.chest import Nodule
from tests import studies
from workers.jobs.connection import connect_redis
from workers.jobs.record import Job
from workers.jobs.repository import JobRepository

LISTED_JOBS = 10_000
BATCHED_STUDIES = 10


def print_timing(name: str, timer: Callable[[], float], repeats: int = 3, remark: Callable[[], str] = str) -> None:
    print(f"{name:40}{statistics.median(timer() for _ in range(repeats)):8.3f} s  {remark()}", flush=True)


def build_nodule_grid() -> tuple[Nodule, ...]:
    centres = [
        (side * x, y, z)
        for side in (-1, 1)
        for x, y in ((65, -30), (100, 0), (65, 10), (95, 35), (62, 50))
        for z in range(-50, 70, 25)
    ]
    return tuple(Nodule(centre, 7, 6) for centre in centres)


def time_input_sizes(sender: SubmissionTimer, instances: list) -> None:
    def format_remark() -> str:
        peak_megabytes = sender.read_worker_peak_megabytes()
        return f"{sender.job['lesion_count']} lesions; the worker's peak so far is {peak_megabytes:.0f} MB"

    for name, nodules in (("no nodule", ()), ("50 nodules", build_nodule_grid())):
        print_timing(
            f"phantom, {name}",
            partial(sender.time_zip_post, studies.build_zip(studies.make_chest_study(nodules))),
            remark=format_remark,
        )
    print_timing(
        "a form of files",
        partial(sender.time_post, files=[("files", studies.encode_instance(instance)) for instance in instances]),
    )
    for count in (20, 200, 2000):
        zip_bytes = studies.build_zip(resample_ct_slices(instances, count))
        print_timing(f"{count} CT slices", partial(sender.time_zip_post, zip_bytes), remark=format_remark)


def time_follow_up_requests(sender: SubmissionTimer, zip_bytes: bytes) -> None:
    http = sender.http
    job = wait_for_seg(
        http, http.post("/v1/jobs", content=ChunkedBody(zip_bytes), headers=studies.ZIP_HEADERS).headers["Location"]
    )
    for name in (*ARTIFACTS, *IMAGES):
        print_timing(f"after the SEG, {name}", partial(time_call, partial(http.get, job["links"][name])), repeats=1)
    jobs = JobRepository(connect_redis(f"unix://{sender.service.data_dir}/redis.sock"))
    jobs.redis.config_set("appendfsync", "no")
    for _ in range(LISTED_JOBS):
        jobs.create(Job(owner="other", origin="upload", status="failed"))
    for name, query in (("first page", {}), ("search with no match", {"search": "absent"})):
        print_timing(f"{LISTED_JOBS} jobs, {name}", partial(time_call, partial(http.get, "/v1/jobs", params=query)))


def time_python_api_and_cli(instances: list, directory: Path) -> None:
    for number in range(BATCHED_STUDIES):
        study = studies.save_files(studies.assign_new_study_uids(instances), directory / "cohort" / str(number))
    analysis = mcif.analyse(study)
    results = analysis.save(directory / "results")
    mask, point = results / "labels.nii.gz", analysis.result.lesions[0].centroid_mm
    for name, function in {
        "mcif.analyse": partial(mcif.analyse, study),
        "mcif.measure, a mask": partial(mcif.measure, study, mask=mask),
        "mcif.measure, a point": partial(mcif.measure, study, at=point),
        "mcif.compare": partial(mcif.compare, analysis, analysis),
    }.items():
        print_timing(name, partial(time_call, function))
    print_timing("mcif --help", partial(time_command, "--help"))
    print_timing(
        "mcif measure", partial(time_command, "measure", study, "--mask", mask, "--out", directory / "measured")
    )
    print_timing("mcif compare", partial(time_command, "compare", results, results, "--out", directory / "compared"))
    batch = partial(time_command, "batch", directory / "cohort", "--out", directory / "tables")
    print_timing(f"mcif batch, each of {BATCHED_STUDIES} studies", lambda: batch() / BATCHED_STUDIES, repeats=1)


def main(study: Path, directory: Path) -> None:
    instances = read_decompressed_instances(study)
    with create_benchmark_service(directory / "data") as service:
        time_input_sizes(sender := SubmissionTimer(service), instances)
        time_follow_up_requests(sender, studies.build_zip(instances))
    time_python_api_and_cli(instances, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(temporary_directory))
