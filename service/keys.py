"""API keys. Only their SHA-256 hashes are stored. A job belongs to the name of the key that created it."""

import fcntl
import getpass
import hashlib
import hmac
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from pydantic import AwareDatetime, BaseModel, RootModel, ValidationError, model_validator

from model_core.errors.commands import ApiKeyRequiredError, InvalidOptionError, InvalidSettingsError
from model_core.system.files import write_atomically
from service.roles import Caller
from workers.audit import AuditEvent, AuditTrail
from workers.jobs.clock import get_utc_now
from workers.jobs.record import OPERATOR
from workers.settings import NAME_PATTERN, Name, Role, Settings, is_loopback

OPERATOR_CALLER = Caller(name=OPERATOR, display_name=OPERATOR, role="operator")


class StoredKey(BaseModel):
    sha256: str  # a key has 256 random bits, so it needs no slow password hash
    role: Role
    expires_at: AwareDatetime | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_operator_flag(cls, stored: Any) -> Any:
        """Derive the role of a key from release 0.2 or earlier, which had only the flag `operator`."""
        if not isinstance(stored, dict):
            return stored
        return {"role": "operator" if stored.get("operator") is True else "sender"} | stored

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= get_utc_now()


KeysFile = RootModel[dict[Name, StoredKey]]


class KeyStore:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, settings.keys_path

    @property
    def are_required(self) -> bool:
        """Whether callers must authenticate. An empty key file counts, so revoking the last key changes nothing."""
        return self._has_configured_login or self._path.exists() or not is_loopback(self._settings.host)

    @property
    def _has_configured_login(self) -> bool:
        return bool(self._settings.api_key or self._settings.oidc_issuer)

    def read_all(self) -> dict[str, StoredKey]:
        try:
            return KeysFile.model_validate_json(self._path.read_bytes()).root if self._path.exists() else {}
        except ValidationError as error:
            raise InvalidSettingsError(
                f"{self._path.name} is damaged. Restore it, or delete it and add the keys again."
            ) from error

    def require_key_unless_loopback(self) -> None:
        if not self.read_all() and not self._has_configured_login and not is_loopback(self._settings.host):
            raise ApiKeyRequiredError(
                f"Listening on {self._settings.host} requires an API key. Run mcif keys add NAME, or set MCIF_API_KEY.",
            )

    def find_caller(self, key: str) -> tuple[Caller | None, bool]:
        """Return the caller that `key` identifies, or None, and whether the key has expired."""
        sha256, api_key = _hash_key(key), self._settings.api_key
        for name, stored_key in self.read_all().items():
            if hmac.compare_digest(stored_key.sha256, sha256):
                caller = Caller(name=name, display_name=name, role=stored_key.role)
                return caller, stored_key.has_expired
        is_operator_key = api_key and hmac.compare_digest(_hash_key(api_key.get_secret_value().strip()), sha256)
        return OPERATOR_CALLER if is_operator_key else None, False

    def add(self, name: str, role: Role, expires_days: float | None = None) -> str:
        key = f"mcif_{secrets.token_urlsafe(32)}"
        if not re.fullmatch(NAME_PATTERN, name) or (name == OPERATOR and role != "operator"):
            raise InvalidOptionError(
                "A key name may contain only letters, digits, '.', '_' and '-'. "
                f"The name {OPERATOR!r} requires --role operator."
            )
        with self._edit_locked() as keys:
            if name in keys:
                raise InvalidOptionError(
                    f"A key named {name} already exists. Revoke it first. A new key with that name inherits its jobs."
                )
            expires_at = get_utc_now() + timedelta(days=expires_days) if expires_days is not None else None
            keys[name] = StoredKey(sha256=_hash_key(key), role=role, expires_at=expires_at)
            self._record_change("key_added", name, keys[name])
        return key

    def revoke(self, name: str) -> None:
        with self._edit_locked() as keys:
            if name not in keys:
                raise InvalidOptionError(f"There is no key named {name}.")
            self._record_change("key_revoked", name, keys.pop(name))

    def _record_change(self, event: str, name: str, key: StoredKey) -> None:
        details = {"key": name} | key.model_dump(mode="json", exclude={"sha256"}, exclude_none=True)
        os_user = getpass.getuser()
        AuditTrail(self._settings).record(AuditEvent(event=event, user=f"os:{os_user}", name=os_user, details=details))

    @contextmanager
    def _edit_locked(self) -> Iterator[dict[str, StoredKey]]:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            keys = self.read_all()
            yield keys
            write_atomically(self._path, KeysFile(keys).model_dump_json(indent=2).encode())


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
