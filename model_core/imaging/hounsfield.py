"""Hounsfield units (HU), the input scale of the networks for both CT and MR."""

import numpy as np

from model_core.imaging.geometry import Array, Volume

AIR_HU = -1024
MR_PERCENTILE = 99
SAMPLE_SIZE = 20_000


def scale_mr_to_hu(mr: Volume) -> Volume:
    """Rescale MR intensities linearly to the HU range: zero to -1000, and the 99th tissue percentile to 400."""
    tissue = mr.voxels[mr.voxels > mr.voxels.mean()]
    reference_intensity = max(float(np.percentile(tissue, MR_PERCENTILE)), 1e-9) if len(tissue) else 1.0
    return Volume(((mr.voxels / np.float32(reference_intensity)).clip(0, 2) * 1400 - 1000).astype(np.int16), mr.grid)


def is_intercept_missing(ct: Array) -> bool:
    """Return whether `ct` lacks its rescale intercept: tissue is near 1,000 and no values lie between air and fat."""
    values = sample_voxels(ct)
    return bool(np.mean((values > 900) & (values < 1150)) > 0.05 and np.mean((values > -950) & (values < -200)) < 0.002)


def sample_voxels(voxels: Array) -> Array:
    """Return about `SAMPLE_SIZE` values, sampled from `voxels` at a regular stride."""
    stride = max(1, round((voxels.size / SAMPLE_SIZE) ** (1 / voxels.ndim)))
    return voxels[(slice(None, None, stride),) * voxels.ndim].ravel()
