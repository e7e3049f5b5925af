"""Edit, sign and deliver a study in Chromium and Firefox. The PACS must receive exactly the displayed masks."""

import io
import zipfile

import pydicom
import pytest
from playwright.sync_api import expect

from tests import studies
from tests.dicom.validity import validate_artifacts
from tests.generated_bundle import BUNDLE_NAME
from tests.pacs.orthanc import Orthanc
from tests.page.browsers import Chromium, Firefox
from tests.page.page_queries import (
    LEFT_NODULE_MM,
    RIGHT_NODULE_MM,
    assign_new_patient,
    convert_to_pixel,
    get_button,
    move_cursor,
    read_displayed_masks,
    read_seg_masks,
    read_text,
    wait_for_text,
)
from tests.processes import Service, find_free_port, run_cli_checked, wait_until

MASS_MM, INLET_MM = (-39.8, -25.8, -98.6), (-11.7, -39.8, 19.2)
READER = "dr-reader"


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc")).run("http://127.0.0.1:1", "", find_free_port()) as instance:
        yield instance


@pytest.fixture(scope="module")
def pacs_service(request, orthanc, tmp_path_factory):
    """An indirect parameter selects another default model than the generated one."""
    pacs = {"type": "c-store", "host": "127.0.0.1", "port": orthanc.dicom_port, "ae_title": "ORTHANC"}
    destinations = {"pacs": pacs, "viewer": pacs | {"artifacts": ["slices.zip"]}}
    settings = {"destinations": destinations, "default_model": getattr(request, "param", BUNDLE_NAME)}
    with Service(tmp_path_factory.mktemp("hospital") / "data", **settings) as service:
        yield service


@pytest.fixture(scope="module")
def api_key(pacs_service):
    assert pacs_service.url
    return run_cli_checked("keys", "add", READER, "--role", "reader", "--data-dir", pacs_service.data_dir).strip()


@pytest.fixture(scope="module")
def firefox():
    with Firefox.launch() as instance:
        yield instance


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, pacs_service, api_key):
    selected_browser = (
        Chromium(request.getfixturevalue("page")) if request.param == "chromium" else request.getfixturevalue("firefox")
    )
    selected_browser.open(pacs_service.url)
    selected_browser.fill("//input[@name='key']", api_key)
    selected_browser.press("Enter")
    wait_for_text(selected_browser, "Drop studies here")
    yield selected_browser
    selected_browser.run("() => sessionStorage.clear()")
    selected_browser.open("about:blank")


def build_control_xpath(text):
    return f"//*[self::button or self::label][normalize-space(.)='{text}']"


def upload_study(browser, study):
    browser.upload(study)
    wait_for_text(browser, "Axial")
    wait_until(lambda: "the images…" not in read_text(browser, ".viewer"))
    browser.press("v")


def reject_all_lesions(browser):
    while "Reject" in read_text(browser, "[aria-label=Lesions]"):
        browser.click(build_control_xpath("Reject"))


def add_lesion(browser, point, expected_text):
    move_cursor(browser, point)
    browser.press("a")
    browser.drag(convert_to_pixel(browser, point))
    wait_for_text(browser, expected_text)


def wait_for_totals(browser):
    return wait_until(lambda: "…" not in (totals := read_text(browser, ".headline")) and totals)


def erase_stroke(browser, *points):
    before = wait_for_totals(browser)
    browser.press("e")
    browser.drag(*(convert_to_pixel(browser, point) for point in points))
    assert wait_for_totals(browser) != before


def sign_and_send(browser, pacs_service, orthanc, study, ct, directory):
    """Sign and deliver, verify the objects in the PACS, and return the results of revisions 1 and 2."""
    displayed_masks = read_displayed_masks(browser, ct)
    browser.fill("//textarea", "Trimmed by hand")
    browser.click(build_control_xpath("pacs"))
    browser.click(build_control_xpath("Sign and send"))
    wait_for_text(browser, "pacs, revision 2: delivered")
    assert f"Revision 2. Signed by {READER}" in read_text(browser, "footer")

    job = pacs_service.get_job({"id": browser.run("() => location.hash")[1:]})
    for name in ("seg.dcm", "sr.dcm"):
        uid = pydicom.dcmread(io.BytesIO(pacs_service.fetch(job, name).content)).SOPInstanceUID
        (match,) = orthanc.http.post("/tools/lookup", content=uid).json()
        (directory / name).write_bytes(orthanc.http.get(f"{match['Path']}/file").content)
    for name in ("rtstruct.dcm", "summary.dcm", "report.dcm"):
        (directory / name).write_bytes(pacs_service.fetch(job, name).content)
    assert validate_artifacts(directory) == []
    assert read_seg_masks(pydicom.dcmread(directory / "seg.dcm")) == displayed_masks

    run_cli_checked("measure", study, "--mask", directory / "seg.dcm", "--out", directory / "measured")
    report = pydicom.dcmread(directory / "sr.dcm")
    assert (
        list_sr_measurements(report) == list_sr_measurements(pydicom.dcmread(directory / "measured" / "sr.dcm")) != []
    )
    verifier = report.VerifyingObserverSequence[0].VerifyingObserverName
    assert (report.VerificationFlag, verifier.family_name) == ("VERIFIED", READER)
    return [pacs_service.fetch(job, "result", revision=number).json() for number in (1, 2)]


def list_sr_measurements(item):
    """Return (name, value) for every SR measurement that has a unit, in order. This excludes the model's score."""
    item_measurements = [
        (item.ConceptNameCodeSequence[0].CodeMeaning, value.NumericValue)
        for value in item.get("MeasuredValueSequence", [])
        if value.MeasurementUnitsCodeSequence[0].get("CodeValue") != "1"
    ]
    return item_measurements + [
        measurement for child in item.get("ContentSequence", []) for measurement in list_sr_measurements(child)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("pacs_service", ["mcif-compact"], indirect=True)
def test_petct_study_is_edited_signed_and_delivered(browser, pacs_service, orthanc, real_data, tmp_path):
    study = real_data / "dicom" / "lung-petct.zip"
    with zipfile.ZipFile(study) as archive:
        headers = [pydicom.dcmread(archive.open(name), stop_before_pixels=True) for name in archive.namelist()]
    upload_study(browser, study)

    # This works with any model that detects the mass: all other lesions are rejected, and the mass is resegmented
    # with a threshold rule, so that the strokes below intersect it.
    reject_all_lesions(browser)
    browser.click("//li[contains(., 'SUVmax 42.2')]/button[normalize-space(.)='Accept']")
    browser.click("//li[contains(., 'SUVmax 42.2')]/button")
    browser.click(build_control_xpath("SUV 2.5"))
    wait_for_text(browser, "edited")
    browser.press("v")
    move_cursor(browser, MASS_MM)
    erase_stroke(browser, (-55, -30), (-50, -10))
    browser.press("c")
    browser.drag(convert_to_pixel(browser, (-70, -34)), convert_to_pixel(browser, (-10, -34)))
    wait_for_text(browser, "2 lesions")
    browser.press("x")  # rejects the part that was split off
    add_lesion(browser, INLET_MM, "2 lesions")
    browser.click(build_control_xpath("Node"))

    model_result, result = sign_and_send(
        browser, pacs_service, orthanc, study, studies.filter_modality(headers, "CT"), tmp_path
    )
    measurements = [(item["origin"], item["kind"], round(item["suv_max"], 2)) for item in result["lesions"]]
    assert measurements == [("edited", None, 42.22), ("reader", "node", 13.36)]
    review = result["review"]
    assert (review["comment"], len(review["rejected"])) == ("Trimmed by hand", len(model_result["lesions"]) - 1)


def test_ct_only_study_is_edited_signed_and_delivered(browser, pacs_service, orthanc, tmp_path, full_run):
    if isinstance(browser, Firefox) and not full_run:
        pytest.skip("Firefox repeats this with --full")
    ct = assign_new_patient(
        [item for item in studies.filter_modality(studies.make_chest_study(), "CT") if -10 < studies.get_z(item) < 95]
    )
    (study := tmp_path / "ct.zip").write_bytes(studies.build_zip(ct))
    upload_study(browser, study)

    reject_all_lesions(browser)
    browser.press("v")
    add_lesion(browser, LEFT_NODULE_MM, "1 lesion ")
    add_lesion(browser, RIGHT_NODULE_MM, "2 lesions")
    erase_stroke(browser, (-92, 12), (-92, 32))
    browser.press("b")
    browser.drag(convert_to_pixel(browser, (-66, 22)), convert_to_pixel(browser, (-56, 30)))

    model_result, result = sign_and_send(browser, pacs_service, orthanc, study, ct, tmp_path)
    assert [(item["origin"], item["side"]) for item in result["lesions"]] == [("reader", "left"), ("reader", "right")]
    assert result["lesions"][0]["volume_ml"] == pytest.approx(3.05, rel=0.25)  # an 18 mm sphere
    assert result["review"]["rejected"] == sorted(item["tracking_uid"] for item in model_result["lesions"]) != []

    browser.click(build_control_xpath("Send to viewer"))
    wait_for_text(browser, "viewer, revision 2: delivered")
    query = {"PatientID": ct[0].PatientID, "SeriesDescription": "MCIF slices, reviewed, revision 2*"}
    (series,) = orthanc.http.post("/tools/find", json={"Level": "Series", "Query": query, "Expand": True}).json()
    assert len(series["Instances"]) == 1 + len(ct)  # the summary, then every slice


def test_invalid_key_is_reported_and_new_key_sees_ownership_hint(page, pacs_service):
    new_key = run_cli_checked("keys", "add", "newcomer", "--data-dir", pacs_service.data_dir).strip()
    page.goto(pacs_service.url)
    for entered_key, expected_message in [
        (f"“{new_key}”", "That is no key"),
        ("ключ", "That is no key"),
        ("guess", "did not accept"),
    ]:
        page.get_by_label("API key").fill(entered_key)
        get_button(page, "Continue").click()
        expect(page.get_by_text(expected_message)).to_be_visible()
    page.evaluate("sessionStorage.setItem('key', 'ключ')")
    page.reload()
    page.get_by_label("API key").fill(new_key)
    get_button(page, "Continue").click()
    expect(page.get_by_text("This key has no jobs yet.")).to_be_visible()
    expect(page.get_by_text("the role reader or viewer")).to_be_visible()
