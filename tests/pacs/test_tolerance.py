"""MCIF tolerates the peers that DCMTK tolerates: unusual association PDUs, private CAs and slow links."""

import io
import socket
import ssl
import struct
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom.pdu import A_ASSOCIATE_AC

from service.dimse.association import Association
from tests import studies
from tests.pacs.fakes import serve_http_peer
from tests.processes import find_free_port, require_executable, run_command, run_in_background, wait_until
from workers.delivery.dimse.connection import (
    ASSOCIATE_ACCEPT,
    ASSOCIATE_REQUEST,
    PDU_HEADER,
    AssociationEndedError,
    ConnectionLostError,
)
from workers.delivery.dimse.scu import send_c_echo, send_c_store
from workers.delivery.transfer import PeerError
from workers.delivery.webhook import post_webhook
from workers.settings import CStoreDestination, Settings, WebhookDestination


def encode_item(item_type, *parts):
    content = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return struct.pack(">BxH", item_type, len(content)) + content


def encode_associate_pdu(is_request, title=b"PACS            ", user_items=b"", items=b"", padding=""):
    """Return the content of a request or an acceptance for CT in presentation context 1."""
    syntax = encode_item(0x40, uid.ExplicitVRLittleEndian + padding)
    sop_class = encode_item(0x30, uid.CTImageStorage + padding)
    context = (
        encode_item(0x20, b"\1\0\0\0", sop_class, syntax) if is_request else encode_item(0x21, b"\1\0\0\0", syntax)
    )
    user_information = encode_item(0x50, encode_item(0x51, (16384).to_bytes(4)), encode_item(0x52, "1.2.3"), user_items)
    fixed_fields = struct.pack(">H2x16s16s32x", 1, title, title)
    return fixed_fields + encode_item(0x10, "1.2.840.10008.3.1.1.1") + context + items + user_information


VARIANTS = {
    "unknown user sub-item": {"user_items": encode_item(0x5F, "anything")},
    "unknown item": {"items": encode_item(0x7F, "anything")},
    "NUL-padded AE title": {"title": b"PACS"},
    "bytes after the AE title's NUL": {"title": b"PACS\0\xcd\xcd"},
    "Latin-1 AE title": {"title": "RÖNTGEN".encode("latin-1").ljust(16)},
    "long version name": {"user_items": encode_item(0x55, "A VERSION NAME OF 31 CHARACTERS")},
    "empty user identity": {"user_items": encode_item(0x58)},
    "NUL-padded UIDs": {"padding": "\0"},
    "empty context": {"items": encode_item(0x20, b"\3\0\0\0")},
    "context without a syntax": {"items": encode_item(0x20, b"\3\0\0\0", encode_item(0x30, uid.MRImageStorage))},
    "rejected context without a syntax": {"items": encode_item(0x21, b"\3\0\3\0", encode_item(0x40))},
}


@pytest.fixture(scope="module")
def ct_file():
    return studies.encode_instance(studies.filter_modality(studies.make_slab_study(), "CT")[0])


@contextmanager
def serve_storage(acceptance=None, tls=None, seconds_per_fragment=0):
    """Yield the port of a storage SCP for one association, and the list of data sets that it has received."""
    data_sets = []

    def serve_association():
        with suppress(OSError, AssociationEndedError, ConnectionLostError), server.accept()[0] as connection:
            association = Association(tls.wrap_socket(connection, server_side=True) if tls else connection, 60)
            proposal, write_pdu = association.read_proposal(), association.write_pdu
            association.write_pdu = lambda *_: None
            association.accept(proposal)
            association.write_pdu = write_pdu
            write_pdu(ASSOCIATE_ACCEPT, acceptance or encode_associate_pdu(False))
            while request := association.read_request():
                fragments = (time.sleep(seconds_per_fragment) or fragment for fragment in association.read_data_set())
                data_sets.append(b"".join(fragments))
                association.respond(request, 0)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_association, daemon=True).start()
        yield server.getsockname()[1], data_sets


def make_destination(port, host="127.0.0.1", **options):
    return CStoreDestination(type="c-store", host=host, port=port, ae_title="PACS", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_unusual_request_is_accepted(variant):
    content = encode_associate_pdu(True, **VARIANTS[variant])
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        sender.sendall(PDU_HEADER.pack(ASSOCIATE_REQUEST, len(content)) + content)
        with server.accept()[0] as connection:
            association = Association(connection, 60)
            association.accept(proposal := association.read_proposal())
        (acceptance := A_ASSOCIATE_AC()).decode(sender.recv(2**16))
    assert proposal.calling_ae_title in ("PACS", "RÖNTGEN")
    accepted = [(item.context_id, item.transfer_syntax) for item in acceptance.presentation_context if not item.result]
    assert accepted == [(1, uid.ExplicitVRLittleEndian)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_unusual_acceptance_is_accepted(variant, ct_file):
    with serve_storage(encode_associate_pdu(False, **VARIANTS[variant])) as (port, data_sets):
        send_c_store(Settings(), make_destination(port), [ct_file])
    assert [ct_file.endswith(data_set) for data_set in data_sets] == [True]


@pytest.mark.parametrize("syntax_option", ["+xe", "+xi"])
def test_dcmtk_receives_instance_unchanged(syntax_option, ct_file, tmp_path):
    port = find_free_port()
    with run_in_background(require_executable("storescp", "/usr/bin"), syntax_option, "-pdu", 4096, port, cwd=tmp_path):
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        send_c_echo(Settings(), make_destination(port))
        send_c_store(Settings(), make_destination(port), [ct_file])
    sent, received = pydicom.dcmread(io.BytesIO(ct_file)), pydicom.dcmread(next(tmp_path.glob("CT.*")))
    assert (received.SOPInstanceUID, received.PixelData) == (sent.SOPInstanceUID, sent.PixelData)


def test_slow_transfer_does_not_time_out():
    """The transfer takes over 4 seconds, and fits into the kernel's default send buffer."""
    instance = studies.filter_modality(studies.make_slab_study(), "CT")[0]
    studies.set_pixels(instance, np.zeros((1000, 1000)))
    with serve_storage(seconds_per_fragment=0.035) as (port, data_sets):
        send_c_store(Settings(peer_timeout_seconds=2), make_destination(port), [studies.encode_instance(instance)])
    assert len(data_sets) == 1


@pytest.fixture(scope="module")
def private_ca(tmp_path_factory):
    """The path of a CA made with OpenSSL's defaults, and a server context with its certificate for 127.0.0.1."""
    directory = tmp_path_factory.mktemp("ca")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {new_key} -subj /CN=CA -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=pacs -addext subjectAltName=IP:127.0.0.1 -keyout pacs.key -out pacs.csr",
        "x509 -req -in pacs.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out pacs.pem",
    ):
        run_command(require_executable("openssl"), *arguments.split(), cwd=directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "pacs.pem", directory / "pacs.key")
    return directory / "ca.pem", context


def send_by_c_store(server_context, host, file, **options):
    with serve_storage(tls=server_context) as (port, _):
        send_c_store(Settings(), make_destination(port, host, tls=True, **options), [file])


def send_by_https(server_context, host, file, **options):
    with serve_http_peer(lambda _: (200, "text/plain", b""), server_context) as (url, _):
        url = url.replace("127.0.0.1", host).replace("http:", "https:")
        post_webhook(Settings(), WebhookDestination(type="webhook", url=url, secret="s" * 16, **options), "1", file)


@pytest.mark.parametrize("send", [send_by_c_store, send_by_https])
def test_private_ca_is_trusted_and_tls_failures_state_their_cause(send, private_ca, ct_file):
    ca_file, server_context = private_ca
    send(server_context, "127.0.0.1", ct_file, ca_file=ca_file)
    with pytest.raises(PeerError, match=r"TLS certificate could not be verified \(unable to get local issuer"):
        send(server_context, "127.0.0.1", ct_file)
    with pytest.raises(PeerError, match=r"\(Hostname mismatch\)"):
        send(server_context, "localhost", ct_file, ca_file=ca_file)


def test_refused_connection_states_its_cause(ct_file):
    with pytest.raises(PeerError, match="connection refused"):
        send_c_store(Settings(), make_destination(find_free_port()), [ct_file])
