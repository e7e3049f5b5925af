import io
from urllib.parse import unquote

import pydicom
import pytest

from model_core.options import Options
from service.api.download_names import build_attachment_headers, format_download_name
from tests import studies
from tests.jobs.harness import get_patient_id, make_image
from workers.jobs.record import StudyLabel
from workers.jobs.search import JobFilter
from workers.jobs.search_text import is_search_match, split_words


def test_search_matches_visible_text_and_only_complete_ids(harness):
    reviewed, unreviewed = (
        harness.add_review(harness.process_all(harness.upload(123456)), []),
        harness.process_all(harness.upload(2)),
    )
    queued = harness.upload(3)

    def find_ids(**filters):
        return [job.id for job in JobFilter(**filters).find_jobs(harness.jobs, None)]

    assert (find_ids(reviewed=True), find_ids(reviewed=False)) == ([reviewed.id], [unreviewed.id])
    assert (find_ids(status="queued"), len(find_ids(status="queued,succeeded"))) == ([queued.id], 3)
    assert (
        find_ids(search="2025-01-31")
        == find_ids(search="20250131")
        == find_ids(search="01-3")
        == [unreviewed.id, reviewed.id]
    )
    assert find_ids(search="1.123456") == find_ids(search="ient-1234") == find_ids(search=reviewed.id) == [reviewed.id]
    assert find_ids(search=queued.name) == [queued.id]
    assert find_ids(search="1.1234") == find_ids(search=reviewed.id[:20]) == find_ids(patient_id="PATIENT-2") == []
    assert find_ids(patient_id=get_patient_id(2)) == [unreviewed.id]


def test_search_matches_all_words_including_status_and_options(harness):
    job, queued = harness.process_all(harness.upload(1)), harness.upload(2)
    job.options, job.warnings = Options(use_pet=False, patient_weight_kg=75), ["ct_only", "lungs_cut_off"]
    for search in ("2025-01-31 patient-1", "To review", "CT alone, 75 kg", "CT only", "unsearch"):
        assert [is_search_match(other, split_words(search)) for other in (job, queued)] == [True, False]
    assert not is_search_match(job, split_words("patient-1 queued"))
    assert [other.id for other in JobFilter(search="Queued").find_jobs(harness.jobs, None)] == [queued.id]


@pytest.mark.parametrize(
    ("patient_id", "expected_prefix", "expected_ascii_prefix"),
    [("P 1", "P-1_", "P-1_"), ('../"Иван"\r\nx', "Иван-x_", "x_"), ("山田", "山田_", ""), ("", "", "")],
)
def test_download_name_contains_study_and_revision(patient_id, expected_prefix, expected_ascii_prefix, harness):
    job = harness.upload(1).model_copy(
        update={"study": StudyLabel(patient_id=patient_id, date="20250131", description="")}
    )
    stem = f"20250131_{job.id[-8:]}"
    filename = format_download_name("seg.dcm", (job, 2))
    assert filename == f"{expected_prefix}{stem}_r2_seg.dcm"
    header = build_attachment_headers(filename)["Content-Disposition"]
    assert header.isascii()
    assert f'filename="{expected_ascii_prefix}{stem}_r2_seg.dcm"' in header
    assert filename in unquote(header)
    assert format_download_name("a.png", (job, 1), (job, 2)) == f"{expected_prefix}{stem}_r1_{stem}_r2_a.png"


def test_accession_number_is_searchable_and_in_webhook(harness):
    image = pydicom.dcmread(io.BytesIO(make_image(1, 0)))
    job = harness.push(*studies.set_attributes([image], AccessionNumber="Order-77"))
    harness.push(make_image(2, 0))
    for filters, expected_ids in (
        ({"accession_number": "Order-77"}, [job.id]),
        ({"search": "order-77"}, [job.id]),
        ({"accession_number": "Order-7"}, []),
        ({"accession_number": ""}, []),
    ):
        assert [match.id for match in JobFilter(**filters).find_jobs(harness.jobs, None)] == expected_ids
    harness.process_all()
    assert [event["job"]["accession_number"] for event in harness.webhook_events] == ["Order-77", None]
