"""The Store implementation for an S3 bucket."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from workers.storage.store import Store, StoreOutageError, run_concurrently

TRANSFER_CONFIG = TransferConfig(max_concurrency=4)
# An empty object under this prefix marks each key that has had a multipart upload. MinIO lists uploads only by key.
UPLOAD_MARKERS_PREFIX = "multipart-uploads/"


class S3Store(Store):
    def __init__(self, bucket: str, endpoint_url: str | None) -> None:
        # Without credentials boto3 would query the instance metadata service, which is not a configured peer.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        if os.environ.get("AWS_CA_BUNDLE") == "":  # as Compose passes it; boto3 would not verify certificates
            del os.environ["AWS_CA_BUNDLE"]
        config = Config(connect_timeout=5, read_timeout=60, retries={"mode": "standard"}, max_pool_connections=50)
        self._bucket = bucket
        self._client = boto3.client("s3", endpoint_url=endpoint_url, config=config)
        self._client.meta.events.register("before-parameter-build.s3.CreateMultipartUpload", self._mark_upload)

    def put_copies(self, files: Mapping[str, Path]) -> None:
        _run_requests(
            files, lambda key: self._client.upload_file(str(files[key]), self._bucket, key, Config=TRANSFER_CONFIG)
        )

    def open(self, key: str) -> BinaryIO:
        with _translate_errors():
            return self._client.get_object(Bucket=self._bucket, Key=key)["Body"]

    def read(self, key: str) -> bytes:
        with _translate_errors():  # the connection can also fail while the body is read
            return super().read(key)

    def list_files(self, prefix: str) -> list[str]:
        return [
            entry["Key"].removeprefix(prefix)
            for entry in self._list_entries("list_objects_v2", "Contents", Prefix=prefix)
        ]

    def fetch(self, prefix: str, scratch_directory: Path) -> list[Path]:
        names = self.list_files(prefix)
        _run_requests(
            names,
            lambda name: self._client.download_file(
                self._bucket, prefix + name, str(scratch_directory / name), Config=TRANSFER_CONFIG
            ),
        )
        return [scratch_directory / name for name in names]

    def copy(self, names: list[str], source: str, target: str) -> None:
        _run_requests(
            names,
            lambda name: self._client.copy({"Bucket": self._bucket, "Key": source + name}, self._bucket, target + name),
        )

    def list_directories(self, prefix: str) -> list[str]:
        entries = self._list_entries("list_objects_v2", "CommonPrefixes", Prefix=prefix, Delimiter="/")
        return [entry["Prefix"].removeprefix(prefix).rstrip("/") for entry in entries]

    def remove(self, keys: list[str]) -> None:
        _run_requests(keys, lambda key: self._client.delete_object(Bucket=self._bucket, Key=key))

    def erase(self, prefix: str) -> bool:
        self.remove(keys := [prefix + name for name in self.list_files(prefix)])
        # A process killed during a multipart upload leaves parts that object listings do not show.
        marked_keys = [prefix + name for name in self.list_files(UPLOAD_MARKERS_PREFIX + prefix)]
        uploads = {
            upload["UploadId"]: upload["Key"]
            for query in ({}, *({"Prefix": key} for key in marked_keys))
            for upload in self._list_entries("list_multipart_uploads", "Uploads", **query)
            if upload["Key"].startswith(prefix)
        }
        for upload_id, key in uploads.items():
            with _translate_errors(), suppress(self._client.exceptions.NoSuchUpload):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)
        self.remove([UPLOAD_MARKERS_PREFIX + key for key in marked_keys])
        return bool(keys or uploads)

    def check_health(self) -> None:
        with _translate_errors():
            self._client.head_bucket(Bucket=self._bucket)

    def _mark_upload(self, params: dict[str, str], **_: object) -> None:
        self._client.put_object(Bucket=self._bucket, Key=UPLOAD_MARKERS_PREFIX + params["Key"])

    def _list_entries(self, operation: str, field: str, **query: str) -> list[dict[str, str]]:
        with _translate_errors():
            pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, **query)
            return [entry for page in pages for entry in page.get(field, [])]


def _run_requests(names: Collection[str], request: Callable[[str], object]) -> None:
    with _translate_errors():
        run_concurrently(request, names)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, Boto3Error, ClientError) as error:
        if isinstance(error, ClientError) and _is_missing_key(error):
            raise FileNotFoundError("The S3 store has no such file.") from error
        raise StoreOutageError(f"The S3 store is unavailable: {error}") from error


def _is_missing_key(error: ClientError) -> bool:
    # A download or a copy starts with a HEAD request, whose response has no body with an error code.
    code = error.response["Error"].get("Code")
    return code == "NoSuchKey" or (error.operation_name, code) == ("HeadObject", "404")
