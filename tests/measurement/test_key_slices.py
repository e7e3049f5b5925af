from types import SimpleNamespace

import numpy as np
import pytest

from model_core.imaging.colours import get_lesion_colour
from model_core.imaging.geometry import find_bounding_box
from model_core.measurement.lesions import build_label_map, find_key_point, measure_lesions
from model_core.outputs.rendering import build_axial_grid
from model_core.outputs.slice_panels import SOFT_WINDOW_HU, draw_slice_panel
from model_core.result import Reference, StudyUsed
from model_core.scan import Scan
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from tests.measurement.scans import make_sphere_mask, make_sphere_scan

BULK_MM, TIP_MM = (-60, 0, -18), (-60, 0, 22)  # of a lesion on the patient's right


def measure_lesion_with_tip(tip_suv):
    sphere_scan = make_sphere_scan((TIP_MM, 8, tip_suv))
    scan, grid = Scan(sphere_scan.ct, sphere_scan.suv, None, StudyUsed()), sphere_scan.ct.grid
    inside = make_sphere_mask(grid, BULK_MM, 33) | make_sphere_mask(grid, TIP_MM, 10)
    box = find_bounding_box(inside)
    return scan, measure_lesions([LesionMask(CroppedMask.from_array(inside[box], box, grid))], scan)[0]


@pytest.mark.parametrize(("tip_suv", "expected_mm"), [(9, TIP_MM), (0.5, BULK_MM)])
def test_key_slice_has_suv_max_or_largest_area_if_cold(tip_suv, expected_mm):
    assert find_key_point(*measure_lesion_with_tip(tip_suv)) == pytest.approx(expected_mm, abs=4)


def test_panel_uses_radiological_orientation():
    scan, lesion = measure_lesion_with_tip(9)
    labels = build_label_map([lesion], scan.ct.grid)
    result, centre = SimpleNamespace(reference=Reference()), np.array([0.0, 0.0, TIP_MM[2]])
    view = build_axial_grid(scan.ct.grid, centre, 300, 300)
    pixels = np.asarray(draw_slice_panel(scan, labels, result, view, SOFT_WINDOW_HU, 10))
    contour = np.argwhere((pixels == get_lesion_colour(1)).all(axis=2))
    assert contour.mean(axis=0) == pytest.approx([150, 150 + TIP_MM[0]], abs=2)
