import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.uids import generate_uid
from model_core.errors import McifError
from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Volume
from model_core.imaging.resampling import resample_labels
from model_core.io.nifti import read_nifti, write_image, write_labels
from model_core.phantom.chest import phantom
from model_core.training.datasets.cases import IGNORE_LABEL, DatasetOptions, read_cases
from model_core.training.datasets.layouts import read_dataset
from tests import studies
from tests.dicom.dicom_variants import scale_pet
from tests.processes import run_cli, run_cli_checked
from tests.training.datasets import make_labelled_slab, write_nnunet_dataset

SQUARE = [[10, 20], [30, 20], [30, 40], [10, 40]]


def test_folds_are_split_by_patient(tmp_path):
    directory = write_nnunet_dataset(tmp_path, ["p1_z1", "p1_z9", "p2_z1"])
    (directory / "splits_final.json").write_text(json.dumps([{"train": ["p1_z9", "p2_z1"], "val": ["p1_z1"]}]))
    dataset = read_dataset(directory, DatasetOptions())
    assert [case.name for case in dataset.select_training_cases(0)] == ["p2_z1"]
    assert [case.name for case in dataset.select_validation_cases(0)] == ["p1_z1", "p1_z9"]
    assert len(dataset.select_training_cases(None)) == 3


def test_error_lists_every_invalid_case(tmp_path):
    directory = write_nnunet_dataset(tmp_path, ["good", "unlabelled", "cut", "swapped"])
    (directory / "labelsTr" / "unlabelled.nii").unlink()
    (directory / "imagesTr" / "cut_0000.nii").write_bytes(b"cut")
    shutil.copy(directory / "imagesTr" / "swapped_0001.nii", directory / "imagesTr" / "swapped_0000.nii")
    with pytest.raises(McifError) as raised:
        list(read_cases(read_dataset(directory, DatasetOptions()).cases))
    assert [line.split(":")[0].strip() for line in raised.value.detail.splitlines()[1:]] == [
        "cut",
        "swapped",
        "unlabelled",
    ]


def test_decathlon_dataset_with_multichannel_file_is_read(tmp_path):
    directory = write_nnunet_dataset(tmp_path, ["a"])
    channel_paths = sorted((directory / "imagesTr").iterdir())
    nibabel.save(
        nibabel.concat_images(
            [nibabel.Nifti1Image(image.get_fdata(), image.affine) for image in map(nibabel.load, channel_paths)]
        ),
        directory / "imagesTr" / "a.nii.gz",
    )
    for channel_path in channel_paths:
        channel_path.unlink()
    (directory / "dataset.json").write_text(
        json.dumps({"modality": {"0": "CT", "1": "PET"}, "labels": {"0": "background", "1": "cancer"}}), "utf-8-sig"
    )
    dataset = read_dataset(directory, DatasetOptions())
    scan, expected = dataset.cases[0].read(), make_labelled_slab()
    assert dataset.classes == ("cancer",)
    assert all(
        np.allclose(actual_volume.voxels, expected_volume.voxels)
        for actual_volume, expected_volume in zip((scan.ct, scan.suv, scan.labels), expected, strict=True)
    )


def update_description(directory, **fields):
    path = directory / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return directory


def test_structures_select_and_merge_labels_and_ignore_is_not_a_class(tmp_path):
    directory = update_description(
        write_nnunet_dataset(tmp_path, ["a"]), labels={"background": 0, "GTVp": 1, "lung": 2, "GTVn": 3, "ignore": 4}
    )
    labels = make_labelled_slab()[2]
    labels.voxels[0, 0, :5] = range(5)
    write_labels(labels, directory / "labelsTr" / "a.nii")
    for structures, classes, expected_labels in (
        ((), ("GTVp", "lung", "GTVn"), [0, 1, 2, 3, IGNORE_LABEL]),
        (("gtvp | GTVn",), ("gtvp | GTVn",), [0, 1, 0, 1, IGNORE_LABEL]),
    ):
        dataset = read_dataset(directory, DatasetOptions(structures=structures))
        assert (dataset.classes, dataset.cases[0].read().labels.voxels[0, 0, :5].tolist()) == (classes, expected_labels)
    with pytest.raises(McifError, match=r"no label heart\. Available labels: GTVp, lung, GTVn"):
        read_dataset(directory, DatasetOptions(structures=("heart",)))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"labels": {"background": 0, "tumor": "n/a"}}, "labels.tumor"),
        ({"labels": {"background": 0, "whole": [1, 2], "core": 2}}, "regions"),
        ({"labels": {"background": 1, "tumor": 0}}, "background must be 0"),
        ({"channel_names": {"0": "CT", "1": "noNorm"}}, r"unknown channel 1 \(noNorm\)"),
        ({"labels": {"background": 0, "tumor": 1, "node": 1}}, "same value"),
        ({"channel_names": {"0": "CT", "1": "CT"}}, r"0 \(CT\) and 1 \(CT\)"),
    ],
)
def test_ambiguous_description_is_rejected_with_cause(fields, expected_message, tmp_path):
    with pytest.raises(InvalidDatasetError, match=expected_message):
        read_dataset(update_description(write_nnunet_dataset(tmp_path, ["a"]), **fields), DatasetOptions())


def test_labels_on_other_grid_are_resampled_and_labels_outside_ct_are_rejected(tmp_path):
    directory, labels = write_nnunet_dataset(tmp_path, ["coarse", "moved"]), make_labelled_slab()[2]
    write_labels(resample_labels(labels, phantom()[1].grid), directory / "labelsTr" / "coarse.nii")
    write_labels(
        Volume(labels.voxels, replace(labels.grid, origins=labels.grid.origins + 200)),
        directory / "labelsTr" / "moved.nii",
    )
    coarse, moved = read_dataset(directory, DatasetOptions()).cases
    resampled = coarse.read().labels.voxels
    assert 2 * (resampled & labels.voxels).sum() / (resampled.sum() + labels.voxels.sum()) > 0.88
    with pytest.raises(InvalidDatasetError, match="outside the CT"):
        moved.read()


@pytest.fixture(scope="module")
def prediction_directory(tmp_path_factory):
    """A directory with the phantom's DICOM files in study/ and the output of `mcif predict` in result/."""
    directory = tmp_path_factory.mktemp("predicted")
    run_cli_checked(
        "predict", studies.save_files(studies.make_chest_study(), directory / "study"), "--out", directory / "result"
    )
    return directory


def save_as_third_party(path, directory):
    labels = pydicom.dcmread(path)
    labels.Manufacturer, labels.SOPInstanceUID = "Another maker", generate_uid()
    if "ROIContourSequence" in labels:
        del min((roi_contour.ContourSequence for roi_contour in labels.ROIContourSequence), key=len)[1:]
    labels.save_as(directory / "corrected.dcm")


def test_dicom_labels_round_trip(prediction_directory, tmp_path):
    directory = shutil.copytree(prediction_directory / "study", tmp_path / "study")
    save_as_third_party(prediction_directory / "result" / "seg.dcm", directory)
    written = read_nifti(prediction_directory / "result" / "labels.nii.gz").volume.voxels
    for structures, expected in ((("lesion 1", "Lesion 2"), written), (("Lesion 1|Lesion 2",), written > 0)):
        assert np.array_equal(
            read_dataset(directory, DatasetOptions(structures=structures)).cases[0].read().labels.voxels, expected
        )
    with pytest.raises(McifError, match="Lesion 1, Lesion 2"):
        read_dataset(directory, DatasetOptions())


def test_unreviewed_result_is_not_ground_truth_and_unlabelled_study_is_reported(prediction_directory, tmp_path):
    directory = shutil.copytree(prediction_directory / "study", tmp_path / "set" / "labelled")
    other = studies.set_attributes(
        studies.make_slab_study(),
        PatientID="second",
        StudyInstanceUID=generate_uid(),
        FrameOfReferenceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
    )
    studies.save_files(other, tmp_path / "set" / "unlabelled")
    shutil.copy(prediction_directory / "result" / "seg.dcm", directory)
    (tmp_path / "metrics.json").write_text("stale metrics")
    command = ("evaluate", tmp_path / "set", "--structure", "Lesion*", "--out", tmp_path)
    assert "MCIF's own" in run_cli(*command).stderr
    assert not (tmp_path / "metrics.json").exists()
    save_as_third_party(prediction_directory / "result" / "rtstruct.dcm", directory)
    output, metrics = run_cli_checked(*command), json.loads((tmp_path / "metrics.json").read_text())
    assert 0.8 < metrics["dice"] < 0.95
    assert (
        metrics["cases"][0]["case"]
        == f"{studies.make_chest_study()[0].PatientID} {studies.make_chest_study()[0].StudyDate}"
    )
    assert "Scored 1 of the 2 cases" in output
    assert "Not scored: second" in output


def write_labelled_study(prediction_directory, directory, transform_pet=lambda pet: pet, **seg_attributes):
    """Write the phantom with `transform_pet` applied, and the predicted SEG with `seg_attributes` overridden."""
    files = [pydicom.dcmread(path) for path in (prediction_directory / "study").iterdir()]
    seg = studies.set_attributes(
        [pydicom.dcmread(prediction_directory / "result" / "seg.dcm")], **seg_attributes or {"Manufacturer": "Other"}
    )
    return studies.save_files(
        studies.filter_modality(files, "CT") + transform_pet(studies.filter_modality(files, "PT")) + seg, directory
    )


@pytest.mark.parametrize(
    ("transform_pet", "expected_message"),
    [
        (lambda pet: scale_pet(pet, 1e-3), "median SUV"),
        (lambda pet: [instance for instance in pet if not 0 < studies.get_z(instance) < 20], "no slices between"),
        (lambda pet: studies.set_attributes(pet, SeriesDescription="PSMA"), "tracer is PSMA"),
    ],
)
def test_case_with_invalid_pet_is_readable_only_without_pet(
    transform_pet, expected_message, prediction_directory, tmp_path
):
    directory = write_labelled_study(prediction_directory, tmp_path / "set", transform_pet)
    assert expected_message in run_cli("evaluate", directory, "--structure", "Lesion*", "--out", tmp_path).stderr
    assert read_dataset(directory, DatasetOptions(structures=("Lesion*",), use_pet=False)).cases[0].read().lesions.any()


def test_own_seg_is_recognized_without_manufacturer_and_warns_once_reviewed(prediction_directory, tmp_path):
    def read_scan(**values):
        directory = write_labelled_study(prediction_directory, tmp_path, **values)
        return read_dataset(directory, DatasetOptions(structures=("Lesion*",))).cases[0].read()

    with pytest.raises(InvalidDatasetError, match="MCIF's own"):
        read_scan(Manufacturer="")
    revised = {"RelatedSeriesSequence": [make_dataset(SeriesInstanceUID="1.2.3")]}
    assert [warning.code for warning in read_scan(**revised).warnings] == ["own_outlines"]
    segments = [make_dataset(SegmentNumber=number, SegmentLabel="No finding") for number in (1, 2)]
    assert not read_scan(**revised, SegmentSequence=segments).lesions.any()


def test_duplicate_structure_produces_warning(prediction_directory, tmp_path):
    directory = write_labelled_study(prediction_directory, tmp_path)
    save_as_third_party(prediction_directory / "result" / "seg.dcm", directory)
    scan = read_dataset(directory, DatasetOptions(structures=("Lesion 1",))).cases[0].read()
    assert [warning.code for warning in scan.warnings] == ["several_outlines"]


def test_evaluation_summary_reports_exclusions_and_warnings(model, tmp_path):
    directory = write_nnunet_dataset(tmp_path / model.manifest.training.datasets[0], ["chest", "limb"])
    update_description(directory, labels={"background": 0, "tumor": [1, 3], "node": 2})
    ct, suv, _ = make_labelled_slab()
    write_image(Volume(np.where(ct.voxels[:1] > -950, 40, ct.voxels), ct.grid), directory / "imagesTr/limb_0000.nii", 0)
    write_image(Volume(suv.voxels * 0, suv.grid), directory / "imagesTr/limb_0001.nii", 0)
    (directory / "imagesTr" / "other_0000.nrrd").touch()
    shutil.copytree(directory / "imagesTr", directory / "imagesTs")
    output = " ".join(run_cli_checked("evaluate", directory, "--fold", "all", "--out", tmp_path).split())
    for expected_text in (
        "Scored 2 of the 3 cases",
        "1 of the cases with PET",
        "Not scored: other",
        "not imagesTs",
        "searched_whole, in 1 of the cases, such as limb",
        "trained on a dataset of this name",
        "counted as lesions: tumor, node",
    ):
        assert expected_text in output


def test_fold_without_known_case_is_rejected(tmp_path):
    directory = write_nnunet_dataset(tmp_path)
    (directory / "splits_final.json").write_text(json.dumps([{"val": ["a.nii.gz "]}, {"val": ["case_b"]}]))
    dataset = read_dataset(directory, DatasetOptions())
    assert [case.name for case in dataset.select_validation_cases(0)] == ["a"]
    with pytest.raises(InvalidDatasetError, match="names like case_b"):
        dataset.select_training_cases(1)


def test_case_unlisted_in_fold_is_excluded_and_missing_case_is_reported(tmp_path):
    directory = write_nnunet_dataset(tmp_path, ["a", "b", "kept_for_testing"])
    folds = [{"train": ["a"], "val": ["b", "mistyped"]}, {"val": ["b"]}]
    (directory / "splits_final.JSON").write_text(json.dumps(folds))
    dataset = read_dataset(directory, DatasetOptions())
    assert [[case.name for case in dataset.select_training_cases(fold)] for fold in (0, 1)] == [
        ["a"],
        ["a", "kept_for_testing"],
    ]
    assert "such as 'mistyped'" in dataset.exclusion_notes[0]


def test_conflicting_duplicate_json_key_is_rejected(tmp_path):
    (write_nnunet_dataset(tmp_path, ["a"]) / "dataset.json").write_text('{"channel_names": {"0": "CT", "0": "SUV"}}')
    with pytest.raises(InvalidDatasetError, match="0 has two values"):
        read_dataset(tmp_path, DatasetOptions())


def make_coco_dataset(directory, image=(), annotation=(), name="mass"):
    for file_name in ("a.png", "forgotten.png"):
        Image.new("L", (64, 48), 128).save(directory / file_name)
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 48} | dict(image)],
        "annotations": [
            {"image_id": "1", "category_id": 7, "segmentation": [[10, 20, 30, 20, 30, 40]]} | dict(annotation)
        ],
        "categories": [{"id": 7, "name": name}],
    }
    (directory / "coco.json").write_text(json.dumps(coco))
    return read_dataset(directory, DatasetOptions())


def test_unannotated_images_are_reported_and_ignore_is_not_a_class(tmp_path):
    dataset = make_coco_dataset(tmp_path, name="__ignore__")
    assert (dataset.classes, dataset.cases[0].read().labels.voxels[0, 22, 28]) == ((), IGNORE_LABEL)
    assert "such as forgotten.png" in dataset.exclusion_notes[0]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"annotation": {"image_id": 2}}, "image_id 2, which is listed 0 times"),
        ({"annotation": {"category_id": 2}}, "category_id 2"),
        ({"annotation": {"segmentation": [[0.1, 0.2, 0.5, 0.2, 0.5, 0.6]]}}, "not pixel coordinates"),
        ({"annotation": {"segmentation": [[10, 20, 300, 20, 30, 40]]}}, "not pixel coordinates"),
        ({"image": {"width": 128, "height": 96}}, r"drawn on \(96, 128\)"),
    ],
)
def test_invalid_coco_annotations_are_rejected(overrides, expected_message, tmp_path):
    with pytest.raises(InvalidDatasetError, match=expected_message):
        make_coco_dataset(tmp_path, **overrides).cases[0].read()


def test_labelme_names_that_differ_in_case_or_normalization_are_one_class(tmp_path):
    labels = ["Lésion", "le\u0301sion", "LÉSION ", "lésion", "Ignore"]
    for number, label in enumerate(labels):
        Image.new("L", (64, 48), 128).save(tmp_path / f"p{number}_1.png")
        content = {"imagePath": f"p{number}_1.png", "shapes": [{"label": label, "points": SQUARE}]}
        (tmp_path / f"p{number}_1.json").write_text(json.dumps(content))
    dataset = read_dataset(tmp_path, DatasetOptions())
    assert dataset.classes == ("lésion",)
    assert [case.read().labels.voxels.max() for case in dataset.cases] == [1, 1, 1, 1, IGNORE_LABEL]


@pytest.mark.parametrize("layout", ["labelme", "coco"])
def test_annotated_slice_images_are_read(layout, tmp_path):
    names = ["p01_1", "p01_2", "p02_1"]
    for name in names:
        Image.new("L", (64, 48), 128).save(tmp_path / f"{name}.png")
        if layout == "labelme":
            shapes = [
                {"label": "mass", "points": SQUARE, "shape_type": "polygon"},
                {"label": "node", "points": [[50, 5], [55, 9]], "shape_type": "rectangle"},
            ]
            (tmp_path / f"{name}.json").write_text(json.dumps({"imagePath": f"{name}.png", "shapes": shapes}))
    if layout == "coco":
        polygons = {7: np.ravel(SQUARE).tolist(), 9: [50, 5, 55, 5, 55, 9, 50, 9]}
        coco = {
            "images": [{"id": name, "file_name": f"{name}.png"} for name in names],
            "annotations": [
                {"image_id": name, "category_id": category_id, "segmentation": [polygon]}
                for name in names
                for category_id, polygon in polygons.items()
            ],
            "categories": [{"id": 7, "name": "mass"}, {"id": 9, "name": "node"}],
        }
        (tmp_path / "coco.json").write_text(json.dumps(coco))
    dataset = read_dataset(tmp_path, DatasetOptions())
    assert (dataset.classes, [case.patient for case in dataset.cases]) == (("mass", "node"), ["p01", "p01", "p02"])
    assert dataset.cases[0].read().labels.voxels[0, [30, 7, 7], [20, 52, 20]].tolist() == [1, 2, 0]
