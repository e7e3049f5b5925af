"""One patient's real whole-body studies, ten weeks apart, with metastases inserted into the follow-up's PET."""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest
from scipy import ndimage

import mcif
from model_core.comparison.matching import match_lesions
from model_core.comparison.overview import MARGIN_MM, Overview, resample_suv
from model_core.comparison.percist import assess_follow_up
from model_core.comparison.registration import RigidTransform
from model_core.comparison.timepoint import Timepoint
from model_core.measurement.lesions import build_pet_label_map
from model_core.measurement.other_uptake import find_other_uptake
from tests.measurement.whole_body import insert_focus
from tests.python_api.synthetic_results import with_result_fields

# Model-labelled: the corners of a box in the follow-up's coordinates, and the range of the tissue's HU within it.
TISSUES = {
    "liver": ((-125, -30, -500), (-60, 50, -450), (90, 170)),
    "bone": ((-150, -60, -860), (150, 120, -200), (220, 3000)),
    "right adrenal": ((-52, 28, -510), (-38, 52, -475), (-120, 170)),
    "muscle": ((-180, 50, -870), (180, 140, -680), (35, 80)),
    "left adrenal": ((20, 20, -505), (42, 50, -475), (-120, 170)),
}


@pytest.fixture(scope="module")
def analyses(real_data):
    paths = (real_data / "dicom" / f"lung-{name}.zip" for name in ("baseline", "follow-up"))
    return [mcif.analyse(path, model="mcif-compact") for path in paths]


@pytest.fixture(scope="module")
def change(analyses):
    return mcif.compare(*analyses)


def assess_change(change, baseline, follow_up):
    transform = RigidTransform.from_alignment(change.alignment)
    return assess_follow_up(
        baseline, follow_up, match_lesions(baseline, follow_up, transform), transform, []
    ).to_percist()


def choose_position(ct, tissue, rng):
    low, high, (min_hu, max_hu) = TISSUES[tissue]
    ct = ct.crop(ct.grid.get_bounding_box(np.array([low, high], float)))
    indices = np.argwhere(ndimage.binary_erosion((ct.voxels > min_hu) & (ct.voxels < max_hu)))
    return ct.grid.to_points(rng.choice(indices, 1))[0]


def test_real_pair_gives_partial_response(change):
    assert (change.percist.response, change.percist.new_foci, len(change.pairs)) == ("PMR", [], 1)


def test_new_metastasis_never_gives_a_favourable_response(analyses, change, full_run):
    (baseline, follow_up), scan, result = change._timepoints, analyses[1].scan, analyses[1].result
    pet_labels = build_pet_label_map(result.lesions, scan.ct.grid, scan.suv.grid)
    missed_foci = []
    for seed, tissue in enumerate(islice(cycle(TISSUES), 60 if full_run else len(TISSUES))):
        rng = np.random.default_rng(seed)
        position_mm, fwhm_mm = choose_position(scan.coarse_ct, tissue, rng), rng.uniform(9, 24)
        seeded_scan = replace(scan, suv=insert_focus(scan.suv, position_mm, 8, fwhm_mm))
        overview = replace(follow_up.overview, suv=resample_suv(seeded_scan.suv, follow_up.overview.suv.grid))
        foci = find_other_uptake(seeded_scan, pet_labels, result.reference.liver)
        percist = assess_change(change, baseline, with_result_fields(Timepoint(result, overview), other_uptake=foci))
        distances_mm = [np.linalg.norm(position_mm - focus.suv_max_mm) for focus in percist.new_foci]
        if percist.response not in (None, "PMD") or min(distances_mm, default=np.inf) > 10:
            missed_foci.append((tissue, position_mm.round().tolist(), round(fwhm_mm), percist.response))
    assert missed_foci == []


def test_stored_chest_overview_cannot_show_that_the_body_is_clear(analyses, change):
    timepoints = []
    for analysis, timepoint in zip(analyses, change._timepoints, strict=True):
        overview, (low, high) = timepoint.overview, analysis.scan.lungs.z_range_mm
        first, last = np.searchsorted(overview.ct.grid.origins[:, 2], (low - MARGIN_MM, high + MARGIN_MM))
        box = slice(first, last), slice(0, overview.ct.grid.rows), slice(0, overview.ct.grid.columns)
        volumes = (volume.crop(box) for volume in (overview.ct, overview.suv, overview.labels, overview.landmarks))
        cropped = Timepoint(timepoint.result, Overview(*volumes, is_whole_study=False))
        timepoints.append(with_result_fields(cropped, other_uptake=[], other_uptake_z_range_mm=None))
    percist = assess_change(change, *timepoints)
    assert (percist.response, round(percist.sul_peak_change_percent)) == (
        None,
        round(change.percist.sul_peak_change_percent),
    )
    assert "body_not_searched" in {caveat.code for caveat in percist.caveats}
