"""WADO-RS retrieval returns the complete requested study, in a transfer syntax that decodes exactly."""

import zipfile

import pytest

from model_core.errors import McifError
from tests import studies
from tests.pacs.fakes import serve_http_peer
from tests.processes import find_free_port
from workers.delivery.dicomweb import fetch_study
from workers.settings import Settings

MULTIPART = studies.RELATED_HEADERS["Content-Type"]
STUDY_UID = "1.2.3"


@pytest.fixture(scope="module")
def study_files():
    return [
        studies.encode_instance(instance)
        for instance in studies.set_attributes(studies.make_slab_study()[:3], StudyInstanceUID=STUDY_UID)
    ]


@pytest.fixture(scope="module")
def other_instances():
    return studies.make_slab_study()[:3]


@pytest.fixture
def fetch(tmp_path):
    def fetch(url, **settings):
        """Return the fetched files, or (error code, whether the error is retryable)."""
        source_settings = Settings(data_dir=tmp_path, sources={"pacs": {"url": url}}, **settings)
        try:
            fetch_study(source_settings, "pacs", STUDY_UID, tmp_path / "study.zip", lambda *_: None)
        except McifError as error:
            return error.code, error.is_transient
        with zipfile.ZipFile(tmp_path / "study.zip") as archive:
            return [archive.read(member) for member in archive.infolist()]

    return fetch


def get_requested_syntaxes(requests):
    return [request.headers["Accept"].partition("transfer-syntax=")[2] for request in requests]


def test_uncompressed_syntax_is_requested_first(fetch, study_files):
    with serve_http_peer(lambda _: (200, MULTIPART, studies.build_multipart_related(study_files))) as (url, requests):
        assert fetch(url) == study_files
    assert (requests[0].path, get_requested_syntaxes(requests)) == (
        f"/dicom-web/studies/{STUDY_UID}",
        ["1.2.840.10008.1.2.1"],
    )


@pytest.mark.parametrize("status", [206, 400, 406, 500])
def test_fetch_falls_back_to_any_syntax(status, fetch, study_files):
    with serve_http_peer(lambda request: (200 if "*" in request.headers["Accept"] else status, MULTIPART, body)) as (
        url,
        requests,
    ):
        body = studies.build_multipart_related(study_files)
        assert fetch(url) == study_files
    assert get_requested_syntaxes(requests) == ["1.2.840.10008.1.2.1", "*"]


@pytest.mark.parametrize("matching_count", [0, 3])
def test_instance_of_other_study_is_rejected(matching_count, fetch, study_files, other_instances):
    with serve_http_peer(
        lambda _: (200, MULTIPART, studies.build_multipart_related([*study_files[:matching_count], other_instances[0]]))
    ) as (url, _):
        assert fetch(url) == ("wrong_study_fetched", False)


def test_zip_part_is_dropped(fetch, study_files, other_instances):
    with serve_http_peer(
        lambda _: (200, MULTIPART, studies.build_multipart_related([*study_files, studies.build_zip(other_instances)]))
    ) as (url, _):
        assert fetch(url) == study_files


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_outage_status_is_retryable(status, fetch):
    with serve_http_peer(lambda _: (status, "text/plain", b"")) as (url, _):
        assert fetch(url) == ("source_outage", True)


def test_refused_connection_timeout_and_truncation_are_retryable(fetch, study_files):
    assert fetch(f"http://127.0.0.1:{find_free_port()}") == ("source_outage", True)
    with serve_http_peer(lambda request: request.rfile.read(1)) as (url, _):
        assert fetch(url, peer_timeout_seconds=0.2) == ("source_outage", True)
    with serve_http_peer(
        lambda _: (200, MULTIPART, studies.build_multipart_related(study_files).removesuffix(b"--\r\n"))
    ) as (url, _):
        assert fetch(url) == ("source_outage", True)


@pytest.mark.parametrize(
    ("status", "content_type"),
    [(204, MULTIPART), (206, MULTIPART), (302, MULTIPART), (401, MULTIPART), (404, MULTIPART), (200, "text/html")],
)
def test_missing_or_partial_study_is_not_retryable(status, content_type, fetch, study_files):
    with serve_http_peer(lambda _: (status, content_type, studies.build_multipart_related(study_files))) as (url, _):
        assert fetch(url) == ("source_unavailable", False)
