"""The requestor side of an association: send results by C-STORE, and test a destination by C-ECHO."""

import io
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import pydicom
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian, SegmentationStorage

from workers.delivery.dimse import connection as pdu
from workers.delivery.dimse.associate_pdu import (
    PROPOSED_CONTEXT,
    VERIFICATION,
    AssociatePdu,
    PresentationContext,
    RejectionReason,
)
from workers.delivery.dimse.connection import AssociationEndedError, ConnectionLostError, PduConnection, ProtocolError
from workers.delivery.dimse.messages import C_ECHO, C_STORE, DimseRequest, decode_status, is_success_or_warning
from workers.delivery.transfer import PeerError, describe_connection_error
from workers.settings import CStoreDestination, Settings

PROPOSED_SYNTAXES: list[str] = [ExplicitVRLittleEndian, ImplicitVRLittleEndian]


def send_c_store(settings: Settings, destination: CStoreDestination, files: list[bytes]) -> None:
    """Send DICOM `files` in one association. Raise PeerError unless every status is Success or Warning."""
    instances = [pydicom.dcmread(io.BytesIO(file)) for file in files]
    sop_classes = dict.fromkeys(instance.SOPClassUID for instance in instances)
    with _open_association(settings, destination, sop_classes) as requestor:
        for sop_class in sop_classes:
            if sop_class not in requestor.contexts:
                raise PeerError(f"The destination rejected the presentation context for {UID(sop_class).name}.")
        for instance in instances:
            requestor.send_request(instance.SOPClassUID, instance)


def send_c_echo(settings: Settings, destination: CStoreDestination) -> None:
    """Open an association, and send a C-ECHO if the destination supports it. Raise PeerError if either fails."""
    with _open_association(settings, destination, [VERIFICATION, SegmentationStorage]) as requestor:
        if VERIFICATION in requestor.contexts:
            requestor.send_request(VERIFICATION)


class _Requestor:
    def __init__(self, connection: PduConnection, proposal: AssociatePdu) -> None:
        self._connection, self._request_count = connection, 0
        connection.write_pdu(pdu.ASSOCIATE_REQUEST, proposal.encode(PROPOSED_CONTEXT))
        pdu_type, content = connection.read_pdu(pdu.ASSOCIATE_ACCEPT, pdu.ASSOCIATE_REJECT)
        if pdu_type == pdu.ASSOCIATE_REJECT:
            raise PeerError(f"The destination rejected the association{_describe_rejection(content)}.")
        acceptance = AssociatePdu.decode(bytes(content))
        syntaxes = acceptance.get_accepted_syntaxes()
        connection.accepted_context_ids, connection.max_send_bytes = syntaxes, acceptance.max_pdu_bytes
        # SOP class -> (presentation context ID, transfer syntax)
        self.contexts = {
            context.sop_class: (context.id, syntaxes[context.id])
            for context in proposal.contexts
            if syntaxes.get(context.id) in PROPOSED_SYNTAXES
        }

    def send_request(self, sop_class: str, instance: pydicom.Dataset | None = None) -> None:
        """Send `instance` by C-STORE, or a C-ECHO without it, and check the response."""
        context_id, syntax = self.contexts[sop_class]
        self._request_count += 1
        command, instance_uid = (C_STORE, instance.SOPInstanceUID) if instance else (C_ECHO, "")
        message_id = self._request_count.to_bytes(2, "little")
        request = DimseRequest(command, message_id, sop_class.encode(), instance_uid.encode(), bool(instance))
        data_set = _encode_data_set(instance, syntax) if instance else b""
        self._connection.deadline.reset()
        self._connection.write_message(context_id, request.encode(), data_set)
        if not is_success_or_warning(status := decode_status(self._connection.read_command()[1], request)):
            raise PeerError(f"{'C-STORE' if instance else 'C-ECHO'} failed with status 0x{status:04X}.")


@contextmanager
def _open_association(
    settings: Settings, destination: CStoreDestination, sop_classes: Iterable[str]
) -> Iterator[_Requestor]:
    contexts = [PresentationContext(2 * index + 1, uid, PROPOSED_SYNTAXES) for index, uid in enumerate(sop_classes)]
    timeout_seconds = settings.peer_timeout_seconds
    with _translate_errors(), ExitStack() as stack:
        stream = stack.enter_context(socket.create_connection((destination.host, destination.port), timeout_seconds))
        if destination.tls:
            context = destination.create_tls_context()
            stream = stack.enter_context(context.wrap_socket(stream, server_hostname=destination.host))
        connection = PduConnection(stream, timeout_seconds)
        requestor = _Requestor(connection, AssociatePdu(destination.ae_title, settings.dicom_ae_title, contexts))
        try:
            yield requestor
        except PeerError:
            _release_association(connection)
            raise
        _release_association(connection)


def _release_association(connection: PduConnection) -> None:
    """Release the association. Errors are ignored, since every request already has its response."""
    with suppress(OSError, AssociationEndedError, ConnectionLostError, ProtocolError):
        connection.write_pdu(pdu.RELEASE_REQUEST)
        connection.read_pdu(pdu.RELEASE_REPLY)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ConnectionLostError) as error:
        raise PeerError(f"The connection to the destination failed: {describe_connection_error(error)}.") from error
    except AssociationEndedError as error:
        raise PeerError("The destination aborted the association.") from error
    except ProtocolError as error:
        raise PeerError(f"The destination's response is not valid DICOM. {error}") from error


def _describe_rejection(content: bytearray) -> str:
    for reason in RejectionReason:
        if bytes(reason.value[1:]) == content[2:4]:
            return f": {reason.name.lower().replace('_', ' ').replace(' ae ', ' AE ')}"
    return ". Check both AE titles and its association limit"


def _encode_data_set(instance: pydicom.Dataset, syntax: str) -> bytes:
    buffer = DicomBytesIO()
    buffer.is_implicit_VR, buffer.is_little_endian = syntax == ImplicitVRLittleEndian, True
    write_dataset(buffer, instance)
    return buffer.getvalue()
