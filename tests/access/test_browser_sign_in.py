"""Single sign-on and roles in Chromium, with a study that Orthanc pushes and whose report it receives."""

import io

import pydicom
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.access.audit_queries import make_patient_study, read_audit_events
from tests.access.identity_provider import READER_NAME
from tests.page.browsers import CHROMIUM, CHROMIUM_ARGUMENTS
from tests.page.conftest import open_tab  # noqa: F401
from tests.page.page_queries import get_button
from tests.processes import require_executable, wait_until


@pytest.fixture
def chromium():
    """Unlike the page tests' browser, this one lasts one test: a thread can run only one Playwright at a time."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable(CHROMIUM), args=CHROMIUM_ARGUMENTS)


def sign_in(page, subject):
    page.get_by_role("link", name="Sign in").click()
    page.get_by_label("User").fill(subject)
    get_button(page, "Authorize").click()


def test_reader_signs_pushed_study_and_report_in_orthanc_names_them(open_tab, hospital, orthanc):  # noqa: F811
    page, instances = open_tab(), make_patient_study("SSO-1")
    with orthanc.run(hospital.url, "", int(hospital.environment["MCIF_DICOM_PORT"])):
        with hospital.pause_worker():  # a slow machine must not trigger the inactivity timeout
            orthanc.http.post("/modalities/mcif/store", json=[orthanc.add_instances(instances)]).raise_for_status()
        job = hospital.wait_for_job(hospital.find_jobs(instances)[0])

        page.goto(f"{hospital.url}/#{job['id']}")
        sign_in(page, "visitor-id")
        expect(page.get_by_text("Your account has no role")).to_be_visible()

        sign_in(page, "viewer-id")
        expect(get_button(page, "sr.dcm")).to_be_visible()
        for name in ("Sign", "Send to pacs", "Erase this job", "Paint", "Reject", "Undo", "Run on the CT alone"):
            expect(page.locator("button:visible", has_text=name)).to_have_count(0)
        page.get_by_role("link", name="Worklist").click()
        page.get_by_role("link", name="SSO-1").wait_for()
        expect(page.get_by_text("Drop studies here")).to_have_count(0)
        get_button(page, "Log out Victor Viewer").click()

        sign_in(page, "reader-id")
        page.get_by_role("link", name="SSO-1").click()
        page.get_by_role("checkbox", name="pacs").check()
        expect(page.get_by_text("Erase this job")).to_have_count(0)
        get_button(page, "Sign and send").click()
        expect(page.locator("footer")).to_contain_text(f"Signed by {READER_NAME}")
        wait_until(lambda: [entry["state"] for entry in hospital.get_job(job)["deliveries"]] == ["delivered"], 120)
        query = {"Level": "Instance", "Query": {"PatientID": "SSO-1", "Modality": "SR"}}
        (report_id,) = orthanc.http.post("/tools/find", json=query).json()
        report = pydicom.dcmread(io.BytesIO(orthanc.http.get(f"/instances/{report_id}/file").content))

    assert report.VerificationFlag == "VERIFIED"
    assert report.VerifyingObserverSequence[0].VerifyingObserverName.family_name == READER_NAME
    assert wait_until(lambda: "job_delivered" in str(read_audit_events(hospital.data_dir, "--patient-id", "SSO-1")))
    events = read_audit_events(hospital.data_dir, "--patient-id", "SSO-1")
    assert {(event.get("name"), event["event"]) for event in events} >= {
        ("ORTHANC", "instances_received"),
        ("Victor Viewer", "file_read"),
        (READER_NAME, "job_reviewed"),
    }

    page.context.clear_cookies()  # as when the session expires
    page.get_by_role("link", name="Worklist").click()
    expect(page.get_by_role("link", name="Sign in")).to_be_visible()
