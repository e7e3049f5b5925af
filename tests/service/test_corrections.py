"""Reviews that add, edit and reject lesions over HTTP, and measurement jobs with a mask file or seed points."""

import io
import json
import zipfile
from types import SimpleNamespace

import highdicom
import numpy as np
import pydicom
import pytest
from pycocotools import mask as coco_mask

from model_core.dicom.uids import generate_uid
from model_core.phantom.chest import NODULES, Nodule
from tests import studies
from tests.dicom.validity import DICOM_ARTIFACTS, read_report, validate_artifacts, validate_file
from tests.processes import run_cli_checked

NODE = Nodule((5, 28, 60), 9, 9)  # in the mediastinum, behind the trachea
LIVER_MM = [-55, -50, -120]
MEASUREMENT_NAMES = (
    "volume_ml",
    "longest_diameter_mm",
    "short_axis_mm",
    "suv_max",
    "suv_peak",
    "suv_mean",
    "mtv_ml",
    "tlg",
)


def post_to_job(service, job, route, **body):
    return service.http.post(f"{job['links']['self']}/{route}", json=body)


def get_mask_slices(lesion):
    return [{"slice_index": part["slice_index"], "mask": part["mask"]} for part in lesion["slices"]]


def get_measurements(lesion):
    return {name: lesion[name] for name in MEASUREMENT_NAMES}


@pytest.fixture(scope="module")
def review(service, tmp_path_factory):
    """Save a review that adds the node, trims the right nodule, rejects the left one and moves the liver sphere."""
    directory = tmp_path_factory.mktemp("review")
    (directory / "study.zip").write_bytes(studies.build_zip(studies.make_chest_study((*NODULES, NODE))))
    job = service.analyse((directory / "study.zip").read_bytes())
    first = service.fetch(job, "result").json()
    right, left = (studies.find_lesion_at(first, nodule.centre_mm) for nodule in NODULES)
    node = post_to_job(service, job, "outlines", at_mm=NODE.centre_mm).raise_for_status().json()["lesion"]
    trimmed = (
        post_to_job(service, job, "outlines", slices=get_mask_slices(right)[3:]).raise_for_status().json()["lesion"]
    )
    lesions = [
        {"tracking_uid": right["tracking_uid"], "kind": "tumour", "slices": get_mask_slices(trimmed)},
        {"tracking_uid": node["tracking_uid"], "kind": "node", "rule": node["rule"], "slices": get_mask_slices(node)},
    ]
    body = {"based_on": 1, "lesions": lesions, "liver_mm": LIVER_MM, "comment": "Näher\nansehen \\ 2×"}
    job = post_to_job(service, job, "revisions", **body).raise_for_status().json()
    for name in DICOM_ARTIFACTS:
        (directory / name).write_bytes(service.fetch(job, name).content)
    second = service.fetch(job, "result").json()
    return SimpleNamespace(**locals())


def test_revision_records_reviewer_and_changes(review):
    second, review_record = review.second, review.second["review"]
    assert [(lesion["origin"], lesion["kind"], lesion["score"], lesion["site"]) for lesion in second["lesions"]] == [
        ("edited", "tumour", review.right["score"], "lung"),
        ("reader", "node", None, "other"),
    ]
    assert (review_record["added"], review_record["edited"]) == (
        [review.node["tracking_uid"]],
        [review.right["tracking_uid"]],
    )
    assert review.left["tracking_uid"] in review_record["rejected"]
    assert (review_record["reviewer"], review_record["comment"]) == ("operator", review.body["comment"])
    assert review_record["at"] == review.job["revisions"][1]["created_at"]
    assert [lesion["suv_max"] for lesion in second["other_uptake"]] == [review.left["suv_max"]]


def test_saved_measurements_equal_preview(review, service):
    assert list(map(get_measurements, review.second["lesions"])) == [
        get_measurements(review.trimmed),
        get_measurements(review.node),
    ]
    liver = post_to_job(service, review.job, "references", liver_mm=LIVER_MM).json()
    assert review.second["reference"]["liver"] == liver
    assert (liver["centre_mm"], liver["placed_by"]) == (LIVER_MM, "reader")


def test_seg_contains_submitted_masks_and_lesion_kinds(review):
    seg = highdicom.seg.segread(review.directory / "seg.dcm")
    for submitted, saved in zip(review.lesions, review.second["lesions"], strict=True):
        sources = [part["sop_instance_uid"] for part in saved["slices"]]
        planes = seg.get_pixels_by_source_instance(sources, segment_numbers=[saved["id"]])[..., 0]
        assert np.array_equal(planes, [coco_mask.decode(part["mask"]) for part in submitted["slices"]])
    assert seg.NumberOfFrames == sum(len(item["slices"]) for item in review.lesions)
    assert [(item.segmented_property_type.meaning, item.SegmentAlgorithmType) for item in seg.SegmentSequence] == [
        ("Neoplasm", "SEMIAUTOMATIC"),
        ("Lymph Node", "SEMIAUTOMATIC"),
    ]
    assert validate_artifacts(review.directory) == []


def test_sr_measurements_equal_remeasured_seg(review, service, tmp_path):
    run_cli_checked(
        "measure", review.directory / "study.zip", "--mask", review.directory / "seg.dcm", "--out", tmp_path / "out"
    )
    measured = json.loads((tmp_path / "out/result.json").read_text())["lesions"]
    reported = [measurements for _, measurements in read_report(review.directory / "sr.dcm", tmp_path)]
    assert list(map(get_measurements, reported)) == list(map(get_measurements, measured))


def test_only_reviewed_sr_is_verified_and_names_reviewer(review, service):
    first = pydicom.dcmread(io.BytesIO(service.fetch(review.job, "sr.dcm", revision=1).content))
    second = highdicom.sr.srread(review.directory / "sr.dcm")
    assert (first.VerificationFlag, second.VerificationFlag) == ("UNVERIFIED", "VERIFIED")
    assert "Person Observer" not in str(first)
    assert second.VerifyingObserverSequence[0].VerifyingObserverName.family_name == "operator"
    names = [item.PersonName.family_name for item in second.ContentSequence if item.ValueType == "PNAME"]
    assert names == ["operator"]
    assert any(element.value.endswith("Näher ansehen \\ 2×") for element in second.iterall() if element.VR == "UT")
    assert (first.SeriesNumber, first.SeriesDescription) != (second.SeriesNumber, second.SeriesDescription)


def test_fused_series_description_includes_revision(review, service, tmp_path):
    with zipfile.ZipFile(io.BytesIO(service.fetch(review.job, "slices.zip", revision=2).content)) as archive:
        images = [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]
        assert validate_file(archive.extract("0002.dcm", tmp_path)) == []
    summary = pydicom.dcmread(review.directory / "summary.dcm")
    assert np.array_equal(images[0].pixel_array, summary.pixel_array)
    assert [image.InstanceNumber for image in images] == list(range(1, len(images) + 1))
    assert len({image.SOPInstanceUID for image in [summary, *images]}) == len(images) + 1 > 50
    ((series_uid, description),) = {(image.SeriesInstanceUID, image.SeriesDescription) for image in images}
    assert series_uid != summary.SeriesInstanceUID
    assert ", reviewed, revision 2" in description
    # The tumour's contour is in the left half of the image, which is the patient's right.
    columns = np.concatenate(
        [np.nonzero((image.pixel_array[60:] == (6, 214, 160)).all(axis=2))[1] for image in images[1:]]
    )
    assert 100 < columns.min() < columns.max() < 256


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        ("outlines", {"at_mm": [0, 0, 900]}, "nothing_to_outline"),
        ("outlines", {"at_mm": [0, 0, 0], "rule": "hot"}, "invalid_rule"),
        ("outlines", {"slices": [{"slice_index": 0, "mask": {"size": [256, 256], "counts": "0o"}}]}, "invalid_outline"),
        ("references", {"liver_mm": [0, 0, 139]}, "invalid_reference"),
        ("revisions", {"lesions": [{"tracking_uid": "1.2"}]}, "unknown_lesion"),
        ("revisions", {"rejected": [], "liver_mm": [0, 0, 900]}, "invalid_reference"),
        ("revisions", {"rejected": [], "based_on": 1}, "stale_revision"),
    ],
)
def test_invalid_review_request_returns_code_and_adds_no_revision(review, service, route, body, code):
    revision_count = len(service.get_job(review.job)["revisions"])
    assert post_to_job(service, review.job, route, **body).json()["code"] == code
    assert len(service.get_job(review.job)["revisions"]) == revision_count


def test_later_revisions_inherit_edits_unless_overridden(review, service):
    def save_revision(**body):
        based_on = len(service.get_job(review.job)["revisions"])
        job = post_to_job(service, review.job, "revisions", based_on=based_on, **body).raise_for_status().json()
        return service.fetch(job, "result").json()

    assert len(post_to_job(service, review.job, "revisions", **review.body).json()["revisions"]) == 2  # sent twice
    third = save_revision(rejected=review.second["review"]["rejected"])
    assert (third["lesions"], third["reference"]) == (review.second["lesions"], review.second["reference"])
    # Split the right nodule's lowest slices into a new lesion, and restore the left nodule.
    right_slices = get_mask_slices(review.right)
    fourth = save_revision(
        liver_mm=None,
        lesions=[
            {"tracking_uid": review.node["tracking_uid"], "kind": "metastasis"},
            {"tracking_uid": review.right["tracking_uid"]},
            {"tracking_uid": generate_uid(), "slices": right_slices[:3]},
            {"tracking_uid": review.left["tracking_uid"], "slices": get_mask_slices(review.left)},
        ],
    )
    assert [lesion["origin"] for lesion in fourth["lesions"]] == ["reader", "edited", "reader", "model"]
    split_ml = sum(lesion["volume_ml"] for lesion in fourth["lesions"][1:3])
    assert split_ml == pytest.approx(review.right["volume_ml"], abs=2e-4)  # each volume is rounded
    assert fourth["reference"] == review.first["reference"]
    assert save_revision(lesions=[])["summary"]["lesion_count"] == 0
    report = service.fetch(review.job, "sr.dcm").content
    assert b"No lesion after review" in report
    assert b": 4 rejected. In all revisions: 0 added, 0 edited, 2 rejected." in report
    (restored,) = save_revision(lesions=[{"tracking_uid": review.right["tracking_uid"]}])["lesions"]
    assert (restored["kind"], restored["slices"]) == ("tumour", review.second["lesions"][0]["slices"])


def run_measurement(service, path, **request):
    job = service.wait_for_job(service.http.post(path, **request).raise_for_status().json())
    return service.fetch(job, "result").json() if job["status"] == "succeeded" else job


def test_measurement_job_accepts_mask_or_seed_points(review, service):
    labels = service.fetch(review.job, "labels.nii.gz", revision=2).content
    files = {"files": (review.directory / "study.zip").read_bytes(), "mask": ("mine.nii.gz", labels)}
    result = run_measurement(service, "/v1/measurements", files=files)
    assert list(map(get_measurements, result["lesions"])) == [
        pytest.approx(get_measurements(lesion), abs=1e-3) for lesion in review.second["lesions"]
    ]
    assert (result["model"], {lesion["origin"] for lesion in result["lesions"]}) == (None, {"reader"})

    measurement_path, seg = f"{review.job['links']['self']}/measurements", (review.directory / "seg.dcm").read_bytes()
    (node,) = run_measurement(service, measurement_path, files={"mask": seg}, params={"structure": "Lesion 2"})[
        "lesions"
    ]
    (seeded,) = run_measurement(service, measurement_path, params={"at": "5,28,60"})["lesions"]
    assert get_measurements(node) == get_measurements(seeded) == get_measurements(review.node)


def test_failed_measurement_reports_code_and_can_be_rerun(review, service):
    measurement_path = f"{review.job['links']['self']}/measurements"
    failed = run_measurement(service, measurement_path, params={"at": "5,28,60", "rule": "41%", "use_pet": False})
    assert failed["error"]["code"] == "nothing_to_outline"
    (node,) = run_measurement(service, f"{failed['links']['self']}/rerun", params={"use_pet": True})["lesions"]
    assert get_measurements(node) == get_measurements(review.node)
    for params in ({}, {"at": "1,2"}, {"at": "1,2,nan"}, {"at": "1,2,3", "score_threshold": 0.5}):
        assert service.http.post(measurement_path, params=params).json()["code"] == "invalid_option"
