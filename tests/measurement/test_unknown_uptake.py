"""Uptake that the PET does not cover is null in every output."""

from dataclasses import replace

import numpy as np
import pytest

import mcif
from model_core.dicom.writing.report_text import format_context_lines
from model_core.imaging.geometry import Volume
from model_core.io.nifti import write_image, write_labels
from model_core.measurement.measurements import measure_uptake
from model_core.measurement.requests import MeasurementRequest
from model_core.outputs.tables import STUDY_COLUMNS, TableEntry
from model_core.phantom.chest import NODULES
from model_core.pipeline import StageTimer, measure_scan, remeasure_result
from model_core.scan import Scan
from tests.measurement.scans import cut_pet, get_axes_mm, make_chest_scan, make_sphere_mask, measure_seed


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory, ct = tmp_path_factory.mktemp("nifti"), make_chest_scan().ct
    masks = [make_sphere_mask(ct.grid, nodule.centre_mm, nodule.radius_mm) for nodule in NODULES]
    write_image(ct, directory / "ct.nii", 0)
    write_labels(Volume((masks[0] + 2 * masks[1]).astype(np.uint8), ct.grid), directory / "mask.nii")
    return directory


@pytest.mark.parametrize(
    ("max_z_mm", "is_padded", "is_known"), [(20, False, [False, False]), (70, True, [True, False])]
)
def test_uncovered_lesion_makes_totals_and_maxima_null(input_directory, max_z_mm, is_padded, is_known, tmp_path):
    write_image(cut_pet(make_chest_scan().suv, max_z_mm, is_padded), tmp_path / "pet.nii", 0)
    analysis = mcif.measure(ct=input_directory / "ct.nii", pet=tmp_path / "pet.nii", mask=input_directory / "mask.nii")
    result = analysis.result
    for name in ("suv_max", "suv_mean", "suv_peak", "mtv_ml", "tlg"):
        assert [getattr(lesion, name) is not None for lesion in result.lesions] == is_known
    row = {name: get_cell(TableEntry("succeeded", result=result)) for name, get_cell in STUDY_COLUMNS.items()}
    assert [row[name] for name in ("total_mtv_ml", "total_tlg", "suv_max", "suv_peak")] == [None] * 4
    assert (row["warnings"], row["other_uptake_count"]) == ("lesion_not_covered", 0)
    assert format_context_lines(result)[0].startswith("Total MTV and TLG are unknown.")
    assert result.study.suv.peak_method == row["peak_method"] == "fractional_voxels"


@pytest.mark.parametrize(("max_z_mm", "is_known"), [(20, False), (42, True)])
def test_lesion_segmented_on_a_cut_pet_has_unknown_uptake(max_z_mm, is_known):
    scan = make_chest_scan()
    lesion, _ = measure_seed(replace(scan, suv=cut_pet(scan.suv, max_z_mm)), (-78, 22, 14))
    assert (lesion.tlg is not None) == is_known


def test_in_plane_padding_is_not_uptake_but_a_photopenic_region_is():
    suv, nodule = make_chest_scan().suv, NODULES[0]
    mask = Volume(make_sphere_mask(suv.grid, nodule.centre_mm, nodule.radius_mm), suv.grid)
    assert measure_uptake(mask, Volume(suv.voxels * ~mask.voxels, suv.grid))["suv_max"] == 0
    assert measure_uptake(mask, Volume(suv.voxels * (np.arange(suv.grid.columns) > 32), suv.grid)) == {}
    x, y, _ = get_axes_mm(suv.grid)
    assert measure_uptake(mask, Volume(suv.voxels * (np.hypot(x - 60, y + 100) < 170), suv.grid)) == {}


@pytest.mark.parametrize("is_pet_cut", [True, False])
def test_mask_beyond_the_ct_has_uptake_only_if_the_pet_covers_all_of_it(is_pet_cut, tmp_path):
    scan, nodule = make_chest_scan(), NODULES[0]
    mask = Volume(make_sphere_mask(scan.suv.grid, nodule.centre_mm, nodule.radius_mm), scan.suv.grid)
    write_labels(Volume(mask.voxels.astype(np.uint8), mask.grid), path := tmp_path / "mask.nii")
    cut_scan = Scan(cut_pet(scan.ct, 20), cut_pet(scan.suv, 24) if is_pet_cut else scan.suv, None, scan.study)
    result = measure_scan(cut_scan, MeasurementRequest(), path, StageTimer()).result
    assert "outline_cut_off" in [warning.code for warning in result.warnings]
    expected_tlg = None if is_pet_cut else measure_uptake(mask, scan.suv)["tlg"]
    assert result.lesions[0].tlg == remeasure_result(cut_scan, result).result.lesions[0].tlg == expected_tlg
