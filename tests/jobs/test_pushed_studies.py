from unittest import mock

import pytest

from model_core.errors.jobs import QueueFullError, StoreUnavailableError
from tests.jobs.harness import DAY, get_delivery_states, get_patient_id, make_image
from workers.jobs import indexes, submissions
from workers.jobs.states.delivery import DeliveryLeaseAcquired


def count_jobs(harness):
    return harness.jobs.count(indexes.get_listing_index(None, None))


@pytest.mark.parametrize("step_seconds", [-120, -DAY, DAY])
def test_clock_step_does_not_split_study_or_reorder_jobs(step_seconds, harness):
    first = harness.process_all(harness.push(make_image(1, 0)))
    for number in range(1, 6):
        harness.wall_time += step_seconds
        second = harness.push(make_image(1, number))
        harness.advance_clock(1)
    assert (count_jobs(harness), second.study.patient_id) == (2, get_patient_id(1))
    assert len(harness.read_result(harness.process_all(second))["images"]) == 6
    assert [job.id for job in harness.jobs.iter_newest_first(indexes.get_listing_index(None, None))] == [
        second.id,
        first.id,
    ]


def test_localizer_after_review_creates_no_job(harness):
    job = harness.process_all(harness.push(make_image(1, 0)))
    harness.process_all(harness.add_review(job, ["lesion"], deliver_to=["ris"]))
    assert harness.process_all(harness.push(make_image(1, 0), make_image(1, 0, "LOCALIZER", series=2))).id == job.id
    assert (count_jobs(harness), [event["result"]["rejected"] for event in harness.webhook_events]) == (
        1,
        [[], ["lesion"]],
    )


def test_unselected_series_skips_delivery(harness):
    harness.process_all(harness.push(make_image(1, 0)))
    assert get_delivery_states(harness.process_all(harness.push(make_image(1, 0, series=2)))) == [(1, "skipped")]
    assert len(harness.webhook_events) == 1


@pytest.mark.parametrize(
    "create_first_job", [lambda harness: harness.push(make_image(1, 0)), lambda harness: harness.upload(1)]
)
def test_new_result_for_reviewed_study_is_held_until_requested(create_first_job, harness):
    harness.add_review(harness.process_all(create_first_job(harness)), ["lesion"], deliver_to=["ris"])
    later = harness.process_all(harness.push(make_image(1, 1)))
    assert (get_delivery_states(later), harness.webhook_events[-1]["result"]["rejected"]) == ([(1, "held")], ["lesion"])
    assert get_delivery_states(harness.process_all(submissions.request_delivery(harness.backend, later, []))) == [
        (1, "delivered")
    ]


def test_same_images_after_erasure_create_new_job(harness):
    first = harness.process_all(harness.push(make_image(1, 0)))
    harness.erase(harness.process_all(harness.push(make_image(1, 1))))
    new_job = harness.process_all(harness.push(make_image(1, 0)))
    assert (new_job.id != first.id, harness.read_result(new_job)["images"]) == (True, ["1.1.1.0"])


def test_erasure_during_copy_removes_inherited_images(harness):
    first, copy = harness.process_all(harness.push(make_image(1, 0), make_image(1, 1))), harness.store.copy
    second = harness.push(make_image(1, 2))

    def copy_one_and_erase(names, source, target):
        copy(names[:1], source, target)
        harness.erase(first)

    with mock.patch.object(harness.store, "copy", copy_one_and_erase):
        assert harness.read_result(harness.process_all(second))["images"] == ["1.1.1.2"]


def test_failed_store_leaves_no_file_and_no_job(harness):
    first = harness.process_all(harness.push(make_image(1, 0)))
    with mock.patch("workers.storage.store.sync_to_disk", side_effect=OSError), pytest.raises(OSError):
        harness.push(make_image(1, 1))
    assert [path.name for path in harness.backend.scratch.path.iterdir()] == ["lock"]
    harness.process_all()
    assert count_jobs(harness) == 1
    assert harness.push(make_image(1, 1)).earlier_job == first.id


def test_association_batches_record_writes(harness):
    association = harness.open_association()
    job = harness.jobs.get(harness.push(make_image(1, 0), association=association).id)
    for number in range(1, 5):
        harness.push(make_image(1, number), association=association)
    assert harness.jobs.get(job.id) == job
    association.close()
    assert harness.jobs.count_received(job.id) == 5


def test_killed_receiver_loses_no_instance_and_resend_is_deduplicated(harness):
    association, images = harness.open_association(), [make_image(1, number) for number in range(3)]
    job = harness.process_all([harness.push(image, association=association) for image in images][-1])
    assert len(harness.read_result(job)["images"]) == 3
    assert harness.push(*images).id == job.id


def test_instance_immediately_after_erasure_creates_new_job(harness):
    association = harness.open_association()
    harness.erase(first := harness.push(make_image(1, 0), association=association))
    second = harness.process_all(harness.push(make_image(1, 1), association=association))
    assert (harness.read_result(second)["images"], harness.list_stored_ids()) == (["1.1.1.1"], {second.id} - {first.id})


def test_slow_association_keeps_study_open(harness):
    association = harness.open_association()
    for number in range(6):
        job = harness.push(make_image(1, number), association=association)
        harness.advance_clock(1)
    assert (count_jobs(harness), len(harness.read_result(harness.process_all(job))["images"])) == (1, 6)


def test_store_slower_than_inactivity_timeout_raises(harness):
    put_copies = harness.store.put_copies

    def put_slowly(files):
        harness.advance_clock(4)
        put_copies(files)

    with mock.patch.object(harness.store, "put_copies", put_slowly), pytest.raises(StoreUnavailableError):
        harness.push(make_image(1, 0))
    assert (count_jobs(harness), harness.list_stored_ids()) == (0, set())


def test_job_with_held_delivery_expires(harness):
    job = harness.process_all(harness.push(make_image(1, 0)), warnings=["ct_only"])
    harness.advance_retention_clock(6 * DAY)
    assert get_delivery_states(harness.jobs.get(job.id)) == [(1, "held")]
    harness.advance_retention_clock(2 * DAY)
    assert (harness.jobs.get(job.id), harness.list_stored_ids()) == (None, set())


def test_queue_limit_applies_to_concurrently_admitted_uploads(harness):
    with mock.patch.object(submissions, "check_capacity"):
        harness.jobs._settings = harness.settings.model_copy(update={"max_queued_jobs": 1})
        accepted = harness.upload(1)
        for submit in (lambda: harness.upload(2), lambda: harness.push(make_image(3, 0))):
            with pytest.raises(QueueFullError):
                submit()
    assert harness.list_stored_ids() == {accepted.id}


def test_expired_delivery_lease_is_retried(harness):
    job = harness.upload(1, deliver_to=["ris"])
    harness.drain_queue()
    harness.jobs.apply(job.id, DeliveryLeaseAcquired("ris"))
    assert get_delivery_states(harness.process_all(job)) == [(1, "pending")]
    harness.advance_clock(60)
    harness.process_all()
    assert get_delivery_states(harness.process_all(job)) == [(1, "delivered")]
