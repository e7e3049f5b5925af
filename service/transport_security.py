"""Refuse to listen beyond loopback in clear text, unless the settings say that this is intended."""

from model_core.errors.commands import TlsRequiredError
from workers.settings import Settings, is_loopback


def require_tls_unless_loopback(settings: Settings) -> None:
    if is_loopback(settings.host):
        return
    if not (settings.tls_cert_file or settings.behind_tls_proxy):
        raise TlsRequiredError(
            f"Listening on {settings.host} would expose keys and images in clear text. Set MCIF_TLS_CERT_FILE, "
            "or MCIF_BEHIND_TLS_PROXY=true if clients reach this port only through a proxy that terminates TLS."
        )
    has_remote_senders = any(not network.is_loopback for network in settings.dicom_allowed_hosts)
    if settings.dicom_port and has_remote_senders and not (settings.dicom_tls or settings.dicom_allow_plaintext):
        raise TlsRequiredError(
            f"The DICOM port {settings.dicom_port} would receive images in clear text. Set MCIF_DICOM_TLS=true, "
            "or MCIF_DICOM_ALLOW_PLAINTEXT=true if a proxy or the network protects them."
        )
