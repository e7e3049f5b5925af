"""Lint the deployment files and run their commands as local processes, without a container engine."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import httpx
import kubernetes_validate
import yaml

from service.transport_security import require_tls_unless_loopback
from tests.processes import ROOT, find_free_port, require_executable, run_command, run_in_background, wait_until
from tests.studies import ZIP_HEADERS
from workers.jobs.connection import connect_redis
from workers.jobs.job_queue import JobQueue
from workers.settings import Settings, load_settings


def test_dockerfile_passes_lint_and_pins_onnxruntime():
    run_command(require_executable("hadolint"), ROOT / "Dockerfile")
    (pin,) = re.findall(r"onnxruntime==\S+", (ROOT / "Dockerfile").read_text())
    assert pin.replace("==", "-gpu==") in (ROOT / "constraints.txt").read_text()


def load_compose_services(*options, **variables):
    """Return the services from `docker-compose config`, with `variables` in its environment."""
    secrets = {"MCIF_API_KEY": "a-key", "REDIS_PASSWORD": "password"}
    command = (require_executable("docker-compose"), *options, "--profile", "*", "config", "--format", "json")
    return json.loads(run_command(*command, cwd=ROOT, env=os.environ | secrets | variables))["services"]


def test_compose_builds_each_image_once_and_passes_every_setting():
    fixed_settings = {"host", "port", "data_dir", "workers", "redis_url"}
    variables = {f"MCIF_{name.upper()}": f"the {name}" for name in Settings.model_fields.keys() - fixed_settings}
    variables |= {"AWS_CA_BUNDLE": "/data/ca.pem", "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}
    services = load_compose_services(**variables)
    assert sorted(entry["image"] for entry in services.values() if "build" in entry) == ["mcif:cpu", "mcif:cuda"]
    for name, overrides in {"api": {}, "worker": {}, "gpu-worker": {"MCIF_DEVICE": "cuda"}}.items():
        assert (variables | overrides).items() - services[name]["environment"].items() == set()
        assert [(entry["source"], entry["target"]) for entry in services[name]["volumes"]] == [("data", "/data")]
    assert "https://" in services["api"]["healthcheck"]["test"][-1]


def test_compose_services_complete_job(small_zip, tmp_path):
    services = load_compose_services("--env-file", "deploy/orthanc.env")
    assert json.loads(services["orthanc"]["environment"]["ORTHANC_JSON"])["DicomModalities"]["mcif"][2] == 11112
    with mock.patch.dict(os.environ, services["api"]["environment"], MCIF_HOST="0.0.0.0"):  # as in the Dockerfile
        require_tls_unless_loopback(load_settings())
    http_port, redis_port = find_free_port(), find_free_port()

    def replace_ports(text):
        return (
            text.replace("@redis:6379", f"@127.0.0.1:{redis_port}")
            .replace(":8000", f":{http_port}")
            .replace("redis-cli", f"redis-cli -p {redis_port}")
        )

    def build_environment(name):
        local_variables = {
            "MCIF_PORT": str(http_port),
            "MCIF_DICOM_PORT": str(find_free_port()),
            "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
        }
        return (
            os.environ
            | {variable: replace_ports(value) for variable, value in services[name]["environment"].items()}
            | local_variables
        )

    def is_healthy(name):
        check_type, *check = map(replace_ports, services[name]["healthcheck"]["test"])
        return (
            subprocess.run(
                check, shell=check_type == "CMD-SHELL", env=build_environment(name), capture_output=True, check=False
            ).returncode
            == 0
        )

    with ExitStack() as stack:
        stack.enter_context(
            run_in_background(
                require_executable("redis-server"),
                *services["redis"]["command"][1:],
                "--port",
                redis_port,
                "--bind",
                "127.0.0.1",
                cwd=tmp_path,
            )
        )
        wait_until(lambda: is_healthy("redis"))
        for name in ("api", "worker"):
            assert not is_healthy(name)
            stack.enter_context(
                run_in_background(require_executable("mcif"), *services[name]["command"], env=build_environment(name))
            )
            wait_until(lambda: is_healthy(name))  # noqa: B023
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{http_port}", headers={"Authorization": "Bearer a-key"}, timeout=100
        )
        job = client.post("/v1/jobs", content=small_zip, headers=ZIP_HEADERS).headers["Location"]
        assert client.get(job, params={"wait": 90}).json()["status"] == "succeeded"


def load_manifests(check_type=None):
    objects = [
        manifest for path in ROOT.glob("deploy/kubernetes/*.yml") for manifest in yaml.safe_load_all(path.read_text())
    ]
    return [manifest for manifest in objects if check_type in (None, manifest["kind"])]


def test_kubernetes_manifests_are_valid_and_scale_on_queues():
    for manifest in load_manifests():
        if manifest["kind"] != "ScaledObject":
            kubernetes_validate.validate(manifest, "1.33", strict=True)
    queue, (scaling,) = JobQueue(connect_redis("redis://127.0.0.1")), load_manifests("ScaledObject")
    list_names = [trigger["metadata"]["listName"] for trigger in scaling["spec"]["triggers"]]
    assert list_names == [queue.studies.key, queue.files.key]


def test_pods_share_keys_and_models_on_persistent_volume():
    (config,), (claim,) = load_manifests("ConfigMap"), load_manifests("PersistentVolumeClaim")
    os.environ.update(config["data"], MCIF_HOST="0.0.0.0")  # as in the Dockerfile
    require_tls_unless_loopback(settings := load_settings())
    assert (settings.s3_bucket, claim["spec"]["accessModes"]) == ("mcif", ["ReadWriteMany"])
    api, worker = (entry["spec"]["template"]["spec"] for entry in load_manifests("Deployment"))
    for pod in (api, worker):
        (container,) = pod["containers"]
        assert {"configMapRef": config["metadata"]} in container["envFrom"]
        (volume,) = (entry for entry in pod["volumes"] if "persistentVolumeClaim" in entry)
        (mount,) = (entry["mountPath"] for entry in container["volumeMounts"] if entry["name"] == volume["name"])
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert settings.keys_path.is_relative_to(mount)
        assert settings.audit_path.is_relative_to(mount)
        assert settings.catalog.models_dir.is_relative_to(mount)


def test_alert_rules_are_valid_and_use_existing_metrics(service):
    run_command(require_executable("promtool"), "check", "rules", ROOT / "deploy" / "alerts.yml")
    metrics = service.http.get("/metrics").text
    assert [
        name
        for name in re.findall(r"mcif_\w+", (ROOT / "deploy" / "alerts.yml").read_text())
        if f"TYPE {name} " not in metrics
    ] == []
