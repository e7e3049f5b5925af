import csv

from prometheus_client import generate_latest

from model_core.dicom.uids import generate_uid
from service.api.metrics import ServiceMetrics
from service.api.oversight import get_model_table
from workers.jobs import submissions
from workers.jobs.clock import get_utc_now
from workers.jobs.record import ModelLabel, Revision
from workers.jobs.states.worker_events import Claimed, Succeeded


def make_revision(number, lesion_count=0, **fields):
    return Revision(
        number=number, result_uid=generate_uid(), created_at=get_utc_now(), lesion_count=lesion_count, **fields
    )


def analyse(harness, version, finding_count, warnings=(), **options):
    job, model = harness.upload(1, **options), ModelLabel(name="site model", version=version)
    harness.jobs.apply(job.id, claim := Claimed())
    harness.drop_next_redis_reply()
    return harness.jobs.apply(
        job.id, Succeeded(claim.id, make_revision(1, finding_count), True, list(warnings), {}, model=model)
    )


def test_latest_signature_is_counted_once_by_model_version_and_outlives_the_job(harness):
    job = analyse(harness, "1", 4, ["ct_only", "ct_only"])
    analyse(harness, "1", 1)
    analyse(harness, "1", 50, score_threshold=0.1)
    analyse(harness, "2", 0)
    reviews = [
        {"reviewer": "A", "rejected": ["1", "2", "3"]},
        {"reviewer": "B", "rejected": ["1"], "edited": ["2"], "added": ["5", "6"]},
        {"device": "pacs", "rejected": ["1", "2", "3", "4"]},
    ]
    for based_on, review in enumerate(reviews, start=1):
        submissions.add_revision(harness.backend, job, make_revision(0, **review), based_on, [])
    harness.erase(job)

    first, second = csv.DictReader(get_model_table(harness.backend).body.decode().splitlines())
    expected = {"studies": 2, "findings_per_study": 2.5, "warning_ct_only": 1, "signed_studies": 1}
    expected |= {"accepted": 2, "edited": 1, "rejected": 1, "added": 2, "rejected_fraction": 0.25}
    assert {name: float(first[name]) for name in expected} == expected
    assert (second["version"], second["studies"], second["rejected_fraction"]) == ("2", "1", "")
    metrics = generate_latest(ServiceMetrics(harness.backend)).decode()
    assert 'mcif_model_findings_total{model="site model",version="1"} 5.0' in metrics
    assert 'mcif_model_decisions{decision="added",model="site model",version="1"} 2.0' in metrics
