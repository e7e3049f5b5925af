"""Responses of the phantom when its follow-up's PET is cut, cooled and shifted, measured with masks on the CT."""

from dataclasses import replace

import numpy as np
import pytest

from model_core.comparison.matching import match_lesions
from model_core.comparison.overview import Overview
from model_core.comparison.percist import assess_follow_up
from model_core.comparison.registration import IDENTITY
from model_core.comparison.timepoint import Timepoint
from model_core.imaging.geometry import Volume
from model_core.imaging.mask_geometry import shift_volume
from model_core.io.nifti import write_labels
from model_core.measurement.requests import MeasurementRequest
from model_core.phantom.chest import NODULES
from model_core.pipeline import StageTimer, measure_scan
from tests.measurement.scans import cut_pet, make_chest_scan, make_sphere_mask

LUNG_SUV = 0.4


@pytest.fixture(scope="module")
def compute_response(tmp_path_factory):
    """Return a function that compares the phantom with a follow-up that has the given PET and segmented nodules."""
    scan, directory = make_chest_scan(), tmp_path_factory.mktemp("masks")

    def measure_timepoint(suv, nodule_indices):
        mask_path = directory / f"{nodule_indices}.nii" if nodule_indices else None
        if mask_path and not mask_path.exists():
            labels = np.zeros(scan.ct.grid.shape, np.uint8)
            for index in nodule_indices:
                labels[make_sphere_mask(scan.ct.grid, NODULES[index].centre_mm, NODULES[index].radius_mm)] = index + 1
            write_labels(Volume(labels, scan.ct.grid), mask_path)
        analysis = measure_scan(replace(scan, suv=suv), MeasurementRequest(), mask_path, StageTimer())
        return Timepoint(analysis.result, Overview.from_scan(analysis.scan, analysis.labels, analysis.result))

    baseline = measure_timepoint(scan.suv, (0, 1))

    def compute(suv, nodule_indices=(0, 1)):
        follow_up = measure_timepoint(suv, nodule_indices)
        matching = match_lesions(baseline, follow_up, IDENTITY)
        return assess_follow_up(baseline, follow_up, matching, IDENTITY, []).to_percist()

    return compute


def cool_nodules(fractions):
    """Return the phantom's PET with each nodule's uptake above the lung's scaled by its entry in `fractions`."""
    suv = make_chest_scan().suv
    voxels = suv.voxels.copy()
    for nodule, fraction in zip(NODULES, fractions, strict=True):
        inside = make_sphere_mask(suv.grid, nodule.centre_mm, nodule.radius_mm + 9)
        voxels[inside] = LUNG_SUV + (voxels[inside] - LUNG_SUV) * fraction
    return Volume(voxels, suv.grid)


def get_blocking_codes(percist):
    return {caveat.code for caveat in percist.caveats if caveat.withholds_response}


def test_response_is_never_better_than_the_lesions_response(compute_response, full_run):
    for seed in range(200 if full_run else 8):
        rng = np.random.default_rng(seed)
        fractions = rng.choice([0, 0.3, 1, 1], 2)
        suv = shift_volume(cool_nodules(fractions), rng.uniform(-1, 1, 3) * (6, 6, 30) * (rng.random() < 0.8))
        if rng.random() < 0.5:
            suv = cut_pet(suv, rng.uniform(0, 130), is_padded=rng.random() < 0.5)
        response = compute_response(suv, [(0, 1), (0, 1), (0,), (1,), ()][rng.integers(5)]).response
        # The second nodule's SUVpeak is about 55% of the first's, so PMR needs only the first to cool.
        assert response != "PMR" or fractions[0] < 1, seed
        assert response != "CMR" or not fractions.any(), seed
        assert response != "PMD", seed


@pytest.mark.parametrize("nodule_indices", [(0, 1), ()], ids=["segmented", "unsegmented"])
@pytest.mark.parametrize(("fraction", "response"), [(0, "CMR"), (0.1, "PMR")], ids=["at background", "below the liver"])
def test_complete_response_needs_background_uptake(compute_response, fraction, response, nodule_indices):
    assert compute_response(cool_nodules([fraction] * 2), nodule_indices).response == response


@pytest.mark.parametrize(("is_padded", "nodule_indices"), [(False, (0, 1)), (True, ())])
def test_pet_that_ends_below_lesions_gives_no_response(compute_response, is_padded, nodule_indices):
    percist = compute_response(cut_pet(make_chest_scan().suv, -10, is_padded), nodule_indices)
    assert (percist.response, percist.sul_peak_change_percent, percist.follow_up_sul_peak) == (None, None, None)
    assert get_blocking_codes(percist) == {"lesion_not_covered"}


def test_offset_pet_gives_no_response(compute_response):
    percist = compute_response(shift_volume(make_chest_scan().suv, (0, 0, 30)))
    assert (percist.response, "uptake_beside_lesion" in get_blocking_codes(percist)) == (None, True)
