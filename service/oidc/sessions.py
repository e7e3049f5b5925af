"""Browser sessions. They are in Redis, so that every API process knows them, under the hash of their cookie."""

import hashlib
import math
import secrets
from typing import Any, NamedTuple

from service.oidc.identity import Identity


class LoginSecrets(NamedTuple):
    """The random values that bind a callback to the browser that started the login."""

    state: str
    nonce: str
    code_verifier: str


class SessionStore:
    def __init__(self, redis: Any, lifetime_hours: float) -> None:
        self._redis, self._lifetime_ms = redis, math.ceil(lifetime_hours * 3_600_000)

    def create(self, identity: Identity) -> str:
        """Store a new session, and return its token."""
        token = secrets.token_urlsafe(32)
        self._redis.set(_get_session_key(token), identity.model_dump_json(), px=self._lifetime_ms)
        return token

    def get(self, token: str) -> Identity | None:
        stored = self._redis.get(_get_session_key(token))
        return Identity.model_validate_json(stored) if stored else None

    def delete(self, token: str) -> None:
        self._redis.delete(_get_session_key(token))


def _get_session_key(token: str) -> str:
    return f"mcif:session:{hashlib.sha256(token.encode()).hexdigest()}"
