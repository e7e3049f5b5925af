from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_core.errors.files import InvalidRuleError, NothingToSegmentError
from model_core.imaging.geometry import Volume
from model_core.measurement.lesions import measure_lesions
from model_core.phantom.chest import NODULES
from model_core.segmentation.context import SegmentationContext
from model_core.segmentation.seed_segmentation import segment_from_seed
from model_core.segmentation.threshold_rules import ThresholdRule
from tests.measurement.scans import (
    add_spheres,
    compute_sphere_ml,
    get_axes_mm,
    make_chest_scan,
    make_sphere_mask,
    make_sphere_scan,
    measure_seed,
)

FOCUS = (0, 0, 0), 12, 10


@pytest.mark.parametrize("text", ["41%", "50%", "37.5%", "suv2.5", "suv4", "ct", "ct-400"])
def test_rule_round_trips_through_parse_and_str(text):
    assert str(ThresholdRule.parse(text)) == str(ThresholdRule.parse(f" {text.upper()}")) == text


@pytest.mark.parametrize("text", ["", "41", "0%", "100%", "suv", "suv0", "suv-1", "ct9000", "4,1%", "nan%", "٤١%"])
def test_invalid_rule_is_rejected(text):
    with pytest.raises(InvalidRuleError, match="is not a valid rule"):
        ThresholdRule.parse(text)


@pytest.mark.parametrize(("rule", "fraction", "fixed_suv"), [(None, 0.41, 0), ("70%", 0.7, 0), ("suv2.5", 0, 2.5)])
def test_segmentation_includes_all_voxels_above_threshold(rule, fraction, fixed_suv):
    scan = make_sphere_scan(FOCUS)
    lesion, warnings = measure_seed(scan, (9, -6, 5), rule)
    suv = scan.suv.voxels
    assert lesion.volume_ml == pytest.approx((suv > fraction * suv.max() + fixed_suv).sum() * 0.064)
    assert (lesion.origin, lesion.score, lesion.rule, warnings) == ("reader", None, rule or "41%", [])


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-14, 14)] * 3), st.integers(0, 9))
def test_segmentation_of_heterogeneous_focus_is_independent_of_seed(point, seed):
    scan = make_sphere_scan(((0, 0, 0), 26, 8), ((10, 8, 0), 9, 13), seed=seed)
    assert measure_seed(scan, point)[0].slices == measure_seed(scan, (10, 8, 0))[0].slices


@pytest.mark.parametrize(
    ("neighbour", "rule"),
    [(((29, 0, 0), 12, 14), "suv2.5"), (((63, 0, 0), 50, 8), "41%"), (((26, 0, 0), 12, 40), "41%")],
    ids=["another focus", "the heart", "a far hotter focus"],
)
def test_focus_touching_neighbour_is_split_at_saddle(neighbour, rule):
    lesion, warnings = measure_seed(make_sphere_scan(FOCUS, neighbour), (0, 0, 0), rule)
    assert warnings == ["outline_parted"]
    assert lesion.volume_ml == pytest.approx(
        measure_seed(make_sphere_scan(FOCUS), (0, 0, 0), rule)[0].volume_ml, rel=0.25
    )
    assert lesion.suv_max < 12


@pytest.mark.parametrize("organ_mm", [45, 130])
def test_leak_into_organ_adds_warning(organ_mm):
    lesion, warnings = measure_seed(make_sphere_scan(((organ_mm, 0, 0), organ_mm, 3), FOCUS), (0, 0, 0), "suv2.5")
    assert warnings == ["outline_leaked"]
    assert compute_sphere_ml(12) < lesion.volume_ml < 2 * compute_sphere_ml(12)


def test_focus_without_saddle_to_heart_adds_leak_warning():
    assert measure_seed(make_sphere_scan(((58, 0, 0), 50, 15), FOCUS), (0, 0, 0))[1] == ["outline_leaked"]


@pytest.mark.parametrize(
    ("point", "rule", "message"),
    [((0, 0, 900), None, "outside the PET, which spans"), ((100, 100, 0), None, "rule ct"),
     ((0, 0, 0), "suv20", "too low"), ((0, 0, 0), "ct", "no lung")],
)  # fmt: skip
def test_seed_without_focus_raises_error_with_cause(point, rule, message):
    with pytest.raises(NothingToSegmentError, match=message):
        measure_seed(make_sphere_scan(FOCUS), point, rule)


def test_cold_seed_accepts_nearby_focus_and_rejects_distant_focus():
    scan = make_sphere_scan(FOCUS)
    x, y, z = get_axes_mm(scan.suv.grid)
    slope = 0.9 - np.sqrt(x**2 + y**2 + z**2) / 300
    scan = replace(scan, suv=add_spheres(Volume(slope.astype(np.float32), scan.suv.grid), FOCUS))
    assert measure_seed(scan, (24, 0, 0))[0].slices == measure_seed(scan, (0, 0, 0))[0].slices
    with pytest.raises(NothingToSegmentError, match=r"cold there, and the nearest maximum lies at \(0, 0, -?2\)"):
        measure_seed(scan, (50, 0, 0))


@pytest.mark.parametrize("nodule", NODULES)
def test_nodule_is_segmented_on_ct_without_pet(nodule):
    scan = replace(make_chest_scan(), suv=None)
    lesion, _ = measure_seed(scan, np.add(nodule.centre_mm, 4))
    assert (lesion.rule, lesion.site) == ("ct", "lung")
    assert lesion.volume_ml == pytest.approx(compute_sphere_ml(nodule.radius_mm), rel=0.08)
    with pytest.raises(NothingToSegmentError, match="needs a PET"):
        measure_seed(scan, nodule.centre_mm, "41%")


@pytest.mark.parametrize(
    ("centre", "hu"), [((-127, 8, 0), 35), ((80, -20, -30), -500)], ids=["on the pleura", "ground glass"]
)
def test_ct_rule_excludes_chest_wall_and_includes_ground_glass(centre, hu):
    ct = make_chest_scan().ct
    nodule = make_sphere_mask(ct.grid, centre, 11) & (ct.voxels < -400)
    lesion, _ = measure_seed(
        replace(make_chest_scan(), ct=Volume(np.where(nodule, hu, ct.voxels), ct.grid)), centre, "ct"
    )
    assert lesion.volume_ml == pytest.approx(nodule.sum() * ct.grid.voxel_ml[0], rel=0.15)


def cut_mask(cropped, is_kept):
    """Split `cropped` into two masks by `is_kept`, a function of the x coordinate."""
    is_first = is_kept(get_axes_mm(cropped.mask.grid)[0])
    return [Volume(cropped.mask.voxels & side, cropped.mask.grid) for side in (is_first, ~is_first)]


@pytest.mark.parametrize("rule", ["41%", "suv2.5"])
def test_redrawn_piece_uses_own_maximum_and_stays_on_its_side_of_cut(rule):
    scan = make_sphere_scan(((0, 0, 0), 28, 10), ((14, 0, 0), 11, 20))
    cooler, hotter = cut_mask(segment_from_seed(scan, (14, 0, 0), "suv6")[0].cropped, lambda x: x < -6)
    mask, warnings = segment_from_seed(scan, None, rule, SegmentationContext([hotter], cooler))
    (lesion,) = measure_lesions([mask], scan)
    x = get_axes_mm(scan.suv.grid)[0]
    threshold = ThresholdRule.parse(rule).compute_suv_threshold(lesion.suv_max)
    assert lesion.suv_max < 13
    assert lesion.volume_ml == pytest.approx(((scan.suv.voxels > threshold) & (x < -6)).sum() * 0.064, rel=0.1)
    assert scan.ct.grid.to_points(np.array([[0, 0, mask.cropped.bounding_box[2].stop - 1]]))[0, 0] <= 0
    assert warnings == []


def test_redrawn_piece_stays_on_its_side_of_cut_with_ct_rule():
    scan, centre = make_chest_scan(), NODULES[0].centre_mm
    piece, other = cut_mask(segment_from_seed(scan, centre, "80%")[0].cropped, lambda x: x < centre[0])
    mask, _ = segment_from_seed(scan, None, "ct", SegmentationContext([other], piece))
    assert measure_lesions([mask], scan)[0].volume_ml == pytest.approx(compute_sphere_ml(15) / 2, rel=0.15)


@pytest.mark.parametrize(("offset_mm", "rule"), [(16, "suv2.5"), (16, "41%"), (13, "ct")])
def test_seed_in_margin_of_other_lesion_names_that_lesion(offset_mm, rule):
    scan = make_chest_scan()
    others = [segment_from_seed(scan, nodule.centre_mm, "50%")[0].cropped.mask for nodule in reversed(NODULES)]
    with pytest.raises(NothingToSegmentError, match="part of lesion 2 already"):
        segment_from_seed(scan, np.add(NODULES[0].centre_mm, (offset_mm, 0, 0)), rule, SegmentationContext(others))


def test_new_lesion_excludes_spill_out_of_adjacent_lesion():
    scan = make_sphere_scan(FOCUS, ((26, 0, 0), 12, 11))
    other = segment_from_seed(scan, (26, 0, 0), "90%")[0].cropped.mask
    mask, _ = segment_from_seed(scan, (0, 0, 0), "suv2.5", SegmentationContext([other]))
    alone, _ = measure_seed(make_sphere_scan(FOCUS), (0, 0, 0), "suv2.5")
    assert measure_lesions([mask], scan)[0].volume_ml == pytest.approx(alone.volume_ml, rel=0.2)
