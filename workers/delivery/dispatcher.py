"""Send results to the configured destinations, retrying with exponential backoff."""

import io
import json
import logging
import zipfile

from model_core.outputs.artifact_names import RESULT
from workers.backend import Backend
from workers.delivery.dicomweb import send_stow_rs
from workers.delivery.dimse.scu import send_c_store
from workers.delivery.transfer import PeerError
from workers.delivery.webhook import post_webhook
from workers.jobs import indexes
from workers.jobs.clock import StalenessDetector, get_utc_now
from workers.jobs.record import Delivery, DeliveryState, Job
from workers.jobs.states.delivery import (
    MAX_DELIVERY_BACKOFF_SECONDS,
    DeliveryBlocked,
    DeliveryLeaseAcquired,
    DeliveryLeaseExpired,
    DestinationsChecked,
    SendFailed,
    SendSucceeded,
)
from workers.jobs.states.event import JobEvent
from workers.logs import log_event
from workers.settings import CStoreDestination, WebhookDestination

# The delivery lease's duration, as a multiple of peer_timeout_seconds. A duplicate send after expiry is harmless.
LEASE_TIMEOUT_FACTOR = 2

type BlockReason = tuple[str, DeliveryState]  # the detail message, and the state in which the delivery ends


class DeliveryDispatcher:
    """Sends the due deliveries of the destination `name`."""

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend, self._jobs, self._name = backend, backend.jobs, name
        self._destination = backend.settings.destinations[name]
        self._artifacts = [RESULT] if isinstance(self._destination, WebhookDestination) else self._destination.artifacts
        self._lease_seconds = LEASE_TIMEOUT_FACTOR * backend.settings.peer_timeout_seconds
        self._lease_detector: StalenessDetector[tuple[str, str]] = StalenessDetector(
            max_gap_seconds=self._lease_seconds
        )

    def deliver_due(self) -> None:
        index, now = indexes.get_delivery_index(self._name), get_utc_now().timestamp()
        due_jobs = self._jobs.list_by_score(index, max_score=now)
        # A retry time beyond the maximum backoff means that the clock stepped back.
        due_jobs += self._jobs.list_by_score(index, min_score=now + MAX_DELIVERY_BACKOFF_SECONDS)
        lease_timeouts = {
            (job.id, job.turns[self._name]): self._lease_seconds for job in due_jobs if self._name in job.turns
        }
        for job_id, token in self._lease_detector.find_expired(lease_timeouts):
            self._jobs.apply(job_id, DeliveryLeaseExpired(self._name, token))
        for job_id in (job.id for job in due_jobs if self._name not in job.turns):
            job = self._jobs.apply(job_id, acquisition := DeliveryLeaseAcquired(self._name))
            if (
                job
                and job.turns.get(self._name) == acquisition.id
                and (delivery := job.get_sendable_delivery(self._name))
            ):
                self._run_delivery_attempt(job, delivery, acquisition.id)

    def _run_delivery_attempt(self, job: Job, delivery: Delivery, token: str) -> None:
        updated_job = self._jobs.apply(job.id, outcome := self._try_send(job, delivery, token))
        states = (
            [job_delivery.state for job_delivery in updated_job.deliveries if job_delivery.destination == self._name]
            if updated_job
            else ["erased"]
        )
        state = "delivered" if isinstance(outcome, SendSucceeded) else states[-1]
        if isinstance(outcome, SendSucceeded):
            audit = self._backend.audit
            subject = audit.build_job_subject(job)
            audit.record_worker_event("job_delivered", subject, destination=self._name, revision=delivery.revision)
        level = logging.INFO if state in ("delivered", "skipped") else logging.WARNING
        log_event("delivery_tried", level, job=job.id, destination=self._name, state=state, attempt=delivery.attempts)

    def _try_send(self, job: Job, delivery: Delivery, token: str) -> JobEvent:
        files = job.revisions[delivery.revision - 1].files if job.revisions else {}
        try:
            if block_reason := self._check_artifacts(job, files) or self._check_other_results(job):
                return DeliveryBlocked(self._name, token, *block_reason)
            self._send(job, delivery, files)
        except PeerError as error:
            return SendFailed(self._name, token, str(error))
        except Exception as error:
            return SendFailed(self._name, token, f"Sending failed with {type(error).__name__}.")
        return SendSucceeded(self._name, token, delivery.revision)

    def _check_artifacts(self, job: Job, files: dict[str, str]) -> BlockReason | None:
        if job.file_error and not files.keys() >= set(self._artifacts):
            return job.file_error.detail, "failed"
        if job.status == "failed" and not isinstance(self._destination, WebhookDestination):
            return "The job failed, so it has no DICOM objects.", "skipped"
        return None

    def _check_other_results(self, job: Job) -> BlockReason | None:
        """Block the automatic delivery of a pushed study if it would duplicate a result or override a review."""
        if not job.push or job.status != "succeeded" or len(job.revisions) > 1 or job.delivery_request:
            return None
        block_reason: BlockReason | None = None
        for other_job in self._jobs.iter_newest_first(indexes.get_study_index(str(job.study_instance_uid))):
            other_states = {delivery.state for delivery in other_job.deliveries if delivery.destination == self._name}
            has_same_images = (
                other_job.id < job.id and job.analysed_images and other_job.analysed_images == job.analysed_images
            )
            if has_same_images and "delivered" in other_states:
                return "The analysed series are unchanged, and their result was already delivered.", "skipped"
            if other_job.is_reviewed and (other_states or other_job.owner == job.owner):
                block_reason = (
                    "Another result of this study has been reviewed. Review this one, or request its delivery.",
                    "held",
                )
        return block_reason

    def _send(self, job: Job, delivery: Delivery, files: dict[str, str]) -> None:
        settings, store, destination = self._backend.settings, self._backend.store, self._destination
        if isinstance(destination, WebhookDestination):
            event = {
                "job": job.model_dump(mode="json", include={"id", "status", "error", "study_instance_uid"})
                | {"accession_number": (job.study and job.study.accession_number) or None},
                "result": json.loads(store.read(files[RESULT])) if files else None,
            }
            return post_webhook(settings, destination, f"{job.id}-{delivery.revision}", json.dumps(event).encode())
        dicom_files = [
            dicom_file for name in self._artifacts for dicom_file in _extract_dicom_files(name, store.read(files[name]))
        ]
        if isinstance(destination, CStoreDestination):
            return send_c_store(settings, destination, dicom_files)
        return send_stow_rs(settings, destination, dicom_files)


def check_destinations(backend: Backend) -> None:
    for job_id in backend.jobs.get_ids(indexes.UNDELIVERED):
        backend.jobs.apply(job_id, DestinationsChecked())


def _extract_dicom_files(name: str, content: bytes) -> list[bytes]:
    """Return the DICOM files of the artifact `name`: the members of a zipped series, or `content` itself."""
    if not name.endswith(".zip"):
        return [content]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [archive.read(member) for member in archive.infolist()]
