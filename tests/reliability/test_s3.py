import json
import os
from contextlib import ExitStack, contextmanager

import boto3
import httpx
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from model_core.errors.commands import StartFailedError
from tests import studies
from tests.processes import Service, find_free_port, require_executable, run_in_background, run_shared_redis, wait_until
from tests.studies import RELATED_HEADERS, filter_modality
from workers.storage.s3_store import UPLOAD_MARKERS_PREFIX, S3Store
from workers.storage.store import StoreOutageError

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}


@pytest.fixture
def s3(tmp_path):
    """SeaweedFS, with an empty bucket."""
    os.environ.update(CREDENTIALS)
    ports = {
        f"{part}.port{suffix}": find_free_port()
        for part in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    identity = {
        "name": "test",
        "actions": ["Admin", "Read", "Write", "List"],
        "credentials": [{"accessKey": "test", "secretKey": "test-secret"}],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {"dir": tmp_path, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": tmp_path / "s3.json"}
    options |= {"master.volumeSizeLimitMB": 64, "volume.max": 20, "master.telemetry": "false", "s3.port.iceberg": 0}
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with run_in_background(
        require_executable("weed"),
        "server",
        "-s3",
        *(f"-{name}={value}" for name, value in options.items()),
        cwd=tmp_path,
    ):
        wait_until(lambda: httpx.get(url).status_code)
        client = boto3.client(
            "s3",
            endpoint_url=url,
            aws_access_key_id="test",
            aws_secret_access_key="test-secret",
            region_name="us-east-1",
        )
        wait_until(lambda: _try_create_bucket(client))
        yield client


@pytest.fixture
def minio(tmp_path):
    """A function that starts MinIO, with a bucket whose content persists between starts."""
    os.environ.update(CREDENTIALS)

    @contextmanager
    def run_minio():
        address = f"127.0.0.1:{find_free_port()}"
        variables = {"ROOT_USER": "test", "ROOT_PASSWORD": "test-secret", "BROWSER": "off", "UPDATE": "off"}
        environment = os.environ | {f"MINIO_{name}": value for name, value in variables.items()} | {"HOME": tmp_path}
        (tmp_path / "drive" / "mcif").mkdir(parents=True, exist_ok=True)
        command = require_executable("minio"), "server", "--address", address, tmp_path / "drive"
        with run_in_background(*command, env=environment):
            wait_until(lambda: httpx.get(f"http://{address}/minio/health/cluster").is_success)
            yield S3Store("mcif", f"http://{address}")

    return run_minio


def test_minio_erases_incomplete_uploads(minio):
    def count_uploads(store, key):
        return len(store._client.list_multipart_uploads(Bucket="mcif", Prefix=key).get("Uploads", []))

    keys = ["jobs/1/in/upload.zip", "jobs/2/in/upload.zip", "jobs/1/in/unmarked"]
    with minio() as store:  # a restart empties MinIO's listing of all uploads
        for key in keys[:2]:
            store._client.create_multipart_upload(Bucket="mcif", Key=key)
    with minio() as store:
        boto3.client("s3", endpoint_url=store._client.meta.endpoint_url).create_multipart_upload(
            Bucket="mcif", Key=keys[2]
        )
        assert [count_uploads(store, key) for key in keys] == [1, 1, 1]
        assert store.erase("jobs/1/")
        assert [count_uploads(store, key) for key in keys] == [0, 1, 0]
        assert store.list_files("") == [UPLOAD_MARKERS_PREFIX + keys[1]]
        check_missing_key_is_not_an_outage(store)


def check_missing_key_is_not_an_outage(store):
    with pytest.raises(FileNotFoundError):
        store.read("jobs/3/missing")
    with pytest.raises(FileNotFoundError):
        store.copy(["missing"], "jobs/3/", "jobs/4/")
    with pytest.raises(StoreOutageError):
        S3Store("missing", store._client.meta.endpoint_url).check_health()


def test_empty_ca_bundle_does_not_disable_verification():
    os.environ.update(CREDENTIALS, AWS_CA_BUNDLE="")
    assert S3Store("mcif", "https://127.0.0.1")._client._endpoint.http_session._verify


def _try_create_bucket(client):
    try:
        return client.create_bucket(Bucket="mcif")
    except BotoCoreError, ClientError:
        return None


@pytest.mark.slow
def test_two_services_cooperate_through_redis_and_s3(s3, small_zip, tmp_path):
    with ExitStack() as stack:
        redis_url = stack.enter_context(run_shared_redis(tmp_path / "redis", find_free_port()))
        shared_settings = {
            "redis_url": redis_url,
            "s3_bucket": "mcif",
            "s3_endpoint_url": s3.meta.endpoint_url,
            "quiet_seconds": 1,
            "api_key": "one key",
        }
        first, second = (
            stack.enter_context(Service(tmp_path / name, **shared_settings)) for name in ("first", "second")
        )
        wait_until(lambda: first.http.get("/readyz").json().get("workers") == 2)
        jobs = [second.wait_for_job(job) for job in [service.submit(small_zip) for service in (first, second) * 3]]
        assert {len(first.fetch(job, "result").json()["lesions"]) for job in jobs} == {1}
        assert all(list(service.read_events("work_started")) for service in (first, second))
        instances = studies.make_slab_study()
        for service, modality in ((first, "CT"), (second, "PT")):
            service.http.post(
                "/dicomweb/studies",
                content=studies.build_multipart_related(filter_modality(instances, modality)),
                headers=RELATED_HEADERS,
            ).raise_for_status()
            pushed = service.wait_for_job(service.find_jobs(instances)[0])
        assert first.fetch(pushed, "suv.nii.gz").content
        s3.create_multipart_upload(Bucket="mcif", Key=f"jobs/{pushed['id']}/in/unfinished")
        assert s3.list_multipart_uploads(Bucket="mcif")["Uploads"]
        assert set(S3Store("mcif", s3.meta.endpoint_url).list_directories("jobs/")) >= {job["id"] for job in jobs}
        second.http.delete(pushed["links"]["self"])
        assert "Contents" not in s3.list_objects_v2(Bucket="mcif", Prefix=f"jobs/{pushed['id']}/")
        assert not s3.list_multipart_uploads(Bucket="mcif").get("Uploads")
        assert not list(tmp_path.glob("*/jobs"))
        check_missing_key_is_not_an_outage(S3Store("mcif", s3.meta.endpoint_url))
        third = stack.enter_context(Service(tmp_path / "third", **shared_settings | {"redis_url": None}))
        with pytest.raises(StartFailedError, match="store_in_use"):
            assert not third.url
