"""`mcif doctor` connects to each destination and source."""

import json
import os

import pytest

from tests.pacs.fakes import serve_dicom_peer, serve_http_peer
from tests.processes import find_free_port, run_cli
from workers.settings import load_settings


def check_peers(dicom_port, url):
    """Return the exit code, and whether the C-STORE, STOW-RS and webhook destinations and the source passed."""
    destinations = {
        "pacs": {"type": "c-store", "host": "127.0.0.1", "port": dicom_port, "ae_title": "PACS"},
        "vna": {"type": "stow-rs", "url": url},
        "ris": {"type": "webhook", "url": url, "secret": "s" * 16},
    }
    os.environ.update(MCIF_DESTINATIONS=json.dumps(destinations), MCIF_SOURCES=json.dumps({"pacs": {"url": url}}))
    cli_result = run_cli("doctor")
    lines = [line.split() for line in cli_result.stdout.splitlines()]
    return cli_result.exit_code, [words[0] == "ok" for words in lines if words[1] in ("Destination", "Source")]


def test_peers_on_closed_ports_fail():
    assert check_peers(find_free_port(), f"http://127.0.0.1:{find_free_port()}") == (1, [False] * 4)


@pytest.mark.parametrize(("status", "expected"), [(200, (0, [True] * 4)), (401, (1, [True, False, True, False]))])
def test_listening_peers_pass_unless_they_reject_the_credentials(status, expected):
    with serve_dicom_peer() as port, serve_http_peer(lambda _: (status, "application/dicom+json", b"[]")) as (url, _):
        assert check_peers(port, url) == expected


def test_whitespace_around_settings_is_ignored():
    os.environ.update(MCIF_DELIVER_PARTIAL_STUDIES="true ", MCIF_DEVICE="cpu\r", MCIF_S3_BUCKET=" ")
    settings = load_settings()
    assert (settings.deliver_partial_studies, settings.device, settings.s3_bucket) == (True, "cpu", None)
