"""The dependencies that the API and the workers share: settings, job repository, file store and scratch space."""

import os
import stat
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from model_core.errors.commands import InvalidSettingsError
from workers.audit import AuditTrail
from workers.jobs.connection import connect_redis
from workers.jobs.repository import JobRepository
from workers.settings import Settings
from workers.storage.scratch import ScratchSpace
from workers.storage.store import FilesystemStore, Store


@dataclass(frozen=True)
class Backend:
    settings: Settings
    jobs: JobRepository
    store: Store
    scratch: ScratchSpace

    @cached_property
    def audit(self) -> AuditTrail:
        return AuditTrail(self.settings)

    @classmethod
    def open(cls, settings: Settings) -> Self:
        if settings.redis_url is None:
            raise InvalidSettingsError("Set MCIF_REDIS_URL to the Redis that the API uses.")
        try:
            redis = connect_redis(settings.redis_url.get_secret_value())
        except ValueError as error:
            raise InvalidSettingsError(f"MCIF_REDIS_URL: {error}.") from None
        make_private_directory(settings.data_dir)
        return cls(
            settings, JobRepository(redis, settings), open_store(settings), ScratchSpace(settings.data_dir / "scratch")
        )


def open_store(settings: Settings) -> Store:
    if settings.s3_bucket is None:
        return FilesystemStore(settings.data_dir)
    from workers.storage.s3_store import S3Store  # boto3 is slow to import

    return S3Store(settings.s3_bucket, str(settings.s3_endpoint_url) if settings.s3_endpoint_url else None)


def make_private_directory(directory: Path) -> None:
    """Create `directory` with mode 0700, or restrict it to that unless it is sticky or owned by another user."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory_stat = directory.stat()
    if not directory_stat.st_mode & 0o077:
        return
    if directory_stat.st_mode & stat.S_ISVTX or directory_stat.st_uid != os.getuid():
        raise InvalidSettingsError(f"{directory} is shared with other users. Use a new subdirectory of it.")
    directory.chmod(0o700)
