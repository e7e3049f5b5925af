"""Decide which DICOM senders may connect, and record them in the audit trail."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass

from model_core.errors.commands import InvalidSettingsError
from service.keys import KeyStore
from service.local_users import Address, find_socket_owner, get_own_uids, is_local_address, resolve_uid
from workers.audit import MAX_REPEATED_REJECTIONS, AuditEvent, AuditTrail
from workers.delivery.dimse.associate_pdu import RejectionReason
from workers.jobs.record import Job
from workers.settings import Settings


@dataclass(frozen=True)
class DicomSender:
    trail: AuditTrail
    address: str
    ae_title: str | None = None  # None until it has requested an association

    def record_instances(self, job: Job) -> None:
        event = self._build_event("instances_received")
        event.subjects = [self.trail.build_job_subject(job)]
        self.trail.record_repeated(event, 1)

    def record_rejection(self, event_name: str, code: str) -> None:
        event = self._build_event(event_name)
        event.details = {"code": code}
        with suppress(OSError):  # the event is then in the log
            self.trail.record_repeated(event, MAX_REPEATED_REJECTIONS)

    def _build_event(self, event_name: str) -> AuditEvent:
        user = None if self.ae_title is None else f"dicom:{self.ae_title}"
        return AuditEvent(event=event_name, user=user, name=self.ae_title, address=self.address)


class AdmissionPolicy:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._keys = settings, KeyStore(settings)
        try:
            self._allowed_uids = get_own_uids() | set(map(resolve_uid, settings.dicom_allowed_users))
        except KeyError as error:
            raise InvalidSettingsError(f"MCIF_DICOM_ALLOWED_USERS has an unknown user: {error.args[0]}.") from None

    def is_host_allowed(self, host: str) -> bool:
        return any(ipaddress.ip_address(host) in network for network in self._settings.dicom_allowed_hosts)

    def is_user_allowed(self, client: Address, server: Address) -> bool:
        """Check the OS user of a client on this machine, whose address is shared by all of its users."""
        return not is_local_address(client[0]) or find_socket_owner(client, server) in self._allowed_uids

    def check_ae_titles(self, calling_ae_title: str, called_ae_title: str) -> RejectionReason | None:
        allowed_ae_titles = [title.strip() for title in self._settings.dicom_allowed_ae_titles]
        if allowed_ae_titles and calling_ae_title not in allowed_ae_titles:
            return RejectionReason.CALLING_AE_TITLE_NOT_RECOGNIZED
        if self._keys.are_required and called_ae_title != self._settings.dicom_ae_title.strip():
            return RejectionReason.CALLED_AE_TITLE_NOT_RECOGNIZED
        return None


def normalize_address(socket_address: Address) -> Address:
    """Return the host and the port, with an IPv4-mapped IPv6 address converted to IPv4."""
    host = ipaddress.ip_address(socket_address[0])
    return str(getattr(host, "ipv4_mapped", None) or host), socket_address[1]
