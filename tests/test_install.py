import os
import sys

from tests.processes import ROOT, require_executable, run_command


def test_demo_runs_from_wheel_and_git_without_torch_or_redis(full_run, tmp_path):
    """Only --full uses pip, which takes a minute longer than uv, and also installs from git."""
    run_command(require_executable("uv"), "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / "bin"
    pip = [scripts / "pip"] if full_run else [require_executable("uv"), "pip", "--quiet"]
    install = (*pip, "install", "--constraint", ROOT / "constraints.txt")
    sources = [[next(tmp_path.glob("*.whl"))]]
    if full_run and (ROOT / ".git").exists() and require_executable("git"):
        sources.append(["--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}"])
    for source in sources:
        run_command(*install, *source, cwd=ROOT, env=os.environ | {"VIRTUAL_ENV": str(tmp_path / "venv")})
        assert "2 lesions found" in run_command(
            scripts / "mcif", "demo", cwd=tmp_path, env=os.environ | {"PATH": str(scripts)}
        )
    packages = run_command(scripts / "pip", "list")
    assert ("torch" in packages, "pyjpegls" in packages) == (False, full_run)  # only pip compiles pyjpegls
