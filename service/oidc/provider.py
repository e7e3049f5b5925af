"""The OpenID Connect client: the authorization code flow with PKCE, and validation of access tokens."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from authlib.oauth2.claims import JWTClaims

from service.errors import ProviderUnavailableError, UnauthorizedError
from service.oidc.identity import Identity
from service.oidc.sessions import LoginSecrets
from workers.logs import log_event
from workers.settings import PeerSettings, Settings

METADATA_MAX_AGE_SECONDS = 3600  # how long a signing key stays trusted after the provider has withdrawn it
CLOCK_SKEW_SECONDS = 60  # for `iat` and `nbf`. An access token's `exp` is exact.


class OidcProvider:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tls_context = PeerSettings(ca_file=settings.oidc_ca_file).create_tls_context()
        self._client: Any = None
        self._loaded_at = 0.0

    async def start_login(self, redirect_uri: str, force_login: bool) -> tuple[str, LoginSecrets]:
        """Return the provider's authorization URL. With `force_login`, it ignores its own session of the user."""
        client = await self._load_client()
        request = await client.create_authorization_url(redirect_uri, prompt="login" if force_login else None)
        return request["url"], LoginSecrets(*(request[name] for name in LoginSecrets._fields))

    async def finish_login(self, redirect_uri: str, code: str, login_secrets: LoginSecrets) -> Identity:
        client = await self._load_client()
        with _translate_errors():
            token = await client.fetch_access_token(redirect_uri, code=code, code_verifier=login_secrets.code_verifier)
            claims = await client.parse_id_token(token, login_secrets.nonce, leeway=CLOCK_SKEW_SECONDS)
            if claims is None:
                raise UnauthorizedError("The provider returned no ID token. MCIF_OIDC_SCOPES must include openid.")
            # OpenID Connect Core, section 5.4: a provider may leave all but the basic claims out of the ID token.
            if self._settings.oidc_groups_claim not in claims and "userinfo_endpoint" in client.server_metadata:
                claims = await client.userinfo(token=dict(token, userinfo=claims)) | claims
        return Identity.from_claims(claims, self._settings)

    async def verify_access_token(self, token: str) -> Identity:
        """Check the signature, issuer, audience and expiry of a JWT access token."""
        client, settings = await self._load_client(), self._settings
        options = {
            "iss": {"essential": True},
            "sub": {"essential": True},
            "aud": {"essential": True, "value": settings.oidc_audience or settings.oidc_client_id},
            "exp": {"essential": True, "validate": lambda _, expires_at: expires_at > time.time()},
        }
        with _translate_errors():
            # Despite its name, with JWTClaims this validates any JWT. It also handles key rotation.
            claims = await client.parse_id_token({"id_token": token}, None, options, JWTClaims, CLOCK_SKEW_SECONDS)
        if _is_id_token(claims):
            raise UnauthorizedError("The token is an ID token. Send an access token.")
        return Identity.from_claims(claims, settings)

    async def check_discovery(self) -> None:
        """Raise `ProviderUnavailableError` unless the provider's metadata and signing keys can be loaded."""
        await self._load_client()

    async def _load_client(self) -> Any:
        if self._client and time.monotonic() - self._loaded_at < METADATA_MAX_AGE_SECONDS:
            return self._client
        settings = self._settings
        client = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=settings.oidc_client_secret and settings.oidc_client_secret.get_secret_value(),
            server_metadata_url=f"{str(settings.oidc_issuer).rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": settings.oidc_scopes,
                "code_challenge_method": "S256",
                "verify": self._tls_context,
                "timeout": settings.peer_timeout_seconds,
                "trust_env": False,
            },
        )
        try:
            await client.fetch_jwk_set()
        except (httpx2.HTTPError, AuthlibBaseError, ValueError) as error:
            raise _build_outage_error(error) from error
        self._client, self._loaded_at = client, time.monotonic()
        return client


def _is_id_token(claims: JWTClaims) -> bool:
    """An ID token has the same audience by default. Some access tokens have a nonce too, but they also have scopes."""
    return bool(claims.keys() & {"nonce", "at_hash"}) and not claims.keys() & {"scope", "scp"}


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise _build_outage_error(error) from error
    except AuthlibBaseError as error:
        log_event("oidc_token_rejected", logging.WARNING, cause=error.error)
        raise UnauthorizedError(f"The token is invalid or has expired ({error.error}).") from error
    except (ValueError, TypeError) as error:
        raise UnauthorizedError("The token is not a valid JWT.") from error


def _build_outage_error(error: Exception) -> ProviderUnavailableError:
    log_event("oidc_provider_failed", logging.ERROR, error, detail=str(error))
    return ProviderUnavailableError("The OpenID Connect provider cannot be used. The cause is in the API's log.")
