from service.audit_search import AuditFilter
from tests.jobs.harness import DAY, get_patient_id, make_image


def test_delivery_and_expiry_are_found_by_patient_after_job_is_gone(harness):
    job = harness.process_all(harness.push(make_image(1, 0)))
    harness.advance_retention_clock(8 * DAY)
    assert harness.jobs.get(job.id) is None
    events = [event for _, event in AuditFilter(patient_id=get_patient_id(1)).find_events(harness.backend.audit)]
    assert [(event.event, event.details, event.subjects[0].job) for event in events] == [
        ("job_delivered", {"destination": "ris", "revision": 1}, job.id),
        ("job_expired", {}, job.id),
    ]
