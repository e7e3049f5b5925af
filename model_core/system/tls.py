"""The TLS configuration of outgoing connections."""

import ssl
from os import PathLike

# This flag rejects a private CA made by plain `openssl req -x509`, which has no key usage extension.
# The certificate chain, its dates and the host name are verified without it.
EXCLUDED_VERIFY_FLAG = ssl.VERIFY_X509_STRICT


def create_client_tls_context(ca_file: str | PathLike[str] | None = None) -> ssl.SSLContext:
    """Return a context that trusts the authorities in `ca_file`, or else the system's."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~EXCLUDED_VERIFY_FLAG
    return context
