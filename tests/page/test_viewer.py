import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from model_core.imaging.colours import get_lesion_colour
from tests import studies
from tests.page.page_queries import (
    LEFT_NODULE_MM,
    NEXT_FRAME_SCRIPT,
    RIGHT_NODULE_MM,
    convert_to_pixel,
    get_button,
    get_lesion_rows,
    get_view,
    move_cursor,
    open_review,
    read_position_mm,
    read_text,
)

WIDTHS = (390, 600, 768, 900, 1024, 1280, 1344, 1920, 2560)
LIST_OVERFLOWING_SCRIPT = """() => [...document.querySelectorAll("html, main, .panel, .readout")]
    .filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.className || part.tagName)"""


def capture_view(page, name):
    page.evaluate(NEXT_FRAME_SCRIPT)
    return np.asarray(Image.open(io.BytesIO(get_view(page, name).screenshot())).convert("RGB"))


def select_right_nodule(page):
    get_lesion_rows(page).filter(has_text="SUVmax 10.").get_by_role("button").first.click()


def test_right_nodule_is_displayed_on_left_in_segment_colour(page, service, phantom_job):
    browser = open_review(page, service, phantom_job)
    select_right_nodule(page)
    colour = get_lesion_colour(
        studies.find_lesion_at(service.fetch(phantom_job, "result").json(), RIGHT_NODULE_MM)["id"]
    )
    for name in ("Coronal", "Axial"):
        pixels = capture_view(page, name)
        contour_pixels = np.argwhere((pixels == colour).all(axis=2))
        y, x = (contour_pixels.min(axis=0) + contour_pixels.max(axis=0)) / 2
        assert x < pixels.shape[1] / 2
        # The PET overlay is bright inside the contour.
        assert np.median(pixels[int(y) - 3 : int(y) + 3, int(x) - 3 : int(x) + 3, :2]) > 200
        expect(get_view(page, name).locator(".left")).to_have_text("R")
    get_view(page).hover(position={"x": x, "y": y})
    _, hu, _, _, suv, *_ = read_text(browser, ".readout").split()
    assert (abs(int(hu) - 35) < 50, abs(float(suv) - 10) < 1) == (True, True)


def test_mip_click_moves_cursor_to_maximum_at_any_angle(page, service, phantom_job):
    browser = open_review(page, service, phantom_job)
    page.keyboard.press("o")
    for key_press_count, caption in [(0, "MIP 0°"), (7, "MIP 70°")]:
        get_view(page).focus()
        move_cursor(browser, (0, 0, -100))
        for _ in range(key_press_count):
            get_view(page, "MIP").press("ArrowLeft")
        expect(get_view(page, "MIP")).to_contain_text(caption)
        pixels = capture_view(page, "MIP")[60:-60, 30:-30]
        y, x = np.median(np.argwhere(pixels.max(axis=2) < 10), axis=0)
        get_view(page, "MIP").click(position={"x": x + 30, "y": y + 60})
        assert np.linalg.norm(read_position_mm(browser) - RIGHT_NODULE_MM) < 15
    get_button(page, "Rotate the MIP").click()
    expect(get_view(page, "MIP")).not_to_contain_text(caption)


def test_wheel_scroll_updates_pointer_readout_and_accumulates_small_deltas(page, service, phantom_job):
    browser = open_review(page, service, phantom_job)
    select_right_nodule(page)
    page.mouse.move(*map(round, convert_to_pixel(browser, (80, 0))))
    before = read_position_mm(browser)
    page.mouse.wheel(0, 100)
    page.evaluate(NEXT_FRAME_SCRIPT)
    assert read_position_mm(browser) - before == pytest.approx([0, 0, -3.5], abs=0.5)
    assert float(read_text(browser, ".readout").split()[4]) < 1  # normal lung, while the cursor is in the nodule
    for _ in range(20):
        page.mouse.wheel(0, 2)
    page.evaluate(NEXT_FRAME_SCRIPT)
    assert read_position_mm(browser) - before == pytest.approx([0, 0, -7], abs=0.5)


def test_zoomed_view_pans_tracks_cursor_and_does_not_move_on_reject(page, service, phantom_job):
    browser = open_review(page, service, phantom_job)
    select_right_nodule(page)
    browser.press("v", "=", "=", "=", "=")
    move_cursor(browser, LEFT_NODULE_MM)
    box, (x, y) = get_view(page).bounding_box(), convert_to_pixel(browser, LEFT_NODULE_MM)
    assert (0 < x - box["x"] < box["width"], 0 < y - box["y"] < box["height"]) == (True, True)

    page.mouse.move(x - 20, box["y"] + 100)
    page.mouse.down(button="right")
    page.mouse.move(x - 120, box["y"] + 110)
    page.mouse.up(button="right")
    assert convert_to_pixel(browser, LEFT_NODULE_MM) == pytest.approx([x - 100, y + 10], abs=1)

    caption = get_view(page).locator(".caption").inner_text()
    get_lesion_rows(page).filter(has_text="SUVmax 10.").get_by_role("button", name="Reject").click()
    assert convert_to_pixel(browser, LEFT_NODULE_MM) == pytest.approx([x - 100, y + 10], abs=1)
    expect(get_view(page).locator(".caption")).to_have_text(caption)

    browser.press("m")
    browser.drag(convert_to_pixel(browser, (40, 20)), convert_to_pixel(browser, (64, 38)))
    assert float(read_text(browser, ".tool-options [role=status]").split()[0]) == pytest.approx(30, abs=0.3)


def test_layout_has_no_overflow_or_shift_at_any_width(page, service, phantom_job):
    open_review(page, service, phantom_job)
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        boxes = []
        for key, fraction in [("v", 0.5), ("a", 0.01), ("b", 0.3), ("m", 0.8)]:
            page.keyboard.press(key)
            box = get_view(page).bounding_box()
            page.mouse.move(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)
            boxes.append(get_view(page).bounding_box())
            assert page.evaluate(LIST_OVERFLOWING_SCRIPT) == [], width
        assert boxes == boxes[:1] * 4
        assert min(boxes[0]["width"], boxes[0]["height"]) > 280
    page.get_by_role("link", name="Worklist").click()
    expect(page.get_by_role("table")).to_be_visible()
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(LIST_OVERFLOWING_SCRIPT) == [], width
