"""Test the connection to a destination or a source, without sending or receiving patient data."""

from collections.abc import Container
from contextlib import AbstractContextManager

from model_core.dicom.uids import generate_uid
from workers.delivery.dicomweb import open_stow_request
from workers.delivery.dimse.scu import send_c_echo
from workers.delivery.http import PeerStatusError, StreamedResponse, stream_request
from workers.delivery.qido import search_studies
from workers.delivery.transfer import PeerError
from workers.settings import CStoreDestination, Destination, DicomWebSource, Settings, StowRsDestination

EMPTY_STOW_STATUSES = (400, 409, 415, 422)
UNSIGNED_HEAD_STATUSES = (*range(400, 500), 501)  # a webhook's receiver may reject anything but a signed POST


def probe_peer(settings: Settings, peer: Destination | DicomWebSource) -> str:
    """Return a description of the test that `peer` passed, or raise PeerError."""
    try:
        peer.create_tls_context()
    except OSError as error:
        raise PeerError(f"Its ca_file, cert_file or key_file cannot be loaded: {error}") from error
    match peer:
        case CStoreDestination():
            send_c_echo(settings, peer)
            return "It accepted an association."
        case DicomWebSource():
            search_studies(settings, peer, {"StudyInstanceUID": generate_uid()})
            return "It responded to a QIDO-RS search."
        case StowRsDestination():
            _require_response(open_stow_request(settings, peer, []), EMPTY_STOW_STATUSES)
            return "It responded to an empty STOW-RS request."
        case _:
            _require_response(stream_request(settings, peer, "HEAD", "", {}), UNSIGNED_HEAD_STATUSES)
            return "It responded to a HEAD request."


def _require_response(request: AbstractContextManager[StreamedResponse], allowed_statuses: Container[int]) -> None:
    try:
        with request:
            pass
    except PeerStatusError as error:
        if error.status not in allowed_statuses:
            raise
