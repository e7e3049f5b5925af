import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests import studies
from tests.page.browsers import Chromium
from tests.page.page_queries import (
    LEFT_NODULE_MM,
    RIGHT_NODULE_MM,
    analyse_instances,
    assign_new_patient,
    convert_to_pixel,
    get_button,
    get_lesion_rows,
    get_view,
    move_cursor,
    open_review,
    read_position_mm,
    read_text,
    wait_for_images,
)

LIVER_MM = (-55, -50, -118)
FILL_SESSION_STORAGE_SCRIPT = """() => {
    for (let size = 2 ** 23; size >= 1; size /= 2) {
        try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
    }
}"""


@pytest.fixture
def job(service):
    """A job with one lesion, the phantom's right nodule."""
    return analyse_instances(service, assign_new_patient(studies.make_slab_study()))


def get_headline(page):
    return page.locator(".headline")


def sign_revision(page, revision):
    page.keyboard.press("Control+s")
    expect(page.locator("footer")).to_contain_text(f"Revision {revision}. Signed by operator")


def paint_new_lesion(browser):
    browser.press("b")
    browser.drag(convert_to_pixel(browser, (60, 0)), convert_to_pixel(browser, (70, 10)))


def download_file(page, name):
    with page.expect_download() as download:
        get_button(page, name).click()
    return download.value


def press_tab_until_focused(page, locator):
    for _ in range(100):
        if locator.evaluate("(control) => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("Tab does not reach it.")


def test_review_can_be_completed_by_keyboard(page, service):
    job = analyse_instances(service, assign_new_patient(studies.make_chest_study()), score_threshold=1)
    browser = open_review(page, service, job)
    expect(get_headline(page)).to_have_text("No lesion found")

    expect(get_view(page, "MIP").locator(".ring")).to_have_count(2)
    press_tab_until_focused(page, get_button(page, "Add as lesion").first)
    browser.press("Enter")
    expect(get_lesion_rows(page)).to_contain_text(["SUVmax 10."])
    expect(get_view(page, "MIP").locator(".ring")).to_have_count(1)
    headline_at_41_percent = get_headline(page).inner_text()
    press_tab_until_focused(page, page.get_by_label("Threshold", exact=True))
    browser.press(*["ArrowRight"] * 29)
    expect(page.get_by_text("70% of max")).to_be_visible()
    expect(page.get_by_role("region", name="Images")).to_have_attribute("aria-busy", "false")
    headline_at_70_percent = get_headline(page).inner_text()
    assert float(headline_at_70_percent.split()[2]) < 0.8 * float(headline_at_41_percent.split()[2])

    browser.press("c")
    move_cursor(browser, (-72, 0, 20))
    browser.press("Enter", *["Shift+ArrowDown"] * 3, "Enter")
    expect(get_headline(page)).to_contain_text("2 lesions")
    browser.press("p", "j")
    move_cursor(browser, (-69, 22, 20))
    browser.press("Enter")
    expect(get_headline(page)).to_have_text(headline_at_70_percent, use_inner_text=True)
    browser.press(*["Control+z"] * 3)
    expect(get_headline(page)).to_have_text(headline_at_41_percent, use_inner_text=True)
    browser.press(*["Control+y"] * 3, "t", "a")
    move_cursor(browser, LEFT_NODULE_MM)
    browser.press("Enter")
    expect(get_headline(page)).to_contain_text("2 lesions")
    browser.press("t", "t", "t", "l")
    move_cursor(browser, LIVER_MM)
    browser.press("Enter")
    expect(page.get_by_text("Liver, moved")).to_be_visible()
    browser.press("m", "Enter", "Shift+ArrowRight", "Enter")
    assert read_text(browser, ".tool-options [role=status]") == "14.0 mm"

    press_tab_until_focused(page, page.get_by_label("Comment"))
    page.keyboard.type("Both by hand; x and e are only letters here")
    sign_revision(page, 2)
    result = service.fetch(job, "result").json()
    assert [(lesion["kind"], lesion["side"]) for lesion in result["lesions"]] == [
        ("tumour", "right"),
        ("metastasis", "left"),
    ]
    assert f"{result['lesions'][0]['volume_ml']:.1f}" == headline_at_70_percent.split()[2]
    assert np.linalg.norm(np.subtract(result["reference"]["liver"]["centre_mm"], LIVER_MM)) < 5
    assert result["review"]["comment"] == "Both by hand; x and e are only letters here"

    # A signed liver position that a later release rejects is explained, and is not submitted again.
    problem = {"code": "invalid_reference", "detail": "The sphere is not in normal liver."}
    page.route("**/references", lambda route: route.fulfill(status=422, json=problem))
    page.reload()
    expect(page.get_by_role("list", name="References")).to_contain_text("Press Reset, or choose another")
    wait_for_images(page)
    browser.press("t")
    with page.expect_request("**/revisions") as request:
        sign_revision(page, 3)
    assert "liver_mm" not in request.value.post_data_json
    assert service.fetch(job, "result").json()["reference"] == result["reference"]


def test_interrupted_segmentation_is_resumed_liver_is_checked_and_focus_is_relabelled(page, service):
    job = analyse_instances(service, assign_new_patient(studies.make_chest_study()), score_threshold=1)
    browser = open_review(page, service, job)
    page.route("**/outlines", lambda route: route.fulfill(status=500))
    get_button(page, "Add as lesion").first.click()
    expect(page.get_by_role("list", name="Segmentations")).to_contain_text("could not be segmented")
    page.route("**/outlines", lambda _: None)
    get_button(page, "Try again").click()
    expect(page.get_by_text("Segmenting a new lesion")).to_be_visible()
    page.get_by_role("link", name="Worklist").click()
    expect(page.get_by_role("row").filter(has_text=job["name"])).to_contain_text("Unsigned changes")
    page.unroute_all()
    page.go_back()
    wait_for_images(page)
    expect(get_lesion_rows(page)).to_contain_text(["SUVmax 10."])

    get_lesion_rows(page).get_by_role("button", name="SUVmax").click()
    initial_z = read_position_mm(browser)[2]
    browser.press("PageDown")
    assert read_position_mm(browser)[2] < initial_z
    browser.press("l", "Enter")
    expect(page.get_by_text("is not in normal liver")).to_be_visible()
    expect(page.get_by_text("Liver, moved")).to_have_count(0)

    marks, label = get_view(page, "MIP").locator(".focus-name"), page.get_by_label("Label of F2")
    expect(marks).to_have_text(["F2"])
    label.select_option("Muscle")
    expect(marks).to_have_count(0)
    expect(label).to_be_hidden()
    get_button(page, "Undo").click()
    expect(label).to_have_value("")
    get_button(page, "Redo").click()
    page.get_by_text("Physiological uptake (1)").click()
    expect(marks).to_have_text(["F2"])
    page.get_by_role("button", name="Muscle").click()
    assert np.linalg.norm(read_position_mm(browser) - LEFT_NODULE_MM) < 10
    sign_revision(page, 2)
    (focus,) = service.fetch(job, "result").json()["other_uptake"]
    assert (focus["physiological"], focus["labelled_by"]) == ("muscle", "reader")


def test_subthreshold_lesion_can_be_displayed_and_accepted(page, service, job):
    (detected_lesion,) = service.fetch(job, "result").json()["lesions"]
    high_threshold_job = analyse_instances(
        service, assign_new_patient(studies.make_slab_study()), score_threshold=min(detected_lesion["score"] + 0.01, 1)
    )
    open_review(page, service, high_threshold_job)
    page.get_by_label("under the model's threshold").check()
    page.get_by_role("list", name="Under the threshold").get_by_role("button", name="SUVmax 10.").click()
    expect(get_view(page).locator(".contour.dashed")).to_have_count(1)
    page.keyboard.press("x")
    sign_revision(page, 2)
    assert (
        studies.find_lesion_at(service.fetch(high_threshold_job, "result").json(), RIGHT_NODULE_MM)["origin"] == "model"
    )


def test_concurrent_edits_in_two_tabs_are_merged(open_tab, service, job):
    first, second, idle = open_tab(), open_tab(), open_tab()
    for page in (first, idle):
        open_review(page, service, job)
    paint_new_lesion(open_review(second, service, job))
    expect(get_button(second, "seg.dcm")).to_be_disabled()

    # Block the second tab's polling, so that it learns of the new revision only when it tries to sign.
    intercepted_routes = []
    second.route(f"**/{job['id']}", lambda route: intercepted_routes.append(route))
    first.keyboard.press("x")
    sign_revision(first, 2)
    with second.expect_response("**/revisions") as conflict:
        get_button(second, "Sign").click()
    assert conflict.value.status == 409
    second.unroute_all()
    expect(second.locator("footer")).to_contain_text("Nothing was saved")
    get_button(second, "Add my changes to it").click()
    expect(get_lesion_rows(second)).to_contain_text(["rejected", "added"])
    sign_revision(second, 3)
    assert [lesion["origin"] for lesion in service.fetch(job, "result").json()["lesions"]] == ["reader"]

    expect(idle.locator("footer")).to_contain_text("Revision 3")
    expect(get_lesion_rows(idle)).to_contain_text(["added", "rejected"])
    assert json.loads(download_file(idle, "result.json").path().read_text())["revision"] == 3


def test_conflict_is_decided_and_rejected_lesions_keep_their_edits(page, service, job):
    (lesion,) = service.fetch(job, "result").json()["lesions"]
    browser = open_review(page, service, job)
    browser.press("t")
    paint_new_lesion(browser)
    browser.press("x")  # rejects the painted lesion
    service.http.post(f"{job['links']['self']}/revisions", json={"rejected": [lesion["tracking_uid"]]})
    get_button(page, "Add my changes to it").click()
    expect(get_button(page, "Keep the selected versions")).to_be_disabled()
    page.get_by_label("Revision 2: rejected").check()
    expect(get_lesion_rows(page)).to_contain_text(["rejected", "rejected"])
    page.get_by_label("Mine: labelled tumour").check()
    get_button(page, "Keep the selected versions").click()
    sign_revision(page, 3)
    changes = service.get_job(job)["revisions"][2]["changes"]
    assert (changes["restored"], changes["relabelled"]) == ([lesion["tracking_uid"]],) * 2
    page.reload()
    expect(get_lesion_rows(page)).to_contain_text(["Tumour", "rejected"])


def test_draft_survives_navigation_and_reload_and_unload_prompts(page, service, job):
    page.goto(service.url)
    paint_new_lesion(open_review(page, service, job))
    page.keyboard.press("t")
    page.get_by_label("Comment").fill("half done")
    expect(get_headline(page)).to_have_text(re.compile(r"2 lesions\s+\d"))
    before, dialog_types = get_headline(page).inner_text(), []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.go_back()
    expect(page.get_by_role("row").filter(has_text=job["name"])).to_contain_text("Unsigned changes")
    page.go_forward()
    page.reload()
    assert dialog_types == ["beforeunload"]
    expect(get_headline(page)).to_have_text(before, use_inner_text=True)
    expect(page.get_by_label("Comment")).to_have_value("half done")
    expect(get_lesion_rows(page).last).to_contain_text("Tumour")
    get_button(page, "Undo").click()
    expect(get_lesion_rows(page)).to_contain_text(["Lesion", "Lesion"])

    page.route("**/revisions", lambda route: route.abort(), times=1)
    get_button(page, "Sign").click()
    expect(page.get_by_role("alert").last).to_contain_text("your changes are still here")
    sign_revision(page, 2)
    expect(get_headline(page)).to_have_text(before, use_inner_text=True)
    page.reload()
    assert dialog_types == ["beforeunload"]


def test_full_session_storage_keeps_draft_in_memory_and_warns(page, service, job):
    page.goto(service.url)
    page.evaluate(FILL_SESSION_STORAGE_SCRIPT)
    open_review(page, service, job).press("x")
    expect(page.get_by_text("Sign before you reload.")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("row").filter(has_text=job["name"])).to_contain_text("Unsigned changes")
    page.go_forward()
    expect(get_lesion_rows(page)).to_contain_text(["rejected"])


def test_sign_and_next_works_while_worker_is_busy(page, service, job):
    patient = job["name"]
    newer = analyse_instances(service, assign_new_patient(studies.make_slab_study(), PatientID=f"{patient}b"))
    page.goto(f"{service.url}/#?search={patient}")
    with page.expect_response(f"**/{job['id']}/images/grid.json"):  # the page prefetches the next study's images
        page.get_by_role("link", name=newer["name"]).click()
    for name in ("ct.raw", "suv.raw"):
        service.fetch(job, name)

    with service.pause_worker():
        paint_new_lesion(Chromium(page))
        sign_revision(page, 2)
        page.keyboard.press("t")
        page.keyboard.down("Control")
        page.keyboard.down("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(patient)
        wait_for_images(page)
        page.keyboard.down("Enter")  # key auto-repeat must not sign the next study
        assert "Not reviewed" in page.locator("footer").inner_text()
    lesions = service.fetch(newer, "result", revision=3).json()["lesions"]
    assert [(lesion["origin"], lesion["kind"]) for lesion in lesions] == [("model", None), ("reader", "tumour")]
    assert not service.get_job(job)["reviewed"]


def test_every_revision_opens_and_downloads_with_unique_filename(page, service, job):
    open_review(page, service, job)
    expect(page).to_have_title(f"{job['name']} · 2025-01-01 · MCIF")
    page.keyboard.press("x")
    expect(get_view(page).locator(".contour.dashed")).to_have_count(1)
    sign_revision(page, 2)
    expect(get_headline(page)).to_have_text("No lesion: 1 finding rejected")
    latest = download_file(page, "result.json")
    report_text = service.fetch(job, "report.txt").text
    get_button(page, "Copy text").click()
    expect(page.get_by_text("text is copied")).to_be_visible()
    page.get_by_label("Comment").press("Control+v")
    expect(page.get_by_label("Comment")).to_have_value(report_text)
    page.get_by_label("Comment").clear()
    page.get_by_role("link", name="Revision 1").click()
    expect(get_headline(page)).to_contain_text("1 lesion")
    expect(get_button(page, "Reject")).to_be_hidden()
    for revision, file in [(2, latest), (1, download_file(page, "result.json"))]:
        assert file.suggested_filename == f"{job['name']}_20250101_{job['id'][-8:]}_r{revision}_result.json"
        assert json.loads(file.path().read_text())["revision"] == revision

    page.get_by_role("link", name="Open the latest").click()
    get_button(page, "Accept").click()
    sign_revision(page, 3)
    assert [lesion["origin"] for lesion in service.fetch(job, "result").json()["lesions"]] == ["model"]
