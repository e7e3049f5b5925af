"""Receive instances pushed by C-STORE or STOW-RS, and group them into one job per study."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from pydicom import Dataset

from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.headers import HeaderParser
from model_core.dicom.parsing.instances import MANUFACTURER, MODALITY_BY_SOP_CLASS, ParsedInstances, read_header
from model_core.dicom.parsing.unpacking import compute_unpacked_size
from model_core.dicom.study import Study
from model_core.errors.jobs import StoreUnavailableError
from model_core.errors.study import NoDicomError, NoUsableSeriesError, PetNotCorrectedError
from model_core.io.input_files import InputFile
from model_core.limits import MAX_FILES, check_input_limit
from model_core.options import Options
from workers.backend import Backend
from workers.jobs import erasure, indexes
from workers.jobs.connection import JobsUnavailableError
from workers.jobs.pushes import get_instance_file_name, hash_instance_file
from workers.jobs.record import MAX_LABEL_LENGTH, Job, Origin, PatientQualifiers, StudyLabel
from workers.jobs.states.delivery import schedule_deliveries
from workers.jobs.states.push import InstancesReceived
from workers.logs import log_event
from workers.storage.disk_space import check_free_space

BATCH_SIZE = 32  # instances of one request that are stored concurrently
MAX_STORE_ATTEMPTS = 5
MAX_PENDING_HASHES = 2  # for one receiver; each holds a file descriptor
RECORD_INTERVAL_FRACTION = 1 / 30  # minimum interval between writes of a job record, as a fraction of quiet_seconds

_hash_executor = ThreadPoolExecutor(thread_name_prefix="instance-hash")


@dataclass(frozen=True)
class PushedInstance:
    path: Path
    sop_class_uid: str
    sop_instance_uid: str
    study_uid: str
    label: StudyLabel
    is_mcif_output: bool
    content_hash: Future[str]
    inflated_bytes: int

    @property
    def name(self) -> str:
        return get_instance_file_name(self.sop_instance_uid)

    def is_analysable(self) -> bool:
        """Return False for an instance that no analysis selects, such as a report, a localizer or uncorrected PET."""
        if self.sop_class_uid not in MODALITY_BY_SOP_CLASS:
            return False
        header = read_header(InputFile("The instance", self.path))
        assert header is not None
        study = Study.from_instances(ParsedInstances([header]), Options(), anatomy=None)
        return any(
            not isinstance(study.unusable.get(series), NoUsableSeriesError | PetNotCorrectedError)
            for series in study.series
        )


class InstanceReceiver:
    """Receives the instances of one STOW-RS request or DICOM association.

    An instance is durable once it is in the store while its job is still receiving, because the analysis reads all
    files under the job's input prefix. The job record is therefore written only often enough to restart the
    inactivity timeout, not once per instance.
    """

    def __init__(self, backend: Backend, owner: str, origin: Origin) -> None:
        self._backend, self._jobs, self._owner, self._origin = backend, backend.jobs, owner, origin
        self._parser = HeaderParser()
        self._open_job: Job | None = None  # the job that received the last instance
        self._unrecorded_hashes: dict[str, Future[str]] = {}  # by file name; stored but not yet recorded in Redis
        self._pending_hashes: deque[Future[str]] = deque()
        self._record_deadline = 0.0  # monotonic time after which the next instance causes a record write

    def read_instance(self, file: InputFile) -> PushedInstance:
        """Parse the header of a scratch file and start hashing it. Raise NoDicomError if it is not DICOM."""
        if (header := read_header(file, self._parser)) is None:
            raise NoDicomError(f"{file.name} is not a DICOM instance.")
        size = compute_unpacked_size(file, self._backend.settings.max_upload_bytes)
        assert isinstance(file.content, Path)
        content_hash = self._start_hashing(file.content)
        sop_class, uid, study = (
            get_value(header, key) for key in ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID")
        )
        is_mcif_output = sop_class not in MODALITY_BY_SOP_CLASS and get_value(header, "Manufacturer") == MANUFACTURER
        return PushedInstance(
            file.content, sop_class, uid, study, read_study_label(header), is_mcif_output, content_hash, size
        )

    def store_instances(self, instances: list[PushedInstance]) -> Job | None:
        """Store instances of one study durably and return their job. MCIF's own outputs are ignored."""
        check_free_space(self._backend.settings)
        # Of two instances with the same SOP Instance UID, the later one is kept.
        unique_instances = {instance.name: instance for instance in instances if not instance.is_mcif_output}
        jobs = [self._store_batch(batch) for batch in batched(unique_instances.values(), BATCH_SIZE, strict=False)]
        return jobs[-1] if jobs else self._get_latest_job(instances[0].study_uid)

    def close(self) -> None:
        """Record the unrecorded hashes. If Redis is unavailable, `pushes.close_study` recomputes them."""
        if self._open_job and self._unrecorded_hashes:
            with suppress(JobsUnavailableError):
                self._record_arrival(self._open_job)
        self._open_job, self._unrecorded_hashes, self._record_deadline = None, {}, 0.0

    def _start_hashing(self, path: Path) -> Future[str]:
        """Hash `path` in the background, while it is stored and the next instance arrives. `path` may be deleted."""
        if len(self._pending_hashes) >= MAX_PENDING_HASHES:
            self._pending_hashes.popleft().result()
        self._pending_hashes.append(_hash_executor.submit(hash_instance_file, path.open("rb", buffering=0)))
        return self._pending_hashes[-1]

    def _store_batch(self, batch: Sequence[PushedInstance]) -> Job:
        for _ in range(MAX_STORE_ATTEMPTS):
            job = self._get_latest_job(batch[0].study_uid)
            if job and job.push != "receiving" and not self._has_new_images(job, batch):
                return job
            if job is None or job.push != "receiving":
                job = self._create_job(job, batch[0])
            if job and self._add_instances(job, batch):
                return job
        raise StoreUnavailableError(
            f"The study's job closed during each of {MAX_STORE_ATTEMPTS} attempts to store the instances, "
            "because storing takes longer than MCIF_QUIET_SECONDS."
        )

    def _get_latest_job(self, study_uid: str) -> Job | None:
        if (
            self._open_job
            and self._open_job.study_instance_uid == study_uid
            and time.monotonic() < self._record_deadline
        ):
            return self._open_job
        self.close()
        return self._jobs.get_latest(indexes.get_push_index(self._owner, study_uid))

    def _has_new_images(self, job: Job, batch: Sequence[PushedInstance]) -> bool:
        """Return whether `batch` has an analysable instance that is new to `job`, or any if `job` failed."""
        # Some PACS resend the whole study whenever a result is added to it, which must not cause a loop.
        return any(
            (
                job.status == "failed"
                or not self._jobs.has_received(job.id, instance.name, instance.content_hash.result())
            )
            and instance.is_analysable()
            for instance in batch
        )

    def _create_job(self, earlier_job: Job | None, first_instance: PushedInstance) -> Job | None:
        """Create a job for the study. Return None if another receiver created one concurrently."""
        job = Job(
            id=self._jobs.generate_id(),
            owner=self._owner,
            origin=self._origin,
            stage="receiving",
            study_instance_uid=first_instance.study_uid,
            study=first_instance.label,
            earlier_job=earlier_job.id if earlier_job else None,
        )
        schedule_deliveries(job, self._backend.settings.default_deliver_to)
        if created := self._jobs.create(job):
            log_event("job_created", job=job.id, key=self._owner, origin=self._origin)
        return created

    def _add_instances(self, job: Job, batch: Sequence[PushedInstance]) -> bool:
        """Store `batch`. Return False if the job closed concurrently, in which case it may have missed instances."""
        if job is not self._open_job:
            check_input_limit(self._jobs.count_received(job.id) + len(batch), MAX_FILES, "files")
            self._open_job = job
        self._backend.store.put_copies({job.inputs_prefix + instance.name: instance.path for instance in batch})
        self._unrecorded_hashes |= {instance.name: instance.content_hash for instance in batch}
        current = self._jobs.get(job.id) if time.monotonic() < self._record_deadline else self._record_arrival(job)
        if current and current.push == "receiving":
            return True
        self.close()
        erasure.discard_files_if_erased(self._backend, job.id, current)
        return False

    def _record_arrival(self, job: Job) -> Job | None:
        record_deadline = time.monotonic() + self._backend.settings.quiet_seconds * RECORD_INTERVAL_FRACTION
        hashes = {name: content_hash.result() for name, content_hash in self._unrecorded_hashes.items()}
        current = self._jobs.apply(job.id, InstancesReceived(), hashes)
        self._unrecorded_hashes, self._record_deadline = {}, record_deadline
        return current


def read_patient_qualifiers(header: Dataset) -> PatientQualifiers:
    issuer, birth_date = (
        str(get_value(header, keyword) or "").strip()[:MAX_LABEL_LENGTH]
        for keyword in ("IssuerOfPatientID", "PatientBirthDate")
    )
    return PatientQualifiers(patient_id_issuer=issuer, birth_date=birth_date)


def read_study_label(header: Dataset) -> StudyLabel:
    keywords = {
        "patient_id": "PatientID",
        "date": "StudyDate",
        "description": "StudyDescription",
        "accession_number": "AccessionNumber",
    }
    texts = {name: str(get_value(header, keyword) or "").strip() for name, keyword in keywords.items()}
    return StudyLabel(**{name: text[:MAX_LABEL_LENGTH] for name, text in texts.items()})
