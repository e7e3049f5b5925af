from dataclasses import replace

import pytest

from model_core.errors.files import InvalidReferenceError
from model_core.outputs.preview import MeasurementPreview
from model_core.phantom.chest import NODULES
from tests.measurement.scans import add_spheres, make_chest_scan

LIVER_MM = -55, -50, -120


def preview_liver(scan, centre_mm):
    return MeasurementPreview(scan, first_slice=0, first_result=None).measure_liver(centre_mm)


def test_sphere_in_liver_is_accepted():
    assert preview_liver(make_chest_scan(), LIVER_MM).suv_mean == pytest.approx(1.9, abs=0.1)


@pytest.mark.parametrize(
    ("centre_mm", "cause"),
    [(NODULES[0].centre_mm, "mean SUV is|lung or air"), ((-72, -30, 0), "lung or air"),
     ((150, -105, 0), "tissue that has uptake"), ((0, 62, -100), "density is"), ((5, -45, 70), "in the chest")],
    ids=["tumour", "lung", "air", "spine", "mediastinum"],
)  # fmt: skip
def test_sphere_outside_liver_is_rejected_with_cause(centre_mm, cause):
    with pytest.raises(InvalidReferenceError, match=cause):
        preview_liver(make_chest_scan(), centre_mm)


@pytest.mark.parametrize(("radius_mm", "cause"), [(8, "not uniform"), (25, "mean SUV is")])
def test_sphere_on_liver_metastasis_is_rejected(radius_mm, cause):
    scan = replace(make_chest_scan(), suv=add_spheres(make_chest_scan().suv, (LIVER_MM, radius_mm, 9)))
    with pytest.raises(InvalidReferenceError, match=cause):
        preview_liver(scan, LIVER_MM)
