"""Propose a response category under PERCIST 1.0 (Wahl et al., J Nucl Med 2009;50:122S). Thresholds are in SUL."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from model_core.comparison.comparability import (
    check_lesion_coverage,
    check_protocols,
    has_same_peak_method,
    make_blocking_caveat,
)
from model_core.comparison.findings import NOT_MEASURABLE_CODE, Findings
from model_core.comparison.matching import LesionMatching
from model_core.comparison.other_foci import (
    FociComparison,
    describe_focus,
    format_point,
)
from model_core.comparison.registration import RigidTransform
from model_core.comparison.schemas import Caveat, NewFocus, PercistResponse, Unpaired
from model_core.comparison.sites import SPILL_OUT_MM, LesionSite, PointSite
from model_core.comparison.timepoint import Timepoint
from model_core.comparison.uptake import TimepointUptake, has_decreased, has_increased
from model_core.result import UNCOVERED_WARNING_CODE

MAX_REFERENCE_CHANGE_FRACTION, MAX_REFERENCE_CHANGE_SUL = 0.2, 0.3
MAX_TLG_GROWTH_PERCENT = 75
# A baseline lesion is measurable at factor × reference mean + 2 SD. The regions are in order of preference.
MEASURABLE_FACTORS = {"liver": 1.5, "blood_pool": 2.0}


def assess_follow_up(
    baseline: Timepoint,
    follow_up: Timepoint,
    matching: LesionMatching,
    transform: RigidTransform,
    caveats: list[Caveat],
) -> Findings:
    """Classify the response. The caveats of the result are `caveats` plus those found here."""
    caveats, timepoints = list(caveats), (baseline, follow_up)
    peaks = [timepoint.max_sul_peak for timepoint in timepoints]
    classification: tuple[PercistResponse, str] | None = None
    new_foci: list[NewFocus] = []
    if not all(timepoint.overview.has_pet for timepoint in timepoints):
        caveats.append(make_blocking_caveat("no_pet", "A study has no PET, so only sizes are compared."))
    else:
        caveats += check_protocols(baseline.result.study, follow_up.result.study)
        methods = [method for timepoint in timepoints if (method := timepoint.result.study.suv) and method.lean_mass_kg]
        if uncovered := list(check_lesion_coverage(baseline, follow_up)):
            caveats += uncovered
        elif len(methods) < len(timepoints):
            detail = "SUL needs the weight, height and sex. Analyse again with patient_height_m and patient_sex."
            caveats.append(make_blocking_caveat("no_sul", detail))
        elif region := _find_common_reference(baseline, follow_up):
            before, after = (
                TimepointUptake(timepoint, method, getattr(timepoint.result.reference, region))
                for timepoint, method in zip(timepoints, methods, strict=True)
            )
            assessment = PercistAssessment(before, after, region, matching, transform)
            peaks, classification = assessment.get_known_peaks(), assessment.classification
            caveats += assessment.iter_caveats()
            new_foci = assessment.foci.describe_new_foci()
        else:
            caveats.append(
                make_blocking_caveat(
                    "no_reference", "Neither the liver nor the blood pool was measured in both studies."
                )
            )
    return Findings(
        classification,
        peaks,
        caveats,
        new_foci,
        has_same_peak_method=has_same_peak_method(baseline.result.study, follow_up.result.study),
        is_reviewed=baseline.result.is_reviewed and follow_up.result.is_reviewed,
    )


class PercistAssessment:
    """Applies the PERCIST rules to two studies that have a SULpeak for every lesion and a common reference region.

    A lesion may be present without being segmented. An unmatched lesion therefore counts as new only if the baseline
    uptake at its position is lower, and as resolved only if the follow-up has background uptake there.
    """

    def __init__(
        self,
        before: TimepointUptake,
        after: TimepointUptake,
        region: str,
        matching: LesionMatching,
        transform: RigidTransform,
    ) -> None:
        self._before, self._after = before, after
        self._region, self._matching, self._transform = region, matching, transform
        self._sites_in_follow_up = [LesionSite(lesion, before, after, transform) for lesion in before.avid_lesions]
        self._sites_in_baseline = [
            LesionSite(lesion, after, before, transform.inverse) for lesion in after.avid_lesions
        ]
        self._new = _get_avid_site_peaks(after, matching.new)
        self._resolved = _get_avid_site_peaks(before, matching.resolved)
        self.foci = FociComparison(before, after, transform)
        focus_peaks = self.foci.get_confirmed_sul_peaks()
        self._peaks = (
            max(_compute_target_sul_peak(before, self._new), focus_peaks[0]),
            max(_compute_target_sul_peak(after, self._resolved), focus_peaks[1]),
        )

    def get_known_peaks(self) -> list[float | None]:
        """Return each study's target SULpeak, or None if it does not cover every avid lesion of the other."""
        return [
            peak if all(site.is_in_view for site in sites) else None
            for peak, sites in zip(self._peaks, (self._sites_in_baseline, self._sites_in_follow_up), strict=True)
        ]

    @cached_property
    def classification(self) -> tuple[PercistResponse, str]:
        """The response category and the reason for it."""
        if reason := self._new_lesion_reason:
            return "PMD", reason
        before, after = self._peaks
        # A rise that stays within normal uptake is not progression.
        response = _classify_change(before, after if after > self._after.compute_threshold() else min(before, after))
        if (
            response != "PMD"
            and after <= self._after.compute_threshold(sd_factor=0)
            and not self.foci.has_confirmed_focus
            and all(site.is_at_background() for site in self._sites_in_follow_up)
        ):
            return "CMR", f"No lesion is left above the {self._region.replace('_', ' ')} or its surrounding tissue."
        return response, f"The hottest lesion's SULpeak went from {before:.1f} to {after:.1f}."

    def iter_caveats(self) -> Iterator[Caveat]:
        yield from self._check_site_coverage()
        yield from self._check_references()
        yield from self._check_displaced_uptake()
        yield from self._check_unmatched_lesions()
        yield from self._check_growing_lesions()
        yield from self.foci.iter_caveats(self.classification[0], self._peaks[0])

    @cached_property
    def _new_lesion_reason(self) -> str | None:
        if self._appeared_ids:
            return f"The follow-up has a new avid lesion: {', '.join(map(str, self._appeared_ids))}."
        for change in self.foci.new_changes:
            if not change.site.is_in_view or change.site.has_listed_counterpart:
                continue
            name = describe_focus(change.focus, self._after)
            if change.is_confirmed:
                return f"The follow-up has a new {name}, which a reader found not to be physiological."
            # A reader who supplied the masks may have left a focus out on purpose.
            if (
                not self._after.timepoint.result.is_reviewed
                and self._before.timepoint.is_clear_lung_at(change.site.ct_position_mm)
                and not self._before.is_avid(change.site.other_suv_peak or 0)
                and not any(site.is_near(change.focus.suv_max_mm) for site in self._sites_in_follow_up)
            ):
                return f"The follow-up has a new {name} in the lung."
        return None

    @cached_property
    def _appeared_ids(self) -> list[int]:
        """The follow-up's avid lesions that have no avid match, and are hotter than the baseline at their maximum."""
        avid_ids = {lesion.id for lesion in self._before.avid_lesions}
        matches = {pair.follow_up.id: pair.baseline for pair in self._matching.pairs}
        appeared_ids = []
        for lesion in self._after.avid_lesions:
            if (match := matches.get(lesion.id)) and match.id in avid_ids:
                continue
            point = lesion.suv_max_mm or lesion.centroid_mm
            site_peak = PointSite(point, self._after, self._before, self._transform.inverse).other_suv_peak
            if site_peak is not None and lesion.sul_peak is not None:
                earlier_peak = max(self._before.to_sul(site_peak), (match and match.sul_peak) or 0)
                appeared_ids += [lesion.id] * has_increased(earlier_peak, lesion.sul_peak)
        return appeared_ids

    def _check_site_coverage(self) -> Iterator[Caveat]:
        has_responded = self.classification[0] in ("CMR", "PMR")
        for own, other, sites in (
            ("follow-up", "baseline", self._sites_in_baseline),
            ("baseline", "follow-up", self._sites_in_follow_up),
        ):
            for site in sites:
                lesion = f"lesion {site.lesion.id} of the {own}"
                if not site.is_in_view:
                    yield make_blocking_caveat(UNCOVERED_WARNING_CODE, f"The {other} does not cover {lesion}.")
                elif has_responded and site.other is self._after and site.is_near_pet_end:
                    detail = (
                        f"The follow-up ends so near {lesion} that breathing may have moved its uptake out of view."
                    )
                    yield make_blocking_caveat(UNCOVERED_WARNING_CODE, detail)

    def _check_references(self) -> Iterator[Caveat]:
        name = self._region.replace("_", " ")
        if self._region != "liver":
            yield Caveat(
                code="blood_pool_reference", detail="A study has no liver reference, so the blood pool was used."
            )
        first, second = (uptake.compute_threshold(sd_factor=0) for uptake in (self._before, self._after))
        if abs(second - first) > min(MAX_REFERENCE_CHANGE_FRACTION * max(first, second), MAX_REFERENCE_CHANGE_SUL):
            detail = f"The {name}'s SUL is {first:.2f} and then {second:.2f}. PERCIST requires it within 20% and 0.3."
            yield make_blocking_caveat("references_differ", detail)
        if self._peaks[0] < (min_peak := self._before.compute_threshold(MEASURABLE_FACTORS[self._region])):
            yield make_blocking_caveat(
                NOT_MEASURABLE_CODE, f"No baseline lesion reaches the minimum measurable SULpeak of {min_peak:.2f}."
            )

    def _check_displaced_uptake(self) -> Iterator[Caveat]:
        """Withhold the response if unsegmented uptake beside a lesion would change it, as after a PET offset."""
        if self._new_lesion_reason:
            yield from self._check_displaced_baseline_uptake()
            return
        for index, (name, sites) in enumerate(
            (("baseline", self._sites_in_baseline), ("follow-up", self._sites_in_follow_up))
        ):
            if maximum := max((maximum for site in sites for maximum in site.find_unsegmented_maxima()), default=None):
                peaks = list(self._peaks)
                peaks[index] = max(peaks[index], maximum.sul_peak)
                if _classify_change(*peaks) != self.classification[0]:
                    yield make_blocking_caveat(
                        "uptake_beside_lesion",
                        f"The {name} has a SULpeak of about {maximum.sul_peak:.1f} beside a lesion, at "
                        f"{format_point(maximum.position_mm)}. If that is the lesion's uptake, segment it.",
                    )

    def _check_displaced_baseline_uptake(self) -> Iterator[Caveat]:
        """Withhold the response if each new lesion may be a focus that the baseline's PET shows beside its position."""
        baseline = self._before.timepoint
        sites = [site for site in self._sites_in_baseline if site.lesion.id in self._appeared_ids]
        if sites and all(
            any(
                baseline.is_listed_at(np.array([maximum.position_mm]), SPILL_OUT_MM)[0]
                and not has_increased(maximum.sul_peak, site.lesion.sul_peak or 0)
                for maximum in site.find_unsegmented_maxima()
            )
            for site in sites
        ):
            yield make_blocking_caveat(
                "uptake_beside_lesion",
                f"Lesion {sites[0].lesion.id} of the follow-up may be new, but the baseline has an unexplained focus "
                "beside its position. If that is the lesion's uptake, segment it.",
            )

    def _check_unmatched_lesions(self) -> Iterator[Caveat]:
        preexisting = [lesion for lesion, _ in self._new if lesion.id not in self._appeared_ids]
        still_avid = [lesion for lesion, site_peak in self._resolved if self._after.is_avid(site_peak)]
        for own, other, lesions in (("follow-up", "baseline", preexisting), ("baseline", "follow-up", still_avid)):
            for lesion in lesions:
                yield Caveat(
                    code="uptake_without_partner",
                    detail=f"Lesion {lesion.id} of the {own} has no match, but the {other} has an SUVpeak of about "
                    f"{lesion.site_suv_peak:.1f} at its position, {format_point(lesion.site_mm)}. "
                    "It counts as present.",
                )

    def _check_growing_lesions(self) -> Iterator[Caveat]:
        avid_ids = {lesion.id for lesion in self._after.avid_lesions}
        for pair in self._matching.pairs if self.classification[0] != "PMD" else []:
            before, after, tlg_change = pair.baseline.sul_peak, pair.follow_up.sul_peak, pair.change_percent.tlg
            is_hotter = before is not None and after is not None and has_increased(before, after)
            is_larger = tlg_change is not None and tlg_change > MAX_TLG_GROWTH_PERCENT
            if pair.follow_up.id in avid_ids and (is_hotter or is_larger):
                detail = (
                    f"Lesion {pair.follow_up.id} of the follow-up is 30% hotter, or has 75% more TLG. That may be PMD."
                )
                yield Caveat(code="lesion_grew", detail=detail)


def _find_common_reference(*timepoints: Timepoint) -> str | None:
    common = (
        name
        for name in MEASURABLE_FACTORS
        if all(getattr(timepoint.result.reference, name) for timepoint in timepoints)
    )
    return next(common, None)


def _get_avid_site_peaks(own: TimepointUptake, unmatched_lesions: list[Unpaired]) -> list[tuple[Unpaired, float]]:
    """Return each avid lesion of `unmatched_lesions` that the other study covers, with that study's SUVpeak there."""
    avid_ids = {lesion.id for lesion in own.avid_lesions}
    return [
        (lesion, lesion.site_suv_peak)
        for lesion in unmatched_lesions
        if lesion.id in avid_ids and lesion.site_suv_peak is not None
    ]


def _compute_target_sul_peak(uptake: TimepointUptake, site_peaks: list[tuple[Unpaired, float]]) -> float:
    """Return the highest segmented SULpeak, or the highest of `site_peaks` if that is significantly higher."""
    segmented_peak = uptake.timepoint.max_sul_peak
    unsegmented_peak = max((uptake.to_sul(site_peak) for _, site_peak in site_peaks), default=0.0)
    return (
        unsegmented_peak
        if segmented_peak is None or has_increased(segmented_peak, unsegmented_peak)
        else segmented_peak
    )


def _classify_change(before_sul: float, after_sul: float) -> PercistResponse:
    return "PMD" if has_increased(before_sul, after_sul) else "PMR" if has_decreased(before_sul, after_sul) else "SMD"
