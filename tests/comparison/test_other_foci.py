"""How uptake outside the lesions decides or withholds a response."""

from dataclasses import replace

import numpy as np
import pytest

from model_core.comparison.overview import Overview
from model_core.result import AnalysisWarning, PetAlignment
from tests.comparison.test_comparison import compute_response, get_caveat_codes
from tests.python_api.synthetic_results import Sphere, make_focus, make_timepoint, with_result_fields

CONFIRMED = {"labelled_by": "reader"}
DISMISSED = {"labelled_by": "reader", "physiological": "bowel"}
URINARY = {"labelled_by": "mcif", "physiological": "urinary"}
MARROW = {"labelled_by": "mcif", "physiological": "marrow"}
NEW, REMAINING = {"new_other_uptake"}, {"other_uptake_remains"}


@pytest.mark.parametrize(
    ("before", "after", "response", "caveats"),
    [
        pytest.param([], [make_focus(80, 4)], None, NEW, id="new"),
        pytest.param([], [make_focus(80, 4, **CONFIRMED)], "PMD", set(), id="new and confirmed"),
        pytest.param([], [make_focus(80, 9, **DISMISSED)], "PMR", set(), id="new and dismissed"),
        pytest.param([], [make_focus(80, 5, **MARROW)], "PMR", set(), id="reactive marrow"),
        pytest.param([], [make_focus(80, 12, **MARROW)], None, NEW, id="intense marrow"),
        pytest.param([], [make_focus(80, 12, **MARROW | CONFIRMED)], "PMR", set(), id="intense marrow, dismissed"),
        pytest.param([make_focus(80, 4)], [make_focus(80, 4)], "PMR", set(), id="persistent"),
        pytest.param([make_focus(80, 4, 6)], [make_focus(96, 4, 6)], "PMR", set(), id="displaced"),
        pytest.param([make_focus(80, 3)], [make_focus(80, 6)], None, NEW, id="hotter"),
        pytest.param([make_focus(80, 9)], [make_focus(80, 9)], None, REMAINING, id="persistent and hottest"),
        pytest.param([make_focus(80, 9)], [make_focus(80, 9, **CONFIRMED)], "SMD", set(), id="confirmed as the target"),
        pytest.param(
            [make_focus(96, 12, 6, **URINARY)], [make_focus(80, 8, 6)], None, NEW, id="beside an earlier ureter"
        ),
        pytest.param(
            [make_focus(95, 5, **URINARY)],
            [make_focus(95, 5, **URINARY), make_focus(81, 8, 4)],
            None,
            NEW,
            id="small, beside a kidney",
        ),
    ],
)
def test_focus_decides_partial_response(before, after, response, caveats):
    percist = compute_response(make_timepoint(Sphere(0, 10), *before), make_timepoint(Sphere(0, 5), *after))
    assert (percist.response, get_caveat_codes(percist)) == (response, caveats)


def test_baseline_images_decide_what_is_new_and_not_its_list():
    before = with_result_fields(make_timepoint(Sphere(0, 10), make_focus(80, 4)), other_uptake=[])
    percist = compute_response(before, make_timepoint(Sphere(0, 5), make_focus(80, 4), make_focus(-80, 4)))
    assert [(focus.number, focus.site_suv_peak) for focus in percist.new_foci] == [(2, 0.5)]
    assert (percist.response, "F2" in percist.reason) == (None, True)


def test_focus_beyond_the_follow_ups_ct_withholds_the_response():
    after = make_timepoint(Sphere(0, 5), make_focus(120, 16))
    overview, box = after.overview, (slice(0, 21), slice(0, 21), slice(0, 75))
    volumes = (volume.crop(box) for volume in (overview.ct, overview.suv, overview.labels, overview.landmarks))
    percist = compute_response(make_timepoint(Sphere(0, 10)), replace(after, overview=Overview(*volumes)))
    assert (percist.response, get_caveat_codes(percist), len(percist.new_foci)) == (None, NEW, 1)


@pytest.mark.parametrize(
    ("follow_up_suv", "label", "response"), [(5, {}, None), (10, {}, None), (15, {}, "PMD"), (5, DISMISSED, "PMR")]
)
def test_baseline_focus_outside_the_follow_up_withholds_the_response(follow_up_suv, label, response):
    before = make_timepoint(Sphere(0, 10), make_focus(120, 8, **label))
    after = make_timepoint(Sphere(0, follow_up_suv))
    after.overview.suv.voxels[:, :, 75:] = 0
    percist = compute_response(before, after)
    assert (percist.response, get_caveat_codes(percist)) == (response, set() if response else REMAINING)


def test_stored_result_is_searched_again():
    after = make_timepoint(Sphere(0, 5), make_focus(80, 9))
    stored = with_result_fields(after, other_uptake=[], other_uptake_z_range_mm=None)
    percist = compute_response(make_timepoint(Sphere(0, 10)), stored)
    assert (percist.response, [focus.number for focus in percist.new_foci]) == (None, [None])


def test_local_registration_follows_a_change_of_posture():
    before, after = (
        make_timepoint(Sphere(0, 10), make_focus(80, 6, 6)),
        make_timepoint(Sphere(0, 5), make_focus(104, 6, 6)),
    )
    assert compute_response(before, after).response is None
    after.overview.ct.voxels[:, :, 60:] = np.roll(after.overview.ct.voxels, 8, axis=2)[:, :, 60:]
    assert compute_response(before, after).response == "PMR"


def test_focus_is_not_new_when_the_pets_have_opposite_offsets():
    before, after = (
        make_timepoint(
            Sphere(0, suv),
            make_focus(80 + offset_mm, 4, 6),
            pet_alignment=PetAlignment(source="images", offset_mm=(offset_mm, 0, 0)),
        )
        for suv, offset_mm in ((10, -15), (5, 15))
    )
    assert compute_response(before, after).response == "PMR"


def test_lesion_with_offset_baseline_uptake_is_not_new():
    before = make_timepoint(Sphere(0, 10), make_focus(106, 6, 6), Sphere(80, 0.5, 6))
    percist = compute_response(before, make_timepoint(Sphere(0, 5), Sphere(80, 6, 6)))
    assert (percist.response, get_caveat_codes(percist)) == (None, {"uptake_beside_lesion"})


@pytest.mark.parametrize(
    ("after", "is_listed", "response"),
    [
        ([], True, "CMR"),
        ([make_focus(80, 3)], False, None),
        ([make_focus(80, 4, **DISMISSED)], True, "CMR"),
        ([make_focus(80, 4, **CONFIRMED)], True, "PMR"),
    ],
)
def test_complete_response_needs_foci_to_resolve(after, is_listed, response):
    follow_up = make_timepoint(*after) if is_listed else with_result_fields(make_timepoint(*after), other_uptake=[])
    assert compute_response(make_timepoint(Sphere(0, 10), make_focus(80, 5)), follow_up).response == response


@pytest.mark.parametrize("cause", ["focus", "lung", "pet_partial_coverage", "lungs_cut_off"])
def test_complete_response_needs_coverage(cause):
    before, after = make_timepoint(Sphere(0, 10), *[make_focus(120, 5)] * (cause == "focus")), make_timepoint()
    if cause == "lung":
        before.overview.ct.voxels[:] = -800
    if cause in ("focus", "lung"):
        after.overview.suv.voxels[:, :, 75:] = 0
    else:
        after = with_result_fields(after, warnings=[AnalysisWarning(code=cause, detail="")])
    percist = compute_response(before, after)
    assert (percist.response, get_caveat_codes(percist)) == (
        None,
        REMAINING if cause == "focus" else {"body_not_searched"},
    )
