from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.stats import qmc

from model_core.imaging.geometry import Volume, compute_voxel_centres
from model_core.measurement.suv_peak import PEAK_RADIUS_MM, compute_suv_peak, make_peak_kernel
from tests.measurement.scans import make_grid

# Points about 0.25 mm apart. A lattice would alias with the voxel edges.
SAMPLE_OFFSETS_MM = 13 * (qmc.Sobol(3, rng=0).random_base2(17) - 0.5)
SAMPLE_OFFSETS_MM = SAMPLE_OFFSETS_MM[np.linalg.norm(SAMPLE_OFFSETS_MM, axis=1) <= 6.2035]


@pytest.mark.parametrize("pixel_mm", [2, 2.73, 3.5, 4.07, 4.4, 5.3, 5.5])
@pytest.mark.parametrize("is_uneven", [False, True])
def test_suv_peak_matches_finely_subdivided_calculation(pixel_mm, is_uneven):
    rng = np.random.default_rng(round(100 * pixel_mm))
    spacing = rng.uniform(2, 5), pixel_mm, pixel_mm
    grid = make_grid((21, 21, 21), spacing, -10 * np.array(spacing[::-1]))
    grid = replace(grid, origins=grid.origins + np.outer(rng.uniform(-0.6, 0.6, 21) * is_uneven, [0, 0, 1]))
    centres = compute_voxel_centres(grid)
    distances_mm = np.linalg.norm(centres - rng.uniform(-3, 3, 3), axis=3)
    nodule = ndimage.gaussian_filter(10.0 * (distances_mm <= rng.uniform(5, 10)), 2.5 / np.array(spacing))
    suv, inside = Volume(0.5 + nodule, grid), distances_mm <= 4.5
    expected = max(suv.sample_nearest(centre + SAMPLE_OFFSETS_MM).mean() for centre in centres[inside])
    assert compute_suv_peak(suv, inside) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("spacing", [(1, 0.7, 0.7), (3.27, 5.47, 5.47), (5, 4, 2), (6, 6, 6)])
def test_sphere_holds_one_millilitre_on_any_grid(spacing):
    grid = make_grid((21, 21, 21), spacing)
    kernel, suv = make_peak_kernel(grid), np.zeros(grid.shape)
    suv[10, 10, 10] = 1
    voxel_ml = np.prod(spacing) / 1000
    assert np.linalg.norm(spacing) / 2 < PEAK_RADIUS_MM  # the central voxel lies wholly within the sphere
    assert (kernel.sum(), kernel.max()) == pytest.approx((1, voxel_ml), rel=0.005)
    assert compute_suv_peak(Volume(suv, grid), suv > 0) == pytest.approx(voxel_ml, rel=0.005)
