"""Reference regions, other uptake and the classification of a lesion's site."""

from dataclasses import replace

import numpy as np
import pytest

from model_core.errors.files import InvalidReferenceError
from model_core.imaging.geometry import Volume
from model_core.imaging.lung_site import classify_site
from model_core.imaging.lungs import segment_lungs
from model_core.measurement.lesions import build_label_map
from model_core.measurement.other_uptake import find_other_uptake
from model_core.measurement.reference_regions import measure_liver_at, measure_reference_regions
from model_core.phantom.chest import LIVER, LUNG, NODULES
from model_core.result import Reference
from tests.measurement.scans import add_spheres, get_axes_mm, make_chest_scan, make_sphere_mask, measure_seed

NODE, NECK_NODE, LIVER_FOCUS = ((5, -10, 60), 9, 9), ((30, -30, 128), 8, 7), ((-60, 0, -126), 9, 14)


def test_liver_reference_lies_in_liver():
    scan = make_chest_scan()
    liver = measure_reference_regions(scan).liver
    values = scan.suv.voxels[make_sphere_mask(scan.suv.grid, liver.centre_mm, 15)]
    assert (liver.suv_mean, liver.suv_sd) == pytest.approx((values.mean(), values.std(ddof=1)), abs=1e-4)
    assert (liver.suv_mean, liver.sul_mean) == pytest.approx((1.9, 1.9 * 60 / 80), abs=0.05)
    assert scan.ct.voxels[make_sphere_mask(scan.ct.grid, liver.centre_mm, 15)].mean() == pytest.approx(LIVER, abs=3)


def test_liver_reference_avoids_metastasis():
    scan = make_chest_scan()
    centre_mm, radius_mm = measure_reference_regions(scan).liver.centre_mm, 12
    metastatic_scan = replace(scan, suv=add_spheres(scan.suv, (centre_mm, radius_mm, 9)))
    assert measure_liver_at(metastatic_scan, centre_mm).suv_mean > 4  # the original position is now unusable
    liver = measure_reference_regions(metastatic_scan).liver
    assert liver is not None
    assert np.linalg.norm(np.subtract(liver.centre_mm, centre_mm)) > radius_mm + 15
    assert liver.suv_mean == pytest.approx(1.9, abs=0.05)
    assert scan.ct.voxels[make_sphere_mask(scan.ct.grid, liver.centre_mm, 15)].mean() == pytest.approx(LIVER, abs=3)


@pytest.mark.parametrize("cropped_image", ["ct", "suv"])
def test_no_liver_reference_if_liver_is_out_of_view(cropped_image):
    volume = getattr(make_chest_scan(), cropped_image)
    first = int(np.searchsorted(volume.grid.origins[:, 2], -100))
    _, row_count, column_count = volume.grid.shape
    cropped = volume.crop((slice(first, 70), slice(0, row_count), slice(0, column_count)))
    scan = replace(make_chest_scan(), **{cropped_image: cropped})
    assert measure_reference_regions(replace(scan, lungs=segment_lungs(scan.ct))).liver is None


def test_no_reference_regions_without_pet_or_lungs():
    assert (
        measure_reference_regions(replace(make_chest_scan(), suv=None))
        == measure_reference_regions(replace(make_chest_scan(), lungs=None))
        == Reference()
    )


def test_manual_liver_reference_must_lie_within_pet():
    liver = measure_reference_regions(make_chest_scan(), (8, -25, -40)).liver
    assert (liver.placed_by, liver.suv_mean) == ("reader", pytest.approx(1.3, abs=0.05))
    with pytest.raises(InvalidReferenceError):
        measure_liver_at(make_chest_scan(), (-60, 0, -135))


@pytest.mark.parametrize("hu", [40, 220], ids=["plain", "with contrast"])
def test_blood_pool_lies_in_descending_aorta(hu):
    def compute_axis_distance(grid):
        x, y, _ = get_axes_mm(grid)
        return np.hypot(x - 36, y - 42)

    ct, suv = make_chest_scan().ct, make_chest_scan().suv
    distance, is_chest = compute_axis_distance(ct.grid), np.abs(ct.grid.origins[:, 2, None, None]) < 70
    surrounding_hu = np.where(get_axes_mm(ct.grid)[0] > 26, LUNG, -90)
    voxels = np.where(is_chest & (distance < 24) & (ct.voxels < 200), surrounding_hu, ct.voxels)
    ct = Volume(np.where(is_chest & (distance < 13), hu, voxels).astype(np.int16), ct.grid)
    suv = Volume(np.where(compute_axis_distance(suv.grid) < 13, np.float32(1.5), suv.voxels), suv.grid)
    blood = measure_reference_regions(replace(make_chest_scan(), ct=ct, suv=suv, lungs=segment_lungs(ct))).blood_pool
    assert blood.centre_mm[:2] == pytest.approx((36, 42), abs=4)
    assert blood.suv_mean == 1.5


def find_foci(scan, *lesions):
    labels = build_label_map(
        [lesion.model_copy(update={"id": lesion_id}) for lesion_id, lesion in enumerate(lesions, 1)], scan.ct.grid
    )
    return find_other_uptake(scan, labels, measure_reference_regions(scan).liver)


def test_other_uptake_excludes_lesions_and_is_sorted_by_suv_max():
    scan = replace(make_chest_scan(), suv=add_spheres(make_chest_scan().suv, NODE, NECK_NODE, LIVER_FOCUS))
    # The 80% masks exclude a rim of high uptake, which must not be listed as other uptake.
    right, left = (measure_seed(scan, nodule.centre_mm, "80%")[0] for nodule in NODULES)
    foci = find_foci(scan, right, left)
    expected_mm = np.array([LIVER_FOCUS[0], NODE[0], NECK_NODE[0]])
    assert np.array([focus.suv_max_mm for focus in foci]) == pytest.approx(expected_mm, abs=4)
    assert find_foci(scan, left)[1].suv_max == right.suv_max


def test_other_uptake_includes_node_adjacent_to_lesion():
    right, left = (measure_seed(make_chest_scan(), nodule.centre_mm)[0] for nodule in NODULES)
    assert find_foci(make_chest_scan(), right, left) == []
    (node,) = find_foci(
        replace(make_chest_scan(), suv=add_spheres(make_chest_scan().suv, ((-52, 22, 20), 9, 11))), right, left
    )
    assert node.suv_max_mm == pytest.approx((-52, 22, 20), abs=4)


@pytest.mark.parametrize(
    ("centre", "site"),
    [((-78, 22, 20), "lung"), ((-8, 25, 70), "other"), ((0, 62, 0), "other"), ((-150, 8, 0), "other"),
     ((-70, 0, -130), "other")],
    ids=["nodule", "behind the trachea", "spine", "chest wall", "liver"],
)  # fmt: skip
def test_site_is_lung_only_inside_lung(centre, site):
    grid = make_chest_scan().lungs.aerated.grid
    assert classify_site(Volume(make_sphere_mask(grid, centre, 12), grid), make_chest_scan().lungs) == site
