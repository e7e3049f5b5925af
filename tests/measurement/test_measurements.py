import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from model_core.imaging.geometry import Volume
from model_core.imaging.mask_geometry import compute_centroid_mm, compute_volume_ml
from model_core.measurement.measurements import (
    compute_bounds_mm,
    compute_diameters_mm,
    measure_uptake,
)
from tests.measurement.scans import make_grid


def test_ellipsoid_volume_diameter_and_bounds():
    z, y, x = np.ogrid[-30:31:2, -20:20.1:0.5, -25:25.1:0.5]
    mask = Volume(
        (x / 20) ** 2 + (y / 10) ** 2 + (z / 27) ** 2 < 1, make_grid((31, 81, 101), (2, 0.5, 0.5), (-25, -20, -30))
    )
    assert compute_volume_ml(mask) == pytest.approx(4 / 3 * np.pi * 2 * 1 * 2.7, rel=0.01)
    assert compute_diameters_mm(mask)[0] == pytest.approx(40, abs=0.6)  # axial, though it is taller
    assert compute_bounds_mm(mask) == pytest.approx([-20, -10, -27, 20, 10, 27], abs=0.3)


def test_uptake_of_block_with_hot_core():
    suv = np.ones((20, 20, 20), np.float32)
    suv[5:15, 5:15, 5:15], suv[8:12, 8:12, 8:12] = 4, 10
    mask = np.zeros((40, 80, 80), bool)
    mask[10:30, 20:60, 20:60] = True
    measurements = measure_uptake(
        Volume(mask, make_grid(mask.shape, (2, 1, 1), (-1.5, -1.5, -1))), Volume(suv, make_grid(suv.shape, (4, 4, 4)))
    )
    expected = {"suv_max": 10, "suv_mean": 4.384, "mtv_ml": 4.096, "tlg": 40.96}
    assert {name: measurements[name] for name in expected} == pytest.approx(expected)
    assert measurements["suv_peak"] == pytest.approx(10, rel=0.002)  # the sphere extends 0.2 mm beyond the core
    volumes = {volume.rule: volume.mtv_ml for volume in measurements["uptake_volumes"]}
    assert volumes == {"41%": 4.096, "50%": 4.096, "suv2.5": 64, "suv4": 4.096}


def test_subvoxel_lesion_uses_pet_voxel_at_centroid():
    suv = Volume(np.arange(125, dtype=np.float32).reshape(5, 5, 5), make_grid((5, 5, 5), (5, 5, 5)))
    small_mask = Volume(np.ones((1, 1, 1), bool), make_grid((1, 1, 1), (1, 1, 1), (6.5, 11.5, 16.5)))
    assert measure_uptake(small_mask, suv)["suv_max"] == suv.voxels[3, 2, 1]


def test_measurements_match_simpleitk():
    suv = ndimage.gaussian_filter(np.random.default_rng(0).random((24, 24, 24)) ** 9 * 80, 1.5).astype(np.float32)
    mask = np.linalg.norm(np.indices(suv.shape) - 11.3, axis=0) < 6.5
    image, labels = sitk.GetImageFromArray(suv), sitk.GetImageFromArray(mask.astype(np.uint8))
    for itk_image in (image, labels):
        itk_image.SetSpacing((2, 2, 3))
    itk_statistics = sitk.LabelIntensityStatisticsImageFilter()
    itk_statistics.Execute(labels, image)
    mask_volume = Volume(mask, make_grid(mask.shape, (3, 2, 2)))
    measurements = measure_uptake(mask_volume, Volume(suv, mask_volume.grid))
    assert (measurements["suv_max"], measurements["suv_mean"]) == pytest.approx(
        (itk_statistics.GetMaximum(1), itk_statistics.GetMean(1))
    )
    assert compute_volume_ml(mask_volume) == pytest.approx(itk_statistics.GetPhysicalSize(1) / 1000)
    assert compute_centroid_mm(mask_volume) == pytest.approx(itk_statistics.GetCentroid(1))


@given(st.floats(0, np.pi), st.floats(6, 18), st.sampled_from([(0.5, 0.5), (0.4, 0.8)]))
def test_ellipse_diameters_are_rotation_invariant(angle, short_radius, pixel_mm):
    y, x = np.ogrid[-30 : 30 : pixel_mm[0], -30 : 30 : pixel_mm[1]]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    plane = (along / 25) ** 2 + (across / short_radius) ** 2 < 1
    mask = Volume(plane[None], make_grid((1, *plane.shape), (3, *pixel_mm)))
    assert compute_diameters_mm(mask) == pytest.approx((50, 2 * short_radius), abs=1.1)


def test_single_voxel_diameters_equal_pixel_spacing():
    assert compute_diameters_mm(Volume(np.ones((1, 1, 1), bool), make_grid((1, 1, 1), (3, 1, 2)))) == pytest.approx(
        (2, 1), abs=0.05
    )


def test_cold_nodule_has_zero_mtv():
    pet_grid = make_grid((5, 5, 5), (4, 4, 4))
    measurements = measure_uptake(
        Volume(np.ones(pet_grid.shape, bool), pet_grid), Volume(np.full(pet_grid.shape, 0.48), pet_grid)
    )
    assert (measurements["suv_max"], measurements["mtv_ml"], measurements["tlg"]) == (0.48, 0, 0)
    assert {volume.mtv_ml for volume in measurements["uptake_volumes"]} == {0}
