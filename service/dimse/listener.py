"""The TCP server of the DICOM listener: connection limits, and one thread per connection."""

import logging
import socket
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from model_core.errors.commands import AddressUnavailableError
from service.dimse.admission import AdmissionPolicy, DicomSender, normalize_address
from service.dimse.association import Association
from service.dimse.storage import serve_requests
from service.errors import ListenerUnavailableError
from workers.backend import Backend
from workers.delivery.dimse.associate_pdu import RejectionReason
from workers.delivery.dimse.connection import AssociationEndedError, ConnectionLostError, ProtocolError
from workers.delivery.transfer import describe_connection_error
from workers.logs import log_event
from workers.settings import Settings

MAX_ASSOCIATIONS = 32
MAX_CONNECTIONS = 128  # includes connections that have not requested an association yet
REJECTION_LOG_CAUSES = {
    RejectionReason.CALLING_AE_TITLE_NOT_RECOGNIZED: "unknown_caller",
    RejectionReason.CALLED_AE_TITLE_NOT_RECOGNIZED: "wrong_called_ae_title",
    RejectionReason.LOCAL_LIMIT_EXCEEDED: "no_room",
}


@contextmanager
def run_listener(backend: Backend) -> Iterator[DicomListener]:
    try:
        listener = DicomListener(backend)
    except OSError as error:
        port = backend.settings.dicom_port
        raise AddressUnavailableError(f"The DICOM port {port} cannot be opened: {error.strerror}.") from error
    with listener:
        listener.thread.start()
        try:
            yield listener
        finally:
            listener.shutdown()


class DicomListener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, backend: Backend) -> None:
        settings = backend.settings
        self._backend, self._settings = backend, settings
        self._tls_context = _create_tls_context(settings)
        self._policy = AdmissionPolicy(settings)
        self._connections: set[socket.socket] = set()
        self._associations: set[Association] = set()
        self._admission_lock = threading.Lock()
        self.thread = threading.Thread(target=self.serve_forever, daemon=True)
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        super().__init__((settings.host, settings.dicom_port or 0), BaseRequestHandler)

    def require_ready(self) -> None:
        """Raise `ListenerUnavailableError` unless a new association can be accepted."""
        if not self.thread.is_alive():
            raise ListenerUnavailableError("The DICOM listener has stopped.")
        if len(self._associations) >= MAX_ASSOCIATIONS or len(self._connections) >= MAX_CONNECTIONS:
            raise ListenerUnavailableError("The DICOM listener has reached its limit of associations or connections.")

    def verify_request(self, request: Any, client_address: Any) -> bool:
        client, server = normalize_address(client_address), normalize_address(request.getsockname())
        if not self._policy.is_host_allowed(client[0]):
            code, detail = "dicom_host_refused", "The address is not in MCIF_DICOM_ALLOWED_HOSTS."
        elif not self._policy.is_user_allowed(client, server):
            code, detail = "dicom_user_refused", "The sender's OS user is not in MCIF_DICOM_ALLOWED_USERS."
        elif len(self._connections) >= MAX_CONNECTIONS:
            code, detail = "dicom_listener_full", f"The listener has {MAX_CONNECTIONS} open connections."
        else:
            self._connections.add(request)
            return True
        log_event(code, logging.WARNING, host=client[0], detail=detail)
        DicomSender(self._backend.audit, client[0]).record_rejection("association_rejected", code)
        return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        timeout_seconds, (host, _) = self._settings.sender_timeout_seconds, normalize_address(client_address)
        request.settimeout(timeout_seconds)  # for the TLS handshake
        try:
            with (
                self._tls_context.wrap_socket(request, server_side=True) if self._tls_context else request as connection
            ):
                self._serve_association(Association(connection, timeout_seconds), host)
        except (ConnectionLostError, OSError, ProtocolError) as error:
            cause = error.__cause__ if isinstance(error, ConnectionLostError) else error
            detail = str(error) if isinstance(error, ProtocolError) else describe_connection_error(error)
            fields = {"host": host, "cause": type(cause).__name__, "detail": detail}
            log_event("dicom_sender_dropped", logging.WARNING, None, **fields)
            if isinstance(error, ssl.SSLError):  # not wrapped in ConnectionLostError, so it is from the handshake
                DicomSender(self._backend.audit, host).record_rejection("association_rejected", "tls_failed")

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log_event("association_failed", logging.ERROR, sys.exception())

    def _serve_association(self, association: Association, host: str) -> None:
        try:
            with suppress(AssociationEndedError):
                proposal = association.read_proposal()
                sender = DicomSender(self._backend.audit, host, proposal.calling_ae_title)
                rejection = self._policy.check_ae_titles(proposal.calling_ae_title, proposal.called_ae_title)
                if rejection := rejection or self._register_association(association):
                    sender.record_rejection("association_rejected", REJECTION_LOG_CAUSES[rejection])
                    log_event("association_rejected", logging.WARNING, cause=REJECTION_LOG_CAUSES[rejection])
                    association.reject(rejection)
                else:
                    association.accept(proposal)
                    serve_requests(association, self._backend, sender)
        except ProtocolError:
            association.abort()
            raise
        finally:
            self._associations.discard(association)

    def _register_association(self, association: Association) -> RejectionReason | None:
        with self._admission_lock:
            if len(self._associations) >= MAX_ASSOCIATIONS:
                return RejectionReason.LOCAL_LIMIT_EXCEEDED
            self._associations.add(association)
        return None


def _create_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.dicom_tls or not settings.tls_cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file)
    if settings.dicom_tls_ca_file:
        context.load_verify_locations(settings.dicom_tls_ca_file)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
