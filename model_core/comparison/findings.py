"""What a follow-up shows against an earlier study, and the PERCIST proposal that follows from it."""

from dataclasses import dataclass

from model_core.comparison.other_foci import NEW_FOCUS_CODE, REMAINING_FOCUS_CODE, UNSEARCHED_CODE
from model_core.comparison.schemas import Caveat, NewFocus, Percist, PercistResponse, compute_percent_change

NOT_MEASURABLE_CODE = "not_measurable"
# The caveats that withhold a response other than PMD, but leave the lesions' SULpeaks comparable.
UNDECIDED_CODES = NEW_FOCUS_CODE, REMAINING_FOCUS_CODE, UNSEARCHED_CODE


@dataclass(frozen=True)
class Findings:
    classification: tuple[PercistResponse, str] | None  # the response and its reason, even if a caveat withholds it
    peaks: list[float | None]  # each study's target SULpeak
    caveats: list[Caveat]
    new_foci: list[NewFocus]
    has_same_peak_method: bool
    is_reviewed: bool

    @property
    def is_comparable(self) -> bool:
        """Whether the two SULpeaks are known, and meet the conditions for comparing them."""
        blocking_codes = {caveat.code for caveat in self.caveats if caveat.withholds_response}
        return blocking_codes <= {*UNDECIDED_CODES, NOT_MEASURABLE_CODE}

    def to_percist(self) -> Percist:
        caveats = sorted(self.caveats, key=lambda caveat: not caveat.withholds_response)
        is_withheld = any(caveat.withholds_response for caveat in caveats)
        response, reason = self.classification if self.classification and not is_withheld else (None, caveats[0].detail)
        return Percist(
            response=response,
            reason=reason,
            sul_peak_change_percent=compute_percent_change(*self.peaks) if self.has_same_peak_method else None,
            baseline_sul_peak=self.peaks[0],
            follow_up_sul_peak=self.peaks[1],
            is_reviewed=self.is_reviewed,
            caveats=caveats,
            new_foci=self.new_foci,
        )
