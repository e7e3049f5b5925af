import json
from dataclasses import replace
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.lungs import segment_lungs
from model_core.inference.detection import find_lesions
from model_core.inference.postprocessing.boundary_refinement import refine_boundary_by_hu
from model_core.inference.postprocessing.linking import Thresholds, link_detections
from model_core.inference.preprocessing import NetworkInput, Preprocessing
from model_core.inference.slice_detection import Detection
from model_core.inference.slice_inference import detect_in_slices
from model_core.phantom.chest import NODULES, phantom
from tests import studies
from tests.generated_bundle import BUNDLE_NAME
from tests.processes import run_cli, run_cli_checked
from tests.studies import find_lesion_at

GRID = Grid.from_affine(np.array([[0, 0, 1, 0], [0, 1, 0, 0], [3.25, 0, 0, 0], [0, 0, 0, 1]]), (30, 64, 64))


def make_square_detection(index, score=0.9, offset=10):
    return Detection(
        index, np.array([offset, offset, offset + 8, offset + 8]) - 0.5, score, 1, np.ones((28, 28), np.float32)
    )


def compute_linked_scores(detections):
    return [round(linked.score, 3) for linked in link_detections(detections, GRID, Thresholds())]


def test_single_slice_detection_scores_lower_than_two_slices():
    assert compute_linked_scores(
        [make_square_detection(3), make_square_detection(4), make_square_detection(20, 1.0)]
    ) == [0.9, 0.5]


@pytest.mark.parametrize(("slice_count", "score"), [(9, 0.6), (1, 0.9)])
def test_single_thick_slice_is_penalized_unless_stack_has_one_slice(slice_count, score):
    grid = Grid.from_affine(np.array([[0, 0, 1, 0], [0, 1, 0, 0], [10, 0, 0, 0], [0, 0, 0, 1]]), (slice_count, 64, 64))
    (linked,) = link_detections([make_square_detection(0)], grid, Thresholds(score_span_slices=1.5))
    assert linked.score == pytest.approx(score)


@pytest.mark.parametrize(("smallest_mm", "lesion_count"), [(9, 1), (9.1, 0)])
def test_lesion_below_minimum_diameter_is_removed(smallest_mm, lesion_count):
    assert (
        len(
            link_detections(
                [make_square_detection(3), make_square_detection(4)], GRID, Thresholds(smallest_mm=smallest_mm)
            )
        )
        == lesion_count
    )


@pytest.mark.parametrize(
    ("background_hu", "body_hu", "core_hu", "trimmed_mm", "side"),
    [
        pytest.param(-850, 30, 30, 20, 6, id="solid"),
        pytest.param(-850, 30, 900, 20, 6, id="calcified"),
        pytest.param(-850, -600, 30, 20, 8, id="part-solid"),
        pytest.param(-850, 30, -950, 20, 8, id="a cavity"),
        pytest.param(30, 30, 30, 20, 8, id="no lung around"),
        pytest.param(-850, 30, 30, 9, 8, id="too wide"),
    ],
)
def test_boundary_refinement_applies_only_to_small_solid_lesions(background_hu, body_hu, core_hu, trimmed_mm, side):
    hu, thresholds = np.full(GRID.shape, background_hu), Thresholds(trimmed_mm=trimmed_mm)
    hu[3:5, 11:17, 11:17], hu[3:5, 12:16, 12:15] = body_hu, core_hu
    detections = [replace(make_square_detection(index), mask=np.full((28, 28), 0.6, np.float32)) for index in (3, 4)]
    (linked,) = link_detections(detections, GRID, thresholds)
    trimmed = refine_boundary_by_hu(linked, Volume(hu, GRID), thresholds)
    assert np.count_nonzero(trimmed.probability.voxels > thresholds.mask) == 2 * side**2


def test_linking_bridges_one_missed_slice_but_not_two():
    assert len(compute_linked_scores([make_square_detection(3), make_square_detection(5)])) == 1
    assert (
        len(compute_linked_scores([make_square_detection(3), make_square_detection(6)]))
        == len(compute_linked_scores([make_square_detection(3), make_square_detection(4, offset=40)]))
        == 2
    )


@pytest.mark.parametrize(
    ("thresholds", "lesion_count"),
    [
        (Thresholds.create_export_defaults(has_refiner=False), 1),
        (Thresholds.create_export_defaults(has_refiner=True), 2),
        (Thresholds(bridges_gaps=False), 2),
    ],
)
def test_gap_bridging_and_component_filter_follow_thresholds(thresholds, lesion_count):
    detections = [make_square_detection(3), make_square_detection(5)]
    for detection in detections:
        detection.mask[:, 20:24] = 0
    assert len(link_detections(detections, GRID, thresholds)) == lesion_count


def test_hysteresis_extends_lesion_without_raising_score():
    low_confidence = [make_square_detection(index, 0.1) for index in (0, 1, 2, 3, 6)] + [
        make_square_detection(7, 0.1, offset=16),
        make_square_detection(20, 0.2),
        make_square_detection(21, 0.2),
    ]
    (linked,) = link_detections(
        [make_square_detection(4), make_square_detection(5), *low_confidence], GRID, Thresholds()
    )
    inside = np.argwhere(linked.probability.voxels > 0.5)
    assert set(GRID.to_indices(linked.probability.grid.to_points(inside))[:, 0]) == {2, 3, 4, 5, 6}
    assert compute_linked_scores([make_square_detection(4), make_square_detection(5, 0.2)]) == [0.45]


def test_low_confidence_detection_does_not_widen_confident_one():
    (linked,) = link_detections(
        [make_square_detection(3), make_square_detection(4), make_square_detection(4, 0.1, offset=12)],
        GRID,
        Thresholds(),
    )
    assert np.count_nonzero(linked.probability.voxels > 0.5) == 2 * 8 * 8


@pytest.mark.parametrize(("gap", "lesion_count"), [(slice(10, 18), 2), (slice(20, 24), 1)])
def test_small_mask_components_are_removed_and_large_ones_kept(gap, lesion_count):
    detections = [make_square_detection(3), make_square_detection(4)]
    for detection in detections:
        detection.mask[:, gap] = 0
    assert compute_linked_scores(detections) == [0.9] * lesion_count


@pytest.mark.parametrize("first", range(4, 10))
@pytest.mark.parametrize("profile", [(9, 9, 2, 9, 9), (9, 9, 0, 9, 9), (9, 9, 9, 2, 2, 2, 2, 9, 9), (1, 1, 9, 9, 9, 1)])
def test_strided_inference_keeps_all_slices_of_uneven_lesion(profile, first):
    grid = Grid.from_affine(np.array([[0, 0, 1, 0], [0, 1, 0, 0], [2.5, 0, 0, 0], [0, 0, 0, 1]]), (30, 32, 32))
    detections = [
        make_square_detection(index, tenths / 10) for index, tenths in enumerate(profile, start=first) if tenths
    ]
    graph = SimpleNamespace(
        batch_size=3,
        requires_fixed_shape=False,
        detect=lambda _, __, batch: [detection for detection in detections if detection.slice_index in batch],
    )
    model = SimpleNamespace(graph=graph, manifest=SimpleNamespace(thresholds=Thresholds(), refiner=None))
    network_input = NetworkInput.from_volumes(
        Volume(np.zeros(grid.shape, np.int16), grid), None, None, Preprocessing(pixel_mm=1)
    )
    assert len(detect_in_slices(network_input, model, min_score=0.8)) == len(detections)


@pytest.mark.parametrize(
    ("columns", "expected_shapes"), [(slice(100, 130), {(128, 160)}), (slice(150, 220), {(128, 160), (192, 256)})]
)
def test_slice_is_cropped_to_region_unless_crop_truncates_lesion(columns, expected_shapes):
    grid = Grid.from_affine(np.array([[0, 0, 1.6, 0], [0, 1.6, 0, 0], [10, 0, 0, 0], [0, 0, 0, 1]]), (3, 192, 256))
    hu, region, input_shapes = np.full(grid.shape, -900, np.int16), np.ones(grid.shape, bool), set()
    hu[2, 80:100, columns], region[2] = 0, False
    region[2, 70:110, 90:160] = True

    def detect(images, _, batch):
        input_shapes.update([images.shape[2:]] * (2 in batch))
        solid = [(index, np.argwhere(image[1] > 0)[:, ::-1]) for index, image in zip(batch, images, strict=True)]
        return [
            Detection(index, np.r_[pixels.min(0), pixels.max(0)], 0.9, 1, None)
            for index, pixels in solid
            if len(pixels)
        ]

    model = SimpleNamespace(
        graph=SimpleNamespace(batch_size=3, requires_fixed_shape=False, detect=detect),
        manifest=SimpleNamespace(thresholds=Thresholds(), refiner=None),
    )
    network_input = NetworkInput.from_volumes(Volume(hu, grid), None, Volume(region, grid), Preprocessing(pixel_mm=1.6))
    (detection,) = detect_in_slices(network_input, model, min_score=0.8)
    assert (detection.box.tolist(), input_shapes) == ([columns.start, 80, columns.stop - 1, 99], expected_shapes)


@pytest.mark.parametrize(("has_refiner", "last_index"), [(False, 18), (True, 14)])
def test_first_pass_skips_region_margin_but_follows_lesion_into_it(has_refiner, last_index):
    grid = Grid.from_affine(np.array([[0, 0, 1, 0], [0, 1, 0, 0], [3, 0, 0, 0], [0, 0, 0, 1]]), (30, 32, 32))
    region, detections, seen_indices = np.zeros(grid.shape, bool), [], []
    region[:20] = True

    def detect(_, __, batch):
        seen_indices.extend(batch)
        return [detection for detection in detections if detection.slice_index in batch]

    model = SimpleNamespace(
        graph=SimpleNamespace(batch_size=3, requires_fixed_shape=False, detect=detect),
        manifest=SimpleNamespace(thresholds=Thresholds(), refiner=has_refiner),
    )
    ct = Volume(np.zeros(grid.shape, np.int16), grid)
    network_input = NetworkInput.from_volumes(ct, None, Volume(region, grid), Preprocessing(pixel_mm=1))
    assert not detect_in_slices(network_input, model, min_score=0.8)
    assert sorted(seen_indices)[: last_index // 2 + 1] == list(range(0, last_index + 1, 2))
    assert (18 in seen_indices) != has_refiner
    detections += map(make_square_detection, range(14, 20))
    assert len(detect_in_slices(network_input, model, min_score=0.8)) == len(detections)


def test_strided_inference_matches_dense_inference(model):
    ct, suv = phantom()
    network_input, thresholds = (
        NetworkInput.from_volumes(ct, suv, segment_lungs(ct).region, model.manifest.preprocessing),
        model.manifest.thresholds,
    )
    dense, strided = (
        [
            (linked.score, linked.probability.voxels.sum())
            for linked in link_detections(detect_in_slices(network_input, model, score), network_input.grid, thresholds)
            if linked.score >= thresholds.lesion
        ]
        for score in (0, thresholds.lesion)
    )
    assert np.array(strided) == pytest.approx(np.array(dense), rel=1e-3)
    assert len(strided) >= len(NODULES)


def test_fixed_shape_inference_detects_same_lesions(model, monkeypatch):
    (ct, suv), shapes, run = phantom(), set(), model.graph._session.run
    middle = ct.grid.to_indices(np.array([NODULES[0].centre_mm]))[0, 0]
    ct = ct.crop(np.s_[middle - 5 : middle + 6, 0 : ct.grid.rows, 0 : ct.grid.columns])
    on_cpu = find_lesions(ct, suv, None, model)
    monkeypatch.setattr(model.graph, "requires_fixed_shape", True)
    monkeypatch.setattr(
        model.graph._session, "run", lambda _, inputs: shapes.add(inputs["images"].shape) or run(None, inputs)
    )
    assert np.array_equal(find_lesions(ct, suv, None, model).labels.voxels, on_cpu.labels.voxels)
    assert (len(shapes), len(on_cpu.lesions)) == (1, 1)


def test_subthreshold_lesion_is_listed_but_not_labelled(model):
    ct, suv = phantom()
    detected = find_lesions(ct, suv, segment_lungs(ct).region, model, score_threshold=1)
    assert not detected.lesions
    assert not detected.labels.voxels.any()
    for nodule in NODULES:
        assert any(lesion.mask.sample_nearest(np.array([nodule.centre_mm]))[0] for lesion in detected.subthreshold)


def test_phantom_without_pet_has_no_false_positive(model):
    ct = phantom()[0]
    detected = find_lesions(ct, None, segment_lungs(ct).region, model)
    assert sorted(detected.labels.sample_nearest(np.array([nodule.centre_mm for nodule in NODULES]))) == [1, 2]
    assert len(detected.lesions) == 2


def test_lung_region_includes_collapsed_lobe():
    ct = phantom()[0]
    voxels = ct.voxels.copy()
    apex = voxels[52:, :, :128]
    apex[(apex < -400) & (apex > -950)] = 30
    assert segment_lungs(Volume(voxels, ct.grid)).region.sample_nearest(np.array([[-70, 8, 60], [-70, 8, 100]])).all()


def test_air_and_cushions_around_thighs_are_not_lungs():
    grid = Grid.from_affine(np.array([[0, 0, 2, 0], [0, 2, 0, 0], [4, 0, 0, 0], [0, 0, 0, 1]]), (20, 200, 250))
    rows, columns = np.ogrid[:200, :250]
    thighs = np.hypot(rows - 100, np.abs(columns - 125) - 45) < 42
    voxels = np.where(thighs, 30, -930) + np.random.default_rng(0).normal(0, 15, grid.shape)
    assert segment_lungs(Volume(voxels.astype(np.int16), grid)) is None


def test_phantom_job_reports_both_nodules(service, phantom_job):
    result = service.fetch(phantom_job, "result").json()
    assert len(result["lesions"]) == len(NODULES)
    for nodule, side in zip(NODULES, ("right", "left"), strict=True):
        lesion = find_lesion_at(result, nodule.centre_mm)
        assert (lesion["side"], lesion["suv_max"]) == (side, pytest.approx(nodule.suv, rel=0.1))
        assert lesion["longest_diameter_mm"] == pytest.approx(2 * nodule.radius_mm, abs=3)


def test_reoriented_nifti_gives_same_lesion_on_input_grid(service, phantom_job, tmp_path):
    run_cli_checked("convert", studies.save_files(studies.make_chest_study(), tmp_path / "study"), "--out", tmp_path)
    ct = nibabel.load(tmp_path / "ct.nii.gz").as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    nibabel.save(ct, tmp_path / "turned.nii")
    images = "--ct", tmp_path / "turned.nii", "--pet", tmp_path / "suv.nii.gz"
    run_cli_checked("predict", *images, "--model", service.models_dir / BUNDLE_NAME, "--out", tmp_path / "out")
    result, labels = (
        json.loads((tmp_path / "out" / "result.json").read_text()),
        nibabel.load(tmp_path / "out" / "labels.nii.gz"),
    )
    actual, expected = (
        find_lesion_at(document, NODULES[0].centre_mm)
        for document in (result, service.fetch(phantom_job, "result").json())
    )
    assert (actual["volume_ml"], actual["suv_max"]) == pytest.approx(
        (expected["volume_ml"], expected["suv_max"]), rel=0.02
    )
    assert labels.shape == ct.shape
    assert labels.affine == pytest.approx(ct.affine, abs=1e-3)
    assert result["study"]["study_instance_uid"] is None
    assert not list((tmp_path / "out").glob("*.dcm"))
    assert "wrong_units" in run_cli("predict", "--ct", tmp_path / "suv.nii.gz", "--out", tmp_path / "out").stderr
