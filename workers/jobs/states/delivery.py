"""The delivery state machine and its events.

A job has at most one unfinished delivery per destination. A worker acquires a delivery lease (`Job.turns`) before
sending, so that two revisions are never sent to one destination concurrently.
"""

from abc import abstractmethod
from dataclasses import dataclass

from model_core.errors.jobs import StaleRevisionError, WrongJobStateError
from model_core.outputs.artifact_names import MASK_ARTIFACTS
from workers.jobs.clock import get_time_after, get_utc_now
from workers.jobs.record import UNDELIVERED_STATES, Delivery, DeliveryState, Job
from workers.jobs.states.event import JobEvent, validate_transition
from workers.settings import Settings

TRANSITIONS: dict[DeliveryState, set[DeliveryState]] = {
    "pending": {"delivered", "held", "failed", "skipped"},
    # A send that was in flight can still succeed.
    "held": {"skipped", "delivered"},
    "failed": {"skipped", "delivered"},
    "skipped": {"delivered"},
}
MAX_DELIVERY_BACKOFF_SECONDS = 300


def schedule_deliveries(job: Job, destinations: list[str]) -> None:
    """Schedule the latest revision for `destinations`, replacing their undelivered entries."""
    retained = [
        delivery
        for delivery in job.deliveries
        if delivery.destination not in destinations or delivery.state == "delivered"
    ]
    revision = len(job.revisions) or 1
    job.deliveries = retained + [Delivery(destination=name, revision=revision) for name in dict.fromkeys(destinations)]


def finish_delivery(delivery: Delivery, state: DeliveryState, detail: str | None) -> None:
    delivery.state = validate_transition(TRANSITIONS, delivery.state, state)
    delivery.detail, delivery.next_attempt_at = detail, None


def record_export(job: Job, revision: int, settings: Settings) -> None:
    """Record that the masks of `revision` have left the service. If that had suspended retention, restart it."""
    job.revisions[revision - 1].is_exported = True
    job.expires_at = job.expires_at or get_time_after(settings.retention_seconds)


def is_due(delivery: Delivery) -> bool:
    """Return whether the delivery's backoff has elapsed."""
    # The first attempt has no backoff. A retry time beyond the maximum backoff means that the clock stepped back.
    retry_at = delivery.next_attempt_at
    return not (
        delivery.attempts and retry_at and get_utc_now() < retry_at <= get_time_after(MAX_DELIVERY_BACKOFF_SECONDS)
    )


@dataclass(frozen=True)
class DeliveryRequested(JobEvent):
    """A client requests delivery of the latest revision. Empty `destinations` means those that are undelivered."""

    destinations: list[str]
    based_on: int | None = None

    def apply(self, job: Job, settings: Settings) -> None:
        if job.delivery_request == self.id:
            return
        if job.status not in ("succeeded", "failed"):
            raise WrongJobStateError(f"The job is {job.status}, so there is nothing to deliver.")
        require_latest_revision(job, self.based_on)
        undelivered = [delivery for delivery in job.deliveries if delivery.state in UNDELIVERED_STATES]
        unconfigured = [delivery for delivery in undelivered if delivery.destination not in settings.destinations]
        destinations = self.destinations or [
            delivery.destination for delivery in undelivered if delivery not in unconfigured
        ]
        if not destinations:
            raise WrongJobStateError("The job has no undelivered destination. Specify one with deliver_to.")
        job.deliveries = [delivery for delivery in job.deliveries if delivery not in unconfigured]
        job.delivery_request = self.id
        schedule_deliveries(job, destinations)
        request_delivery_files(job, settings)
        reset_file_attempts(job)


def require_latest_revision(job: Job, based_on: int | None) -> None:
    if based_on not in (None, latest := len(job.revisions)):
        raise StaleRevisionError(
            f"The request is based on revision {based_on}, but the latest is {latest}. Nothing was changed. "
            f"Read revision {latest}, and send its number as based_on."
        )


def request_delivery_files(job: Job, settings: Settings) -> None:
    """Request the artifacts that pending deliveries need: on-demand ones, and those that an old job lacks."""
    for delivery in job.deliveries:
        required_names = getattr(settings.destinations.get(delivery.destination), "artifacts", [])
        if delivery.state == "pending" and job.revisions:
            requested = job.revisions[delivery.revision - 1].requested
            requested += [name for name in required_names if name not in requested]


def reset_file_attempts(job: Job) -> None:
    """Clear the artifact error and the attempt count, so that missing artifacts are retried."""
    job.file_error = None
    if job.lease is None:
        job.attempts = 0


class DestinationsChecked(JobEvent):
    """Reconciles with the settings: fails deliveries to removed destinations, and requests newly listed artifacts."""

    def apply(self, job: Job, settings: Settings) -> None:
        for delivery in job.deliveries:
            if delivery.state == "pending" and delivery.destination not in settings.destinations:
                finish_delivery(delivery, "failed", "This destination is no longer configured. Deliver to another one.")
        request_delivery_files(job, settings)


@dataclass(frozen=True)
class DeliveryLeaseAcquired(JobEvent):
    """A worker is about to send. The event id becomes the lease token."""

    destination: str

    def apply(self, job: Job, settings: Settings) -> None:
        if (
            self.destination not in job.turns
            and (delivery := job.get_sendable_delivery(self.destination))
            and is_due(delivery)
        ):
            job.turns[self.destination] = self.id
            delivery.attempts += 1


@dataclass(frozen=True)
class DeliveryLeaseExpired(JobEvent):
    """The lease holder reported no outcome in time. This counts as a failed send, so another worker can retry."""

    destination: str
    token: str

    def apply(self, job: Job, settings: Settings) -> None:
        detail = "The sending worker did not report an outcome before its lease expired."
        SendFailed(self.destination, self.token, detail).apply(job, settings)


@dataclass(frozen=True)
class SendSucceeded(JobEvent):
    """The destination confirmed every object. This is recorded even if the lease has expired."""

    destination: str
    token: str
    revision: int

    def apply(self, job: Job, settings: Settings) -> None:
        if job.turns.get(self.destination) == self.token:
            del job.turns[self.destination]
        matching = [
            delivery
            for delivery in job.deliveries
            if (delivery.destination, delivery.revision) == (self.destination, self.revision)
        ]
        if not matching:  # a later revision replaced the entry while the send was in flight
            matching = [Delivery(destination=self.destination, revision=self.revision, attempts=1)]
            job.deliveries = matching + job.deliveries
        if matching[-1].state != "delivered":
            finish_delivery(matching[-1], "delivered", None)
            matching[-1].delivered_at = get_utc_now()
        artifact_names = getattr(settings.destinations.get(self.destination), "artifacts", [])
        if job.revisions and MASK_ARTIFACTS.intersection(artifact_names):
            record_export(job, self.revision, settings)


@dataclass(frozen=True)
class _SendAborted(JobEvent):
    """Releases the lease without a delivery. Ignored unless `token` is the current lease token."""

    destination: str
    token: str
    detail: str

    def apply(self, job: Job, settings: Settings) -> None:
        if job.turns.get(self.destination) != self.token:
            return
        del job.turns[self.destination]
        # A delivery with no attempts was scheduled during the send, so this outcome does not apply to it.
        if (delivery := job.get_sendable_delivery(self.destination)) and delivery.attempts:
            self._update_delivery(delivery, settings)

    @abstractmethod
    def _update_delivery(self, delivery: Delivery, settings: Settings) -> None: ...


class SendFailed(_SendAborted):
    def _update_delivery(self, delivery: Delivery, settings: Settings) -> None:
        delivery.detail = self.detail
        delivery.next_attempt_at = get_time_after(
            min(2 ** min(delivery.attempts - 1, 20), MAX_DELIVERY_BACKOFF_SECONDS)
        )
        if delivery.attempts >= settings.delivery_attempts:
            finish_delivery(delivery, "failed", self.detail)


@dataclass(frozen=True)
class DeliveryBlocked(_SendAborted):
    """The delivery must not be sent or retried, and ends in `state`: held, skipped or failed."""

    state: DeliveryState

    def _update_delivery(self, delivery: Delivery, settings: Settings) -> None:
        finish_delivery(delivery, self.state, self.detail)
