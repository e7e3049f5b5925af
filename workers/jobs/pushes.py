"""Content hashes of pushed instances, and queueing of a pushed study after its inactivity timeout."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from workers.backend import Backend
from workers.jobs import erasure
from workers.jobs.record import Job, get_inputs_prefix, hash_strings
from workers.jobs.states.push import EmptyPushTimedOut, ReceiveTimedOut, Superseded


def get_instance_file_name(sop_instance_uid: str) -> str:
    """Return the instance's file name in the store. A resent instance has the same name and overwrites the file."""
    return hash_strings(sop_instance_uid)


def hash_instance_file(content: BinaryIO) -> str:
    """Return the SHA-256 hex digest of `content`, and close it."""
    with content:
        return hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]


def compute_images_digest(sop_instance_uids: Iterable[str], content_hashes: Mapping[str, str]) -> str | None:
    """Return a combined hash of the instances' content, or None if any of them is not in `content_hashes`."""
    names = set(map(get_instance_file_name, sop_instance_uids))
    return hash_strings(*sorted(content_hashes[name] for name in names)) if names <= content_hashes.keys() else None


def close_study(backend: Backend, job: Job) -> None:
    """Queue a job whose inactivity timeout has passed, adding the instances of the study's earlier job."""
    if job.last_arrival or backend.jobs.count_received(job.id):
        hashes = _hash_unrecorded_files(backend, job)
        if job.earlier_job:
            hashes = _copy_earlier_instances(backend, job, job.earlier_job, hashes)
        current = backend.jobs.apply(job.id, ReceiveTimedOut(job.last_arrival), hashes)
    else:
        current = backend.jobs.apply(job.id, EmptyPushTimedOut())
    erasure.discard_files_if_erased(backend, job.id, current)


def _hash_unrecorded_files(backend: Backend, job: Job) -> dict[str, str]:
    """Hash the stored files that have no hash in Redis, because the association is open or its receiver was killed."""
    unrecorded_names = set(backend.store.list_files(job.inputs_prefix)) - backend.jobs.get_content_hashes(job.id).keys()
    return {name: hash_instance_file(backend.store.open(job.inputs_prefix + name)) for name in unrecorded_names}


def _copy_earlier_instances(
    backend: Backend, job: Job, earlier_job_id: str, unrecorded_hashes: dict[str, str]
) -> dict[str, str]:
    """Copy the earlier job's instances to `job` and supersede it. Return the hashes of all instances of `job`."""
    inherited_hashes = backend.jobs.get_content_hashes(earlier_job_id)
    try:
        if inherited_hashes:  # empty for an erased job, whose files may not be deleted yet
            backend.store.copy_missing(get_inputs_prefix(earlier_job_id), job.inputs_prefix)
    finally:
        own_hashes = unrecorded_hashes | backend.jobs.get_content_hashes(job.id)
        if not backend.jobs.count_received(earlier_job_id):
            # The earlier job was erased, so the copy may be partial. Do not analyse an incomplete series.
            backend.store.remove([job.inputs_prefix + name for name in inherited_hashes.keys() - own_hashes.keys()])
            inherited_hashes = {}
    backend.jobs.apply(earlier_job_id, Superseded(job.id))
    return inherited_hashes | own_hashes
