import pytest

from tests.access.identity_provider import IdentityProvider
from tests.pacs.fakes import serve_http_peer
from tests.pacs.orthanc import Orthanc
from tests.processes import Service, find_free_port, run_cli_checked

ROLES = ("sender", "viewer", "reader", "operator")


@pytest.fixture(scope="package")
def orthanc(tmp_path_factory):
    """The destination `pacs`. A test that needs it starts it."""
    return Orthanc(tmp_path_factory.mktemp("orthanc"))


@pytest.fixture(scope="package")
def provider():
    with IdentityProvider.run() as running_provider:
        yield running_provider


@pytest.fixture(scope="package")
def hospital(orthanc, provider, tmp_path_factory):
    """A service with authentication. `clients` has an HTTP client for each role, whose key is named `the-ROLE`."""
    data_dir = tmp_path_factory.mktemp("hospital") / "data"
    pacs = {"type": "c-store", "host": "127.0.0.1", "port": orthanc.dicom_port, "ae_title": "ORTHANC"}
    settings = {"dicom_port": find_free_port(), "quiet_seconds": 1, "destinations": {"pacs": pacs}}
    with (
        serve_http_peer(lambda _: (204, "application/dicom+json", b"")) as (source_url, _),
        Service(data_dir, sources={"pacs": {"url": source_url}}, **settings, **provider.settings) as service,
    ):
        keys = {
            role: run_cli_checked("keys", "add", f"the-{role}", "--role", role, "--data-dir", data_dir).strip()
            for role in ROLES
        }
        service.keys, service.clients = keys, {role: service.create_client(key) for role, key in keys.items()}
        yield service
