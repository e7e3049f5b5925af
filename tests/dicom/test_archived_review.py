"""A signed SEG and SR beside their study reproduce the review."""

import io
import tarfile
from datetime import UTC, datetime

import pydicom
import pytest
from pydicom.uid import ImplicitVRLittleEndian

from model_core.dicom.archived_review import find_archived_review
from model_core.dicom.study import open_study
from model_core.dicom.uids import generate_uid
from model_core.errors.study import InvalidMaskError
from model_core.measurement.requests import Corrections, FocusLabel, MeasurementRequest, ReviewedLesion
from model_core.options import Options
from model_core.outputs.artifacts import write_artifact
from model_core.pipeline import StageTimer, create_revision, measure_study
from model_core.restoration import build_corrections, measure_archived_review
from model_core.result import Review
from tests import studies
from tests.dicom.dicom_variants import make_variant_files
from tests.processes import ROOT

SIGNED_AT = datetime(2025, 1, 2, 3, 4, 5, tzinfo=UTC)


def measure(files, directory, **options):
    with open_study([studies.save_files(files, directory)], Options(**options)) as study:
        return measure_study(study, MeasurementRequest(at=[studies.RIGHT_NODULE.centre_mm]), None, StageTimer())


def sign(analysis, directory, kind="metastasis", pet_offset_mm=None, liver_mm=None, focus_labels=(), **review_fields):
    """Return the result, the SEG and the SR of a revision. Without a `kind`, it rejects every lesion."""
    lesions = [
        ReviewedLesion(tracking_uid=item.tracking_uid, kind=kind, pet_offset_mm=pet_offset_mm)
        for item in analysis.result.lesions
        if kind
    ]
    fields = {"reviewer": "Dr 李^明", "at": SIGNED_AT, "rejected": []} | review_fields
    review = Review(predecessor_uid=analysis.result.result_uid, **fields)
    corrections = Corrections(lesions=lesions, liver_mm=liver_mm, focus_labels=focus_labels)
    revision = create_revision(analysis, corrections, 2, generate_uid(), review)
    for name in ("seg.dcm", "sr.dcm"):
        write_artifact(revision, directory / name)
    return revision.result, pydicom.dcmread(directory / "seg.dcm"), pydicom.dcmread(directory / "sr.dcm")


def restore(files, directory):
    with open_study([studies.save_files(files, directory)], Options()) as study:
        if (review := find_archived_review(study)) is None:
            return None, None
        study = study.with_options(review.merge_options(Options()))
        return review, measure_archived_review(study, review, StageTimer()).result


def encode_implicit(instance):
    instance.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    pydicom.dcmwrite(file := io.BytesIO(), instance, enforce_file_format=True)
    return file.getvalue()


@pytest.fixture(scope="module")
def files():
    return [studies.encode_instance(instance) for instance in studies.make_slab_study()]


@pytest.fixture(scope="module")
def analysis(files, tmp_path_factory):
    return measure(files, tmp_path_factory.mktemp("study") / "in", patient_weight_kg=110)


def test_weight_override_and_full_name_survive_implicit_vr(files, analysis, tmp_path):
    signed, *objects = sign(analysis, tmp_path)
    review, restored = restore([*files, *map(encode_implicit, objects)], tmp_path / "in")
    assert (review.reviewer, review.signed_at) == ("Dr 李^明", SIGNED_AT)
    assert (restored.lesions, restored.warnings) == (signed.lesions, signed.warnings)


def test_readers_pet_offset_and_liver_position_are_restored(files, analysis, tmp_path):
    signed, *objects = sign(analysis, tmp_path, pet_offset_mm=(12, 0, 0), liver_mm=(0, 0, 20))
    review, restored = restore([*files, *objects], tmp_path / "in")
    assert (signed.lesions[0].pet_offset_mm, signed.reference.liver.placed_by) == ((12, 0, 0), "reader")
    assert (restored.lesions, restored.reference) == (signed.lesions, signed.reference)
    assert build_corrections(review).liver_mm == signed.reference.liver.centre_mm


def test_readers_focus_label_is_restored(files, analysis, tmp_path):
    (lesion,) = analysis.result.lesions
    label = FocusLabel(suv_max_mm=lesion.suv_max_mm, physiological="other")
    signed, *objects = sign(analysis, tmp_path, kind=None, focus_labels=[label])
    review, restored = restore([*files, *objects], tmp_path / "in")
    focus = signed.other_uptake[-1]
    assert (focus.physiological, focus.labelled_by, focus.image_number) == ("other", "reader", lesion.image_number)
    assert (restored.other_uptake, build_corrections(review).focus_labels) == (signed.other_uptake, [label])


def test_lost_weight_override_is_reported_as_suv_doubt(files, analysis, tmp_path):
    _, seg, report = sign(analysis, tmp_path, reviewer="dr-reader")
    report.remove_private_tags()
    review, restored = restore([*files, seg, report], tmp_path / "in")
    warning = restored.warnings[-1]
    assert (review.reviewer, warning.code, warning.affects_suv) == ("dr-reader", "signed_values_differ", True)


def test_review_signed_with_second_release_is_restored(tmp_path):
    """Release 0.2.0 wrote review-2.tar.xz, for the slab study with these UIDs."""
    instances = studies.set_attributes(studies.make_slab_study(), StudyInstanceUID="1.1", FrameOfReferenceUID="1.2")
    for number, instance in enumerate(instances):
        instance.SeriesInstanceUID = "1.3" if instance.Modality == "CT" else "1.4"
        instance.SOPInstanceUID = f"1.5.{number}"
    with tarfile.open(ROOT / "tests" / "stored" / "review-2.tar.xz") as archive:
        review, restored = restore([*instances, *(archive.extractfile(name).read() for name in archive)], tmp_path)
    (lesion,) = restored.lesions
    assert (review.reviewer, review.signed_at, review.comment) == ("dr-reader", SIGNED_AT, "Hilar node")
    assert (lesion.tracking_uid, lesion.kind) == ("2.25.264427414477946698128615978276744301454", "node")
    assert (lesion.volume_ml, lesion.suv_max, restored.warnings) == (14.2139, 10.2653, [])


def test_latest_signature_is_restored_and_never_an_earlier_one(files, analysis, tmp_path):
    _, *earlier = sign(analysis, tmp_path, at=SIGNED_AT.replace(hour=1))
    _, seg, report = sign(analysis, tmp_path, kind=None)
    _, *unsigned = sign(analysis, tmp_path, reviewer=None, device="pacs", at=SIGNED_AT.replace(hour=9))
    assert restore([*files, seg, report, *earlier, *unsigned], tmp_path / "all")[1].lesions == []
    assert restore([*files, *unsigned], tmp_path / "unsigned") == (None, None)
    with pytest.raises(InvalidMaskError, match="not in the study"):
        restore([*files, report, *earlier], tmp_path / "no-seg")


@pytest.mark.parametrize("variant", ["gantry_tilt", "jitter_and_changing_spacing", "enhanced_multi_frame", "ct_only"])
def test_masks_are_restored_exactly(variant, tmp_path):
    variant_files = list(make_variant_files(variant, studies.make_slab_study()).values())
    signed, *objects = sign(measure(variant_files, tmp_path / "study"), tmp_path)
    assert restore([*variant_files, *objects], tmp_path / "in")[1].lesions == signed.lesions
