"""A stored lesion whose mask is unchanged keeps its values when it is signed or measured again."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from model_core.imaging.geometry import Volume, find_bounding_box
from model_core.imaging.mask_geometry import shift_volume
from model_core.io.nifti import write_labels
from model_core.measurement.corrections import build_rejection_corrections
from model_core.measurement.requests import MeasurementRequest
from model_core.outputs.artifacts import write_artifact
from model_core.pipeline import StageTimer, build_analysis, create_revision, measure_scan, remeasure_result
from model_core.result import Reference, Review
from model_core.segmentation.lesion_masks import CroppedMask, LesionMask
from tests.measurement.scans import add_spheres, make_chest_scan, make_sphere_mask

CENTRE_MM = (60, -10, -40)


@pytest.fixture(scope="module")
def scan():
    """A lesion of SUV 6 against an organ of SUV 18."""
    chest = make_chest_scan()
    return replace(chest, suv=add_spheres(chest.suv, (CENTRE_MM, 15, 6), ((10, -10, -40), 40, 18)))


def measure_result_directory(analysis, scan, directory):
    write_artifact(analysis, directory / "labels.nii.gz")
    (directory / "result.json").write_text(analysis.result.model_dump_json())
    return measure_scan(scan, MeasurementRequest(), directory, StageTimer())


def test_mask_from_another_grid_keeps_its_values_when_signed_or_remeasured(scan, tmp_path):
    mask = make_sphere_mask(scan.suv.grid, CENTRE_MM, 11)
    write_labels(Volume(mask.astype(np.uint8), scan.suv.grid), path := tmp_path / "mask.nii")
    analysis = measure_scan(scan, MeasurementRequest(), path, StageTimer())
    review = Review(predecessor_uid="1.2", at=datetime.now(UTC), rejected=[])
    signed = create_revision(analysis, build_rejection_corrections(analysis.result, []), 2, "1.3", review)
    assert signed.result.lesions == remeasure_result(scan, signed.result).result.lesions == analysis.result.lesions


def test_chained_measurements_keep_a_neighbour_excluded(scan, tmp_path):
    inside = make_sphere_mask(scan.ct.grid, CENTRE_MM, 15)
    cropped = CroppedMask.from_array(inside[box := find_bounding_box(inside)], box, scan.ct.grid)
    analysis = build_analysis(scan, [LesionMask(cropped, "model", pet_offset_mm=(0, 0, 0))], Reference(), [])
    for _ in range(2):
        analysis = measure_result_directory(analysis, scan, tmp_path)
        assert analysis.result.lesions[0].suv_max == pytest.approx(6, rel=0.2)
    other_pet_scan = replace(scan, suv=shift_volume(scan.suv, np.array([2, 0, 0])))
    assert measure_result_directory(analysis, other_pet_scan, tmp_path).result.lesions[0].suv_max > 9
