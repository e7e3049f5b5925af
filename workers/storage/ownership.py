"""Ties a store to one Redis. Two services that shared only the store would delete each other's files as orphans."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from model_core.errors.commands import StoreInUseError
from workers.storage.store import Store

OWNER_FILE = "store-owner"  # store key of the service ID
SERVICE_ID = "mcif:service-id"  # Redis key of the service ID


class StoreOwnership:
    def __init__(self, redis: Any, store: Store, default_id: str | None = None) -> None:
        """`default_id` becomes the service ID if Redis has none. It defaults to a random one."""
        self._redis, self._store, self._service_id = redis, store, default_id or generate_service_id()

    def claim(self, scratch_directory: Path) -> None:
        """Record this service as the owner of a store that has none. Raise StoreInUseError if another owns it."""
        self._redis.setnx(SERVICE_ID, self._service_id)  # also restores the ID if Redis has lost its data
        self._service_id = self._redis.get(SERVICE_ID).decode()
        if read_owner(self._store) is None:
            with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
                (path := Path(directory, OWNER_FILE)).write_text(self._service_id)
                self._store.put(OWNER_FILE, path)
        require_owner(self._store, self._service_id)


def generate_service_id() -> str:
    return secrets.token_hex(16)


def read_owner(store: Store) -> str | None:
    with suppress(FileNotFoundError):
        return store.read(OWNER_FILE).decode(errors="replace")
    return None


def require_owner(store: Store, service_id: str) -> None:
    if read_owner(store) not in (None, service_id):
        raise StoreInUseError(
            "The store belongs to a service with another Redis. Set MCIF_REDIS_URL to that Redis, or use another "
            f"MCIF_S3_BUCKET or MCIF_DATA_DIR. If that Redis is lost, delete the file {OWNER_FILE} from the store: "
            "its jobs' files are then erased after MCIF_RETENTION_HOURS."
        )
