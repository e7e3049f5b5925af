"""Query and navigate the review page in either browser. All test studies are axial: x points right and y down."""

import re

import numpy as np
from playwright.sync_api import expect
from pydicom.uid import generate_uid

from tests import studies
from tests.page.browsers import Chromium

LEFT_NODULE_MM, RIGHT_NODULE_MM = (72, 35, 70), (-78, 22, 20)  # the phantom's nodules
NEXT_FRAME_SCRIPT = "() => new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(() => drawn())))"
READ_AXIAL_CONTOURS_SCRIPT = """async () => {
    const view = document.querySelector("[data-name=Axial]");
    const press = (key) => view.dispatchEvent(new KeyboardEvent("keydown", { key }));
    for (let step = 0; step < 1000; step++) press("PageDown");
    const pictures = {};
    for (;; press("PageUp")) {
        await new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)));
        const [, image] = view.querySelector(".caption").textContent.match(/image (\\d+)/);
        if (image in pictures) return pictures;
        const outlines = [...view.querySelectorAll(".contour:not(.dashed)")];
        pictures[image] = Object.fromEntries(outlines.map((path) => [path.dataset.lesion, path.getAttribute("d")]));
    }
}"""
WAIT_FOR_TEXT_SCRIPT = """async (text) => {
    for (let tries = 0; tries < 1000 && !document.body.innerText.includes(text); tries++) {
        await new Promise((resume) => setTimeout(resume, 100));
    }
    return document.body.innerText;
}"""
POINT_TO_PIXEL_SCRIPT = """([x, y]) => {
    const pixel = new DOMPoint(x, y).matrixTransform(document.querySelector("[data-name=Axial] g").getScreenCTM());
    return [pixel.x, pixel.y];
}"""


def assign_new_patient(instances, **values):
    """Assign a unique PatientID, because all tests share one worklist."""
    return studies.set_attributes(instances, **{"PatientID": f"P{generate_uid()[-12:]}"} | values)


def analyse_instances(service, instances, **options):
    return service.analyse(studies.build_zip(instances), **options)


def open_review(page, service, job):
    """Open a job's review in Chromium, and wait for its images."""
    page.goto(f"{service.url}/#{job['id']}")
    wait_for_images(page)
    return Chromium(page)


def wait_for_images(page):
    expect(get_view(page)).to_contain_text("Axial")
    expect(page.get_by_role("progressbar", name="Images")).to_have_count(0)


def get_view(page, name="Axial"):
    return page.get_by_role("application", name=f"{name} view")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_lesion_rows(page):
    return page.get_by_role("list", name="Lesions").get_by_role("listitem")


def read_text(browser, selector="body"):
    return browser.run("(selector) => document.querySelector(selector)?.innerText ?? ''", selector)


def wait_for_text(browser, text):
    assert text in browser.run(WAIT_FOR_TEXT_SCRIPT, text)


def read_position_mm(browser, parent_selector=""):
    """Return the LPS position that the readout displays."""
    return np.array(
        re.search(r"LPS (.*), (.*), (.*) mm", read_text(browser, f"{parent_selector} .readout")).groups(), float
    )


def convert_to_pixel(browser, point):
    """Return the viewport coordinates of the LPS `point` in the axial view."""
    browser.run(NEXT_FRAME_SCRIPT)
    return browser.run(POINT_TO_PIXEL_SCRIPT, [float(coordinate) for coordinate in point[:2]])


def move_cursor(browser, point):
    """Move the cursor to the voxel nearest `point` with the keyboard. The axial view must have the focus."""
    browser.press("ArrowLeft", "ArrowRight")  # switches the readout from the pointer to the cursor
    for axis, keys in enumerate([("ArrowLeft", "ArrowRight"), ("ArrowUp", "ArrowDown"), ("PageDown", "PageUp")]):
        for prefix in ("Shift+", ""):
            initial_offset = point[axis] - read_position_mm(browser)[axis]
            remaining_offset = initial_offset
            while remaining_offset * initial_offset > 0:
                browser.press(prefix + keys[int(initial_offset > 0)])
                remaining_offset = point[axis] - read_position_mm(browser)[axis]


def read_displayed_masks(browser, ct):
    """Rasterize the displayed contours of all slices, as {(lesion number, SOP Instance UID): flat pixel indices}."""
    by_number, masks = {str(instance.InstanceNumber): instance for instance in ct}, {}
    contours_by_image = browser.run(READ_AXIAL_CONTOURS_SCRIPT)
    assert contours_by_image.keys() == by_number.keys()
    for number, contours in contours_by_image.items():
        image = by_number[number]
        assert list(image.ImageOrientationPatient) == [1, 0, 0, 0, 1, 0]
        xs = image.ImagePositionPatient[0] + np.arange(image.Columns) * image.PixelSpacing[1]
        ys = image.ImagePositionPatient[1] + np.arange(image.Rows) * image.PixelSpacing[0]
        for lesion, path in contours.items():
            inside = np.zeros((image.Rows, image.Columns), bool)
            for x, top, bottom in np.array(re.findall(r"M([-\d.]+) ([-\d.]+)V([-\d.]+)", path), float):
                inside[(top < ys) & (ys < bottom)] ^= xs > x
            masks[int(lesion), image.SOPInstanceUID] = np.flatnonzero(inside).tolist()
    return masks


def read_seg_masks(seg):
    """Return the masks of `seg` in the format of `read_displayed_masks`."""
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    return {
        (
            group.SegmentIdentificationSequence[0].ReferencedSegmentNumber,
            group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID,
        ): np.flatnonzero(frame).tolist()
        for group, frame in zip(seg.PerFrameFunctionalGroupsSequence, frames, strict=True)
        if frame.any()
    }
