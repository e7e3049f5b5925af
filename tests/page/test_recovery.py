"""The page recovers from outages, failed requests and erased jobs."""

import re

from playwright.sync_api import expect

from tests import studies
from tests.page.page_queries import (
    analyse_instances,
    get_button,
    get_lesion_rows,
    get_view,
    open_review,
    wait_for_images,
)

OUTAGE_MESSAGE = "The service does not answer."


def test_page_retries_during_outage_and_clears_banner(page, service, phantom_job):
    page.route("**/healthz", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    page.route("**/images/key_slices.raw", lambda route: route.fulfill(body=b"cut short"), times=1)
    page.route("**/images/ct.raw", lambda route: route.fulfill(body=b"cut short"), times=1)
    page.route("**/images/suv.raw", lambda route: route.abort(), times=1)
    open_review(page, service, phantom_job)
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.get_by_text(OUTAGE_MESSAGE)).to_be_visible()
    page.unroute_all()
    expect(page.get_by_text(OUTAGE_MESSAGE)).to_have_count(0)


def test_failed_image_request_shows_cause_and_can_be_retried(page, service, phantom_job):
    problem = {"code": "artifact_failed", "detail": "The file could not be made."}
    for name in ("key_slices.raw", "suv.raw"):
        page.route(f"**/images/{name}", lambda route: route.fulfill(status=409, json=problem), times=1)
    page.goto(f"{service.url}/#{phantom_job['id']}")
    expect(page.get_by_text(problem["detail"])).to_be_visible()
    expect(get_button(page, "seg.dcm")).to_be_enabled()
    get_button(page, "Load the images again").click()

    # Only the key slices have loaded: they show the first lesion, but nothing can be drawn or signed.
    expect(get_view(page).locator(".contour")).to_have_count(1)
    expect(page.get_by_text(problem["detail"])).to_be_visible()
    expect(page.locator(".readout")).to_contain_text(re.compile(r"\d HU\s+SUV \d"))
    for key in ("Shift+PageUp", "b", "Enter"):
        get_view(page).press(key)
    expect(page.get_by_text("Paint is available when all slices have loaded.")).to_be_visible()
    expect(page.locator(".readout")).to_contain_text("\N{EN DASH} HU")
    expect(get_lesion_rows(page)).to_have_count(2)
    expect(get_button(page, "Sign")).to_be_disabled()

    get_button(page, "Load the images again").click()
    wait_for_images(page)
    expect(page.locator(".readout")).to_contain_text(re.compile(r"\d HU\s+SUV \d"))
    expect(get_button(page, "Sign")).to_be_enabled()


def test_job_without_key_slices_opens_from_stored_volumes(page, service, phantom_job):
    job = service.get_job(phantom_job)
    del job["links"]["key_slices.raw"]
    page.route(re.compile(rf"/v1/jobs/{job['id']}(\?|$)"), lambda route: route.fulfill(json=job))
    open_review(page, service, job)
    expect(get_view(page).locator(".contour")).to_have_count(1)


def test_erasing_open_job_shows_message(page, service):
    job = analyse_instances(service, studies.make_slab_study())
    open_review(page, service, job).press("x")
    service.http.delete(job["links"]["self"]).raise_for_status()
    expect(page.get_by_text("Your unsigned changes to it are gone with it.")).to_be_visible()
    page.reload()
    expect(page.get_by_role("heading")).to_have_text("This job is not here")
    page.get_by_role("link", name="Back to the worklist").click()
    expect(page.get_by_label("Search jobs")).to_be_visible()
