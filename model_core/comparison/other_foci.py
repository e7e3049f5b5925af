"""Compare the uptake outside the lesions, over the whole body. The images decide what is new, and not the lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from model_core.comparison.comparability import make_blocking_caveat
from model_core.comparison.registration import RigidTransform
from model_core.comparison.schemas import Caveat, NewFocus, PercistResponse
from model_core.comparison.sites import PointSite
from model_core.comparison.uptake import TimepointUptake, has_decreased
from model_core.measurement.other_uptake.hot_regions import ALWAYS_LISTED_SUV
from model_core.result import Focus, Point

NEW_FOCUS_CODE, REMAINING_FOCUS_CODE, UNSEARCHED_CODE = "new_other_uptake", "other_uptake_remains", "body_not_searched"
LUNG_COVERAGE_WARNING_CODES = "pet_partial_coverage", "lungs_cut_off"
MAX_FOCUS_CAVEATS = 5


@dataclass(frozen=True)
class FocusChange:
    """An unexplained focus of one study, and its site in the other."""

    focus: Focus
    site: PointSite

    @property
    def is_confirmed(self) -> bool:
        """Whether a reader has decided that the focus is not physiological."""
        return self.focus.labelled_by == "reader"


class FociComparison:
    def __init__(self, before: TimepointUptake, after: TimepointUptake, transform: RigidTransform) -> None:
        self._before, self._after, self._transform = before, after, transform
        self._changes = _list_changes(after, before, transform.inverse)

    @cached_property
    def new_changes(self) -> list[FocusChange]:
        """The follow-up's foci that are hotter than the baseline at their position, or that it does not cover."""
        return [change for change in self._changes if not change.site.is_in_view or change.site.is_hotter_than_other]

    def describe_new_foci(self) -> list[NewFocus]:
        return [
            NewFocus(
                **dict(change.focus),
                number=self._after.timepoint.get_focus_number(change.focus),
                site_mm=np.round(change.site.position_mm, 1).tolist(),
                site_suv_peak=change.site.other_suv_peak,
            )
            for change in self.new_changes
        ]

    def get_confirmed_sul_peaks(self) -> tuple[float, float]:
        """Return each study's highest SULpeak at the follow-up's foci that a reader has confirmed, or zero."""
        sites = [change.site for change in self._changes if change.is_confirmed]
        return (
            max((self._before.to_sul(site.other_suv_peak or 0) for site in sites), default=0.0),
            max((self._after.to_sul(site.own_suv_peak) for site in sites), default=0.0),
        )

    @property
    def has_confirmed_focus(self) -> bool:
        return any(change.is_confirmed for change in self._changes)

    def iter_caveats(self, response: PercistResponse, baseline_sul_peak: float) -> Iterator[Caveat]:
        yield from self._check_new_foci(response)
        if response != "PMD" and not self._after.timepoint.is_wholly_searched:
            yield make_blocking_caveat(
                UNSEARCHED_CODE,
                "The follow-up's result is from a release before 0.3.0, which kept only the chest, so a new "
                "metastasis elsewhere cannot be excluded. Analyse both studies again.",
            )
        if response == "CMR":
            yield from self._check_lung_coverage()
            yield from self._check_resolved_foci()
        elif response != "PMD":
            yield from self._check_uncovered_foci()
        if response == "PMR":
            yield from self._check_remaining_foci(baseline_sul_peak)

    def _check_new_foci(self, response: PercistResponse) -> Iterator[Caveat]:
        undecided = []
        for change in self.new_changes:
            if change.is_confirmed and change.site.has_listed_counterpart:
                detail = f"The follow-up's {describe_focus(change.focus, self._after)} is 30% hotter. That may be PMD."
                yield Caveat(code="lesion_grew", detail=detail)
            elif not (change.is_confirmed and change.site.is_in_view):
                undecided.append(change)
        for change in undecided[:MAX_FOCUS_CAVEATS]:
            if (site_peak := change.site.other_suv_peak) is None:
                finding = "may be new: the PET or the CT of one study does not cover its position"
            else:
                finding = f"is new or hotter: the baseline's SUVpeak there is about {site_peak:.1f}"
            yield Caveat(
                code=NEW_FOCUS_CODE,
                detail=f"The follow-up's {describe_focus(change.focus, self._after)} {finding}. "
                "A reader must decide whether it is physiological.",
                withholds_response=response != "PMD",
            )
        if (omitted_count := len(undecided) - MAX_FOCUS_CAVEATS) > 0:
            detail = f"The follow-up has {omitted_count} more such foci."
            yield Caveat(code=NEW_FOCUS_CODE, detail=detail, withholds_response=response != "PMD")

    def _check_lung_coverage(self) -> Iterator[Caveat]:
        follow_up, lung_points = self._after.timepoint, self._before.timepoint.sample_lung_points()
        if any(warning.code in LUNG_COVERAGE_WARNING_CODES for warning in follow_up.result.warnings) or (
            len(lung_points) and not follow_up.is_in_view(self._transform(lung_points))
        ):
            yield make_blocking_caveat(
                UNSEARCHED_CODE, "The follow-up does not cover the whole lungs, so it cannot show a complete response."
            )

    def _check_resolved_foci(self) -> Iterator[Caveat]:
        """A response is complete only if no unexplained focus of either study is avid in the follow-up."""
        if self._changes:
            detail = f"The follow-up has an unexplained {describe_focus(self._changes[0].focus, self._after)}."
            yield make_blocking_caveat(REMAINING_FOCUS_CODE, f"{detail} Unless it is physiological, this is not CMR.")
            return
        for change in _list_changes(self._before, self._after, self._transform):
            site_peak, name = change.site.other_site_peak, describe_focus(change.focus, self._before)
            if site_peak is None:
                detail = f"The follow-up does not cover the baseline's {name}."
            elif self._after.is_avid(site_peak) and not change.site.is_physiological_in_other:
                detail = f"The baseline's {name} still has an SUVpeak of about {site_peak:.1f}."
            else:
                continue
            yield make_blocking_caveat(REMAINING_FOCUS_CODE, f"{detail} Unless it is physiological, this is not CMR.")
            return

    def _check_uncovered_foci(self) -> Iterator[Caveat]:
        """An unexplained focus of the baseline may have progressed if the follow-up does not cover its position."""
        for change in _list_changes(self._before, self._after, self._transform):
            if change.site.other_site_peak is None:
                yield make_blocking_caveat(
                    REMAINING_FOCUS_CODE,
                    f"The follow-up does not cover the baseline's {describe_focus(change.focus, self._before)}. "
                    "Unless it is physiological, it may have progressed.",
                )
                return

    def _check_remaining_foci(self, baseline_sul_peak: float) -> Iterator[Caveat]:
        """Withhold a partial response if a persistent focus, counted as the hottest lesion, would not have one."""
        for change in self._changes:
            before = max(baseline_sul_peak, self._before.to_sul(change.site.other_suv_peak or 0))
            after = self._after.to_sul(change.site.own_suv_peak)
            if change not in self.new_changes and not change.is_confirmed and not has_decreased(before, after):
                yield make_blocking_caveat(
                    REMAINING_FOCUS_CODE,
                    f"The follow-up's {describe_focus(change.focus, self._after)} persists, and is hotter than its "
                    "lesions. Unless it is physiological, this is not PMR.",
                )
                return


def describe_focus(focus: Focus, uptake: TimepointUptake) -> str:
    number = uptake.timepoint.get_focus_number(focus)
    name, region = f"focus F{number}" if number else "focus", f"{focus.region}, " if focus.region else ""
    return f"{name} ({region}SUVmax {focus.suv_max:.1f} at {format_point(focus.suv_max_mm)})"


def format_point(point: Point) -> str:
    """Format `point` as the value of `mcif measure --at`."""
    return ",".join(str(round(value)) for value in point)


def _list_changes(own: TimepointUptake, other: TimepointUptake, to_other: RigidTransform) -> list[FocusChange]:
    return [
        FocusChange(focus, PointSite(focus.suv_max_mm, own, other, to_other))
        for focus in own.timepoint.foci
        if focus.physiological is None or _is_suspicious_marrow(focus)
    ]


def _is_suspicious_marrow(focus: Focus) -> bool:
    """Diffuse metastases are as uniform as reactive marrow, so only a reader can dismiss intense uptake."""
    return focus.physiological == "marrow" and focus.labelled_by != "reader" and focus.suv_max >= ALWAYS_LISTED_SUV
