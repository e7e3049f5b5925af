import csv
import re

from playwright.sync_api import expect

from model_core.phantom.chest import NODULES, Nodule
from tests import studies
from tests.page.browsers import Chromium
from tests.page.page_queries import (
    analyse_instances,
    assign_new_patient,
    get_button,
    get_view,
    open_review,
    read_position_mm,
    read_text,
)

DROP_FILE_SCRIPT = """async (name) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File(["no zip"], name));
    dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


def get_job_rows(page):
    return page.locator("tbody tr")


def test_worklist_search_filter_sign_and_next_and_table_export(page, service):
    patient = assign_new_patient(studies.make_slab_study())[0].PatientID
    earlier, later = (
        analyse_instances(
            service, assign_new_patient(studies.make_slab_study(), PatientID=patient + suffix, StudyDate=date)
        )
        for suffix, date in [("a", "20240229"), ("b", "20250101")]
    )
    page.goto(service.url)
    expect(page).to_have_title("Worklist · MCIF")
    search = page.get_by_label("Search jobs")
    search.fill("2024-02-29")
    expect(get_job_rows(page)).to_contain_text([earlier["name"]])
    search.fill(earlier["study_instance_uid"][-9:])
    expect(page.get_by_text("No job matches.")).to_be_visible()
    search.fill(patient)
    get_button(page, "To review").click()
    page.get_by_role("link", name=later["name"]).click()
    expect(get_view(page)).to_be_visible()
    page.go_back()
    expect(search).to_have_value(patient)

    page.get_by_role("link", name=later["name"]).click()
    for job in (later, earlier):
        expect(page.get_by_role("heading", level=1)).to_have_text(job["name"])
        get_button(page, "Sign and next").click()
    expect(page.get_by_text("No job matches.")).to_be_visible()
    get_button(page, "Reviewed").click()
    expect(get_job_rows(page)).to_contain_text(["Signed by operator"] * 2)

    for job in (earlier, later):
        search.fill(f"signed {job['name']}")
        expect(get_job_rows(page)).to_have_text([re.compile(job["name"])])
        page.get_by_label("Tick every job").check()
    page.get_by_role("link", name=later["name"]).click()
    page.go_back()
    expect(page.get_by_text("2 ticked, 1 not shown")).to_be_visible()
    with page.expect_download() as download:
        get_button(page, "studies.csv").click()
    table = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert sorted(row["study_date"] for row in table) == ["2024-02-29", "2025-01-01"]


def test_failed_job_reruns_once_and_markup_is_escaped(page, service, tmp_path):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    instances = assign_new_patient(
        studies.make_slab_study(), PatientWeight=..., SeriesDescription=markup, StudyDescription=markup
    )
    page.goto(service.url)
    page.locator("#directory").set_input_files(studies.save_files(instances, tmp_path / "study"))
    expect(page.get_by_text("Patient's Weight (0010,1030) is missing")).to_be_visible()
    assert "_" not in page.locator("main").inner_text()
    page.get_by_label("Weight in kg").fill("75")
    get_button(page, "Run with this weight").dblclick()
    page.get_by_text("Analysis", exact=True).click()
    expect(page.locator("details dl")).to_contain_text(markup)
    page.get_by_label("Comment").fill(markup)
    get_button(page, "Sign").click()
    expect(page.locator("q")).to_have_text(markup)
    assert page.locator("main img, main b").count() == 0

    page.get_by_role("link", name="Worklist").click()
    page.get_by_label("Search jobs").fill(instances[0].PatientID)
    expect(get_job_rows(page)).to_have_count(2)
    expect(get_job_rows(page)).to_contain_text(["Rerun, 75 kg", "Failed"])
    expect(get_job_rows(page).first).to_contain_text("Lungs partly unsearched")
    assert page.locator("main img, main b").count() == 0

    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.accept()))
    get_job_rows(page).first.get_by_role("link").click()
    page.get_by_text("Run again, or erase").click()
    get_button(page, "Erase this job").click()
    expect(get_job_rows(page)).to_have_count(1)
    assert "images stay on the service, in 1 other job" in dialogs[0]


def test_pending_upload_prompts_on_unload_and_aborted_upload_can_be_retried(page, service, small_zip):
    page.goto(service.url)
    intercepted_routes, dialogs = [], []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.dismiss()))
    page.route("**/v1/jobs?name=first.zip", lambda route: intercepted_routes.append(route), times=1)
    page.get_by_label("Search jobs").click()
    page.locator("#files").set_input_files({"name": "first.zip", "mimeType": "application/zip", "buffer": small_zip})
    page.evaluate(DROP_FILE_SCRIPT, "second.zip")
    uploads = page.get_by_role("list", name="Uploads").get_by_role("listitem")
    expect(uploads).to_contain_text(["first.zip", "second.zip"])
    page.evaluate("location.reload()")
    while not (intercepted_routes and dialogs):
        page.wait_for_timeout(50)
    assert dialogs == ["beforeunload"]

    with service.pause_worker():
        intercepted_routes[0].abort()
        expect(get_job_rows(page).filter(has_text="second.zip")).to_contain_text("Queued")
        expect(uploads).to_contain_text(["The upload was interrupted.", "Received"])
        get_button(page, "Send again").click()
        expect(get_job_rows(page).filter(has_text="first.zip")).to_contain_text("Queued")


def test_phantom_button_opens_analysed_study(page, service):
    page.goto(service.url)
    get_button(page, "Try the phantom").click()
    expect(page.locator(".headline")).to_contain_text("2 lesions")


def test_comparison_and_timeline_show_studies_and_percist_response(page, service):
    sizes = {"PatientSize": 1.75, "PatientSex": "M"}
    before = assign_new_patient(studies.make_chest_study(), **sizes)
    halved = tuple(Nodule(nodule.centre_mm, nodule.radius_mm, nodule.suv / 2) for nodule in NODULES)
    after = assign_new_patient(
        studies.make_chest_study(halved), PatientID=before[0].PatientID, StudyDate="20250401", **sizes
    )
    for instance in after:
        instance.ImagePositionPatient[2] += 40
    relapse = assign_new_patient(
        studies.make_chest_study(), PatientID=before[0].PatientID, StudyDate="20250701", **sizes
    )
    for instances in (before, relapse):
        analyse_instances(service, instances)
    open_review(page, service, analyse_instances(service, after))
    page.get_by_role("link", name="2025-01-01").click()
    expect(page.get_by_role("region", name="PERCIST proposal")).to_contain_text("PMR: Partial metabolic response")
    expect(page.get_by_role("button", name="Paired")).to_have_count(2)

    baseline, follow_up = (page.get_by_role("region", name=name) for name in ("Baseline", "Follow-up"))
    expect(get_view(follow_up)).to_contain_text("Axial")
    get_view(baseline).press("Shift+PageDown")
    browser = Chromium(page)
    z_positions = [read_position_mm(browser, f"[aria-label={name}]")[2] for name in ("Baseline", "Follow-up")]
    assert abs(z_positions[1] - z_positions[0] - 40) <= 4
    assert "2025-04-01" in read_text(browser, "[aria-label=Follow-up]")

    page.go_back()
    page.get_by_role("link", name="Timeline of 3 studies").click()
    expect(page.get_by_role("table", name="Timeline").get_by_role("row")).to_contain_text(
        ["Study", "baseline", re.compile(r"nadir.*PMR", re.DOTALL), "PMD"]
    )
    get_button(page, "Nadir").click()
    nadir = page.get_by_role("region", name="Nadir")
    expect(get_view(follow_up)).to_contain_text("Axial")
    get_view(nadir).press("Shift+PageDown")
    z_positions = [read_position_mm(browser, f"[aria-label={name}]")[2] for name in ("Nadir", "Follow-up")]
    assert abs(z_positions[0] - z_positions[1] - 40) <= 4
    with page.expect_download() as download:
        get_button(page, "timeline.pdf").click()
    assert download.value.path().read_bytes().startswith(b"%PDF")
    get_button(page, "2025-04-01").click()
    expect(page.get_by_role("region", name="PERCIST proposal")).to_contain_text("PMR")


def test_missing_percist_response_shows_resolution_without_option_names(page, service, phantom_job):
    page.goto(f"{service.url}/#{phantom_job['id']}/{phantom_job['id']}")
    expect(page.get_by_role("region", name="PERCIST proposal")).to_contain_text("with the patient's height and sex")
