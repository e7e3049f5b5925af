"""Insert a synthetic spherical nodule with uptake into a real PET/CT."""

import numpy as np

from model_core.imaging.geometry import Volume

SOFT_TISSUE_HU = 30
PET_SIGMA_MM = 4.0  # approximates an 8 mm sphere at a PET resolution of 8 mm


def insert_nodule(ct, suv, centre, diameter_mm, suv_max):
    hu, uptake = ct.voxels.copy(), suv.voxels.copy()
    bounding_box, offsets = _compute_local_offsets(ct.grid, centre, diameter_mm)
    subsample_offsets = np.linspace(-0.45, 0.45, 10) * ct.grid.thickness
    volume_fraction = np.mean(
        [
            np.linalg.norm(offsets + subsample_offset * ct.grid.normal, axis=3) <= diameter_mm / 2
            for subsample_offset in subsample_offsets
        ],
        axis=0,
    )
    hu[bounding_box] += (volume_fraction * (SOFT_TISSUE_HU - hu[bounding_box])).astype(hu.dtype)
    bounding_box, offsets = _compute_local_offsets(suv.grid, centre, 4 * PET_SIGMA_MM)
    gaussian = np.exp(-((offsets / PET_SIGMA_MM) ** 2).sum(axis=3) / 2)
    uptake[bounding_box] += gaussian / gaussian.max() * (suv_max - uptake[bounding_box]).clip(0)
    return Volume(hu, ct.grid), Volume(uptake, suv.grid)


def _compute_local_offsets(grid, centre, radius_mm):
    bounding_box = grid.get_bounding_box(centre + radius_mm * np.array([[-1, -1, -1], [1, 1, 1]]))
    local_grid = grid.crop(bounding_box)
    return bounding_box, local_grid.to_points(np.indices(local_grid.shape).reshape(3, -1).T).reshape(
        *local_grid.shape, 3
    ) - centre
