"""Check that HU and SUV values are physiologically plausible."""

import numpy as np

from model_core.errors.study import ImplausibleSuvError, NoOverlapError, WrongUnitsError
from model_core.imaging.geometry import Array, Volume
from model_core.imaging.hounsfield import is_intercept_missing, sample_voxels
from model_core.result import AnalysisWarning

MAX_PLAUSIBLE_SUV = 2000
SOFT_TISSUE_HU_RANGE = (0, 100)  # muscle, blood and organs
MAX_PADDING_HU, MAX_AIR_HU = -1200, -930
AIR_HU_RANGE = (MAX_PADDING_HU, -970)
MIN_SAMPLES = 50
# Ranges of the median soft-tissue SUV. With FDG, muscle has 0.5 to 1, blood 1 to 2 and the liver 2 to 3.
PLAUSIBLE_SUV_RANGE = (0.02, 20.0)
TYPICAL_FDG_SUV_RANGE = (0.3, 2.0)
MAX_AIR_SUV_FRACTION = 0.2  # of the median soft-tissue SUV; scatter accounts for much less
MAX_SLICE_TOTAL_RATIO = 1.5  # between the summed SUVs of adjacent slices


def check_nifti_units(ct: Volume, suv: Volume | None) -> list[AnalysisWarning]:
    """Raise unless `ct` is in HU and `suv` in SUVbw. This catches swapped files, normalised CTs and PETs in Bq/mL."""
    if ct.voxels.min() > -50:
        raise WrongUnitsError(f"The CT's lowest value is {ct.voxels.min():g}, so it is not in HU.")
    if is_intercept_missing(ct.voxels):
        raise WrongUnitsError(
            "The CT's units are not HU: its tissue values are near 1,000, which suggests a missing rescale intercept."
        )
    if suv is None:
        return []
    low, high = suv.voxels.min(), suv.voxels.max()
    if high > MAX_PLAUSIBLE_SUV or low < -50:
        raise WrongUnitsError(
            f"The PET's values range from {low:g} to {high:g}, so it is not in SUVbw. Create it with mcif convert.",
        )
    if not suv.voxels[suv.grid.get_bounding_box(ct.grid.get_bounding_points())].size:
        raise NoOverlapError("The PET and the CT show different parts of the body. Check their origins.")
    return check_suv_plausibility(suv, ct, is_fdg=True)


def check_air_hu(ct: Volume) -> list[AnalysisWarning]:
    """Return a warning if the minimum of a chest CT, excluding padding, is too high to be air."""
    values = sample_voxels(ct.voxels)
    min_hu = values[values > MAX_PADDING_HU].min(initial=0)
    detail = (
        f"The CT's air has {min_hu:.0f} HU; expected -1,000. Its rescale may be wrong, which would affect the findings."
    )
    return [AnalysisWarning(code="unusual_hu", detail=detail)] if min_hu > MAX_AIR_HU else []


def check_suv_plausibility(suv: Volume, ct: Volume | None, is_fdg: bool) -> list[AnalysisWarning]:
    """Raise `ImplausibleSuvError` for an impossible soft-tissue SUV, and return warnings for unusual values."""
    slice_totals = suv.voxels[:, ::2, ::2].sum(axis=(1, 2))
    tissue_suvs, air_suvs = (
        _sample_suv_in_hu_range(suv, slice_totals != 0, ct, hu) if ct else np.empty(0)
        for hu in (SOFT_TISSUE_HU_RANGE, AIR_HU_RANGE)
    )
    has_tissue_samples = len(tissue_suvs) >= MIN_SAMPLES
    median_suv = float(np.median(tissue_suvs if has_tissue_samples else _sample_foreground(suv)))
    observation = f"The median SUV in the body's soft tissue is {median_suv:.2g}, where about 1 is usual."
    if not PLAUSIBLE_SUV_RANGE[0] <= median_suv <= PLAUSIBLE_SUV_RANGE[1]:
        raise ImplausibleSuvError(
            f"{observation} The PET's scale, units, dose, weight or position is wrong. "
            "Correct it, or set use_pet=false."
        )
    warnings = []
    if is_fdg and has_tissue_samples and not TYPICAL_FDG_SUV_RANGE[0] <= median_suv <= TYPICAL_FDG_SUV_RANGE[1]:
        detail = f"{observation} Check the dose, the weight, the times and the injection before any SUV is used."
        warnings.append(AnalysisWarning(code="unusual_suv", detail=detail))
    elif len(air_suvs) >= MIN_SAMPLES and abs(air_suv := np.median(air_suvs)) > MAX_AIR_SUV_FRACTION * median_suv:
        detail = f"The air around the body has an SUV of {air_suv:.2g}; expected 0. The PET's rescale may be wrong."
        warnings.append(AnalysisWarning(code="unusual_suv", detail=detail))
    if (index := _find_discontinuous_slice(slice_totals)) is not None:
        detail = (
            f"The PET's intensity changes abruptly at z = {suv.grid.origins[index, 2]:.1f} mm, within one slice. "
            "The scale of some slices may be wrong."
        )
        warnings.append(AnalysisWarning(code="uneven_pet", detail=detail))
    return warnings


def _sample_suv_in_hu_range(suv: Volume, is_nonzero_slice: Array, ct: Volume, hu_range: tuple[float, float]) -> Array:
    """Sample `suv` where `ct` is within `hu_range`, skipping all-zero (padding) PET slices."""
    strides = np.maximum(np.array(ct.grid.shape) // 32, 1)
    hu = ct.voxels[:: strides[0], :: strides[1], :: strides[2]]
    indices = suv.grid.to_indices(ct.grid.to_points(np.argwhere((hu >= hu_range[0]) & (hu <= hu_range[1])) * strides))
    indices = indices[suv.grid.contains(indices)]
    return suv.voxels[tuple(indices[is_nonzero_slice[indices[:, 0]]].T)]


def _sample_foreground(suv: Volume) -> Array:
    """Sample the SUVs above a quarter of the mean, which approximates the body when there is no CT."""
    values = sample_voxels(suv.voxels)
    return values[values >= min(values.mean() / 4, values.max())]


def _find_discontinuous_slice(slice_totals: Array) -> int | None:
    """Return the index of the first single-slice spike or step in `slice_totals`, or None.

    Organ boundaries do not qualify, because the PET's point spread function blurs them over several slices.
    """
    if len(slice_totals) < 4 or not slice_totals.max() > 0:
        return None
    log_ratios = np.diff(np.log(slice_totals.clip(slice_totals.max() * 1e-9)))
    is_abrupt = np.abs(log_ratios) > np.log(MAX_SLICE_TOTAL_RATIO)
    is_flat = np.abs(log_ratios) < np.log(MAX_SLICE_TOTAL_RATIO) / 2
    is_step = np.r_[False, is_abrupt[1:-1] & is_flat[:-2] & is_flat[2:], False]
    is_step &= np.minimum(slice_totals[:-1], slice_totals[1:]) > 0
    is_spike = np.r_[is_abrupt[:-1] & is_abrupt[1:] & (log_ratios[:-1] * log_ratios[1:] < 0), False]
    outliers = np.flatnonzero(
        (is_step | is_spike) & (np.maximum(slice_totals[:-1], slice_totals[1:]) > np.median(slice_totals) / 10)
    )
    return int(outliers[0]) + 1 if len(outliers) else None
