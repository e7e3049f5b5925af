"""The DIMSE acceptor, tested against pynetdicom's encodings and corrupt bytes."""

import io
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.filewriter import write_file_meta_info
from pynetdicom.dimse_messages import C_STORE_RQ, C_STORE_RSP
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode
from pynetdicom.pdu import A_ASSOCIATE_RQ, A_RELEASE_RQ, P_DATA_TF

from service.dimse.association import Association
from service.dimse.negotiation import build_acceptance
from tests.pacs.fakes import build_associate_request
from workers.delivery.dimse import messages
from workers.delivery.dimse.associate_pdu import AssociatePdu
from workers.delivery.dimse.connection import PDU_HEADER, AssociationEndedError, ConnectionLostError, ProtocolError
from workers.delivery.dimse.messages import DimseRequest

CT, SCREENSHOT, FIND = uid.CTImageStorage, uid.SecondaryCaptureImageStorage, "1.2.840.10008.5.1.4.1.2.2.1"
STORAGE_COMMITMENT = "1.2.840.10008.1.20.1"
EXPLICIT, LOSSY = uid.ExplicitVRLittleEndian, uid.JPEGExtended12Bit
UIDS = st.from_regex(r"\A[1-9](\.[1-9][0-9]{0,5}){1,8}\Z")


def build_message(message_class, **values):
    primitive, dimse_message = C_STORE(), message_class()
    for name, value in values.items():
        setattr(primitive, name, value)
    dimse_message.primitive_to_message(primitive)
    return dimse_message


def build_store_request(sop_class=CT, instance_uid="1.2.3", message_id=1, data_set=b"data"):
    uids = {"AffectedSOPClassUID": sop_class, "AffectedSOPInstanceUID": instance_uid}
    return build_message(C_STORE_RQ, MessageID=message_id, DataSet=io.BytesIO(data_set), **uids)


def encode_session(data_sets, pdu_bytes):
    requests = (build_store_request(data_set=data_set) for data_set in data_sets)
    pdus = [P_DATA_TF(fragment) for request in requests for fragment in request.encode_msg(1, pdu_bytes)]
    return b"".join(
        pdu.encode() for pdu in [A_ASSOCIATE_RQ(build_associate_request((CT, [EXPLICIT]))), *pdus, A_RELEASE_RQ()]
    )


def serve_association(stream):
    """Send `stream` to an Association. Return the complete data sets and the type of the exception that ended it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        sender.sendall(stream)
        sender.shutdown(socket.SHUT_WR)
        with server.accept()[0] as connection:
            association, data_sets = Association(connection, 60), []
            try:
                association.accept(association.read_proposal())
                while request := association.read_request():
                    data_sets.append(b"".join(association.read_data_set()))
                    association.respond(request, 0)
            except (AssociationEndedError, ConnectionLostError, ProtocolError) as error:
                return data_sets, type(error)


@given(UIDS, UIDS, UIDS, st.integers(0, 2**16 - 1), st.sampled_from([0, 0xA700]))
def test_responses_and_file_headers_match_pynetdicom(sop_class, instance_uid, syntax, message_id, status):
    request = DimseRequest.decode(
        encode(build_store_request(sop_class, instance_uid, message_id).command_set, True, True)
    )
    uids = {"AffectedSOPClassUID": sop_class, "AffectedSOPInstanceUID": instance_uid}
    response = build_message(C_STORE_RSP, MessageIDBeingRespondedTo=message_id, Status=status, **uids)
    assert request.encode_response(status) == encode(response.command_set, True, True)
    meta = create_file_meta(sop_class_uid=sop_class, sop_instance_uid=instance_uid, transfer_syntax=syntax)
    meta.ImplementationClassUID = messages.FILE_IMPLEMENTATION_UID
    meta.ImplementationVersionName = messages.FILE_IMPLEMENTATION_VERSION
    write_file_meta_info(header := io.BytesIO(), meta)
    assert request.encode_file_header(syntax) == bytes(128) + b"DICM" + header.getvalue()


@given(st.lists(st.binary(min_size=1, max_size=300), max_size=3), st.integers(8, 400))
def test_data_sets_are_reassembled_from_any_pdu_size(data_sets, pdu_bytes):
    assert serve_association(encode_session(data_sets, pdu_bytes)) == (data_sets, AssociationEndedError)


@pytest.mark.parametrize("tag", [messages.COMMAND, messages.MESSAGE_ID, messages.DATA_SET_TYPE])
def test_command_element_of_wrong_length_is_rejected(tag):
    encoded = DimseRequest(messages.C_STORE, b"\1\0", b"1.2.3", b"1.2.4", True).encode()
    with pytest.raises(ProtocolError, match=f"{tag:04X}"):
        DimseRequest.decode(encoded + struct.pack("<HHLL", 0, tag, 4, 0x10001))


def test_truncated_data_set_is_never_returned():
    stream = encode_session([b"x" * 100], 64)[: -len(A_RELEASE_RQ().encode())]
    for length in range(0, len(stream), 7):
        assert serve_association(stream[:length]) == ([], ConnectionLostError)
    last_pdu = stream.rindex(b"\x04\x00\x00\x00\x00")
    assert serve_association(stream[:last_pdu] + A_RELEASE_RQ().encode()) == ([], AssociationEndedError)


@pytest.mark.filterwarnings("ignore")
@given(st.randoms(use_true_random=True))
def test_corrupt_bytes_raise_only_association_errors(random):
    stream = bytearray(encode_session([b"x" * 20], 200))
    for _ in range(random.randint(1, 4)):
        stream[random.randrange(len(stream))] = random.randrange(256)
    assert len(serve_association(stream)[0]) <= 1


@pytest.mark.parametrize(
    ("proposed", "expected_syntaxes"),
    [
        ([(CT, [LOSSY, EXPLICIT])], [EXPLICIT]),
        ([(CT, [uid.JPEG2000, uid.JPEGLSNearLossless, uid.JPEG2000Lossless, EXPLICIT])], [uid.JPEG2000Lossless]),
        ([(CT, ["1.2.3.4", uid.JPEG2000])], [uid.JPEG2000]),
        ([(CT, [LOSSY]), (CT, [uid.JPEG2000]), (CT, [EXPLICIT])], [None, uid.JPEG2000, EXPLICIT]),
        ([(CT, [LOSSY])], [LOSSY]),  # accepted, so that the job reports the error
        ([(SCREENSHOT, [LOSSY]), (SCREENSHOT, [EXPLICIT]), ("1.2.3.4", [LOSSY])], [LOSSY, EXPLICIT, LOSSY]),
        ([(FIND, [EXPLICIT]), (STORAGE_COMMITMENT, [EXPLICIT])], [None, None]),
    ],
)
def test_negotiation_prefers_exactly_decodable_syntax(proposed, expected_syntaxes):
    proposal = AssociatePdu.decode(A_ASSOCIATE_RQ(build_associate_request(*proposed)).encode()[PDU_HEADER.size :])
    contexts = build_acceptance(proposal).contexts
    assert [None if context.result else context.transfer_syntaxes[0] for context in contexts] == expected_syntaxes
