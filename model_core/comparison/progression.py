"""Judge a follow-up against the studies between it and the baseline: progression counts from the nadir."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from model_core.comparison.comparability import make_blocking_caveat
from model_core.comparison.findings import NOT_MEASURABLE_CODE, UNDECIDED_CODES, Findings
from model_core.comparison.other_foci import NEW_FOCUS_CODE
from model_core.comparison.schemas import Alignment, Percist, ResultCompared, compute_percent_change
from model_core.comparison.timeline_schemas import TimelineStudy, TrackedLesion, format_study_name
from model_core.comparison.timepoint import Timepoint
from model_core.comparison.uptake import has_increased


@dataclass
class History:
    """The studies that have been judged so far. Add them in date order, each after its observations of `lesions`."""

    lesions: list[TrackedLesion]
    assess_studies: Callable[[int, int], Findings]  # compares two studies by index, the earlier one first
    studies: list[TimelineStudy] = field(default_factory=list)
    _comparable_indices: list[int] = field(default_factory=list)  # the studies that may be a nadir
    _avid_limits: list[float] = field(default_factory=list)  # the SUL above which each study's uptake is avid
    _deciding_index: int = 0  # the study against which progression was last found or suspected

    def add_study(
        self, timepoint: Timepoint, description: ResultCompared, input_index: int, alignment: Alignment | None
    ) -> None:
        index, result = len(self.studies), timepoint.result
        avid_limit = result.study.suv.to_sul(result.reference.max_normal_suv) if result.study.suv else None
        self._avid_limits.append(avid_limit or 0.0)
        if index:
            findings = self.assess_studies(0, index)
            is_comparable, study_fields = findings.is_comparable, self._judge_follow_up(index, findings)
        else:
            sul_peak = timepoint.max_sul_peak
            is_comparable = not any(warning.affects_suv for warning in result.warnings)
            study_fields = {"sul_peak": sul_peak, "percist": _describe_baseline(sul_peak, description.is_reviewed)}
        fields = dict(description) | study_fields | {"input_index": input_index, "alignment": alignment}
        self.studies.append(TimelineStudy.model_validate(fields))
        if is_comparable:
            self._comparable_indices.append(index)

    def _judge_follow_up(self, index: int, findings: Findings) -> dict[str, object]:
        sul_peak, nadir_index = findings.peaks[1], self._find_lowest(self._comparable_indices)
        for reference_index in self._list_reference_indices(index, nadir_index):
            if findings.to_percist().response == "PMD":
                break
            if progression := self._find_progression(reference_index, index, sul_peak):
                self._deciding_index, findings = reference_index, _merge_progression(findings, progression)
        fields: dict[str, object] = {"sul_peak": sul_peak, "percist": findings.to_percist()}
        if nadir_index is not None:
            nadir = self.studies[nadir_index]
            change = compute_percent_change(nadir.sul_peak, sul_peak) if findings.has_same_peak_method else None
            fields |= {"nadir_index": nadir_index, "nadir_date": nadir.study_date, "nadir_change_percent": change}
        return fields | {"baseline_date": self.studies[0].study_date}

    def _find_lowest(self, indices: list[int]) -> int | None:
        peaks = {index: peak for index in indices if (peak := self.studies[index].sul_peak) is not None}
        return min(peaks, key=peaks.__getitem__, default=None)

    def _list_reference_indices(self, index: int, nadir_index: int | None) -> list[int]:
        """Return at most five studies after the baseline against which the study at `index` may show progression."""
        candidates = [
            nadir_index,
            self._find_lesion_nadir(index),
            max(self._comparable_indices, default=None),  # a focus that it lacks may have returned
            self._deciding_index,
            self._find_lowest(list(range(index))),  # if it is not comparable, it can only withhold the response
        ]
        return [candidate for candidate in dict.fromkeys(candidates) if candidate]

    def _find_lesion_nadir(self, index: int) -> int | None:
        """Return the comparable study in which the lesion that has since risen most was not avid."""
        rises = [
            (current - earlier, earlier_index)
            for lesion in self.lesions
            if (current := lesion.observations[index].sul_peak) is not None and current > self._avid_limits[index]
            for earlier_index in self._comparable_indices[1:]
            if (earlier := lesion.observations[earlier_index].sul_peak) is not None
            and earlier <= self._avid_limits[earlier_index]
        ]
        return max(rises)[1] if rises else None

    def _find_progression(self, reference_index: int, index: int, sul_peak: float | None) -> Findings | None:
        """Return the findings against the study at `reference_index`, if they show or suggest progression."""
        findings, reference = self.assess_studies(reference_index, index), self.studies[reference_index]
        name = format_study_name(reference, reference_index)
        caveats = [
            caveat.model_copy(update={"detail": f"With {name} as the baseline: {caveat.detail}"})
            for caveat in findings.caveats
            if caveat.withholds_response and caveat.code != NOT_MEASURABLE_CODE
        ]
        if (
            reference.sul_peak is not None
            and sul_peak is not None
            and sul_peak > self._avid_limits[index]
            and has_increased(reference.sul_peak, sul_peak)
        ):
            reason = f"The hottest lesion's SULpeak rose from {reference.sul_peak:.1f} ({name}) to {sul_peak:.1f}."
        elif findings.classification and findings.classification[0] == "PMD":
            reason = f"With {name} as the baseline: {findings.classification[1]}"
        else:
            caveats = [caveat for caveat in caveats if caveat.code == NEW_FOCUS_CODE]
            return replace(findings, classification=None, caveats=caveats) if caveats else None
        caveats = [caveat for caveat in caveats if caveat.code not in UNDECIDED_CODES]
        if caveats or reference_index not in self._comparable_indices:
            detail = f"{reason} That would be PMD, but the SUVs of the two studies cannot be compared."
            caveats.insert(0, make_blocking_caveat("nadir_not_comparable", detail))
        return replace(findings, classification=("PMD", reason), caveats=caveats)


def _merge_progression(findings: Findings, progression: Findings) -> Findings:
    """Combine the `findings` against the baseline with those of `progression`, which are against a later study."""
    known_positions = {focus.suv_max_mm for focus in findings.new_foci}
    added_foci = [focus for focus in progression.new_foci if focus.suv_max_mm not in known_positions]
    findings = replace(findings, new_foci=findings.new_foci + added_foci)
    if progression.classification and not progression.caveats:
        caveats = [
            caveat.model_copy(update={"withholds_response": False}) if caveat.code in UNDECIDED_CODES else caveat
            for caveat in findings.caveats
        ]
        return replace(findings, classification=progression.classification, caveats=caveats)
    if findings.is_comparable and (progression.classification or added_foci):
        return replace(findings, caveats=findings.caveats + progression.caveats)
    return findings


def _describe_baseline(sul_peak: float | None, is_reviewed: bool) -> Percist:
    return Percist(
        response=None,
        reason="This is the baseline.",
        sul_peak_change_percent=None,
        baseline_sul_peak=sul_peak,
        follow_up_sul_peak=None,
        is_reviewed=is_reviewed,
        caveats=[],
    )
