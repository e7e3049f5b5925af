from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from model_core.comparison.comparability import check_same_patient, check_studies
from model_core.comparison.matching import match_lesions
from model_core.comparison.overview import Overview
from model_core.comparison.percist import assess_follow_up
from model_core.comparison.registration import IDENTITY, RigidTransform, register_rigid
from model_core.comparison.schemas import Comparison
from model_core.errors.cohorts import DifferentPatientsError
from model_core.imaging.geometry import Volume
from model_core.imaging.resampling import resample
from model_core.phantom.chest import phantom
from model_core.result import PEAK_METHOD, SUV_AFFECTING_WARNING_CODES, AnalysisWarning, ModelUsed, Review
from tests.python_api.synthetic_results import Sphere, make_timepoint, with_result_fields


def compute_response(baseline, follow_up):
    matching = match_lesions(baseline, follow_up, IDENTITY)
    return assess_follow_up(baseline, follow_up, matching, IDENTITY, []).to_percist()


def get_caveat_codes(percist):
    return {caveat.code for caveat in percist.caveats}


@pytest.mark.parametrize(
    ("before", "after", "response", "change", "caveats"),
    [
        ([Sphere(0, 10)], [Sphere(0, 7)], "PMR", -30, set()),
        ([Sphere(0, 10)], [Sphere(0, 7.1)], "SMD", -29, set()),
        ([Sphere(0, 10)], [Sphere(0, 12.9)], "SMD", 29, set()),
        ([Sphere(0, 10)], [Sphere(0, 13)], "PMD", 30, set()),
        ([Sphere(0, 10)], [Sphere(0, 2)], "PMR", -80, set()),
        ([Sphere(0, 10)], [Sphere(0, 0.7)], "CMR", -93, set()),
        ([Sphere(0, 10)], [], "CMR", -95, set()),
        pytest.param(
            [Sphere(0, 10), Sphere(80, 8)], [Sphere(0, 3), Sphere(80, 8)], "SMD", -20, set(), id="another target"
        ),
        pytest.param([Sphere(0, 10)], [Sphere(0, 5), Sphere(80, 4)], "PMD", -50, set(), id="new and avid"),
        pytest.param(
            [Sphere(0, 10), Sphere(80, 1)], [Sphere(0, 5), Sphere(80, 4)], "PMD", -50, set(), id="cold, then avid"
        ),
        pytest.param([Sphere(0, 10)], [Sphere(0, 5), Sphere(80, 1.9)], "PMR", -50, set(), id="new but not avid"),
        pytest.param(
            [Sphere(0, 10), Sphere(80, 4, is_segmented=False)],
            [Sphere(0, 5), Sphere(80, 4)],
            "PMR",
            -50,
            {"uptake_without_partner"},
            id="missed at baseline",
        ),
        pytest.param(
            [Sphere(0, 10)],
            [Sphere(0, 9, is_segmented=False)],
            "SMD",
            -10,
            {"uptake_without_partner"},
            id="missed at follow-up",
        ),
        pytest.param(
            [Sphere(0, 10, 28)],
            [Sphere(-15, 5), Sphere(18, 4, 8)],
            "PMR",
            -50,
            {"uptake_without_partner"},
            id="split lesion",
        ),
        pytest.param(
            [Sphere(0, 10)],
            [Sphere(0, 5), Sphere(80, 9, is_segmented=False)],
            None,
            -50,
            {"new_other_uptake"},
            id="new node",
        ),
        pytest.param(
            [Sphere(0, 10), Sphere(80, 9, is_segmented=False)],
            [Sphere(80, 9, is_segmented=False)],
            None,
            -95,
            {"other_uptake_remains"},
            id="persistent node",
        ),
        pytest.param(
            [Sphere(0, 20), Sphere(80, 4)], [Sphere(0, 10), Sphere(80, 8)], "PMR", -50, {"lesion_grew"}, id="mixed"
        ),
        pytest.param(
            [Sphere(0, 10), Sphere(300, 6)], [Sphere(0, 5)], None, None, {"lesion_not_covered"}, id="out of view"
        ),
        pytest.param([Sphere(0, 3.3)], [Sphere(0, 6.6)], None, 100, {"not_measurable"}, id="low uptake"),
        pytest.param([], [], None, None, {"not_measurable"}, id="no lesions"),
    ],
)
def test_percist_response_depends_on_lesion_changes(before, after, response, change, caveats):
    percist = compute_response(make_timepoint(*before), make_timepoint(*after))
    assert (percist.response, percist.sul_peak_change_percent, get_caveat_codes(percist)) == (response, change, caveats)


MODEL = ModelUsed(name="any", version="1", sha256="0", precision="int8", provider="any")
REVIEW = Review(predecessor_uid="1.1", rejected=[])


@pytest.mark.parametrize(
    ("hu", "fields", "response"),
    [
        (-800, {"model": MODEL}, "PMD"),
        (-800, {}, None),
        (-800, {"review": REVIEW}, None),
        (40, {"model": MODEL}, None),
        (40, {"review": REVIEW}, None),
    ],
)
def test_unsegmented_new_focus_is_progression_or_awaits_a_reader(hu, fields, response):
    before, after = make_timepoint(Sphere(0, 10)), make_timepoint(Sphere(0, 5), Sphere(80, 9, is_segmented=False))
    before.overview.ct.voxels[:] = after.overview.ct.voxels[:] = hu
    percist = compute_response(before, with_result_fields(after, **fields))
    assert (percist.response, get_caveat_codes(percist)) == (response, {"new_other_uptake"})


@pytest.mark.parametrize("fields", [{}, {"review": REVIEW}])
def test_focus_outside_baseline_pet_awaits_a_reader(fields):
    before, after = make_timepoint(Sphere(0, 10)), make_timepoint(Sphere(0, 5), Sphere(120, 9, is_segmented=False))
    before.overview.suv.voxels[:, :, 80:] = 0
    percist = compute_response(before, with_result_fields(after, **fields))
    assert (percist.response, get_caveat_codes(percist)) == (None, {"new_other_uptake"})
    assert ("does not cover" in percist.reason, percist.new_foci[0].site_suv_peak) == (True, None)


@pytest.mark.parametrize(("liver", "response"), [(2.0, "CMR"), (1.7, "PMR")])
@pytest.mark.parametrize("is_segmented", [True, False])
def test_complete_response_has_one_threshold_whether_segmented_or_not(liver, response, is_segmented):
    after = make_timepoint(*[Sphere(0, 1.8)] * is_segmented, liver=liver)
    after.overview.suv.voxels[:] = 1.8
    assert compute_response(make_timepoint(Sphere(0, 10), liver=liver), after).response == response


def test_persistent_neighbour_does_not_withhold_response():
    node = Sphere(35, 9, 8, is_segmented=False, physiological="myocardium")
    assert compute_response(make_timepoint(Sphere(0, 10), node), make_timepoint(Sphere(0, 5), node)).response == "PMR"


@pytest.mark.parametrize("code", [*SUV_AFFECTING_WARNING_CODES, "tracer_uncertain", "lossy_ct"])
def test_suv_warning_withholds_response(code):
    before = with_result_fields(make_timepoint(Sphere(0, 10)), warnings=[AnalysisWarning(code=code, detail="")])
    after = make_timepoint(Sphere(0, 5))
    caveats = list(check_studies(before, after, correlation=1))
    percist = assess_follow_up(before, after, match_lesions(before, after, IDENTITY), IDENTITY, caveats).to_percist()
    assert (percist.response, get_caveat_codes(percist)) == ("PMR" if code == "lossy_ct" else None, {code})


def test_suv_peaks_of_two_methods_are_never_compared():
    before, after = make_timepoint(Sphere(0, 10)), make_timepoint(Sphere(0, 5), method={"peak_method": PEAK_METHOD})
    percist, (pair,) = compute_response(before, after), match_lesions(before, after, IDENTITY).pairs
    assert (percist.response, get_caveat_codes(percist)) == (None, {"peak_methods_differ"})
    changes = pair.change_percent
    assert (percist.sul_peak_change_percent, changes.suv_peak, changes.sul_peak) == (None, None, None)
    assert changes.suv_max == -50


def test_table_tells_unsegmented_from_resolved_lesions():
    before = make_timepoint(Sphere(-80, 10), Sphere(0, 9), Sphere(80, 8))
    matching = match_lesions(before, make_timepoint(Sphere(-80, 5), Sphere(0, 9, is_segmented=False)), IDENTITY)
    rows = Comparison.model_construct(pairs=matching.pairs, new=[], gone=matching.resolved).format_table_rows()
    assert [row[0] for row in rows] == ["1 → 1", "2 not segmented in follow-up", "3 gone"]
    assert rows[0][-1] == "10.0 → 5.0 (-50%)"


def test_response_requires_both_relative_and_absolute_change():
    assert (
        compute_response(make_timepoint(Sphere(0, 2), liver=1), make_timepoint(Sphere(0, 1.3), liver=1)).response
        == "SMD"
    )


@pytest.mark.parametrize(
    ("differences", "response", "caveats"),
    [
        ({"method": {"uptake_minutes": 75}}, "PMR", set()),
        ({"method": {"uptake_minutes": 90}}, None, {"uptake_times_differ"}),
        ({"method": {"uptake_minutes": 49}}, None, {"uptake_time_short"}),
        ({"method": {"uptake_minutes": None}}, "PMR", {"protocol_unstated"}),
        ({"method": {"injected_dose_bq": 3.7e8}}, None, {"doses_differ"}),
        ({"method": {"tracer": "PSMA"}}, None, {"not_fdg"}),
        ({"method": {"lean_mass_kg": None}}, None, {"no_sul"}),
        ({"pet_scanner": "Another"}, None, {"scanners_differ"}),
        ({"pet_reconstruction": "PSF"}, None, {"reconstructions_differ"}),
        ({"liver": 2.35}, None, {"references_differ"}),
        ({"liver": None}, "PMR", {"blood_pool_reference"}),
        ({"liver": None, "blood_pool": None}, None, {"no_reference"}),
    ],
)
def test_unmet_percist_condition_suppresses_response(differences, response, caveats):
    percist = compute_response(make_timepoint(Sphere(0, 10)), make_timepoint(Sphere(0, 5), **differences))
    assert (percist.response, get_caveat_codes(percist)) == (response, caveats)


def test_lesions_match_by_position_and_size_regardless_of_id():
    before = make_timepoint(Sphere(-25, 5, 6), Sphere(0, 5, 9), Sphere(120, 5, 1))
    after = make_timepoint(Sphere(130, 5, 1), Sphere(28, 5, 6), Sphere(3, 5, 9))
    pairing = match_lesions(before, after, IDENTITY)
    assert [(pair.baseline.id, pair.follow_up.id) for pair in pairing.pairs] == [(2, 3), (3, 1)]
    assert ([lesion.id for lesion in pairing.resolved], [lesion.id for lesion in pairing.new]) == ([1], [2])


@pytest.mark.parametrize(
    ("other", "code", "withholds_response"),
    [
        ({"patient_id": "B"}, "different_patients", True),
        ({"method": {"patient_sex": "F"}}, "different_patients", True),
        ({"patient_id": None}, "patient_unstated", False),
        ({"patient_id": "Anonymous"}, "patient_unstated", False),
    ],
)
def test_different_or_unstated_patients_are_rejected_unless_allowed(other, code, withholds_response):
    patients = make_timepoint(method={"patient_sex": "M"}).patient, make_timepoint(**other).patient
    with pytest.raises(DifferentPatientsError):
        list(check_same_patient(*patients, False))
    (caveat,) = check_same_patient(*patients, True)
    assert (caveat.code, caveat.withholds_response) == (code, withholds_response)


@pytest.mark.parametrize(
    ("birth_date", "sex", "is_same"),
    [("19500101", "M", True), ("1950.01.01", "O", True), ("", "", True), ("19000101", "M", True),
     ("19600101", "M", False), ("19500101", "F", False)],
)  # fmt: skip
def test_birth_date_and_sex_distinguish_patients_with_one_id(birth_date, sex, is_same, tmp_path):
    timepoint, patients = make_timepoint(), []
    for attributes in ({"birth_date": "19500101", "sex": "M"}, {"birth_date": birth_date, "sex": sex}):
        replace(timepoint.overview, **attributes).save(tmp_path / "overview.npz")
        with (tmp_path / "overview.npz").open("rb") as file:
            patients.append(replace(timepoint, overview=Overview.load(file)).patient)
    assert [caveat.code for caveat in check_same_patient(*patients, True)] == ["different_patients"] * (not is_same)


@cache
def make_chest_overview():
    ct = phantom()[0]
    ct = resample(ct, ct.grid.to_upright(6, 6), -1000)
    return Overview(ct, ct, ct, Volume(ct.voxels > -900, ct.grid))


@pytest.mark.parametrize("seed", range(3))
def test_registration_recovers_rigid_transform_from_cropped_translated_chest(seed):
    rng, grid = np.random.default_rng(seed), make_chest_overview().ct.grid
    patient_transform = RigidTransform.from_rotation_about(np.zeros(3), rng.uniform(-6, 6, 3), rng.uniform(-25, 25, 3))
    table_transform = RigidTransform.from_rotation_about(np.zeros(3), np.zeros(3), rng.uniform(-1000, 1000, 3))
    cropped_grid = grid.crop((slice(12, len(grid.origins) - 4), slice(0, grid.rows), slice(0, grid.columns)))
    voxels = resample(
        Volume(make_chest_overview().ct.voxels, patient_transform.transform_grid(grid)), cropped_grid, -1000
    ).voxels
    alignment = register_rigid(
        make_chest_overview(),
        replace(make_chest_overview(), ct=Volume(voxels, table_transform.transform_grid(cropped_grid))),
    )
    points = rng.uniform(-80, 80, (50, 3))
    assert (
        np.abs(
            RigidTransform(np.array(alignment.baseline_to_follow_up))(points)
            - table_transform(patient_transform(points))
        ).max()
        < 4
    )
