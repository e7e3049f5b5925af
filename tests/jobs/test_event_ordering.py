"""Stateful property test: no order of events loses a study, mixes up patients, undoes a review or keeps erased data."""

import itertools
import tempfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from model_core.errors.jobs import StaleRevisionError, WrongJobStateError
from service import private_redis
from tests.jobs.harness import DAY, JobHarness, get_patient_id, make_image
from workers.jobs import indexes, submissions

STUDIES, INDEXES = st.integers(1, 2), st.integers(0, 7)


class JobStateMachine(RuleBasedStateMachine):
    def __init__(self, redis_url):
        super().__init__()
        self.stack = ExitStack()
        directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.harness = self.stack.enter_context(JobHarness(redis_url, directory, max_attempts=1000))
        self.harness.on_send, self.association = self.check_send, self.harness.open_association()
        self.study_by_job, self.images_by_job = {}, defaultdict(set)  # keyed by the ids of acknowledged jobs
        self.reviews, self.delivery_requested_ids = defaultdict(list), set()
        self.pushed_images = defaultdict(set)  # each study's images since one of its jobs was last erased
        self.erased_ids, self.attempts, self.past_events, self.send_violations = set(), [], [], []

    def list_live_jobs(self):
        return [self.harness.jobs.get(job_id) for job_id in self.study_by_job if job_id not in self.erased_ids]

    def pick_job(self, index, predicate=lambda job: True):
        jobs = list(filter(predicate, self.list_live_jobs()))
        return jobs[-1 - index % len(jobs)] if jobs else None

    def record_erasure(self, job_id):
        self.erased_ids.add(job_id)
        self.pushed_images[self.study_by_job[job_id]].clear()

    @initialize(step_count=st.integers(1, 3), is_reviewed=st.booleans())
    def initialize_jobs(self, step_count, is_reviewed):
        """Create jobs in the states that most rules need, which a short random run would rarely reach."""
        self.push(1, 0, times_out=True, is_new_sender=True)
        self.drain_queue()
        if is_reviewed:
            self.add_review(0, is_stale=False, deliver=True)
        for study in (2, 2):
            self.submit(study, deliver=True)
        self.start_worker(step_count)
        self.push(1, 1, times_out=False, is_new_sender=False)

    @rule(study=STUDIES, deliver=st.booleans())
    def submit(self, study, deliver):
        job = self.harness.upload(study, deliver_to=["ris"] * deliver)
        assert job.id not in self.study_by_job
        self.study_by_job[job.id], self.images_by_job[job.id] = study, {f"1.{study}.1.0"}
        self.delivery_requested_ids.add(job.id)

    @rule(study=STUDIES, number=st.integers(0, 3), times_out=st.booleans(), is_new_sender=st.booleans())
    def push(self, study, number, times_out, is_new_sender):
        job = self.harness.push(make_image(study, number), association=None if is_new_sender else self.association)
        assert job.id not in self.erased_ids
        self.study_by_job[job.id] = study
        self.images_by_job[job.id].add(f"1.{study}.1.{number}")
        self.pushed_images[study].add(f"1.{study}.1.{number}")
        self.harness.advance_clock(3 * times_out)

    @rule(step_count=st.integers(0, 5))
    def start_worker(self, step_count):
        """With `step_count` 0, the worker dies between dequeuing the message and claiming the job."""
        if job_id := self.harness.dequeue_job_id():
            self.attempts.append(self.harness.iter_events(job_id))
            self.resume_worker(-1, step_count)

    @precondition(lambda self: self.attempts)
    @rule(index=INDEXES, step_count=st.integers(1, 5))
    def resume_worker(self, index, step_count):
        """Continue an attempt whose lease may have expired and passed to another worker."""
        attempt = self.attempts[index % len(self.attempts)]
        self.past_events += filter(None, (next(attempt, None) for _ in range(step_count)))

    @precondition(lambda self: self.attempts)
    @rule(index=INDEXES)
    def kill_worker(self, index):
        del self.attempts[index % len(self.attempts)]

    @rule()
    def drain_queue(self):
        self.harness.drain_queue()

    @invariant()
    def check_misrouted_event_is_ignored(self):
        for job, event in itertools.product(self.list_live_jobs(), self.past_events[-2:]):
            if job.lease and job.lease.token != event.lease:
                assert self.harness.jobs.apply(job.id, event) == job

    @rule(index=INDEXES, is_stale=st.booleans(), deliver=st.booleans())
    def add_review(self, index, is_stale, deliver):
        if job := self.pick_job(index, lambda job: job.status == "succeeded"):
            rejected = [f"lesion {len(self.reviews[job.id])}"]
            with suppress(StaleRevisionError):
                self.harness.add_review(job, rejected, len(job.revisions) - is_stale, ["ris"] * deliver)
                assert not is_stale
                self.reviews[job.id].append(rejected)

    @rule(index=INDEXES)
    def request_delivery(self, index):
        if job := self.pick_job(index):
            with suppress(WrongJobStateError):
                submissions.request_delivery(self.harness.backend, job, ["ris"])
                self.delivery_requested_ids.add(job.id)

    @rule(is_webhook_up=st.booleans())
    def deliver(self, is_webhook_up):
        self.harness.is_webhook_up = is_webhook_up
        self.harness.dispatcher.deliver_due()

    @rule(index=INDEXES)
    def erase(self, index):
        if job := self.pick_job(index):
            self.harness.erase(job)
            self.record_erasure(job.id)
            assert job.id not in self.harness.list_stored_ids()

    @rule()
    def drop_redis_reply(self):
        self.harness.drop_next_redis_reply()

    @rule(seconds=st.integers(1, 4))
    def wait(self, seconds):
        self.harness.advance_clock(seconds)

    @rule(seconds=st.sampled_from([-120, 120, -30 * DAY, 2 * DAY, 8 * DAY]))
    def step_wall_clock(self, seconds):
        self.harness.wall_time += seconds
        before = self.list_live_jobs()
        self.harness.run_cleanup()
        for job in before:
            if self.harness.jobs.get(job.id) is None:
                assert job.expires_at.timestamp() <= self.harness.wall_time
                assert not {delivery.state for delivery in job.deliveries} & {"pending", "failed"}
                self.record_erasure(job.id)

    def check_send(self, event):
        """Record violations for `check_consistency`, since the dispatcher would catch an AssertionError here."""
        job_id, result = event["job"]["id"], event["result"]
        study, reviews = self.study_by_job[job_id], self.reviews[job_id]
        is_study_reviewed = any(
            self.reviews[job.id] for job in self.list_live_jobs() if self.study_by_job[job.id] == study
        )
        violations = {
            "it is erased": job_id in self.erased_ids,
            "it is another patient's": result["patients"] != [get_patient_id(study)],
            "it is not the latest revision": result["rejected"] != (reviews[-1] if reviews else []),
            "it undoes a review": is_study_reviewed and not reviews and job_id not in self.delivery_requested_ids,
        }
        self.send_violations += [violation for violation, is_violated in violations.items() if is_violated]

    @invariant()
    def check_consistency(self):
        assert self.send_violations == []
        for job in self.list_live_jobs():
            assert job is not None
            assert [revision.rejected for revision in job.revisions[1:]] == self.reviews[job.id]
            if job.revisions:
                result = self.harness.read_result(job)
                assert result["patients"] == [job.study.patient_id] == [get_patient_id(self.study_by_job[job.id])]
                assert self.images_by_job[job.id] <= set(result["images"])
        for job in filter(None, map(self.harness.jobs.get, self.erased_ids)):
            assert (job.status, job.study, job.revisions) == ("cancelled", None, [])

    def teardown(self):
        with self.stack:
            self.check_final_state()

    def check_final_state(self):
        """Once the faults stop, every accepted study gets a result, and erasing all jobs leaves no data."""
        harness = self.harness
        harness.is_webhook_up = True
        harness.wall_time += 3600
        harness.process_all()
        harness.process_all()
        self.step_wall_clock(0)
        self.check_consistency()
        for job in self.list_live_jobs():
            assert (job.status, job.list_missing_files(), job.get_sendable_delivery("ris")) == ("succeeded", [], None)
        for study, images in self.pushed_images.items():
            if images:
                latest_job = harness.jobs.get_latest(indexes.get_push_index("operator", f"1.{study}"))
                assert images <= set(harness.read_result(latest_job)["images"])
        for job in self.list_live_jobs():
            harness.erase(job)
        harness.advance_retention_clock(10_000 * DAY)  # more than the sum of all backward clock steps
        assert harness.list_stored_ids() == set()
        assert "PATIENT" not in harness.dump_redis()


@pytest.mark.timeout(1800)
def test_invariants_hold_for_any_event_order(redis_directory, full_run):
    examples, step_count = (400, 60) if full_run else (25, 40)
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=step_count, suppress_health_check=list(hypothesis.HealthCheck)
    )
    run_state_machine_as_test(lambda: JobStateMachine(private_redis.get_url(redis_directory)), settings=settings)
