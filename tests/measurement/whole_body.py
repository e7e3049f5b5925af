"""A synthetic FDG PET/CT from the vertex to the thighs, with a brain, a myocardium and a urinary tract."""

from functools import cache

import numpy as np
from scipy import ndimage

from model_core.imaging.geometry import Volume
from model_core.imaging.lungs import segment_lungs
from model_core.result import StudyUsed
from model_core.scan import Scan
from tests.measurement.scans import SUV_METHOD, get_axes_mm, make_grid

VENTRICLE_MM, BLADDER_MM = (40, -25, -45), (0, -25, -450)
VERTEBRA_Z_MM = range(-350, 240, 30)


def mirror(centre, *properties):
    return [((sign * centre[0], *centre[1:]), *properties) for sign in (-1, 1)]


def list_ellipsoids(marrow_suv):
    """Return (centre, radii, HU, SUV). Later ellipsoids overwrite earlier ones."""
    return [
        ((0, 5, -180), (175, 125, 420), -100, 0.4),
        ((0, 5, 20), (172, 122, 170), -100, 0.4),
        ((0, 5, -440), (170, 115, 150), -100, 0.4),
        ((0, 5, 20), (160, 110, 160), 45, 0.7),
        *mirror((85, 5, -560), (70, 70, 130), 45, 0.6),
        ((0, 20, 200), (55, 55, 90), 45, 0.8),
        ((0, 10, 320), (80, 100, 80), 800, 0.5),
        ((0, 10, 320), (71, 91, 71), 35, 8),
        ((-55, -5, -115), (90, 80, 60), 60, 2.2),
        *mirror((80, 8, 20), (62, 84, 115), -830, 0.4),
        ((0, 0, 20), (30, 100, 130), 45, 1.2),
        ((15, -25, -40), (70, 58, 55), 45, 1.6),
        (VENTRICLE_MM, (38, 42, 36), 45, 9),
        (VENTRICLE_MM, (26, 30, 24), 45, 1.6),
        *mirror((72, 55, -225), (28, 30, 55), 35, 2.6),
        *mirror((64, 52, -225), (14, 11, 28), -40, 1.5),
        *mirror((64, 52, -225), (8, 8, 12), 10, 20),
        ((38, 25, -315), (4, 4, 32), -20, 22),
        *(((0, 60, z), (19, 19, 17), 260, marrow_suv) for z in VERTEBRA_Z_MM),
        *mirror((90, 65, -410), (35, 14, 60), 400, 1),
        ((0, -62, -485), (40, 12, 16), 400, 1),
        (BLADDER_MM, (36, 32, 28), 8, 30),
    ]


@cache
def make_whole_body_scan(scale=1.0, marrow_suv=1.2, pet_pixel_mm=4.0):
    """Return the scan of a patient whose every dimension is multiplied by `scale`."""

    def draw_image(pixel_mm, column, background):
        shape = np.array([1000 / 4, 280 / pixel_mm, 380 / pixel_mm]) * scale
        grid = make_grid(shape.astype(int), (4, pixel_mm, pixel_mm), np.array([-190, -135, -590]) * scale)
        voxels, (x, y, z) = np.full(grid.shape, background, np.float32), (axis / scale for axis in get_axes_mm(grid))
        for (cx, cy, cz), (rx, ry, rz), *values in list_ellipsoids(marrow_suv):
            slices = slice(*np.searchsorted(z.ravel(), (cz - rz, cz + rz)))
            inside = ((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2 <= 1 - ((z[slices] - cz) / rz) ** 2
            voxels[slices][inside] = values[column]
        return Volume(voxels, grid)

    ct, activity = draw_image(4.0, 0, -1000), draw_image(pet_pixel_mm, 1, 0)
    suv = ndimage.gaussian_filter(activity.voxels, 3 / np.array([4, pet_pixel_mm, pet_pixel_mm]))
    suv *= 1 + 0.04 * np.random.default_rng(0).standard_normal(suv.shape, np.float32)
    return Scan(ct, Volume(suv, activity.grid), segment_lungs(ct), StudyUsed(suv=SUV_METHOD))


def insert_focus(suv, centre_mm, suv_max, fwhm_mm=16):
    """Return `suv` with a Gaussian focus, where that is higher than the existing uptake."""
    x, y, z = (
        np.exp(-4 * np.log(2) * ((axis - coordinate) / fwhm_mm) ** 2).astype(np.float32)
        for axis, coordinate in zip(get_axes_mm(suv.grid), centre_mm, strict=True)
    )
    voxels, is_near = suv.voxels.copy(), z.ravel() > 0.01
    profile = x * y * z[is_near]
    voxels[is_near] = np.maximum(voxels[is_near], suv_max * profile / profile.max())
    return Volume(voxels, suv.grid)
