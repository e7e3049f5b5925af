"""Measure the PERCIST reference regions: the liver and the blood pool."""

import numpy as np

from model_core.errors.files import InvalidReferenceError
from model_core.imaging.geometry import Array, compute_voxel_centres, get_padded_bounding_box
from model_core.measurement.aorta import find_aorta_centres
from model_core.measurement.liver import LIVER_RADIUS_MM, find_liver_centre
from model_core.result import Point, Reference, ReferenceRegion
from model_core.scan import Scan

BLOOD_RADIUS_MM, BLOOD_LENGTH_MM = 5.0, 20.0
MAX_COEFFICIENT_OF_VARIATION = 0.3  # SD / mean; a higher value indicates mixed tissue rather than noise
BLOOD_TO_LIVER_RATIO_RANGE = (0.4, 1.15)
MIN_VOXEL_COUNT = 4


def measure_reference_regions(scan: Scan, liver_mm: Point | None = None) -> Reference:
    """Locate and measure both regions; an unreliable one is None. `liver_mm` overrides the liver sphere's centre."""
    if liver_mm:
        return measure_reference_regions(scan).model_copy(update={"liver": measure_liver_at(scan, liver_mm)})
    if not (scan.suv and scan.lungs and scan.coarse_ct):
        return Reference()
    centre = find_liver_centre(scan.coarse_ct, scan.lungs, scan.suv)
    liver = _keep_if_homogeneous(None if centre is None else _measure_region(scan, centre, LIVER_RADIUS_MM))
    return Reference(liver=liver, blood_pool=_measure_blood_pool(scan, liver))


def measure_liver_at(scan: Scan, centre_mm: Point) -> ReferenceRegion:
    """Measure the liver sphere at the position `centre_mm` that a reader chose."""
    if (region := _measure_region(scan, np.array(centre_mm), LIVER_RADIUS_MM)) is None:
        raise InvalidReferenceError("The 3 cm liver sphere must lie wholly within a PET, on tissue that has uptake.")
    return region.model_copy(update={"placed_by": "reader"})


def _measure_blood_pool(scan: Scan, liver: ReferenceRegion | None) -> ReferenceRegion | None:
    """Return the homogeneous aortic region with the median SUV, which is robust to uptake in the wall or a node."""
    assert scan.coarse_ct and scan.lungs
    regions = [
        region
        for centre in find_aorta_centres(scan.coarse_ct, scan.lungs)
        if (region := _keep_if_homogeneous(_measure_region(scan, centre, BLOOD_RADIUS_MM, BLOOD_LENGTH_MM)))
    ]
    if not regions:
        return None
    median_region = sorted(regions, key=lambda region: region.suv_mean)[(len(regions) - 1) // 2]
    low, high = BLOOD_TO_LIVER_RATIO_RANGE
    return median_region if liver is None or low <= median_region.suv_mean / liver.suv_mean <= high else None


def _keep_if_homogeneous(region: ReferenceRegion | None) -> ReferenceRegion | None:
    return region if region and region.suv_sd <= MAX_COEFFICIENT_OF_VARIATION * region.suv_mean else None


def _measure_region(
    scan: Scan, centre: Array, radius_mm: float, length_mm: float | None = None
) -> ReferenceRegion | None:
    """Measure the PET voxels whose centres lie in a sphere or, if `length_mm` is given, in a cylinder along z."""
    half_extents = np.array([radius_mm, radius_mm, length_mm / 2 if length_mm else radius_mm])
    extreme_points = centre + np.r_[np.diag(half_extents), -np.diag(half_extents)]
    if scan.suv is None or not scan.suv.grid.contains(scan.suv.grid.to_indices(extreme_points)).all():
        return None
    cropped_suv = scan.suv.crop(get_padded_bounding_box(scan.suv.grid, extreme_points, 0))
    x, y, z = np.moveaxis((compute_voxel_centres(cropped_suv.grid) - centre) / half_extents, -1, 0) ** 2
    values = cropped_suv.voxels[np.maximum(x + y, z) <= 1 if length_mm else x + y + z <= 1].astype(float)
    if len(values) < MIN_VOXEL_COUNT or values.mean() <= 0:
        return None
    mean, sd, method = float(values.mean()), float(values.std(ddof=1)), scan.study.suv
    return ReferenceRegion(
        centre_mm=centre.round(4).tolist(),
        suv_mean=round(mean, 4),
        suv_sd=round(sd, 4),
        sul_mean=method.to_sul(mean) if method else None,
        sul_sd=method.to_sul(sd) if method else None,
    )
