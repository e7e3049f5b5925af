"""CPU quotas, and the Windows branches of MCIF's own code, which run here on Linux."""

import io
import os
import sys
from types import SimpleNamespace

import pytest

from model_core.errors.files import OutputExistsError
from model_core.system import cores, files
from service.cli import console, remote, serving
from service.cli.main import main
from tests.processes import run_cli, run_cli_checked


@pytest.fixture
def windows(monkeypatch):
    for module in (files, remote, serving):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "service.temporary", None)


@pytest.mark.parametrize(
    ("contents", "expected_count"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "12800000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "125000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 3),
    ],
)
def test_core_count_follows_cgroup_quota(contents, expected_count, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(cores, "_core_limit", None)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cores.count_usable_cores() == expected_count


@pytest.mark.parametrize("arguments", [["serve"], ["worker"], ["doctor"], ["keys", "list"], ["audit"]])
def test_service_commands_report_unsupported_platform_on_windows(arguments, windows):
    result = run_cli(*arguments)
    assert (result.exit_code, "unsupported_platform" in result.stderr, "WSL" in result.stderr) == (1, True, True)


def test_demo_runs_without_service_on_windows(windows, tmp_path):
    assert "2 lesions found" in run_cli_checked("demo", "--out", tmp_path / "out")
    assert (tmp_path / "out" / "seg.dcm").exists()


def test_directory_lock_is_exclusive_on_windows(windows, tmp_path):
    with files.lock_directory(tmp_path), pytest.raises(OutputExistsError), files.lock_directory(tmp_path):
        pass
    with files.lock_directory(tmp_path):
        pass


def test_output_escapes_characters_outside_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    monkeypatch.setattr("service.cli.main.app", lambda prog_name: console.print_output("é 胸"))
    main()
    assert output.getvalue() == b"\xe9 \\u80f8\n"
