"""The service's settings. Each field is read from the environment variable MCIF_<FIELD NAME>."""

import os
import ssl
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    HttpUrl,
    IPvAnyNetwork,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import NoDecode

from model_core.inference.settings import ENV_PREFIX, InferenceSettings
from model_core.system.tls import create_client_tls_context

LOOPBACK_NETWORKS = [ip_network("127.0.0.0/8"), ip_network("::1")]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def split_comma_separated(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    return [part.strip() for text in texts for part in str(text).split(",") if part.strip()] if texts else texts or []


Name = Annotated[str, Field(pattern=NAME_PATTERN)]
AeTitle = Annotated[str, Field(pattern=r"^[ -\[\]-~]{1,16}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
DicomArtifact = Literal["seg.dcm", "sr.dcm", "rtstruct.dcm", "summary.dcm", "slices.zip", "report.dcm"]
DicomArtifacts = Annotated[list[DicomArtifact], Field(min_length=1)]
Role = Literal["sender", "viewer", "reader", "operator"]
CommaSeparated = BeforeValidator(split_comma_separated)


class PeerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    ca_file: FilePath | None = None  # replaces the system's trusted certificate authorities
    cert_file: FilePath | None = None  # the client certificate, for mutual TLS
    key_file: FilePath | None = None

    def create_tls_context(self) -> ssl.SSLContext:
        context = create_client_tls_context(self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        return context


class HttpPeerSettings(PeerSettings):
    url: HttpUrl
    headers: dict[str, SecretStr] = {}


class DicomWebSource(HttpPeerSettings):
    keys: list[str] = []  # names of the non-operator API keys that may fetch from this source
    roles: list[Role] = []  # other roles than operator whose members may fetch from it


class CStoreDestination(PeerSettings):
    type: Literal["c-store"]
    host: str
    port: Port
    ae_title: AeTitle
    tls: bool = False
    artifacts: DicomArtifacts = ["seg.dcm", "sr.dcm"]


class StowRsDestination(HttpPeerSettings):
    type: Literal["stow-rs"]
    artifacts: DicomArtifacts = ["seg.dcm", "sr.dcm"]


class WebhookDestination(HttpPeerSettings):
    type: Literal["webhook"]
    secret: SecretStr = Field(min_length=16)


Destination = Annotated[CStoreDestination | StowRsDestination | WebhookDestination, Field(discriminator="type")]


class Settings(InferenceSettings):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=0)
    redis_url: SecretStr | None = None
    s3_bucket: str | None = None
    s3_endpoint_url: HttpUrl | None = None

    api_key: SecretStr | None = None
    keys_file: Path | None = None
    audit_dir: Path | None = None
    audit_retention_days: int = Field(2192, ge=1, le=36525)  # six years
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    behind_tls_proxy: bool = False
    trusted_proxies: Annotated[list[IPvAnyNetwork], NoDecode, CommaSeparated] = []

    oidc_issuer: HttpUrl | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_roles: dict[str, Role] = {}  # by group name
    oidc_groups_claim: str = "groups"
    oidc_scopes: str = Field("openid profile email", pattern=r"(^| )openid( |$)")
    oidc_audience: str | None = None
    oidc_ca_file: FilePath | None = None
    session_hours: float = Field(8, gt=0, le=8760)

    dicom_port: Port | None = None
    dicom_ae_title: AeTitle = "MCIF"
    dicom_allowed_ae_titles: Annotated[list[AeTitle], NoDecode, CommaSeparated] = []
    dicom_allowed_hosts: Annotated[list[IPvAnyNetwork], NoDecode, CommaSeparated] = LOOPBACK_NETWORKS
    dicom_allowed_users: Annotated[list[str], NoDecode, CommaSeparated] = []
    dicom_allow_plaintext: bool = False
    dicom_tls: bool = False
    dicom_tls_ca_file: FilePath | None = None
    quiet_seconds: PositiveFloat = 30

    sources: dict[Name, DicomWebSource] = {}
    destinations: dict[Name, Destination] = {}
    default_deliver_to: Annotated[list[str], NoDecode, CommaSeparated] = []
    deliver_partial_studies: bool = False
    delivery_attempts: PositiveInt = 1000

    retention_hours: float = Field(168, gt=0, le=1e6)
    max_queued_jobs: PositiveInt = 1000
    max_upload_bytes: PositiveInt = 16 * 2**30
    min_free_bytes: int = Field(2**30, ge=0)
    max_attempts: PositiveInt = 4
    stall_seconds: PositiveFloat = 300
    lease_seconds: float = Field(15, ge=2)
    peer_timeout_seconds: float = Field(30, gt=0, le=86400)  # outgoing connections: destinations and sources
    sender_timeout_seconds: float = Field(60, gt=0, le=86400)  # incoming connections

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if unknown := set(self.default_deliver_to) - set(self.destinations):
            raise ValueError(f"MCIF_DEFAULT_DELIVER_TO names {min(unknown)}, which is not in MCIF_DESTINATIONS")
        if (self.dicom_tls or self.tls_key_file) and not self.tls_cert_file:
            raise ValueError("TLS needs MCIF_TLS_CERT_FILE")
        if self.dicom_tls_ca_file and not self.dicom_tls:
            raise ValueError("MCIF_DICOM_TLS_CA_FILE needs MCIF_DICOM_TLS=true")
        return self

    @model_validator(mode="after")
    def _validate_single_sign_on(self) -> Self:
        required_values = (self.oidc_issuer, self.oidc_client_id, self.oidc_roles)
        if any((*required_values, self.oidc_client_secret)) and not all(required_values):
            raise ValueError("single sign-on needs MCIF_OIDC_ISSUER, MCIF_OIDC_CLIENT_ID and MCIF_OIDC_ROLES")
        if self.oidc_issuer and self.oidc_issuer.scheme != "https" and not is_loopback(str(self.oidc_issuer.host)):
            raise ValueError("MCIF_OIDC_ISSUER must use https, unless it is on loopback")
        return self

    @property
    def retention_seconds(self) -> float:
        return self.retention_hours * 3600

    @property
    def keys_path(self) -> Path:
        return self.keys_file or self.data_dir / "keys.json"

    @property
    def audit_path(self) -> Path:
        """The audit trail's directory. The default is beside the key file, which all machines already share."""
        return self.audit_dir or self.keys_path.parent / "audit"


def load_settings() -> Settings:
    return Settings.from_environment()


def export_settings(**values: object) -> None:
    """Set the MCIF_* variable of each value that is not None, for this process and its children."""
    os.environ.update({ENV_PREFIX + name.upper(): str(value) for name, value in values.items() if value is not None})
