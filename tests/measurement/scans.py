"""Synthetic in-memory scans for the segmentation and measurement tests."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import ndimage

from model_core.dicom.frame_of_reference import check_pet_alignment
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.mask_geometry import shift_volume
from model_core.measurement.lesions import measure_lesions
from model_core.phantom.chest import phantom
from model_core.result import StudyUsed, SuvMethod
from model_core.scan import Scan
from model_core.segmentation.seed_segmentation import segment_from_seed

SUV_METHOD = SuvMethod(method="drawn", factor=1, patient_weight_kg=80, lean_mass_kg=60)


def make_grid(shape, spacing, origin=(0, 0, 0)):
    step, row, column = spacing
    return Grid.from_affine(
        np.array([[0, 0, column, origin[0]], [0, row, 0, origin[1]], [step, 0, 0, origin[2]], [0, 0, 0, 1]]), shape
    )


@cache
def make_chest_scan():
    ct, suv = phantom()
    return Scan(ct, suv, segment_lungs(ct), StudyUsed(suv=SUV_METHOD))


def shift_pet(scan, offset_mm):
    """Return `scan` as it would be loaded with its PET moved by `offset_mm`."""
    suv = shift_volume(scan.suv, np.array(offset_mm))
    alignment, _ = check_pet_alignment(None, scan.ct, scan.lungs, suv)
    return replace(scan, suv=suv, study=scan.study.model_copy(update={"pet_alignment": alignment}))


def get_axes_mm(grid):
    """Return the x, y and z coordinates of an upright grid as broadcastable arrays."""
    (x, y, _), (row_mm, column_mm) = grid.origins[0], grid.pixel_mm
    return (
        x + np.arange(grid.columns) * column_mm,
        y + np.arange(grid.rows)[:, None] * row_mm,
        grid.origins[:, 2, None, None],
    )


def make_sphere_mask(grid, centre_mm, radius_mm):
    x, y, z = ((axis - coordinate) ** 2 for axis, coordinate in zip(get_axes_mm(grid), centre_mm, strict=True))
    return x + y <= radius_mm**2 - z


def add_spheres(suv, *spheres):
    """Add spheres, given as (centre_mm, radius_mm, suv), blurred to simulate the PET point spread function."""
    added = np.zeros_like(suv.voxels)
    for centre, radius, value in spheres:
        added = np.where(make_sphere_mask(suv.grid, centre, radius), value - suv.voxels, added)
    return Volume(suv.voxels + ndimage.gaussian_filter(added, 3 / suv.grid.pixel_mm[0]), suv.grid)


def make_sphere_scan(*spheres, seed=0):
    """Return a 300 mm wide PET of `spheres` on a noisy background of SUV 0.5, with a blank CT on the same grid."""
    grid = make_grid((60, 75, 75), (4, 4, 4), (-148, -148, -118))
    suv = add_spheres(Volume(np.full(grid.shape, 0.5, np.float32), grid), *spheres).voxels
    suv *= 1 + 0.05 * np.random.default_rng(seed).standard_normal(grid.shape, np.float32)
    return Scan(Volume(np.zeros(grid.shape, np.int16), grid), Volume(suv, grid), None)


def measure_seed(scan, point, rule=None):
    """Segment from the seed `point`, and return the measured lesion and the warning codes."""
    mask, warnings = segment_from_seed(scan, point, rule)
    return measure_lesions([mask], scan)[0], [warning.code for warning in warnings]


def compute_sphere_ml(radius_mm):
    return 4 / 3 * np.pi * radius_mm**3 / 1000


def cut_pet(suv, max_z_mm, is_padded=False):
    """Remove the slices above `max_z_mm`, or set them to zero if `is_padded`."""
    is_kept = suv.grid.origins[:, 2] <= max_z_mm
    if is_padded:
        return Volume(suv.voxels * is_kept[:, None, None], suv.grid)
    return Volume(suv.voxels[is_kept], replace(suv.grid, origins=suv.grid.origins[is_kept]))
