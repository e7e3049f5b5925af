import os
from contextlib import nullcontext

import pytest

from model_core.errors.commands import TlsRequiredError
from service.transport_security import require_tls_unless_loopback
from tests.processes import run_cli
from workers.settings import Settings

CERTIFICATE = {"tls_cert_file": __file__}
REMOTE_SENDERS = {"dicom_port": 11112, "dicom_allowed_hosts": "127.0.0.1,192.0.2.0/24"}


@pytest.mark.parametrize(
    ("settings", "is_allowed"),
    [
        ({}, False),
        ({"host": "::"}, False),
        ({"host": "localhost"} | REMOTE_SENDERS, True),
        ({"behind_tls_proxy": True}, True),
        (CERTIFICATE | {"dicom_port": 11112}, True),
        (CERTIFICATE | REMOTE_SENDERS, False),
        (CERTIFICATE | REMOTE_SENDERS | {"dicom_tls": True}, True),
        (REMOTE_SENDERS | {"behind_tls_proxy": True}, False),
        (REMOTE_SENDERS | {"behind_tls_proxy": True, "dicom_allow_plaintext": True}, True),
    ],
)
def test_each_port_beyond_loopback_needs_tls_or_explicit_exemption(settings, is_allowed):
    with nullcontext() if is_allowed else pytest.raises(TlsRequiredError):
        require_tls_unless_loopback(Settings(**{"host": "0.0.0.0"} | settings))


def test_service_does_not_start_in_clear_text():
    os.environ["MCIF_API_KEY"] = "a-key"
    cli_result = run_cli("serve", "--host", "0.0.0.0", "--port", 0)
    assert (cli_result.exit_code, "tls_required" in cli_result.stderr) == (1, True)
