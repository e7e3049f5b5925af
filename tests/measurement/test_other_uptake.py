"""The foci of the whole PET: which are listed, where they lie, and which are physiological."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from model_core.dicom.study import open_study
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.lungs import segment_lungs
from model_core.imaging.mask_geometry import shift_volume
from model_core.measurement.other_uptake import find_other_uptake
from model_core.measurement.reference_regions import measure_reference_regions
from model_core.measurement.requests import FocusLabel, MeasurementRequest
from model_core.options import Options
from model_core.pipeline import StageTimer, measure_scan
from model_core.result import PetAlignment, ReferenceRegion, StudyUsed
from model_core.scan import load_scan_for_measurement
from tests.measurement.scans import SUV_METHOD
from tests.measurement.whole_body import BLADDER_MM, insert_focus, make_whole_body_scan

LIVER = ReferenceRegion(centre_mm=(-70, 0, -120), suv_mean=2.2, suv_sd=0.2, sul_mean=None, sul_sd=None)
ORGAN_NAMES = ["brain", "myocardium", "urinary"]
LIVER_FOCUS_MM = (-80, -10, -130)


def find_foci(scan, liver=LIVER, focus_labels=()):
    return find_other_uptake(scan, Volume(np.zeros(scan.suv.grid.shape, np.uint8), scan.suv.grid), liver, focus_labels)


def list_labels(foci):
    return sorted(focus.physiological or "unexplained" for focus in foci)


def find_unexplained_near(foci, point, max_distance_mm=10):
    return [f for f in foci if not f.physiological and math.dist(f.suv_max_mm, point) <= max_distance_mm]


def add_focus(scan, centre_mm, suv_max=8, fwhm_mm=16):
    return replace(scan, suv=insert_focus(scan.suv, centre_mm, suv_max, fwhm_mm))


@pytest.mark.parametrize(
    ("options", "liver"),
    [
        ({}, LIVER),
        ({}, None),
        ({"scale": 0.85, "pet_pixel_mm": 2.7}, LIVER),
        ({"scale": 1.15, "pet_pixel_mm": 5.5}, LIVER),
    ],
    ids=["typical", "no liver reference", "small patient", "large patient"],
)
def test_each_organ_is_one_physiological_entry(options, liver):
    foci = find_foci(make_whole_body_scan(**options), liver)
    assert sorted((focus.physiological or "", focus.region, focus.labelled_by) for focus in foci) == [
        ("brain", "head", "mcif"),
        ("myocardium", "chest", "mcif"),
        ("urinary", "pelvis", "mcif"),
    ]


def test_organs_are_identified_across_measured_pet_offset():
    scan, offset_mm = add_focus(make_whole_body_scan(), LIVER_FOCUS_MM), (0, 0, 20)
    study = StudyUsed(suv=SUV_METHOD, pet_alignment=PetAlignment(source="images", offset_mm=offset_mm))
    foci = find_foci(replace(scan, suv=shift_volume(scan.suv, np.array(offset_mm)), study=study))
    assert list_labels(foci) == sorted([*ORGAN_NAMES, "unexplained"])
    assert find_unexplained_near(foci, np.add(LIVER_FOCUS_MM, offset_mm), 4)


def test_labels_do_not_depend_on_voxel_order():
    def reverse_axes(volume):
        grid = volume.grid
        origins = grid.origins[::-1] + (grid.rows - 1) * grid.row_step + (grid.columns - 1) * grid.column_step
        reversed_grid = Grid(origins, -grid.row_step, -grid.column_step, grid.rows, grid.columns, grid.thickness)
        return Volume(volume.voxels[::-1, ::-1, ::-1], reversed_grid)

    scan = add_focus(make_whole_body_scan(), LIVER_FOCUS_MM)
    ct = reverse_axes(scan.ct)
    foci = find_foci(replace(scan, ct=ct, suv=reverse_axes(scan.suv), lungs=segment_lungs(ct)))
    assert list_labels(foci) == sorted([*ORGAN_NAMES, "unexplained"])
    assert (foci[0].side, foci[0].region) == ("right", "abdomen")


@pytest.mark.parametrize(
    ("centre_mm", "suv_max", "side", "region"),
    [
        pytest.param((30, 20, 320), 20, "left", "head", id="in the brain"),
        pytest.param((-40, 10, 190), 8, "right", "neck", id="cervical node"),
        pytest.param((25, -20, 5), 8, "left", "chest", id="node above the heart"),
        pytest.param((90, -25, -45), 8, "left", "chest", id="against the ventricle"),
        pytest.param(LIVER_FOCUS_MM, 8, "right", "abdomen", id="liver"),
        pytest.param((62, 48, -163), 8, "left", "abdomen", id="adrenal gland"),
        pytest.param((-30, 20, -290), 8, "right", "abdomen", id="node beside a ureter"),
        pytest.param((0, 60, -260), 8, "midline", "abdomen", id="vertebra"),
        pytest.param((0, -60, -480), 8, "midline", "pelvis", id="pubis beside the bladder"),
        pytest.param((50, -25, -450), 8, "left", "pelvis", id="node beside the bladder"),
    ],
)
def test_metastasis_is_unexplained_and_listed_first(centre_mm, suv_max, side, region):
    foci = find_foci(add_focus(make_whole_body_scan(), centre_mm, suv_max))
    assert list_labels(foci) == sorted([*ORGAN_NAMES, "unexplained"])
    assert [(focus.side, focus.region) for focus in find_unexplained_near(foci[:1], centre_mm)] == [(side, region)]


@pytest.mark.parametrize("suv_max", [6, 12, 30])
def test_mass_against_heart_is_unexplained(suv_max):
    foci = find_foci(add_focus(make_whole_body_scan(), (102, -15, -35), suv_max, fwhm_mm=50))
    assert find_unexplained_near(foci, (102, -15, -35))


def test_solid_mass_at_position_of_bladder_is_unexplained():
    scan = make_whole_body_scan()
    ct = Volume(np.where(scan.ct.voxels == 8, 45, scan.ct.voxels), scan.ct.grid)
    assert find_unexplained_near(find_foci(replace(scan, ct=ct, lungs=segment_lungs(ct))), BLADDER_MM, 36)


def test_diffuse_marrow_is_one_entry_and_hides_no_hotter_focus():
    foci = find_foci(add_focus(make_whole_body_scan(marrow_suv=5.5), (0, 60, -260), 10))
    assert list_labels(foci) == sorted([*ORGAN_NAMES, "marrow", "unexplained"])
    assert find_unexplained_near(foci, (0, 60, -260))


def test_every_focus_is_listed_however_many_there_are():
    scan = make_whole_body_scan()
    centres_mm = list(product((-100, -50, 50, 100), (-40, 10), range(-390, -280, 25))) + [
        (x, y, z) for x, y, z in product((-110, -70, 70, 110), (-20, 30), (20, 50, 80))
    ]
    for centre_mm in centres_mm:
        scan = add_focus(scan, centre_mm, fwhm_mm=10)
    foci = find_foci(scan)
    assert len(centres_mm) > 60
    assert all(find_unexplained_near(foci, centre_mm) for centre_mm in centres_mm)


def test_nothing_is_physiological_for_another_tracer_or_without_lungs():
    scan = make_whole_body_scan()
    psma_scan = replace(scan, study=StudyUsed(suv=SUV_METHOD.model_copy(update={"tracer": "PSMA-1007"})))
    assert set(list_labels(find_foci(psma_scan))) == {"unexplained"}
    assert {(focus.physiological, focus.region) for focus in find_foci(replace(scan, lungs=None))} == {(None, None)}


def test_readers_labels_override_and_reorder():
    scan = add_focus(make_whole_body_scan(), LIVER_FOCUS_MM, 5.5, fwhm_mm=24)
    points = {focus.physiological: focus.suv_max_mm for focus in find_foci(scan)}
    labels = [
        FocusLabel(suv_max_mm=points[None], physiological="bowel"),
        FocusLabel(suv_max_mm=points["myocardium"], physiological=None),
    ]
    foci = find_foci(scan, focus_labels=labels)
    assert [(focus.physiological, focus.labelled_by) for focus in foci] == [
        (None, "reader"), ("urinary", "mcif"), ("brain", "mcif"), ("bowel", "reader"),
    ]  # fmt: skip


def test_focus_that_reader_calls_not_physiological_survives_higher_threshold():
    scan, hotter_liver = (
        add_focus(make_whole_body_scan(), LIVER_FOCUS_MM, 5.5, 24),
        LIVER.model_copy(update={"suv_mean": 3}),
    )
    label = FocusLabel(suv_max_mm=find_foci(scan)[0].suv_max_mm, physiological=None)
    assert not find_unexplained_near(find_foci(scan, hotter_liver), LIVER_FOCUS_MM)
    assert find_unexplained_near(find_foci(scan, hotter_liver, [label]), LIVER_FOCUS_MM)


@pytest.mark.parametrize("centre_mm", [LIVER_FOCUS_MM, (90, 65, -410), (50, -25, -450)], ids=["liver", "ilium", "node"])
def test_focus_below_lungs_leaves_list_when_it_becomes_lesion(centre_mm):
    scan = add_focus(make_whole_body_scan(), centre_mm, 10)
    focus = find_foci(scan)[0]
    result = measure_scan(scan, MeasurementRequest(at=[focus.suv_max_mm]), None, StageTimer()).result
    assert [(lesion.suv_max, lesion.site) for lesion in result.lesions] == [(focus.suv_max, "other")]
    assert (list_labels(result.other_uptake), result.other_uptake_z_range_mm) == (ORGAN_NAMES, (-592, 408))


def test_real_baseline_lists_nodes_ahead_of_organs(real_data):
    with open_study([real_data / "dicom/lung-baseline.zip"], Options()) as study:
        scan = load_scan_for_measurement(study)
    liver = measure_reference_regions(scan).liver
    foci = find_foci(scan, liver)
    assert list_labels(foci).count("unexplained") <= 10
    for node_mm in [(13.7, 35.5, -340.3), (41.0, 19.1, -337.0)]:
        (node,) = find_unexplained_near(foci, node_mm, 1)
        (frame,) = (frame for frame in scan.pair.ct.frames if frame.get("InstanceNumber") == node.image_number)
        assert (node.side, node.region, frame.position[2]) == ("left", "chest", pytest.approx(node_mm[2], abs=2))
    organs = {focus.physiological: focus for focus in foci}
    assert [organs[name].region for name in ORGAN_NAMES] == ["head", "chest", "pelvis"]
    assert organs["myocardium"].suv_max_mm == pytest.approx((52.0, 24.6, -425.3), abs=0.1)
    # The liver, a vertebra, the pubis, the left adrenal gland and a gluteal muscle, all model-labelled.
    for centre_mm in [(-100, 20, -500), (0, 50, -630), (-10, -5, -860), (38, 40, -530), (100, 100, -800)]:
        assert find_unexplained_near(find_foci(add_focus(scan, centre_mm), liver), centre_mm), centre_mm
