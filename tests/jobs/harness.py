"""An in-process service on a real Redis and data directory, with a fake clock. Tests run each step explicitly.

Only the analysis and the webhook are fakes. The fake analysis lists its input images in its result.
"""

import io
import json
import time
import zipfile
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pydicom
import redis

from model_core.dicom.uids import generate_uid
from model_core.io.input_files import InputFile
from model_core.options import Options
from model_core.outputs.artifact_names import RESULT
from tests import studies
from workers.backend import Backend
from workers.delivery.dispatcher import DeliveryDispatcher
from workers.delivery.transfer import PeerError
from workers.execution import maintenance
from workers.jobs import erasure, pushes, submissions
from workers.jobs.clock import StalenessDetector, get_utc_now
from workers.jobs.connection import connect_redis
from workers.jobs.receiver import InstanceReceiver, read_study_label
from workers.jobs.record import Revision, hash_strings
from workers.jobs.states.worker_events import ArtifactStored, AttemptFinished, Claimed, StudyMetadataRead, Succeeded
from workers.settings import Settings
from workers.storage.spool import ZipSpool

WEBHOOK = {"type": "webhook", "url": "http://127.0.0.1:9/", "secret": "a secret of some length"}
SETTINGS = {"destinations": {"ris": WEBHOOK}, "default_deliver_to": ["ris"], "min_free_bytes": 0}
DAY = 86400
POLLING_TASKS = (
    maintenance.close_inactive_studies,
    maintenance.recover_expired_leases,
    maintenance.resume_deferred_jobs,
    maintenance.requeue_orphaned_jobs,
)


def is_redis_up(url):
    with suppress(redis.RedisError):
        return connect_redis(url).ping()


def get_patient_id(study):
    return f"PATIENT-{study}-ID"


@cache
def make_image(study, number, image_type="AXIAL", series=1):
    """Return an encoded 2x2 CT slice whose UIDs are derived from `study`, `series` and `number`."""
    (instance,) = studies.copy_instances(_get_template())
    studies.set_pixels(instance, np.full((2, 2), number))
    instance.SOPInstanceUID = f"1.{study}.{series}.{number}"
    instance.SeriesInstanceUID, instance.StudyInstanceUID = f"1.{study}.{series}", f"1.{study}"
    instance.PatientID, instance.ImageType = get_patient_id(study), ["ORIGINAL", "PRIMARY", image_type]
    return studies.encode_instance(instance)


@cache
def _get_template():
    return studies.filter_modality(studies.make_slab_study(), "CT")[:1]


class JobHarness:
    def __init__(self, redis_url, data_dir, **settings):
        self.settings = Settings(
            **SETTINGS | {"quiet_seconds": 2, "lease_seconds": 2} | settings, redis_url=redis_url, data_dir=data_dir
        )
        self.wall_time, self.monotonic_time = time.time(), 0.0
        self.webhook_events, self.is_webhook_up, self.on_send = [], True, lambda event: None

    def __enter__(self):
        self._stack = ExitStack()
        clock = SimpleNamespace(time=lambda: self.wall_time, monotonic=lambda: self.monotonic_time)
        for module in ("clock", "receiver"):
            self._stack.enter_context(mock.patch(f"workers.jobs.{module}.time", clock))
        self._stack.enter_context(mock.patch("workers.delivery.dispatcher.post_webhook", self._receive_webhook))
        self._stack.enter_context(mock.patch("workers.storage.store.sync_to_disk"))
        self.backend = Backend.open(self.settings)
        self.jobs, self.store = self.backend.jobs, self.backend.store
        self._stack.callback(self.jobs.redis.close)
        self.jobs.redis.flushall()
        self._polling_tasks = [(task, StalenessDetector()) for task in POLLING_TASKS]
        self.dispatcher = DeliveryDispatcher(self.backend, "ris")
        return self

    def __exit__(self, *_):
        self._stack.close()

    def submit(self, zip_content, deliver_to=(), idempotency_key=None, **options):
        job = submissions.build_job(self.backend, "operator", Options(**options), list(deliver_to), idempotency_key)
        with self.backend.scratch.create_directory() as directory:
            spool = ZipSpool(directory / "body", self.settings)
            spool.write_chunk(zip_content)
            spool.finish()
            return submissions.submit_upload(self.backend, job, spool)

    def upload(self, study, **arguments):
        with zipfile.ZipFile(zip_content := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("0"), make_image(study, 0))  # no timestamp, so the zip is reproducible
        return self.submit(zip_content.getvalue(), **arguments)

    def push(self, *files, association=None):
        """Push `files` in the open `association`, or in a new one that is closed afterwards."""
        with (
            self.backend.scratch.create_directory() as directory,
            nullcontext(association) if association else closing(self.open_association()) as receiver,
        ):
            paths = sorted(studies.save_files(files, directory).iterdir())
            return receiver.store_instances([receiver.read_instance(InputFile(path.name, path)) for path in paths])

    def open_association(self):
        return InstanceReceiver(self.backend, "operator", "c-store")

    def add_review(self, job, rejected, based_on=None, deliver_to=()):
        draft = Revision(
            number=0, result_uid=generate_uid(), created_at=get_utc_now(), lesion_count=0, rejected=rejected
        )
        return submissions.add_revision(self.backend, job, draft, based_on, list(deliver_to))

    def erase(self, job):
        erasure.erase_job(self.backend, job.id, "admin")

    def advance_clock(self, seconds):
        """Advance both clocks one second at a time, running the polling tasks after each step."""
        for _ in range(seconds):
            self.wall_time += 1
            self.monotonic_time += 1
            for task, detector in self._polling_tasks:
                task(self.backend, detector)

    def run_cleanup(self):
        erasure.expire_jobs(self.backend)
        erasure.collect_garbage(self.backend)

    def advance_retention_clock(self, seconds):
        """Advance the wall clock without it counting as downtime, then run the cleanup tasks."""
        self.wall_time += seconds
        self.jobs.deletions.record_retention_check(self.wall_time)
        self.run_cleanup()

    def dequeue_job_id(self):
        client, queue = self.jobs.redis, self.jobs.queue
        message_id = client.lpop(queue.studies.key) or client.lpop(queue.files.key)
        return message_id and message_id.decode().partition("-")[0]

    def iter_events(self, job_id, warnings=()):
        """Claim the job, and yield each worker event just before it is applied."""
        job = self.jobs.apply(job_id, claim := Claimed())
        if job and job.has_lease(claim.id):
            with suppress(FileNotFoundError):  # the job was erased
                for event in self._generate_events(job, claim.id, list(warnings)):
                    yield event
                    self.jobs.apply(job_id, event)

    def drain_queue(self, warnings=()):
        while job_id := self.dequeue_job_id():
            list(self.iter_events(job_id, warnings))

    def process_all(self, job=None, warnings=()):
        """Let pushes time out, drain the queue and send due deliveries. Return the updated `job`, if given."""
        self.advance_clock(4)
        self.drain_queue(warnings)
        self.dispatcher.deliver_due()
        return job and self.jobs.get(job.id)

    def read_result(self, job, revision=1):
        return json.loads(self.store.read(self.jobs.get(job.id).revisions[revision - 1].files[RESULT]))

    def drop_next_redis_reply(self):
        """Make the next transaction execute in Redis, but its connection fail before the reply is read."""
        connection_class = redis.connection.UnixDomainSocketConnection
        send = connection_class.send_packed_command

        def send_and_disconnect(connection, command, *arguments, **options):
            send(connection, command, *arguments, **options)
            if bytes(command[-1]).endswith(b"EXEC\r\n"):
                patch.stop()
                connection.can_read(timeout=5)
                raise redis.ConnectionError

        if not getattr(send, "is_patched", False):
            send_and_disconnect.is_patched = True
            (patch := mock.patch.object(connection_class, "send_packed_command", send_and_disconnect)).start()
            self._stack.callback(patch.stop)

    def dump_redis(self):
        client = self.jobs.redis
        readers = {b"string": client.get, b"hash": client.hgetall}
        return repr([(key, readers.get(client.type(key), repr)(key)) for key in client.scan_iter()])

    def list_stored_ids(self):
        return set(self.store.list_directories("jobs/"))

    def _generate_events(self, job, lease, warnings):
        if job.status == "running":
            headers = [pydicom.dcmread(io.BytesIO(content)) for content in self._read_inputs(job)]
            if not headers:
                return
            first = headers[0]
            label = read_study_label(first).model_copy(update={"date": "20250131"})
            yield StudyMetadataRead(lease, first.StudyInstanceUID, label, [])
            uids = sorted(header.SOPInstanceUID for header in headers if header.SeriesInstanceUID.endswith(".1"))
            result = {"patients": sorted({header.PatientID for header in headers}), "images": uids, "rejected": []}
            files = {RESULT: self._store_result(job, lease, 1, result)}
            job.revisions = [
                Revision(number=1, result_uid=generate_uid(), created_at=get_utc_now(), lesion_count=1, files=files)
            ]
            images = pushes.compute_images_digest(uids, self.jobs.get_content_hashes(job.id))
            yield Succeeded(lease, job.revisions[0], False, warnings, {}, images)
        result = json.loads(self.store.read(job.revisions[0].files[RESULT]))
        for revision in job.revisions:
            if missing := revision.missing_file_names:
                key = self._store_result(job, lease, revision.number, result | {"rejected": revision.rejected})
                for name in missing[:-1]:
                    self.jobs.apply(job.id, ArtifactStored(lease, revision.number, name, key))
                yield ArtifactStored(lease, revision.number, missing[-1], key)
        yield AttemptFinished(lease)

    def _read_inputs(self, job):
        for path in self.store.fetch(job.inputs_prefix, None):
            if path.name == submissions.UPLOAD_FILE_NAME:
                with zipfile.ZipFile(path) as archive:
                    yield from map(archive.read, archive.namelist())
            else:
                yield path.read_bytes()

    def _store_result(self, job, lease, revision, result):
        key, path = f"{job.prefix}{lease}/{revision}", self.backend.scratch.path / hash_strings(lease)
        path.write_text(json.dumps(result))
        self.store.put(key, path)
        return key

    def _receive_webhook(self, _settings, _destination, _event_id, body):
        self.on_send(event := json.loads(body))
        if not self.is_webhook_up:
            raise PeerError("The server responded with HTTP 500.")
        self.webhook_events.append(event)


def get_delivery_states(job):
    return [(delivery.revision, delivery.state) for delivery in job.deliveries]
