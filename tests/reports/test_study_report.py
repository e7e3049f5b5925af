import io
import zipfile
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pydicom
import pytest

import mcif
from model_core.dicom.writing.report_text import format_amount, format_length, format_suv
from model_core.outputs.artifacts import get_report_images, get_report_pdf, get_summary_image, write_artifact
from model_core.outputs.report.projection import distribute_positions
from model_core.outputs.report.study import build_study_report
from model_core.outputs.report.text import format_report_text
from model_core.pipeline import AnalysisOutput
from model_core.result import AnalysisWarning, Focus, Result, Review, StudyUsed, Summary
from tests import studies
from tests.dicom.validity import validate_file
from tests.processes import ROOT
from tests.reports.pdf_files import extract_pages

NODULE_MM = studies.RIGHT_NODULE.centre_mm
MEDIASTINUM_MM = (0.0, 0.0, NODULE_MM[2] + 14)
FOCI = [
    Focus(suv_max=7.26, suv_max_mm=MEDIASTINUM_MM, volume_ml=1, side="midline", region="chest", labelled_by="mcif"),
    Focus(suv_max=30, suv_max_mm=(0, 0, -500), volume_ml=200, region="pelvis", physiological="urinary"),
]


@pytest.fixture(scope="module")
def instances():
    return studies.set_attributes(
        studies.make_slab_study(),
        SpecificCharacterSet="ISO_IR 192",
        PatientName="Yamada^Tarou=山田^太郎",
        PatientBirthDate="19580314",
        AccessionNumber="ACC-77",
    )


@pytest.fixture(scope="module")
def analysis(instances, tmp_path_factory):
    measured = mcif.measure(studies.save_files(instances, tmp_path_factory.mktemp("study")), at=NODULE_MM)
    return measured.with_result_fields(other_uptake=FOCI, other_uptake_z_range_mm=(-600, 300))


def format_text(analysis):
    return format_report_text(build_study_report(analysis.scan, analysis.result))


def find_instance_number(instances, z_mm):
    ct = studies.filter_modality(instances, "CT")
    return min(ct, key=lambda instance: abs(studies.get_z(instance) - z_mm)).InstanceNumber


def test_pdf_and_text_state_the_same_findings(analysis, instances):
    (lesion,), text = analysis.result.lesions, format_text(analysis)
    (page,) = extract_pages(get_report_pdf(analysis))
    identifiers = "Yamada, Tarou / 山田, 太郎", "1958-03-14", "ACC-77", "Not reviewed.", "For research use only"
    for expected in (*identifiers, "Uptake time", "Physiological uptake: urinary tract.", "1 unexplained focus"):
        assert expected in page and expected in text
    for expected in ("The PET was searched over 90 cm. A focus with an SUVmax below ", "can conceal a tumour."):
        assert expected in page and expected in text
    image_number = find_instance_number(instances, lesion.suv_max_mm[2] + 0.1)  # it lies between two CT slices
    axes = f"{lesion.longest_diameter_mm:.0f}", f"{lesion.short_axis_mm:.0f}"
    assert f"Lesion 1 (right lung, image {image_number}): {' x '.join(axes)} mm, " in text
    assert f"1 right lung avid {image_number} {' '.join(axes)} {lesion.volume_ml:.0f} {lesion.suv_max:.1f} " in page
    focus_image_number = find_instance_number(instances, MEDIASTINUM_MM[2])
    assert f"Focus F1 (midline chest, image {focus_image_number}): SUVmax 7.3." in text
    assert f"F1 midline chest {focus_image_number} 7.3" in page
    assert "F2" not in page + text


def test_encapsulated_pdf_is_valid_and_holds_the_pdf(analysis, tmp_path):
    review = Review(predecessor_uid="1.2", reviewer="Dr Ōta", at=datetime.now(UTC), rejected=[])
    for revision, flag in ((analysis, "UNVERIFIED"), (analysis.with_result_fields(review=review), "VERIFIED")):
        write_artifact(revision, tmp_path / "report.dcm")
        assert validate_file(tmp_path / "report.dcm") == []
        document = pydicom.dcmread(tmp_path / "report.dcm")
        pdf = document.EncapsulatedDocument[: document.EncapsulatedDocumentLength]
        assert pdf == get_report_pdf(revision.with_result_fields())  # as another worker would render it
        assert (document.VerificationFlag, document.AccessionNumber) == (flag, "ACC-77")
        assert ("Reviewed by Dr Ōta" in extract_pages(pdf)[0]) == (flag == "VERIFIED")


def test_key_images_use_the_window_of_the_surrounding_tissue(analysis):
    assert [(image.title, image.caption) for image in get_report_images(analysis).key_images] == [
        ("Lesion 1", "CT, lung window"),
        ("Lesion 1", "PET/CT, lung window"),
        ("Focus F1", "PET/CT, soft-tissue window"),
    ]


def test_fused_series_has_positions_and_a_soft_tissue_window_at_the_focus(analysis, instances, tmp_path):
    write_artifact(analysis, tmp_path / "slices.zip")
    with zipfile.ZipFile(tmp_path / "slices.zip") as archive:
        assert validate_file(archive.extract("0002.dcm", tmp_path)) == []
        slices = [pydicom.dcmread(io.BytesIO(archive.read(name))) for name in archive.namelist()[1:]]
    assert {image.FrameOfReferenceUID for image in slices} == {instances[0].FrameOfReferenceUID}

    def read_plane(z_mm):
        image = min(slices, key=lambda image: abs(studies.get_z(image) - z_mm))
        assert studies.get_z(image) == pytest.approx(z_mm, abs=2)
        return image.pixel_array, np.array(image.ImagePositionPatient[:2], float), float(image.PixelSpacing[0])

    pixels, origin_mm, pixel_mm = read_plane(NODULE_MM[2])
    contour = np.argwhere((pixels[60:] == (6, 214, 160)).all(axis=2)) + np.array([60, 0])
    assert origin_mm + pixel_mm * contour.mean(axis=0)[::-1] == pytest.approx(NODULE_MM[:2], abs=2)
    column, row = np.rint((np.add(NODULE_MM[:2], (0, 30)) - origin_mm) / pixel_mm).astype(int)
    assert (pixels[row, column, 2] > 0, read_plane(MEDIASTINUM_MM[2])[0][row, column, 2] > 0) == (True, False)


def test_unknown_values_are_not_zero_and_empty_columns_are_omitted(analysis):
    (lesion,) = analysis.result.lesions
    unknown = dict.fromkeys(("suv_max", "suv_peak", "sul_peak", "mtv_ml", "tlg", "is_avid"))
    lesions = [
        lesion.model_copy(update={"sul_peak": None, "is_avid": False}),
        lesion.model_copy(update=unknown | {"id": 2}),
    ]
    changed = analysis.with_result_fields(lesions=lesions, summary=Summary.from_lesions(lesions, has_pet=True))
    table = build_study_report(changed.scan, changed.result).findings[0].table
    assert not {"SULpeak", "Type", "Outline"} & set(table.headings)
    assert (table.rows[0][2], table.rows[1][2], table.rows[1][-4:]) == ("not avid", "n/a", ["n/a"] * 4)
    assert "Total MTV and TLG are unknown." in format_text(changed)
    assert "mL; uptake unknown." in format_text(changed)


def test_nifti_ct_without_lesions_has_one_page_and_no_uptake(analysis):
    scan = replace(analysis.scan, suv=None, pair=None, study=StudyUsed())
    fields = {"lesions": [], "other_uptake": [], "study": scan.study, "summary": Summary.from_lesions([], False)}
    empty = AnalysisOutput.from_result(scan, analysis.result.model_copy(update=fields))
    (page,) = extract_pages(get_report_pdf(empty))
    assert "No lesion measured." in page and "NIfTI input" in page
    assert "uptake" not in (page + format_text(empty)).lower()
    assert get_summary_image(empty).height < 600


def test_long_report_lists_every_lesion_and_names_the_patient_on_each_page(analysis):
    (lesion,) = analysis.result.lesions
    label = '<b>GTV</b> & <img src="missing.png"/> ' + "W" * 300
    lesions = [lesion.model_copy(update={"id": n, "label": label, "rule": None}) for n in range(1, 31)]
    comment = "<para>1 < 2 &amp;\nNot a heading " + "word " * 380
    many = analysis.with_result_fields(
        lesions=lesions,
        review=Review(predecessor_uid="1.2", reviewer="<i>A", at=datetime.now(UTC), rejected=[], comment=comment),
        warnings=[AnalysisWarning(code="unusual_suv", detail="The SUVs are <odd>. " * 50)],
    )
    pages = extract_pages(get_report_pdf(many))
    for number, page in enumerate(pages, start=1):
        assert "山田" in page and "ACC-77" in page and f"Page {number} of {len(pages)}" in page
    assert "Reviewed by <i>A" in pages[0] and "Warning: The SUVs are <odd>." in pages[0]
    text = " ".join(pages)
    assert all(f"Lesion {number}: PET/CT" in text for number in range(1, 31))
    assert text.count("<b>GTV</b>") == 30 and "<para>1 < 2 &amp; Not a heading" in text
    assert "\nNot a heading" not in format_text(many)
    assert get_summary_image(many).width == 1280


def test_first_release_result_has_a_report(analysis):
    stored = Result.model_validate_json((ROOT / "tests/stored/result-1.json").read_bytes())
    lesions = [lesion.model_copy(update={"slices": analysis.result.lesions[0].slices}) for lesion in stored.lesions]
    restored = AnalysisOutput.from_result(analysis.scan, stored.model_copy(update={"lesions": lesions}))
    assert "The search did not cover the whole PET." in extract_pages(get_report_pdf(restored))[0]


def test_values_are_rounded_to_their_precision():
    assert [format_suv(suv) for suv in (0, 0.04, 0.06, 42.22)] == ["0.0", "<0.1", "0.1", "42.2"]
    assert [format_amount(volume) for volume in (0.01, 9.94, 9.96, 116.4)] == ["<0.1", "9.9", "10", "116"]
    assert [format_length(length) for length in (0.5, 0.6, 30.4)] == ["<1", "1", "30"]


@pytest.mark.parametrize("count", [0, 1, 5, 21])
def test_projection_labels_do_not_overlap(count):
    positions = np.sort(np.random.default_rng(count).normal(90, 30, count))
    spread = distribute_positions(positions, 10, 0, 200)
    assert (np.diff(spread) > 9.999).all() and ((spread >= 0) & (spread <= 200)).all()
