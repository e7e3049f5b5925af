"""Follow one patient through several studies, and judge each against the baseline and the earlier studies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import combinations

from model_core.comparison.comparability import check_same_patient, check_studies
from model_core.comparison.findings import Findings
from model_core.comparison.matching import match_lesions
from model_core.comparison.percist import assess_follow_up
from model_core.comparison.pipeline import build_comparison, describe_result
from model_core.comparison.progression import History
from model_core.comparison.registration import IDENTITY, RigidTransform, register_rigid
from model_core.comparison.schemas import Alignment, Caveat, Comparison
from model_core.comparison.timeline_schemas import MAX_TIMELINE_STUDIES, Timeline, TrackedLesion
from model_core.comparison.timepoint import Timepoint
from model_core.comparison.tracking import Track, extend_tracks
from model_core.errors.commands import InvalidOptionError

CACHED_TIMEPOINT_COUNT = 3  # a whole-body timepoint takes about 70 MB

type TimepointLoader = Callable[[], Timepoint]


def build_timeline(loaders: Sequence[TimepointLoader], allow_different_patients: bool = False) -> Timeline:
    """Build the timeline of the studies that `loaders` return. Only a few are in memory at any time."""
    if not 2 <= len(loaders) <= MAX_TIMELINE_STUDIES:
        raise InvalidOptionError(f"A timeline needs 2 to {MAX_TIMELINE_STUDIES} studies, but got {len(loaders)}.")
    series = _StudySeries(loaders, allow_different_patients)
    tracks: list[Track] = []
    for index in range(len(loaders)):
        extend_tracks(tracks, index, series.load(index), series.register(index).inverse)
    lesions = [TrackedLesion(id=number, observations=[]) for number in range(1, len(tracks) + 1)]
    history = History(lesions, series.assess_studies)
    for index, input_index in enumerate(series.input_indices):
        timepoint = series.load(index)
        for lesion, track in zip(lesions, tracks, strict=True):
            lesion.observations.append(track.observe(index, timepoint, series.registrations[index].transform))
        history.add_study(timepoint, describe_result(timepoint), input_index, series.registrations[index].alignment)
    return Timeline(created_at=datetime.now(UTC), studies=history.studies, lesions=lesions)


def compare_first_with_last(first: Timepoint, last: Timepoint, timeline: Timeline) -> Comparison:
    """Compare the first and the last study of `timeline`, with the response that the whole series gives."""
    study = timeline.studies[-1]
    assert study.alignment is not None
    matching = match_lesions(first, last, RigidTransform.from_alignment(study.alignment))
    return build_comparison(first, last, study.alignment, matching, study.percist)


@dataclass(frozen=True)
class _Registration:
    transform: RigidTransform = IDENTITY  # from the baseline
    alignment: Alignment | None = None


class _StudySeries:
    """The studies of one patient in date order. Each is registered once, to the baseline."""

    def __init__(self, loaders: Sequence[TimepointLoader], allow_different_patients: bool) -> None:
        self._load_input = lru_cache(CACHED_TIMEPOINT_COUNT)(lambda input_index: loaders[input_index]())
        timepoints = map(self._load_input, range(len(loaders)))
        headers = [(timepoint.result.study.study_date, timepoint.patient) for timepoint in timepoints]
        dates = [date for date, _ in headers if date]
        self.input_indices = list(range(len(loaders)))
        if len(dates) == len(loaders):
            self.input_indices.sort(key=dates.__getitem__)
        patients = [headers[input_index][1] for input_index in self.input_indices]
        self._patient_caveats: dict[tuple[int, int], list[Caveat]] = {
            (first, second): list(check_same_patient(patients[first], patients[second], allow_different_patients))
            for first, second in combinations(range(len(loaders)), 2)
        }
        self.registrations: dict[int, _Registration] = {0: _Registration()}

    def load(self, index: int) -> Timepoint:
        return self._load_input(self.input_indices[index])

    def register(self, index: int) -> RigidTransform:
        if index:
            alignment = register_rigid(self.load(0).overview, self.load(index).overview)
            self.registrations[index] = _Registration(RigidTransform.from_alignment(alignment), alignment)
        return self.registrations[index].transform

    def assess_studies(self, reference_index: int, index: int) -> Findings:
        """Compare the study at `index` with the earlier one at `reference_index`."""
        reference, follow_up = self.load(reference_index), self.load(index)
        first, second = self.registrations[reference_index], self.registrations[index]
        transform = RigidTransform(second.transform.matrix @ first.transform.inverse.matrix)
        correlation = min(alignment.correlation for alignment in (first.alignment, second.alignment) if alignment)
        caveats = [*self._patient_caveats[reference_index, index], *check_studies(reference, follow_up, correlation)]
        matching = match_lesions(reference, follow_up, transform)
        return assess_follow_up(reference, follow_up, matching, transform, caveats)
