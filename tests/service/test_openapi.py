import importlib
import io
import sys

import pytest

from tests.processes import Service, require_executable, run_command


def test_generated_client_uploads_polls_and_downloads(service, small_zip, tmp_path, monkeypatch):
    (tmp_path / "config.yml").write_text("post_hooks: []")
    options = ("--meta", "none", "--output-path", tmp_path / "generated", "--config", tmp_path / "config.yml")
    generator = (require_executable("uv"), "tool", "run", "--python", sys.executable, "openapi-python-client@0.29.1")
    run_command(*generator, "generate", "--url", f"{service.url}/openapi.json", *options)
    monkeypatch.syspath_prepend(tmp_path)
    package, models, types, create, poll, result, artifact = (
        importlib.import_module(f"generated{name}")
        for name in (
            "",
            ".models",
            ".types",
            ".api.jobs.create_job",
            ".api.jobs.get_job",
            ".api.results.get_result",
            ".api.results.get_artifact",
        )
    )
    client = package.Client(service.url)
    job = create.sync(
        client=client, body=models.CreateJobFilesBody(files=[types.File(io.BytesIO(small_zip), "study.zip")])
    )
    assert poll.sync(job.id, client=client, wait=100).status == "succeeded"
    assert result.sync(job.id, client=client).lesions[0].side == "right"
    assert artifact.sync(job.id, "seg.dcm", client=client).payload.read()[128:132] == b"DICM"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_mismatch(small_zip, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Service(tmp_path / "data", api_key=None) as service:
        command = (
            require_executable("schemathesis"),
            "run",
            f"{service.url}/openapi.json",
            "--checks",
            checks,
            "--seed",
            1,
            "--max-examples",
            12,
        )
        run_command(*command, "--phases", "examples,fuzzing", cwd=tmp_path)
        # Repeat with an existing job, because generated IDs only produce 404.
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\nid = "{service.analyse(small_zip)["id"]}"\n')
        run_command(
            *command,
            "--phases",
            "examples,fuzzing",
            "--include-path-regex",
            "id",
            "--exclude-method",
            "DELETE",
            cwd=tmp_path,
        )
