"""The installation checks of `mcif doctor`."""

import asyncio
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import imagecodecs

from model_core.errors import McifError
from model_core.inference.bundle import Bundle
from model_core.inference.runtime import Model
from model_core.system.cores import count_gpus
from service import private_redis
from service.keys import KeyStore
from service.oidc.provider import OidcProvider
from service.transport_security import require_tls_unless_loopback
from workers.backend import make_private_directory, open_store
from workers.delivery.probes import probe_peer
from workers.delivery.transfer import PeerError
from workers.jobs import indexes
from workers.jobs.connection import JobsUnavailableError, connect_redis
from workers.jobs.counters import get_live_workers
from workers.jobs.erasure import find_orphans
from workers.jobs.record import JOBS_PREFIX
from workers.jobs.repository import JobRepository
from workers.settings import Settings, is_loopback
from workers.storage.disk_space import check_free_space
from workers.storage.ownership import SERVICE_ID, require_owner

RECHECK_DELAY_SECONDS = 1
CODECS = {"JPEG Lossless": "JPEG8", "JPEG-LS": "JPEGLS", "JPEG 2000 and HTJ2K": "JPEG2K", "RLE": "DICOMRLE"}


class CheckError(Exception):
    """A check failed. The message gives the cause and the resolution."""


@dataclass(frozen=True)
class CheckResult:
    subject: str
    passed: bool
    detail: str


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    checks: dict[str, Callable[[Settings], str]] = {
        "Models": _check_models,
        "Provider": _check_provider,
        "GPU": _check_gpu,
        "Codecs": _check_codecs,
        "Redis": _check_redis,
        "Store": _check_store,
        "Files": _check_file_consistency,
        "Keys": _check_keys,
        "TLS": _check_tls,
    }
    checks |= {"OIDC": _check_single_sign_on} if settings.oidc_issuer else {}
    checks |= {f"Destination {name}": partial(probe_peer, peer=peer) for name, peer in settings.destinations.items()}
    checks |= {f"Source {name}": partial(probe_peer, peer=peer) for name, peer in settings.sources.items()}
    for subject, check in checks.items():
        try:
            yield CheckResult(subject, True, check(settings))
        except (McifError, CheckError, PeerError) as error:
            yield CheckResult(subject, False, str(error))


def _check_models(settings: Settings) -> str:
    return ", ".join(
        f"{name} {Bundle.open(directory).manifest.version}"
        for name, directory in settings.catalog.list_directories().items()
    )


def _check_provider(settings: Settings) -> str:
    # With device="auto" a worker falls back to the CPU. Force CUDA here, to report why a GPU is unusable.
    device = "cuda" if settings.device == "auto" and count_gpus() else settings.device
    return Model(settings.catalog.find_directory(None), device).graph.provider


def _check_gpu(_: Settings) -> str:
    return f"{count_gpus()} found." if count_gpus() else "None found. The model runs on the CPU."


def _check_codecs(_: Settings) -> str:
    if missing := [name for name, codec in CODECS.items() if not getattr(imagecodecs, codec).available]:
        raise CheckError(f"No decoder for {', '.join(missing)}. Reinstall MCIF with its dependencies.")
    return f"{', '.join(CODECS)}."


def _check_redis(settings: Settings) -> str:
    if settings.redis_url is None:
        return _check_private_redis(settings)
    try:
        redis = connect_redis(settings.redis_url.get_secret_value())
        info, workers = redis.info(), get_live_workers(redis)
    except (JobsUnavailableError, ValueError) as error:
        raise CheckError(f"Cannot connect: {error} Start Redis, or correct MCIF_REDIS_URL.") from error
    if not info.get("aof_enabled") or info.get("maxmemory_policy", "noeviction") != "noeviction":
        raise CheckError(
            "Its configuration can lose jobs. Set appendonly yes, appendfsync always and maxmemory-policy noeviction."
        )
    return f"Version {info['redis_version']}, with {len(workers)} live workers."


def _check_private_redis(settings: Settings) -> str:
    with suppress(JobsUnavailableError):
        connect_redis(private_redis.get_url(settings.data_dir)).ping()
        return "The private server is running."
    directory = settings.data_dir.resolve() / "redis"
    try:
        message = private_redis.find_load_error(directory)
    except OSError as error:
        raise CheckError(f"The private server's data could not be checked: {error}") from error
    if message is not None:
        raise CheckError(f"The private server cannot start: {message}. {private_redis.describe_repair(directory)}")
    return f"mcif serve starts a private server with {private_redis.find_server()}."


def _check_store(settings: Settings) -> str:
    try:
        make_private_directory(settings.data_dir)
        (store := open_store(settings)).check_health()
        with suppress(JobsUnavailableError, ValueError):  # reported by the Redis check
            require_owner(store, _get_service_id(settings))
    except OSError as error:
        raise CheckError(f"{error} Check MCIF_DATA_DIR and its owner, or the bucket and the AWS_ variables.") from error
    check_free_space(settings)
    bucket_prefix = f"The bucket {settings.s3_bucket}, and " if settings.s3_bucket else ""
    return f"{bucket_prefix}{settings.data_dir}, with {shutil.disk_usage(settings.data_dir).free / 2**30:.0f} GiB free."


def _get_service_id(settings: Settings) -> str:
    if settings.redis_url is None:
        return private_redis.get_service_id(settings.data_dir)
    redis: Any = connect_redis(settings.redis_url.get_secret_value())
    return (redis.get(SERVICE_ID) or b"").decode()


def _check_file_consistency(settings: Settings) -> str:
    """Compare the jobs in Redis with the files in the store."""
    url = settings.redis_url.get_secret_value() if settings.redis_url else private_redis.get_url(settings.data_dir)
    try:
        jobs, store = JobRepository(connect_redis(url), settings), open_store(settings)
        # Check twice: files are stored just before their job is created, and deleted just after it is erased.
        orphaned_ids = find_orphans(jobs, store)
        time.sleep(RECHECK_DELAY_SECONDS if orphaned_ids else 0)
        orphaned_ids &= find_orphans(jobs, store)
        succeeded_index = indexes.get_listing_index(None, "succeeded")
        ids_without_files = (jobs.get_ids(succeeded_index) - set(store.list_directories(JOBS_PREFIX))) & jobs.get_ids(
            succeeded_index
        )
    except JobsUnavailableError, OSError, ValueError:
        return "Skipped, because Redis or the store is not running."
    if orphaned_ids:
        raise CheckError(
            f"The store has files of {len(orphaned_ids)} jobs that Redis does not know, such as {min(orphaned_ids)}. "
            "Workers erase them within MCIF_RETENTION_HOURS. If this is the wrong Redis, correct MCIF_REDIS_URL "
            "before then."
        )
    if ids_without_files:
        raise CheckError(
            f"{len(ids_without_files)} jobs have lost their files, such as {min(ids_without_files)}. "
            "Restore the store from a backup, or delete these jobs."
        )
    return "The store and Redis have the same jobs."


def _check_tls(settings: Settings) -> str:
    require_tls_unless_loopback(settings)
    if settings.tls_cert_file:
        return "The API serves HTTPS."
    return "None needed on loopback." if is_loopback(settings.host) else "A proxy must terminate it."


def _check_single_sign_on(settings: Settings) -> str:
    try:
        asyncio.run(OidcProvider(settings).check_discovery())
    except McifError as error:
        raise CheckError(f"{error.__cause__!r}. Check MCIF_OIDC_ISSUER and MCIF_OIDC_CA_FILE.") from error
    return "The provider's metadata and signing keys were loaded."


def _check_keys(settings: Settings) -> str:
    keys = KeyStore(settings)
    keys.require_key_unless_loopback()
    return (
        f"{len(keys.read_all()) + bool(settings.api_key)} in use." if keys.are_required else "None needed on loopback."
    )
