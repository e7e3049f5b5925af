"""Check that a liver reference sphere that a reader placed lies in normal liver."""

import numpy as np

from model_core.errors.files import InvalidReferenceError
from model_core.imaging.geometry import compute_voxel_centres, get_padded_bounding_box
from model_core.measurement.liver import LIVER_RADIUS_MM
from model_core.measurement.reference_regions import MAX_COEFFICIENT_OF_VARIATION
from model_core.result import ReferenceRegion
from model_core.scan import Scan

# The ranges are wider than those of the automatic search, because a reader places the sphere where that search fails.
HU_RANGE = (-25, 200)  # of the median; from severe steatosis to the portal venous phase
MAX_GAS_HU, MAX_GAS_FRACTION = -400, 0.05
FDG_SUV_RANGE = (0.9, 5.0)
MAX_LUNG_HEIGHT_FRACTION = 0.5  # a raised hemidiaphragm can reach the middle of the lungs


def check_liver_plausibility(scan: Scan, region: ReferenceRegion) -> None:
    """Raise `InvalidReferenceError` if the density, uptake or position of `region` is not that of normal liver."""
    if cause := _check_density(scan, region) or _check_uptake(scan, region) or _check_position(scan, region):
        raise InvalidReferenceError(
            f"The 3 cm sphere is not in normal liver: {cause}. Choose a point deep in the right lobe."
        )


def _check_density(scan: Scan, region: ReferenceRegion) -> str | None:
    centre = np.array(region.centre_mm)
    box = get_padded_bounding_box(scan.ct.grid, centre[None], LIVER_RADIUS_MM)
    if scan.study.anatomy != "CT" or not scan.ct.voxels[box].size:
        return None
    ct = scan.ct.crop(box)
    hu = ct.voxels[np.linalg.norm(compute_voxel_centres(ct.grid) - centre, axis=-1) <= LIVER_RADIUS_MM]
    if not hu.size:
        return None
    if (hu < MAX_GAS_HU).mean() > MAX_GAS_FRACTION:
        return "it contains lung or air"
    median_hu = float(np.median(hu))
    return None if HU_RANGE[0] <= median_hu <= HU_RANGE[1] else f"its density is {median_hu:.0f} HU"


def _check_uptake(scan: Scan, region: ReferenceRegion) -> str | None:
    is_fdg = scan.study.suv is None or scan.study.suv.tracer in (None, "FDG")
    if is_fdg and not FDG_SUV_RANGE[0] <= region.suv_mean <= FDG_SUV_RANGE[1]:
        return f"its mean SUV is {region.suv_mean:.1f}, expected {FDG_SUV_RANGE[0]:g} to {FDG_SUV_RANGE[1]:g}"
    if region.suv_sd > MAX_COEFFICIENT_OF_VARIATION * region.suv_mean:
        return f"its uptake is not uniform (SUV {region.suv_mean:.1f} ± {region.suv_sd:.1f})"
    return None


def _check_position(scan: Scan, region: ReferenceRegion) -> str | None:
    if scan.lungs is None:
        return None
    z, (low, high) = region.centre_mm[2], scan.lungs.z_range_mm
    return "it is in the chest" if z > low + MAX_LUNG_HEIGHT_FRACTION * (high - low) else None
