"""A delivery succeeds only if the peer confirms it, and an unresponsive peer causes a timeout."""

import email
import json
import ssl
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
import trustme
from pynetdicom import evt
from pynetdicom.pdu import P_DATA_TF

from tests import studies
from tests.pacs.fakes import TRUNCATED_PDU, serve_dicom_peer, serve_http_peer
from workers.delivery.dicomweb import send_stow_rs
from workers.delivery.dimse.scu import send_c_store
from workers.delivery.transfer import PeerError
from workers.delivery.webhook import post_webhook
from workers.settings import CStoreDestination, Settings, StowRsDestination, WebhookDestination

JSON = "application/dicom+json"
STORED, FAILED, OTHER_FAILURES = "00081199", "00081198", "0008119A"
UIDS = ["1.2.3.1", "1.2.3.2"]


@pytest.fixture(scope="module")
def files():
    pairs = zip(studies.make_slab_study(), UIDS, strict=False)
    return [studies.encode_instance(*studies.set_attributes([instance], SOPInstanceUID=uid)) for instance, uid in pairs]


def build_json_response(**sequences):
    def build_sequence(uids):
        return {"vr": "SQ", "Value": [{"00081155": {"vr": "UI", "Value": [uid]}} for uid in uids]}

    return json.dumps({tag: build_sequence(uids) for tag, uids in sequences.items()}).encode()


def build_xml_response(uids, namespace=""):
    template = '<DicomAttribute tag="00081155" vr="UI" keyword="ReferencedSOPInstanceUID"><Value number="1">{}</Value>'
    items = "".join(f"<Item>{template.format(uid)}</DicomAttribute></Item>" for uid in uids)
    sequence = f'<DicomAttribute tag="{STORED}" vr="SQ" keyword="ReferencedSOPSequence">{items}</DicomAttribute>'
    return f'<NativeDicomModel xmlns="{namespace}">{sequence}</NativeDicomModel>'.encode()


ALL_STORED = build_json_response(**{STORED: UIDS})


@pytest.mark.parametrize(
    "response",
    [
        (200, JSON, ALL_STORED),
        (202, f"{JSON}; charset=utf-8", build_json_response(**{STORED: UIDS, FAILED: []})),  # warnings only
        (200, "application/json", b"[" + ALL_STORED + b"]\n"),
        (200, "application/dicom+xml", build_xml_response(UIDS)),
        (200, "application/xml", build_xml_response(UIDS, "http://dicom.nema.org/PS3.19/models/NativeDICOM")),
    ],
)
def test_stow_succeeds_if_all_instances_are_listed_as_stored(response, files):
    with serve_http_peer(lambda _: response) as (url, requests):
        send_stow_rs(
            Settings(),
            StowRsDestination(type="stow-rs", url=f"{url}?site=a", headers={"Authorization": "Bearer T"}),
            files,
        )
    (request,) = requests
    assert (request.path, request.headers["Authorization"]) == ("/dicom-web/studies?site=a", "Bearer T")
    assert request.headers["Host"] in url
    message = email.message_from_bytes(
        f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode() + request.body
    )
    assert (message.get_content_type(), message.get_param("type")) == ("multipart/related", "application/dicom")
    parts = [(part.get_content_type(), part.get_payload(decode=True)) for part in message.get_payload()]
    assert parts == [("application/dicom", file) for file in files]


@pytest.mark.parametrize(
    "response",
    [
        (200, "text/html", b"<html>Please sign in</html>"),
        (200, JSON, b"<html>"),
        (200, JSON, b""),
        (202, JSON, b""),
        (202, JSON, build_json_response(**{OTHER_FAILURES: []})),
        (200, JSON, build_json_response(**{STORED: UIDS[:1]})),
        (200, JSON, build_json_response(**{STORED: ["1.2.8", "1.2.9"]})),
        (202, JSON, build_json_response(**{STORED: UIDS, FAILED: UIDS[1:]})),
        (200, "application/dicom+xml", build_xml_response(UIDS[1:])),
        (200, "application/dicom+xml", b"<NativeDicomModel>"),
        (307, JSON, ALL_STORED),
        (503, JSON, b""),
    ],
)
def test_stow_fails_unless_all_instances_are_listed_as_stored(response, files):
    with serve_http_peer(lambda _: response) as (url, requests), pytest.raises(PeerError) as raised:
        send_stow_rs(Settings(), StowRsDestination(type="stow-rs", url=url), files)
    assert (len(requests), "127.0.0.1" in str(raised.value)) == (1, False)


def test_stow_uses_configured_ca_and_ignores_proxy(files, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        serve_http_peer(lambda _: (200, JSON, ALL_STORED), tls) as (url, requests),
        serve_http_peer(print) as (proxy, proxied),
    ):
        monkeypatch.setenv("ALL_PROXY", proxy)
        with pytest.raises(PeerError):
            send_stow_rs(Settings(), StowRsDestination(type="stow-rs", url=url), files)
        send_stow_rs(Settings(), StowRsDestination(type="stow-rs", url=url, ca_file=tmp_path / "ca.pem"), files)
    assert (len(requests), proxied) == (1, [])


def make_endless_responder(prefix, chunk, interval_seconds):
    def respond(request):
        request.wfile.write(prefix)
        while True:
            request.wfile.write(chunk)
            time.sleep(interval_seconds)

    return respond


@pytest.mark.parametrize(
    "respond",
    [
        make_endless_responder(b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.05),
        make_endless_responder(b"HTTP/1.1 200 OK\r\n\r\n", b" ", 0.05),
        make_endless_responder(b"HTTP/1.1 200 OK\r\n\r\n", b" " * 2**20, 0),
    ],
    ids=["slow headers", "slow body", "oversized body"],
)
def test_endless_response_is_aborted(respond, files):
    with serve_http_peer(respond) as (url, _), pytest.raises(PeerError):
        send_stow_rs(Settings(peer_timeout_seconds=0.3), StowRsDestination(type="stow-rs", url=url), files)


@pytest.mark.parametrize("respond", [lambda _: (302, JSON, b""), lambda request: request.rfile.read(1)])
def test_webhook_requires_2xx_response(respond):
    with serve_http_peer(respond) as (url, requests), pytest.raises(PeerError):
        post_webhook(
            Settings(peer_timeout_seconds=0.3), WebhookDestination(type="webhook", url=url, secret="s" * 16), "1", b"{}"
        )
    assert len(requests) <= 1


def make_pacs_destination(port):
    return CStoreDestination(type="c-store", host="127.0.0.1", port=port, ae_title="PACS")


@pytest.mark.parametrize(("statuses", "is_delivered"), [([0, 0xB000], True), ([0, 0xA700], False)])
def test_c_store_requires_success_or_warning_for_all_instances(statuses, is_delivered, files):
    remaining_statuses, was_delivered = iter(statuses), False
    with serve_dicom_peer((evt.EVT_C_STORE, lambda _: next(remaining_statuses))) as port, suppress(PeerError):
        send_c_store(Settings(), make_pacs_destination(port), files)
        was_delivered = True
    assert (was_delivered, list(remaining_statuses)) == (is_delivered, [])


@pytest.mark.parametrize(
    ("side_pixels", "partial_pdu"), [(4000, b""), (2, TRUNCATED_PDU)], ids=["reading", "answering"]
)
def test_c_store_to_frozen_pacs_times_out(side_pixels, partial_pdu):
    instance, has_frozen, resume = studies.make_slab_study()[0], threading.Event(), threading.Event()
    studies.set_pixels(instance, np.zeros((side_pixels, side_pixels)))  # more than the sockets' buffers hold

    def block_pacs(event):
        if isinstance(event.pdu, P_DATA_TF) and not has_frozen.is_set():
            event.assoc.dul.socket.socket.sendall(partial_pdu)
            has_frozen.set()
            resume.wait()

    with serve_dicom_peer((evt.EVT_PDU_RECV, block_pacs)) as port:
        try:
            while not has_frozen.is_set():  # on a busy machine the timeout can precede the association
                with pytest.raises(PeerError):
                    send_c_store(
                        Settings(peer_timeout_seconds=1),
                        make_pacs_destination(port),
                        [studies.encode_instance(instance)],
                    )
        finally:
            resume.set()
