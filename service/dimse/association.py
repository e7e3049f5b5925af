"""The acceptor side of a DICOM association (PS3.8, 9.3), implemented in a single thread."""

from service.dimse.negotiation import build_acceptance
from workers.delivery.dimse import connection as pdu
from workers.delivery.dimse.associate_pdu import NEGOTIATED_CONTEXT, AssociatePdu, RejectionReason
from workers.delivery.dimse.connection import PduConnection
from workers.delivery.dimse.messages import DimseRequest


class Association(PduConnection):
    _transfer_syntaxes: dict[int, str]  # by ID of accepted presentation context
    _context_id: int  # presentation context of the current request

    @property
    def transfer_syntax(self) -> str:
        """The transfer syntax UID of the current request's data set."""
        return self._transfer_syntaxes[self._context_id]

    def read_proposal(self) -> AssociatePdu:
        return AssociatePdu.decode(bytes(self.read_pdu(pdu.ASSOCIATE_REQUEST)[1]))

    def accept(self, proposal: AssociatePdu) -> None:
        acceptance = build_acceptance(proposal)
        self.accepted_context_ids = self._transfer_syntaxes = acceptance.get_accepted_syntaxes()
        self.max_send_bytes = proposal.max_pdu_bytes
        self.write_pdu(pdu.ASSOCIATE_ACCEPT, acceptance.encode(NEGOTIATED_CONTEXT))

    def reject(self, reason: RejectionReason) -> None:
        self.write_pdu(pdu.ASSOCIATE_REJECT, bytes([0, *reason.value]))

    def abort(self) -> None:
        self.write_pdu(pdu.ABORT)

    def read_request(self) -> DimseRequest:
        self._context_id, encoded = self.read_command()
        return DimseRequest.decode(encoded)

    def respond(self, request: DimseRequest, status: int) -> None:
        self.write_message(self._context_id, request.encode_response(status))
