"""Unit tests of the job events, on in-memory records."""

from dataclasses import replace
from datetime import timedelta

import pytest

from model_core.errors.jobs import StaleRevisionError, WrongJobStateError
from model_core.outputs.artifact_names import ARTIFACTS, CT_IMAGE, SLICES
from tests.jobs.harness import WEBHOOK, get_delivery_states
from workers.jobs.clock import get_utc_now
from workers.jobs.indexes import UNEXPORTED, compute_scores
from workers.jobs.record import Failure, Job, Revision, StudyLabel
from workers.jobs.states import delivery, push
from workers.jobs.states.client_events import Erased, FilesRequested, Reviewed, RevisionDownloaded
from workers.jobs.states.delivery import (
    DeliveryBlocked,
    DeliveryLeaseAcquired,
    DeliveryLeaseExpired,
    DeliveryRequested,
    DestinationsChecked,
    SendFailed,
    SendSucceeded,
)
from workers.jobs.states.event import InvalidTransitionError
from workers.jobs.states.maintenance_events import LeaseExpired, Resumed, RetentionExpired, RetentionExtended
from workers.jobs.states.push import EmptyPushTimedOut, InstancesReceived, ReceiveTimedOut, Superseded
from workers.jobs.states.worker_events import (
    ArtifactStored,
    AttemptFailed,
    AttemptFinished,
    Claimed,
    Deferred,
    FailedPermanently,
    LeaseRenewed,
    Progressed,
    StudyMetadataRead,
    Succeeded,
)
from workers.settings import Settings

VIEWER = {"type": "stow-rs", "url": "http://127.0.0.1:9/", "artifacts": [SLICES]}
SETTINGS = Settings(
    destinations={"ris": WEBHOOK, "viewer": VIEWER}, default_deliver_to=["ris"], max_attempts=2, delivery_attempts=2
)
LEASE, DELIVERY_LEASE = "lease", "turn"
FAILURE = Failure(code="no_lungs", detail="")
LABEL = StudyLabel(patient_id="PATIENT", date="", description="")


def apply_events(job, *events, settings=SETTINGS):
    """Apply each event twice, as after a lost Redis reply, and assert that it is idempotent."""
    for event in events:
        event.apply(job, settings)
        after_first_apply = job.model_copy(deep=True)
        event.apply(job, settings)
        if not isinstance(event, RetentionExpired):
            assert job == after_first_apply, event
    return job


def is_ignored(job, event):
    return apply_events(job.model_copy(deep=True), event) == job


def make_revision(uid="2", **fields):
    return Revision(**{"number": 1, "result_uid": uid, "created_at": get_utc_now(), "lesion_count": 1} | fields)


def make_queued_job(origin="upload", destinations=("ris",), **fields):
    job = Job(owner="client", origin=origin, study=LABEL, **fields)
    delivery.schedule_deliveries(job, list(destinations))
    return job


def make_receiving_job():
    return make_queued_job("c-store", stage="receiving")


def make_running_job(*arguments, **fields):
    return apply_events(make_queued_job(*arguments, **fields), Claimed(id=LEASE))


def make_success_event(*warnings):
    return Succeeded(LEASE, make_revision("1", files=dict.fromkeys(ARTIFACTS, "key")), True, list(warnings), {})


def make_succeeded_job(*arguments, **fields):
    return apply_events(make_running_job(*arguments, **fields), make_success_event(), AttemptFinished(LEASE))


def add_review(job, **fields):
    apply_events(job, Reviewed(make_revision(**fields), None, []), Claimed(id=LEASE))
    return apply_events(
        job, *(ArtifactStored(LEASE, len(job.revisions), name, "key") for name in ARTIFACTS), AttemptFinished(LEASE)
    )


def make_sending_job():
    return apply_events(make_succeeded_job(), DeliveryLeaseAcquired("ris", id=DELIVERY_LEASE))


def test_job_can_be_claimed_only_once():
    job = make_running_job()
    assert (job.status, job.attempts, job.has_lease(LEASE)) == ("running", 1, True)
    assert all(
        is_ignored(unclaimable_job, Claimed()) for unclaimable_job in (job, make_receiving_job(), make_succeeded_job())
    )


@pytest.mark.parametrize(
    "event",
    [
        LeaseRenewed("other"),
        Progressed("other", "detect", 0.5),
        StudyMetadataRead("other", "1.2", LABEL, []),
        Succeeded("other", make_revision(), True, [], {}),
        ArtifactStored("other", 1, "sr.dcm", "key"),
        AttemptFinished("other"),
        *(event_class("other", FAILURE) for event_class in (FailedPermanently, AttemptFailed, Deferred)),
    ],
    ids=lambda event: type(event).__name__,
)
def test_event_with_wrong_lease_is_ignored(event):
    assert all(
        is_ignored(job, event)
        for job in (
            make_queued_job(),
            make_running_job(),
            apply_events(make_running_job(), make_success_event()),
            make_succeeded_job(),
        )
    )


def test_worker_events_complete_job():
    job = apply_events(make_running_job(), StudyMetadataRead(LEASE, "1.2", LABEL, []), Progressed(LEASE, "detect", 0.5))
    assert (job.study_instance_uid, job.stage, job.progress) == ("1.2", "detect", 0.5)
    apply_events(job, Succeeded(LEASE, make_revision(), True, [], {}))
    assert (job.status, job.has_lease(LEASE), job.get_sendable_delivery("ris")) == ("succeeded", True, None)
    apply_events(job, *(ArtifactStored(LEASE, 1, name, "key") for name in ARTIFACTS), AttemptFinished(LEASE))
    assert (job.lease, job.awaits_worker, job.get_sendable_delivery("ris").revision) == (None, False, 1)


def test_permanent_failure_is_final_and_crash_is_retried():
    assert apply_events(make_running_job(), FailedPermanently(LEASE, FAILURE)).error == FAILURE
    job = apply_events(make_running_job(), AttemptFailed(LEASE, FAILURE))
    assert (job.status, job.awaits_worker) == ("queued", True)
    assert apply_events(job, Claimed(id="second"), AttemptFailed("second", FAILURE)).status == "failed"


def test_failed_artifact_keeps_job_succeeded_and_can_be_requested_again():
    job = apply_events(
        make_succeeded_job(), FilesRequested(1, [CT_IMAGE]), Claimed(id=LEASE), FailedPermanently(LEASE, FAILURE)
    )
    assert (job.status, job.file_error, job.awaits_worker) == ("succeeded", FAILURE, False)
    assert apply_events(job, FilesRequested(1, [CT_IMAGE])).list_missing_files() == [(job.revisions[0], CT_IMAGE)]


def test_outage_defers_job_without_using_attempts_until_retention_ends():
    job, short_retention = make_queued_job(), SETTINGS.model_copy(update={"retention_hours": 0.1})
    while job.status == "queued":
        apply_events(job, Claimed(id=LEASE), Deferred(LEASE, FAILURE), settings=short_retention)
        if job.status == "queued":
            assert (job.attempts, job.waiting_for, job.awaits_worker) == (0, FAILURE, False)
            assert is_ignored(job, Resumed(job.postponements - 1))
            assert apply_events(job, Resumed(job.postponements)).awaits_worker
    assert (job.postponements, job.error) == (13, FAILURE)


def test_lease_expires_only_without_renewal():
    job = apply_events(make_running_job(), LeaseRenewed(LEASE, id="renewal"))
    assert is_ignored(job, LeaseExpired(LEASE, LEASE))
    assert apply_events(job, LeaseExpired(LEASE, "renewal")).status == "queued"
    assert is_ignored(job, make_success_event())


def test_review_requires_result_and_latest_revision():
    with pytest.raises(WrongJobStateError):
        apply_events(make_running_job(), Reviewed(make_revision(), None, []))
    job = apply_events(make_succeeded_job(), Reviewed(make_revision(rejected=["a"]), 1, []))
    assert ([revision.number for revision in job.revisions], get_delivery_states(job)) == ([1, 2], [(2, "pending")])
    assert is_ignored(job, Reviewed(make_revision("sent again", rejected=["a"]), 1, ["ris"]))
    with pytest.raises(StaleRevisionError):
        apply_events(job, Reviewed(make_revision("another tab"), 1, []))
    with pytest.raises(StaleRevisionError):
        apply_events(job, DeliveryRequested(["ris"], based_on=1))


@pytest.mark.parametrize("make_job", [make_receiving_job, make_queued_job, make_running_job])
def test_erasure_cancels_job_and_removes_patient_data(make_job):
    job = apply_events(make_job().model_copy(update={"given_name": "PATIENT.zip"}), Erased("client"))
    assert (job.status, job.is_deleted, "PATIENT" in job.model_dump_json()) == ("cancelled", False, False)
    assert all(
        is_ignored(job, late_event)
        for late_event in (make_success_event(), Claimed(), InstancesReceived(), ReceiveTimedOut(""))
    )
    assert apply_events(job, Erased("client")).is_deleted


def make_overdue(job):
    return job.model_copy(update={"expires_at": get_utc_now() - timedelta(days=1)})


@pytest.mark.parametrize("export", [RevisionDownloaded(2), SendSucceeded("pacs", DELIVERY_LEASE, 2)])
def test_signed_review_expires_only_after_export(export):
    destinations = {"ris": WEBHOOK, "viewer": VIEWER, "pacs": VIEWER | {"artifacts": ["seg.dcm"]}}
    settings, job = Settings(destinations=destinations), add_review(make_succeeded_job(destinations=()))
    # None of these transfers the masks of revision 2.
    events = RevisionDownloaded(1), *(SendSucceeded(name, DELIVERY_LEASE, 2) for name in ("ris", "viewer"))
    job = apply_events(make_overdue(job), *events, RetentionExpired(), settings=settings)
    assert (job.is_deleted, job.expires_at, UNEXPORTED in compute_scores(job)) == (False, None, True)
    job = apply_events(job, export, RetentionExpired(), settings=settings)
    assert (job.is_deleted, UNEXPORTED in compute_scores(job)) == (False, False)
    assert apply_events(make_overdue(job), RetentionExpired()).is_deleted


def test_job_expires_after_retention_unless_delivery_is_pending():
    held = apply_events(make_running_job("c-store"), make_success_event("ct_only"), AttemptFinished(LEASE))
    assert is_ignored(make_succeeded_job(destinations=()), RetentionExpired())
    assert is_ignored(make_overdue(make_succeeded_job()), RetentionExpired())
    assert apply_events(make_overdue(held), RetentionExpired()).is_deleted
    extended = apply_events(make_overdue(make_succeeded_job(destinations=())), RetentionExtended())
    assert is_ignored(extended, RetentionExpired())
    assert apply_events(make_overdue(extended), RetentionExtended(), RetentionExpired()).is_deleted


@pytest.mark.parametrize("make_job", [make_running_job, lambda: make_running_job("c-store")], ids=["upload", "push"])
def test_suv_warning_holds_delivery_until_requested(make_job):
    job = apply_events(make_job(), replace(make_success_event("unusual_suv"), suv_warning_codes=("unusual_suv",)))
    assert (get_delivery_states(job), "unusual_suv" in job.deliveries[0].detail) == ([(1, "held")], True)
    assert get_delivery_states(apply_events(job, DeliveryRequested([]))) == [(1, "pending")]


def test_delivery_lease_is_exclusive():
    job = make_sending_job()
    assert is_ignored(job, DeliveryLeaseAcquired("ris"))
    assert is_ignored(job, DeliveryLeaseExpired("ris", "other"))
    assert is_ignored(job, SendFailed("ris", "other", ""))
    apply_events(job, DeliveryLeaseExpired("ris", DELIVERY_LEASE)).deliveries[0].next_attempt_at = get_utc_now()
    assert apply_events(job, DeliveryLeaseAcquired("ris", id="next")).turns == {"ris": "next"}
    assert get_delivery_states(apply_events(job, DeliveryLeaseExpired("ris", "next"))) == [(1, "failed")]
    assert get_delivery_states(apply_events(job, SendSucceeded("ris", DELIVERY_LEASE, 1))) == [(1, "delivered")]


def test_failed_send_backs_off_then_fails():
    job = apply_events(make_sending_job(), SendFailed("ris", DELIVERY_LEASE, "Down."))
    assert is_ignored(job, DeliveryLeaseAcquired("ris"))
    job.deliveries[0].next_attempt_at += timedelta(days=1)  # simulates a backward clock step
    assert get_delivery_states(
        apply_events(job, DeliveryLeaseAcquired("ris", id=DELIVERY_LEASE), SendFailed("ris", DELIVERY_LEASE, "Down."))
    ) == [(1, "failed")]
    assert get_delivery_states(apply_events(job, DeliveryRequested([]))) == [(1, "pending")]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (SendSucceeded("ris", DELIVERY_LEASE, 1), [(1, "delivered"), (2, "pending")]),
        (SendFailed("ris", DELIVERY_LEASE, "Down."), [(2, "pending")]),
        (DeliveryBlocked("ris", DELIVERY_LEASE, "", "held"), [(2, "pending")]),
    ],
)
def test_review_delivery_waits_for_in_flight_send_and_ignores_its_outcome(outcome, expected):
    job = add_review(make_sending_job())
    assert is_ignored(job, DeliveryLeaseAcquired("ris"))
    assert get_delivery_states(apply_events(job, outcome)) == expected
    assert apply_events(job, DeliveryLeaseAcquired("ris")).deliveries[-1].attempts == 1


def test_delivery_request_requires_ended_job_and_destination():
    for job in (make_running_job(), make_succeeded_job(destinations=())):
        with pytest.raises(WrongJobStateError):
            apply_events(job, DeliveryRequested([]))


def test_delivery_to_unconfigured_destination_fails():
    assert get_delivery_states(
        apply_events(make_succeeded_job(destinations=["gone", "ris"]), DestinationsChecked())
    ) == [
        (1, "failed"),
        (1, "pending"),
    ]


def test_artifact_added_to_destination_is_requested():
    changed_settings = Settings(destinations={"ris": VIEWER})
    job = apply_events(make_succeeded_job(), DestinationsChecked(), settings=changed_settings)
    assert ([name for _, name in job.list_missing_files()], job.get_sendable_delivery("ris")) == ([SLICES], None)


def test_report_is_requested_for_a_job_that_predates_it():
    job = make_succeeded_job()
    job.revisions[0].requested.remove("report.dcm")
    del job.revisions[0].files["report.dcm"]
    settings = Settings(destinations={"ris": VIEWER | {"artifacts": ["report.dcm"]}})
    assert [name for _, name in apply_events(job, DestinationsChecked(), settings=settings).list_missing_files()] == [
        "report.dcm"
    ]


def test_on_request_artifact_is_requested_by_destination():
    assert make_succeeded_job().list_missing_files() == []
    for job in (
        make_succeeded_job(destinations=["viewer"]),
        apply_events(make_succeeded_job(), DeliveryRequested(["viewer"])),
    ):
        assert ([name for _, name in job.list_missing_files()], job.get_sendable_delivery("viewer")) == ([SLICES], None)


def test_invalid_transition_raises():
    with pytest.raises(InvalidTransitionError):
        delivery.finish_delivery(
            apply_events(make_sending_job(), SendSucceeded("ris", DELIVERY_LEASE, 1)).deliveries[0], "pending", None
        )
    with pytest.raises(InvalidTransitionError):
        push.close_push(make_queued_job("c-store"))


def test_push_closes_only_without_newer_arrival():
    job = apply_events(make_receiving_job(), InstancesReceived(id="first"), InstancesReceived(id="second"))
    assert is_ignored(job, ReceiveTimedOut("first"))
    assert is_ignored(job, EmptyPushTimedOut())
    assert apply_events(job, ReceiveTimedOut("second")).awaits_worker
    assert is_ignored(job, InstancesReceived())
    assert apply_events(make_receiving_job(), EmptyPushTimedOut()).is_deleted


def test_later_push_supersedes_only_unreviewed_deliveries():
    assert get_delivery_states(apply_events(make_succeeded_job("c-store"), Superseded("later"))) == [(1, "skipped")]
    assert get_delivery_states(apply_events(add_review(make_succeeded_job("c-store")), Superseded("later"))) == [
        (2, "pending")
    ]


def test_later_push_keeps_delivery_to_non_default_destination():
    job = apply_events(make_succeeded_job("c-store"), DeliveryRequested(["viewer"]), Superseded("later"))
    assert {job_delivery.destination: job_delivery.state for job_delivery in job.deliveries} == {
        "ris": "skipped",
        "viewer": "pending",
    }
