import json
import os
import shutil
import signal
import sys
from collections import Counter

import psutil
import pydicom
import pytest

import mcif
from mcif.batch.discovery import StudyFinder
from mcif.batch.executors import RemoteExecutor
from model_core.progress import ignore_progress
from tests import studies
from tests.generated_bundle import write_test_bundle
from tests.processes import ROOT, run_cli, run_cli_checked, run_in_background, wait_until
from tests.python_api.cohorts import make_study, read_table


def read_results(output_directory):
    return {path: path.read_bytes() for path in output_directory.glob("*/result.json")}


def list_finished_rows(output_directory):
    rows = read_table(output_directory) if (output_directory / "studies.csv").exists() else []
    return [row for row in rows if row["status"] != "pending"]


def test_discovery_groups_files_by_study_across_directories_and_archives(tmp_path):
    a, b, c, d, e, f = (make_study(name)[:4] for name in "abcdef")
    root = tmp_path / "in"
    studies.save_files([*a[:2], *b, b"notes"], root / "mixed")
    (root / "rest of a.zip").write_bytes(studies.build_zip(a[2:]))
    (root / "two.zip").write_bytes(studies.build_zip([*c, studies.build_zip(d)]))
    (root / "link").symlink_to(studies.save_files(e, tmp_path / "elsewhere"))
    (root / "loop").symlink_to(root)
    studies.save_files([*f, studies.encode_instance(f[0])[:200]], root / "with a damaged file")
    (root / "broken.zip").write_bytes(studies.build_zip(a)[:999])
    studies.save_files(make_study("output")[:1], root / "out")
    studies.save_files([studies.encode_instance(item)[:200] for item in a], root / "all damaged")
    studies.save_files([b"", b""], root / "never copied")
    (root / "sealed.7z").write_bytes(b"7z\xbc\xaf\x27\x1c")
    (root / "empty.tar.gz").touch()
    (root / "page.TAR.XZ").write_bytes(b"<html>")
    (root / "._two.zip").write_bytes(b"of macOS")
    (root / "manual.zip").write_bytes(studies.build_zip({"a.txt": b"a", "b.txt": b"b"}))
    (scratch := tmp_path / "scratch").mkdir()
    (finder := StudyFinder(scratch)).search(root, root / "out", ignore_progress)
    discovered = {
        item.identity.patient_id: (len(item.files.dicom), item.source.name) for item in finder.studies.values()
    }
    assert discovered == {
        "a": (3, "in"),
        "b": (4, "mixed"),
        "c": (4, "two.zip"),
        "d": (4, "two.zip"),
        "e": (4, "link"),
        "f": (5, "with a damaged file"),
    }
    assert {source.name: error.code for source, error in finder.unreadable.items()} == {
        "broken.zip": "invalid_zip",
        "empty.tar.gz": "invalid_zip",
        "page.TAR.XZ": "invalid_zip",
        "sealed.7z": "invalid_zip",
        "all damaged": "damaged_file",
        "never copied": "no_dicom",
    }
    for study in finder.studies.values():
        if study.source.name == "two.zip":
            assert {pydicom.dcmread(file).PatientID for file in study.files.dicom} == {study.identity.patient_id}


def test_batch_rejects_shared_patient_values_and_unmanaged_output_table(tmp_path):
    studies.save_files([make_study("a")[0], make_study("b")[0]], tmp_path / "in")
    for option in ("--patient-height-m=1.8", "--patient-sex=F"):
        assert (
            "cannot apply to 2 patients" in run_cli("batch", tmp_path / "in", "--out", tmp_path / "out", option).stderr
        )
    (tmp_path / "studies.csv").write_text("mine")
    assert "output_exists" in run_cli("batch", tmp_path / "in", "--out", tmp_path).stderr


def test_remote_batch_reanalyses_only_changed_studies(service, tmp_path):
    good, bad, output_directory = make_study("007"), make_study("=1+1"), tmp_path / "out"
    studies.save_files(good, tmp_path / "in" / "good")
    studies.save_files(studies.filter_modality(bad, "PT"), tmp_path / "in" / "bad")
    command = "batch", tmp_path / "in", "--out", output_directory, "--url", service.url
    assert (run_cli(*command).exit_code, run_cli(*command).exit_code) == (1, 1)
    assert [(row["patient_id"], row["status"], row["error_code"]) for row in read_table(output_directory)] == [
        ("007", "succeeded", ""),
        ("'=1+1", "failed", "no_ct"),
    ]
    studies.save_files(studies.filter_modality(bad, "CT"), tmp_path / "in" / "late")
    assert run_cli(*command).exit_code == 0
    assert (len(service.find_jobs(good)), len(service.find_jobs(bad))) == (1, 2)
    assert {row["patient_id"] for row in read_table(output_directory, "lesions.csv") if row["side"] == "right"} == {
        "007",
        "'=1+1",
    }
    assert all((output_directory / row["folder"] / "seg.dcm").exists() for row in read_table(output_directory))


def test_remote_batch_follows_latest_revision_with_study_options(service, tmp_path):
    studies.save_files(study := make_study("a"), tmp_path / "in")
    output_directory = tmp_path / "out"

    def run_remote_batch(*options):
        run_cli_checked("batch", tmp_path / "in", "--out", output_directory, "--url", service.url, *options)
        return read_table(output_directory)[0], read_table(output_directory, "lesions.csv")

    def post_revision(**review):
        service.http.post(f"/v1/jobs/{first['job_id']}/revisions", json=review).raise_for_status()

    first, (lesion,) = run_remote_batch()
    assert (lesion["job_id"], lesion["revision"]) == (first["job_id"], "1")
    post_revision(lesions=[{"tracking_uid": lesion["tracking_uid"], "kind": "node"}], based_on=1)
    row, (remeasured,) = run_remote_batch("--patient-weight-kg", 2 * float(first["patient_weight_kg"]))
    assert (remeasured["kind"], remeasured["job_id"]) == ("node", first["job_id"])
    assert float(remeasured["suv_max"]) == pytest.approx(2 * float(lesion["suv_max"]), rel=1e-3)
    assert (
        mcif.Result.model_validate_json((output_directory / row["folder"] / "result.json").read_bytes()).review is None
    )
    post_revision(rejected=[lesion["tracking_uid"]], based_on=2)
    row, lesions = run_remote_batch()
    assert (row["revision"], row["job_id"], lesions, len(service.find_jobs(study))) == ("3", first["job_id"], [], 1)
    service.http.delete(f"/v1/jobs/{first['job_id']}").raise_for_status()
    assert run_remote_batch() == (row, [])


def test_changed_threshold_of_service_model_changes_fingerprint(service):
    directory = write_test_bundle(service.models_dir / "new").rename(service.models_dir / "rethresholded")
    try:
        before = RemoteExecutor(mcif.Client(service.url), directory.name, 1).model_fingerprint
        manifest = json.loads((directory / "manifest.json").read_text())
        manifest["thresholds"]["lesion"] = 0.9
        (directory / "manifest.json").write_text(json.dumps(manifest))
        assert RemoteExecutor(mcif.Client(service.url), directory.name, 1).model_fingerprint != before
    finally:
        shutil.rmtree(directory)
        (service.models_dir / "new").rmdir()


def test_large_batch_uses_constant_memory_and_resumes_after_kill(full_run, tmp_path):
    if not full_run:
        pytest.skip("takes minutes; run with --full")
    output_directory, command = tmp_path / "out", ("batch", tmp_path / "in", "--out", tmp_path / "out", "--at-once", 1)
    for number in range(200):
        study = studies.set_attributes(studies.make_slab_study(half_length_mm=8), PatientID=f"{number:03}")
        damaged = [*study, studies.encode_instance(study[0])[:200]]
        bad = {10: studies.filter_modality(study, "PT"), 70: damaged, 150: damaged}
        studies.save_files(bad.get(number, study), tmp_path / "in" / str(number))

    def measure_rss_after(row_count):
        """Return the total RSS of the batch and its subprocesses once studies.csv has `row_count` results."""
        wait_until(lambda: len(list_finished_rows(output_directory)) >= row_count, 900)
        parent = psutil.Process(batch.pid)
        return sum(process.memory_info().rss for process in (parent, *parent.children()))

    with run_in_background(sys.executable, "-m", "service", *command, cwd=ROOT) as batch:
        early_rss, late_rss = measure_rss_after(20), measure_rss_after(100)
    assert late_rss < 1.1 * early_rss
    succeeded_directories, saved_results = (
        {row["folder"] for row in read_table(output_directory) if row["status"] == "succeeded"},
        read_results(output_directory),
    )
    assert run_cli(*command).exit_code == 1
    assert Counter(row["status"] for row in read_table(output_directory)) == {"succeeded": 197, "failed": 3}
    reanalysed = {path.parent.name for path, content in saved_results.items() if path.read_bytes() != content}
    assert (len(succeeded_directories) >= 98, reanalysed & succeeded_directories, len(reanalysed) <= 1) == (
        True,
        set(),
        True,
    )


def test_subprocess_crash_fails_one_study_and_killed_batch_resumes(tmp_path):
    output_directory, command = tmp_path / "out", ("batch", tmp_path / "in", "--out", tmp_path / "out", "--at-once", 1)
    for patient_id in "abc":
        studies.save_files(make_study(patient_id), tmp_path / "in" / patient_id)

    def list_inference_processes():
        return [
            process for process in psutil.Process(batch.pid).children() if "--multiprocessing-fork" in process.cmdline()
        ]

    with run_in_background(sys.executable, "-m", "service", *command, cwd=ROOT) as batch:
        os.kill(wait_until(list_inference_processes)[0].pid, signal.SIGKILL)
        wait_until(lambda: len(list_finished_rows(output_directory)) >= 2, 200)
        (inference_process,) = list_inference_processes()
    wait_until(lambda: not inference_process.is_running() or inference_process.status() == psutil.STATUS_ZOMBIE)
    crashed, *completed = read_table(output_directory)
    assert [row["status"] for row in completed] == ["succeeded", "pending"]
    assert (crashed["error_code"], completed[0]["status"]) == ("study_crashed", "succeeded")
    saved_results = {
        path: content
        for path, content in read_results(output_directory).items()
        if path.parent.name == completed[0]["folder"]
    }
    assert run_cli(*command).exit_code == 0
    assert [(row["patient_id"], row["status"]) for row in read_table(output_directory)] == [
        (name, "succeeded") for name in "abc"
    ]
    assert saved_results
    assert saved_results.items() <= read_results(output_directory).items()
