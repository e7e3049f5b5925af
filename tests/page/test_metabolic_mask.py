import re

import numpy as np
from playwright.sync_api import expect

from tests import studies
from tests.page.page_queries import (
    RIGHT_NODULE_MM,
    analyse_instances,
    get_button,
    get_lesion_rows,
    get_view,
    move_cursor,
    open_review,
)
from tests.python_api.follow_ups import apply_rigid_transform


def test_offset_is_shown_and_can_be_overruled(page, service):
    instances = studies.make_slab_study(50)
    apply_rigid_transform(studies.filter_modality(instances, "PT"), (0, 0, 0), (0, 0, -12))
    job = analyse_instances(service, instances)
    browser = open_review(page, service, job)
    row = get_lesion_rows(page).filter(has_text="right")
    row.locator(".finding").click()
    expect(row).to_contain_text("PET offset")
    expect(get_view(page).locator(".metabolic")).to_have_count(1)
    expect(row.locator(".avidity")).to_have_text("avid")
    expect(get_button(page, "Proposed")).to_have_attribute("aria-pressed", "true")

    get_button(page, "None").click()
    expect(page.locator("footer")).to_contain_text("Changes not signed yet")
    get_button(page, "Proposed").click()
    expect(page.locator("footer")).to_contain_text("Not reviewed")

    get_button(page, "Own").click()
    move_cursor(browser, np.add(RIGHT_NODULE_MM, (0, 0, -12)))
    browser.press("Enter")
    expect(page.get_by_label("Offset, mm superior")).to_have_value(re.compile(r"-1\d"))
    for axis, value in [("left", "0"), ("posterior", "0"), ("superior", "10")]:
        page.get_by_label(f"Offset, mm {axis}").fill(value)
        page.get_by_label(f"Offset, mm {axis}").press("Enter")

    # The offset survives a reload, and a merge with another reader's kind.
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    lesions = service.fetch(job, "result").json()["lesions"]
    review = {"lesions": [{"tracking_uid": lesion["tracking_uid"], "kind": "node"} for lesion in lesions]}
    service.http.post(f"{job['links']['self']}/revisions", json=review).raise_for_status()
    get_button(page, "Add my changes to it").click()
    expect(row).to_contain_text(re.compile(r"Node.*SUVmax", re.DOTALL))
    preview_text = row.locator(".sizes").inner_text()
    get_button(page, "Sign").click()
    expect(page.locator("footer")).to_contain_text("Revision 3")
    lesion = studies.find_lesion_at(service.fetch(job, "result").json(), RIGHT_NODULE_MM)
    assert (lesion["kind"], lesion["pet_offset_mm"]) == ("node", [0, 0, 10])
    assert f"SUVmax {lesion['suv_max']:.1f}" in preview_text
