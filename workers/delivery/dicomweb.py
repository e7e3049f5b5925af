"""Send results by STOW-RS, and fetch studies by WADO-RS (DICOM PS3.18, 10.5 and 10.4)."""

import io
import json
import secrets
import tempfile
import zipfile
from contextlib import AbstractContextManager, closing
from http import HTTPStatus
from pathlib import Path
from xml.etree import ElementTree

import pydicom
from pydicom.uid import ExplicitVRLittleEndian

from model_core.dicom.parsing.instances import read_header
from model_core.io.input_files import InputFile
from model_core.outputs.artifact_names import DICOM
from model_core.progress import ProgressCallback
from workers.delivery.http import (
    IncompleteResponseError,
    PeerStatusError,
    PeerUnreachableError,
    StreamedResponse,
    stream_request,
)
from workers.delivery.transfer import PeerError
from workers.errors import (
    EmptyUploadError,
    InvalidMultipartError,
    SourceOutageError,
    SourceUnavailableError,
    TruncatedUploadError,
    WrongStudyFetchedError,
)
from workers.settings import DicomWebSource, Settings, StowRsDestination
from workers.storage.spool import DirectorySpool

MAX_STOW_RESPONSE_BYTES = 4 * 2**20
BUSY_STATUSES = {408, 429, 502, 503, 504}
JSON_MEDIA_TYPES = {"application/dicom+json", "application/json"}
XML_MEDIA_TYPES = {"application/dicom+xml", "application/xml"}


def send_stow_rs(settings: Settings, destination: StowRsDestination, files: list[bytes]) -> None:
    """Send DICOM `files` in one request. Raise PeerError unless the response lists every instance as stored."""
    instance_uids = [pydicom.dcmread(io.BytesIO(file), stop_before_pixels=True).SOPInstanceUID for file in files]
    with open_stow_request(settings, destination, files) as response:
        content = response.read(MAX_STOW_RESPONSE_BYTES)
    try:
        stored_uids = _parse_stored_uids(response.content_type, content)
    except Exception as error:  # pydicom raises many exception types for malformed input
        raise PeerError("The response is not a STOW-RS response. Check the destination's URL.") from error
    if missing_count := sum(uid not in stored_uids for uid in instance_uids):
        raise PeerError(f"The STOW-RS response does not list {missing_count} of {len(files)} instances as stored.")


def open_stow_request(
    settings: Settings, destination: StowRsDestination, files: list[bytes]
) -> AbstractContextManager[StreamedResponse]:
    boundary = secrets.token_hex(16)
    part_header = f"--{boundary}\r\nContent-Type: {DICOM}\r\n\r\n".encode()
    chunks = [chunk for file in files for chunk in (part_header, file, b"\r\n")]
    body = b"".join([*chunks, f"--{boundary}--\r\n".encode()])
    content_type = f'multipart/related; type="{DICOM}"; boundary="{boundary}"'
    headers = {"Content-Type": content_type, "Accept": "application/dicom+json"}
    return stream_request(settings, destination, "POST", "/studies", headers, body)


def _parse_stored_uids(content_type: str, content: bytes) -> set[str]:
    """Return the SOP Instance UIDs that a STOW-RS response lists as stored and does not list as failed."""
    media_type, content = content_type.partition(";")[0].strip().lower(), content.strip()
    if media_type not in JSON_MEDIA_TYPES | XML_MEDIA_TYPES:
        raise ValueError(f"Expected a JSON or XML media type, got {media_type!r}.")
    parse_uids = _parse_json_uids if media_type in JSON_MEDIA_TYPES else _parse_xml_uids
    return parse_uids(content, "ReferencedSOPSequence") - parse_uids(content, "FailedSOPSequence")


def _parse_json_uids(content: bytes, sequence_keyword: str) -> set[str]:
    document = json.loads(content)
    if isinstance(document, list):  # some servers wrap the data set in an array
        (document,) = document
    items = pydicom.Dataset.from_json(document).get(sequence_keyword) or ()
    return {item.get("ReferencedSOPInstanceUID") for item in items}


def _parse_xml_uids(content: bytes, sequence_keyword: str) -> set[str]:
    # DicomAttribute/Item/DicomAttribute/Value of the Native DICOM Model (PS3.19), with or without its namespace.
    path = f"*[@keyword='{sequence_keyword}']/*/*[@keyword='ReferencedSOPInstanceUID']/*"
    return {(value.text or "").strip() for value in ElementTree.fromstring(content).iterfind(path)}


def fetch_study(settings: Settings, source: str, study_uid: str, path: Path, progress: ProgressCallback) -> None:
    """Retrieve a study from the configured `source` by WADO-RS into a zip at `path`.

    Explicit VR Little Endian is requested first, because it decodes exactly, and any transfer syntax second.
    Raise SourceOutageError if a retry may succeed, otherwise SourceUnavailableError.
    """
    errors = []
    for syntax in (ExplicitVRLittleEndian, "*"):
        try:
            return _retrieve_study(settings, settings.sources[source], study_uid, syntax, path, progress)
        except PeerError as error:
            errors.append(error)
            if _is_unavailable(error):
                break
    raise build_source_error(f"The study could not be fetched from {source}.", errors)


def build_source_error(detail: str, errors: list[PeerError]) -> SourceOutageError | SourceUnavailableError:
    if transient_errors := [error for error in errors if _is_transient(error)]:
        return SourceOutageError(f"{detail} {transient_errors[-1]}")
    return SourceUnavailableError(f"{detail} {errors[-1]}")


def _is_unavailable(error: PeerError) -> bool:
    return isinstance(error, PeerUnreachableError) or (
        isinstance(error, PeerStatusError) and error.status in BUSY_STATUSES
    )


def _is_transient(error: PeerError) -> bool:
    is_server_error = isinstance(error, PeerStatusError) and error.status == HTTPStatus.INTERNAL_SERVER_ERROR
    return _is_unavailable(error) or is_server_error or isinstance(error, IncompleteResponseError)


def _retrieve_study(
    settings: Settings, peer: DicomWebSource, study_uid: str, syntax: str, path: Path, progress: ProgressCallback
) -> None:
    accept = {"Accept": f'multipart/related; type="{DICOM}"; transfer-syntax={syntax}'}
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        try:
            with stream_request(settings, peer, "GET", f"/studies/{study_uid}", accept) as response:
                if response.status != HTTPStatus.OK:
                    raise PeerError(f"The server has none or only part of the study (HTTP {response.status}).")
                with closing(DirectorySpool(Path(directory), settings, response.content_type)) as spool:
                    for chunk in response.chunks:
                        progress("fetch", 0.0)
                        spool.write_chunk(chunk)
                    spool.finish()
        except TruncatedUploadError as error:
            raise IncompleteResponseError("The response ended before its closing multipart boundary.") from error
        except (EmptyUploadError, InvalidMultipartError) as error:
            raise PeerError("The response is not a WADO-RS response. Check the source's URL.") from error
        _zip_instances(spool.files, study_uid, path, progress)


def _zip_instances(files: list[InputFile], study_uid: str, path: Path, progress: ProgressCallback) -> None:
    """Zip the DICOM instances to `path`, and raise if one belongs to another study.

    Other parts, such as archives, are dropped because their study cannot be verified.
    """
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for file in files:
            progress("fetch", 0.0)
            assert isinstance(file.content, Path)
            if (header := read_header(file)) is not None:
                if header.StudyInstanceUID != study_uid:
                    raise WrongStudyFetchedError("The source sent an instance of a study other than the requested one.")
                archive.write(file.content, file.name)
            file.content.unlink()
    if not archive.filelist:
        raise PeerError("The response contains no DICOM instance.")
