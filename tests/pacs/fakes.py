"""Fake HTTP and DICOM peers on loopback, and raw-socket DICOM clients."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pynetdicom import AE, AllStoragePresentationContexts, build_context
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, ImplementationClassUIDNotification, MaximumLengthNotification

VERIFICATION = "1.2.840.10008.1.1"
ASSOCIATE_AC_TYPE = b"\x02"
TRUNCATED_PDU = struct.pack(">BxL", 4, 1000) + bytes(500)


@contextmanager
def serve_http_peer(respond, tls=None):
    """Yield the server's URL and its list of received requests.

    `respond(request)` returns (status, content type, body), or writes the response itself and returns None.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            with suppress(OSError):
                if response := respond(self):
                    self.send_response(response[0])
                    self.send_header("Content-Type", response[1])
                    self.send_header("Location", "/elsewhere")
                    self.end_headers()
                    self.wfile.write(response[2])

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/dicom-web", requests
        finally:
            server.shutdown()


@contextmanager
def serve_dicom_peer(*handlers):
    """Yield the port of a storage SCP with the (event, handler) pairs in `handlers`."""
    pacs = AE("PACS")
    pacs.supported_contexts = AllStoragePresentationContexts
    server = pacs.start_server(("127.0.0.1", 0), block=False, evt_handlers=list(handlers))
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()


def build_associate_request(*offers):
    """Return an A-ASSOCIATE request for `offers`, which are (SOP class, transfer syntaxes) pairs."""
    request, contexts = A_ASSOCIATE(), [build_context(*offer) for offer in offers]
    for index, context in enumerate(contexts):
        context.context_id = 2 * index + 1
    length, implementation = MaximumLengthNotification(), ImplementationClassUIDNotification()
    implementation.implementation_class_uid = "1.2.3"
    request.application_context_name = "1.2.840.10008.3.1.1.1"
    request.calling_ae_title, request.called_ae_title = "PACS", "MCIF"
    request.presentation_context_definition_list, request.user_information = contexts, [length, implementation]
    return request


def open_association(port):
    """Return a raw socket with an accepted association."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(A_ASSOCIATE_RQ(build_associate_request((VERIFICATION, None))).encode())
    if not connection.recv(2**16).startswith(ASSOCIATE_AC_TYPE):
        connection.close()
        raise ConnectionRefusedError
    return connection


def read_until_closed(connection):
    received = bytearray()
    with connection, suppress(ConnectionResetError):
        while chunk := connection.recv(2**20):
            received += chunk
    return bytes(received)
