"""The HTTP client of an MCIF service, used as `mcif.Client` and by the CLI."""

import secrets
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack
from urllib.parse import quote

import httpx

from mcif.arguments import (
    AnalysisKwargs,
    AnyPath,
    Paths,
    Structures,
    StudyKwargs,
    build_measurement_request,
    flatten_paths,
    translate_os_errors,
)
from model_core.errors import McifError
from model_core.errors.commands import InvalidOptionError, ServiceUnreachableError
from model_core.errors.jobs import JobCancelledError
from model_core.errors.study import NoDicomError
from model_core.errors.validation import validate_model
from model_core.io.paths import walk_paths
from model_core.options import Options
from model_core.outputs.artifact_names import ARTIFACTS, RESULT, SUMMARY
from model_core.outputs.directory import OutputDirectory, has_user_edits, open_output_directory
from model_core.progress import ProgressCallback, ignore_progress
from model_core.result import Result
from model_core.system.tls import create_client_tls_context

MAX_ATTEMPTS = 6
MAX_RETRY_DELAY_SECONDS = 30
UPLOAD_BLOCK_BYTES = 2**20
UPLOAD_PROGRESS_FRACTION = 0.2  # the part of the reported progress that the upload accounts for

JobJson = dict[str, Any]
FormPart = tuple[str, Path]  # a multipart field's name and its file


class Client:
    """A client of the service at `url`. `key` is an API key, and `ca_file` a private CA certificate to trust."""

    def __init__(self, url: str, key: str | None = None, ca_file: AnyPath | None = None) -> None:
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        ssl_context = create_client_tls_context(ca_file)
        try:
            # trust_env=False ignores proxy variables, so patient images never pass through a proxy unintentionally.
            self._http = httpx.Client(
                base_url=url,
                headers=headers,
                verify=ssl_context,
                timeout=httpx.Timeout(120, connect=10),
                trust_env=False,
            )
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise InvalidOptionError(f"--url or the API key is not valid: {error}.") from error
        self._has_responded = False

    @translate_os_errors()
    def analyse(
        self,
        *paths: Paths,
        deliver_to: Iterable[str] = (),
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[AnalysisKwargs],
    ) -> RemoteAnalysis:
        """Upload one study's DICOM directories, files or archives, and wait for its job to succeed."""
        query, parts = _build_query(options, deliver_to), _collect_study_parts(paths)
        if len(parts) == 1 and zipfile.is_zipfile(path := parts[0][1]):
            body = _UploadBody("application/zip", [path], progress)  # a form would be stored as a zip around this one
        else:
            body = _build_form(parts, progress)
        return self._submit_job("/v1/jobs", query, body, progress)

    @translate_os_errors()
    def measure(
        self,
        *paths: Paths,
        mask: AnyPath | None = None,
        structure: Structures = (),
        at: Sequence[float] | Iterable[Sequence[float]] = (),
        rule: str | None = None,
        deliver_to: Iterable[str] = (),
        progress: ProgressCallback = ignore_progress,
        **options: Unpack[StudyKwargs],
    ) -> RemoteAnalysis:
        """Upload a DICOM study and measure a mask or seed points on it. The arguments are those of `mcif.measure`."""
        request = build_measurement_request(structure, at, rule, has_mask=mask is not None)
        query = _build_query(options, deliver_to) | ({"rule": request.rule} if request.rule else {})
        query |= {"at": [",".join(map(str, point)) for point in request.at], "structure": request.structures}
        parts = _collect_study_parts(paths) + ([("mask", Path(mask))] if mask else [])
        return self._submit_job("/v1/measurements", query, _build_form(parts, progress), progress)

    def analysis(self, job_id: str) -> RemoteAnalysis:
        """Return the latest revision of an existing job, waiting for the job if it has not finished."""
        return self._wait_for_job(self.request("GET", f"/v1/jobs/{quote(job_id, safe='')}"))

    def _submit_job(
        self, path: str, query: dict[str, Any], body: _UploadBody, progress: ProgressCallback
    ) -> RemoteAnalysis:
        headers = {"Content-Type": body.content_type, "Idempotency-Key": secrets.token_hex(16)}
        return self._wait_for_job(self.request("POST", path, params=query, headers=headers, content=body), progress)

    def _wait_for_job(self, response: httpx.Response, progress: ProgressCallback = ignore_progress) -> RemoteAnalysis:
        job: JobJson = response.json()
        while job["status"] in ("queued", "running"):
            progress(job["stage"], UPLOAD_PROGRESS_FRACTION + (1 - UPLOAD_PROGRESS_FRACTION) * job["progress"])
            job = self.request("GET", job["links"]["self"], params={"wait": 0.5}).json()
        if job["status"] != "succeeded":
            raise McifError.from_code(**job["error"]) if job["error"] else JobCancelledError("The job was cancelled.")
        return RemoteAnalysis(self, job)

    def jobs(self, **filters: str) -> Iterator[JobJson]:
        """Yield the jobs that match `filters`, the query parameters of GET /v1/jobs, newest first."""
        cursor: dict[str, str] = {}
        while True:
            page = self.request("GET", "/v1/jobs", params=filters | cursor | {"limit": 1000}).json()
            yield from page["jobs"]
            if page["next"] is None:
                return
            cursor = {"cursor": page["next"]}

    def request(self, method: str, path: str, **request_options: Any) -> httpx.Response:
        """Send a request to any route, and raise `mcif.Error` unless it succeeds.

        HTTP 429 and 503 are retried, and so are transport errors once the service has been reached.
        """
        for remaining_attempts in reversed(range(MAX_ATTEMPTS)):
            try:
                response = self._http.request(method, path, **request_options)
            except httpx.TransportError as error:
                has_connected = self._has_responded or not isinstance(
                    error, httpx.ConnectError | httpx.UnsupportedProtocol | httpx.ConnectTimeout
                )
                if not remaining_attempts or not has_connected:
                    raise ServiceUnreachableError(f"{self._http.base_url} is unreachable: {error}") from error
                time.sleep(MAX_ATTEMPTS - remaining_attempts)
                continue
            self._has_responded = True
            if not remaining_attempts or response.status_code not in (429, 503):
                break
            time.sleep(min(float(response.headers.get("Retry-After", 5)), MAX_RETRY_DELAY_SECONDS))
        if response.is_success:
            return response
        if response.headers.get("Content-Type") == "application/problem+json":
            raise McifError.from_code(response.json()["code"], response.json()["detail"])
        raise ServiceUnreachableError(
            f"{self._http.base_url} returned HTTP {response.status_code} without an MCIF error body. Check the URL."
        )


@dataclass(frozen=True, repr=False)
class RemoteAnalysis:
    """One revision of a succeeded job. Its artifacts are downloaded on demand."""

    client: Client
    job: JobJson

    @cached_property
    def result(self) -> Result:
        return Result.model_validate_json(self.fetch(RESULT))

    def fetch(self, name: str) -> bytes:
        """Download one artifact, such as seg.dcm."""
        path, revision = f"{self.job['links']['self']}/artifacts/{quote(name, safe='')}", len(self.job["revisions"])
        return self.client.request("GET", path, params={"revision": revision}).content

    @translate_os_errors()
    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Download the artifacts to the directory `folder`, as `mcif submit` does, and return its path.

        A model's result replaces a reader's only with `overwrite`.
        """
        overwrite = overwrite or has_user_edits(self.result)
        with open_output_directory(Path(folder), ARTIFACTS, overwrite=overwrite) as output_directory:
            self.write_to(output_directory)
        return Path(folder)

    def write_to(self, output_directory: OutputDirectory) -> Result:
        output_directory.set_study(self.job["study_instance_uid"], self.result.study.patient_id)
        for name in ARTIFACTS.keys() & self.job["links"].keys():
            (output_directory.staging_path / name).write_bytes(self.fetch(name))
        return self.result

    def __repr__(self) -> str:
        return f"<mcif.RemoteAnalysis of job {self.job['id']}>"

    def _repr_png_(self) -> bytes:
        return self.fetch(SUMMARY)


def _build_query(options: Mapping[str, object], deliver_to: Iterable[str]) -> dict[str, Any]:
    destinations = [deliver_to] if isinstance(deliver_to, str) else list(deliver_to)
    return validate_model(Options, **options).model_dump(exclude_defaults=True) | {"deliver_to": destinations}


def _collect_study_parts(paths: Iterable[Paths]) -> list[FormPart]:
    if parts := [("files", path) for path in walk_paths(flatten_paths(paths))]:
        return parts
    raise NoDicomError("The given paths contain no files to upload.")


def _build_form(parts: list[FormPart], progress: ProgressCallback) -> _UploadBody:
    boundary, segments = secrets.token_hex(16), list[bytes | Path]()
    for field, path in parts:
        name = quote(path.name, errors="replace")[-200:]
        header = f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"; filename="{name}"\r\n\r\n'
        segments += [header.encode(), path, b"\r\n"]
    segments.append(f"--{boundary}--\r\n".encode())
    return _UploadBody(f"multipart/form-data; boundary={boundary}", segments, progress)


@dataclass(frozen=True)
class _UploadBody:
    """A streaming request body. It opens one file at a time, and can be iterated again for a retry."""

    content_type: str
    segments: list[bytes | Path]
    progress: ProgressCallback

    def __iter__(self) -> Iterator[bytes]:
        """Yield blocks of about UPLOAD_BLOCK_BYTES, since each block costs system calls on both sides."""
        total_bytes = sum(segment.stat().st_size for segment in self.segments if isinstance(segment, Path))
        chunks, read_bytes, sent_bytes = [], 0, 0
        for chunk in self._read_chunks():
            chunks.append(chunk)
            if (read_bytes := read_bytes + len(chunk)) - sent_bytes >= UPLOAD_BLOCK_BYTES:
                self.progress("upload", UPLOAD_PROGRESS_FRACTION * sent_bytes / max(total_bytes, read_bytes))
                yield b"".join(chunks)
                chunks, sent_bytes = [], read_bytes
        self.progress("upload", UPLOAD_PROGRESS_FRACTION)
        yield b"".join(chunks)

    def _read_chunks(self) -> Iterator[bytes]:
        for segment in self.segments:
            if isinstance(segment, bytes):
                yield segment
            else:
                with segment.open("rb", buffering=0) as file:
                    yield from iter(partial(file.read, UPLOAD_BLOCK_BYTES), b"")
