from functools import partial

import pytest

from model_core.comparison.timeline import build_timeline
from model_core.comparison.timeline_schemas import MAX_TIMELINE_STUDIES
from model_core.errors.cohorts import DifferentPatientsError
from model_core.errors.commands import InvalidOptionError
from model_core.outputs.timeline_image import draw_timeline
from model_core.result import AnalysisWarning
from tests.python_api.synthetic_results import Sphere, make_focus, make_timepoint, with_result_fields

CONFIRMED = {"labelled_by": "reader"}


def make_series(*studies):
    """Return a timepoint for each list of spheres, a month apart."""
    return [make_timepoint(*spheres, study_date=f"2025-{month:02}-01") for month, spheres in enumerate(studies, 1)]


def make_loaders(timepoints):
    return [partial(timepoints.__getitem__, index) for index in range(len(timepoints))]


def list_responses(timeline):
    return [study.percist.response for study in timeline.studies[1:]]


@pytest.mark.parametrize(
    ("studies", "responses"),
    [
        pytest.param([[Sphere(0, 25.1)], [Sphere(0, 5.6)], [Sphere(0, 7)]], ["PMR", "PMR"], id="small rise"),
        pytest.param([[Sphere(0, 20)], [Sphere(0, 0.5)], [Sphere(0, 1.9)]], ["CMR", "PMR"], id="rise below the liver"),
        pytest.param(
            [[Sphere(0, suv)] for suv in (20, 5, 6, 7.2)], ["PMR", "PMR", "PMD"], id="gradual rise from the nadir"
        ),
        pytest.param([[Sphere(0, 20)], [], [Sphere(0, 4)]], ["CMR", "PMD"], id="recurrence"),
        pytest.param([[Sphere(0, 20)], [], [make_focus(0, 4)]], ["CMR", "PMD"], id="unsegmented recurrence"),
        pytest.param(
            [
                [Sphere(0, 20), Sphere(80, 9)],
                [Sphere(0, 8), Sphere(80, 4)],
                [Sphere(0, 9)],
                [Sphere(0, 9), Sphere(80, 4)],
                [Sphere(0, 9), Sphere(80, 4)],
            ],
            ["PMR", "PMR", "PMD", "PMD"],
            id="second lesion returns after the nadir",
        ),
        pytest.param(
            [[Sphere(0, 20), make_focus(80, 6)], [Sphere(0, 8)], [Sphere(0, 8), make_focus(80, 6)]],
            ["PMR", None],
            id="focus returns",
        ),
        pytest.param(
            [[Sphere(0, 20), make_focus(80, 6)], [Sphere(0, 8)], [Sphere(0, 8), make_focus(80, 6, **CONFIRMED)]],
            ["PMR", "PMD"],
            id="confirmed focus returns",
        ),
        pytest.param(
            [[Sphere(0, 25)], [Sphere(0, 5), make_focus(80, 4)], [Sphere(0, 14), make_focus(80, 4)]],
            [None, "PMD"],
            id="nadir with an undecided focus",
        ),
    ],
)
def test_progression_is_judged_from_the_nadir(studies, responses):
    assert list_responses(build_timeline(make_loaders(make_series(*studies)))) == responses


def test_studies_are_sorted_and_lesions_tracked_through_a_gap():
    first, second, third = make_series(
        [Sphere(0, 25.1), Sphere(80, 9)], [Sphere(0, 5.6)], [Sphere(-80, 4), Sphere(83, 5), Sphere(2, 14.1)]
    )
    timeline = build_timeline(loaders := make_loaders([third, first, second]))
    assert [(study.input_index, study.sul_peak, study.nadir_date) for study in timeline.studies] == [
        (1, 25.1, None),
        (2, 5.6, "2025-01-01"),
        (0, 14.1, "2025-02-01"),
    ]
    last = timeline.studies[-1]
    assert (last.percist.response, last.baseline_date, round(last.nadir_change_percent)) == ("PMD", "2025-01-01", 152)
    assert [
        [item.lesion.id if item.lesion else item.status for item in lesion.observations] for lesion in timeline.lesions
    ] == [
        [1, 1, 3],
        [2, "absent", 2],
        ["absent", "absent", 1],
    ]
    assert draw_timeline(timeline, loaders).width == 1280


@pytest.mark.parametrize(("last_suv", "response"), [(14.1, None), (6, "PMR")])
@pytest.mark.parametrize("cause", ["warning", "protocol"])
def test_incomparable_study_is_never_the_nadir(cause, last_suv, response):
    series = make_series([Sphere(0, 25.1)], [Sphere(0, 5.6)], [Sphere(0, last_suv)])
    if cause == "warning":
        series[1] = with_result_fields(series[1], warnings=[AnalysisWarning(code="unusual_suv", detail="")])
    else:
        series[1] = make_timepoint(Sphere(0, 5.6), study_date="2025-02-01", method={"uptake_minutes": 90})
    timeline = build_timeline(make_loaders(series))
    last = timeline.studies[-1]
    assert (list_responses(timeline), last.nadir_index) == ([None, response], 0)
    assert ("nadir_not_comparable" in {caveat.code for caveat in last.percist.caveats}) == (response is None)


def test_undated_studies_keep_their_order():
    series = [make_timepoint(Sphere(0, suv), study_date=date) for suv, date in ((20, "2025-03-01"), (5, None))]
    assert list_responses(build_timeline(make_loaders(series))) == ["PMR"]


def test_any_two_different_patients_are_rejected():
    series = [make_timepoint(method={"patient_sex": sex}) for sex in ("O", "F", "M")]
    with pytest.raises(DifferentPatientsError):
        build_timeline(make_loaders(series))


def test_too_many_studies_are_rejected_before_loading():
    with pytest.raises(InvalidOptionError, match=str(MAX_TIMELINE_STUDIES)):
        build_timeline([pytest.fail] * (MAX_TIMELINE_STUDIES + 1))
