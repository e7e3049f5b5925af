"""Written objects preserve the source's patient attributes, include all warnings and store masks exactly."""

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from model_core.dicom.study import open_study
from model_core.measurement.requests import MeasurementRequest
from model_core.options import Options
from model_core.outputs.artifacts import get_summary_image, write_artifact
from model_core.pipeline import StageTimer, measure_study
from model_core.result import AnalysisWarning
from tests import studies
from tests.dicom.validity import DICOM_ARTIFACTS, validate_artifacts
from tests.reports.pdf_files import extract_pages

SEED_REQUEST = MeasurementRequest(at=[studies.RIGHT_NODULE.centre_mm])
CHINESE = "\u6d4b\u8bd5^\u4f53\u6a21"


def measure_files(files, directory, marks=SEED_REQUEST, mask=None):
    with open_study([studies.save_files(files, directory / "study")], Options(), None) as study:
        return measure_study(study, marks, mask, StageTimer())


def write_artifacts(analysis, directory, names=DICOM_ARTIFACTS):
    for name in names:
        write_artifact(analysis, directory / name)
    return [pydicom.dcmread(directory / name) for name in names if name.endswith(".dcm")]


@pytest.mark.parametrize(
    ("declared", "text"),
    [
        ("ISO_IR 192", CHINESE.encode("gb18030")),
        ("ISO_IR 100", "Müllers^Jörg".encode("latin-1")),
        ("ISO_IR 100", "Müller^Jörg ".encode()),
        (..., "Иванов^Анна ".encode("cp1251")),
        (["", "ISO 2022 IR 87"], "Yamada^Tar=山田^太郎".encode("iso2022_jp")),
    ],
    ids=["misdeclared", "latin", "utf-8 as latin", "undeclared", "japanese"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_patient_attributes_are_copied_byte_for_byte(declared, text, tmp_path):
    placeholder, keywords = "#" * len(text), ("PatientName", "PatientID", "StudyDescription")
    other = pydicom.Dataset()
    other.PatientID, other.TypeOfPatientID = placeholder, "TEXT"
    study = studies.set_attributes(
        studies.make_slab_study(),
        SpecificCharacterSet=declared,
        OtherPatientIDsSequence=[other],
        **dict.fromkeys(keywords, placeholder),
    )
    analysis = measure_files(
        [studies.encode_instance(item).replace(placeholder.encode(), text) for item in study], tmp_path
    )
    source = pydicom.dcmread(tmp_path / "study/0.dcm")
    non_ascii_warning = AnalysisWarning(code="quoting", detail=f"Our own text may quote {CHINESE} and é.")
    for artifact in write_artifacts(analysis.with_result_fields(warnings=[non_ascii_warning]), tmp_path):
        assert artifact.get("SpecificCharacterSet") == source.get("SpecificCharacterSet")
        assert [artifact.get_item(item).value for item in keywords] == [
            source.get_item(item).value for item in keywords
        ]
        assert artifact.OtherPatientIDsSequence[0].get_item("PatientID").value.rstrip() == text.rstrip()


def test_all_artifacts_include_warnings(tmp_path):
    plain = measure_files(studies.make_slab_study(), tmp_path).with_result_fields(warnings=[])
    warned = plain.with_result_fields(warnings=[AnalysisWarning(code="odd_study", detail="The study is odd.")])
    for artifact in write_artifacts(warned, tmp_path, (*DICOM_ARTIFACTS, "labels.nii.gz")):
        texts = [str(item.value) for item in artifact.iterall() if item.VR in ("LT", "ST", "UT")]
        texts += extract_pages(artifact.EncapsulatedDocument) if artifact.Modality == "DOC" else []
        assert any("The study is odd." in text for text in texts)
    assert b"odd_study" in nibabel.load(tmp_path / "labels.nii.gz").header["descrip"].item()
    is_amber = [(np.asarray(get_summary_image(item)) == (255, 204, 102)).all(axis=2).any() for item in (plain, warned)]
    assert is_amber == [False, True]


def test_lung_code_requires_lung_site_and_score_is_not_coded_as_certainty(tmp_path):
    analysis = measure_files(studies.make_slab_study(), tmp_path)
    for site, is_coded in (("lung", True), ("other", False)):
        lesion = analysis.result.lesions[0].model_copy(update={"site": site, "score": 0.98})
        for artifact in write_artifacts(analysis.with_result_fields(lesions=[lesion]), tmp_path, ("seg.dcm", "sr.dcm")):
            meanings = {item.value for item in artifact.iterall() if item.keyword == "CodeMeaning"}
            assert ("Lung" in meanings, "Right" in meanings) == (is_coded, is_coded)
            assert ("Model's ranking score" in meanings) == (artifact.Modality == "SR")
            assert "Certainty of Finding" not in meanings


def test_overlapping_masks_on_odd_sized_frames_round_trip(tmp_path):
    ct = studies.filter_modality(studies.make_slab_study(), "CT")
    for image in ct:
        studies.set_pixels(image, image.pixel_array[:251, :255])
    masks = np.zeros((len(ct), 251, 255, 2), np.uint8)
    masks[1:12, 130:160, 50:90, 0] = np.random.default_rng(0).random((11, 30, 40)) > 0.3
    masks[3:6, 140:150, 60:70, 1] = 1
    layers = sitk.GetImageFromArray(masks, isVector=True)
    layers.SetOrigin([float(item) for item in ct[0].ImagePositionPatient])
    layers.SetSpacing((1.4, 1.4, 3.5))
    sitk.WriteImage(layers, tmp_path / "layers.seg.nrrd")
    analysis = measure_files(ct, tmp_path, MeasurementRequest(), tmp_path / "layers.seg.nrrd")
    assert "lesions_overlap" in [item.code for item in analysis.result.warnings]
    write_artifacts(analysis, tmp_path)
    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    assert np.array_equal(seg.get_pixels_by_source_instance([item.SOPInstanceUID for item in ct[1:12]]), masks[1:12])
    assert (seg.SegmentsOverlap, seg.SegmentSequence[0].SegmentAlgorithmType) == ("YES", "MANUAL")
    assert validate_artifacts(tmp_path) == []
