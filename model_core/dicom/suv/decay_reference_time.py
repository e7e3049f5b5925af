"""Determine the time to which a PET is decay-corrected, by majority vote among the header attributes."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta
from statistics import median_low
from typing import NamedTuple

from model_core.dicom.parsing.frames import Frame, find_nearest_datetime, select_distinct_frames
from model_core.dicom.suv.body_size import make_attribute_error
from model_core.dicom.suv.injection import MIN_UPTAKE, DecayTimeline
from model_core.errors import McifError
from model_core.errors.study import SuvNotComputableError
from model_core.result import AnalysisWarning, is_significant_suv_ratio

TIME_TOLERANCE = timedelta(seconds=1)
MAX_LEAD_HALF_LIVES = 2
MAX_EARLY_START = timedelta(minutes=15)  # a dynamic acquisition starts shortly before the injection
MAX_SINGLE_FRAME_DECAY_FACTOR = 1.02  # mean decay factor of F-18 within a six-minute frame
SERIES_TIME, FRAME_TIMES, DECAY_FACTOR = "series time", "frame times", "decay factor"
DECAY_CORRECTION_TIME = "decay correction time"
# Vendor-specific reference times: (private creator tag, private creator, value tag).
VENDOR_TIMES = {
    "GE scan time": (0x00090010, "GEMS_PETD_01", 0x0009100D),
    "Siemens decay correction time": (0x00710010, "SIEMENS MED PT", 0x00711022),
}
SOURCE_TAGS = {
    DECAY_CORRECTION_TIME: "(0018,9701)",
    SERIES_TIME: "(0008,0031)",
    FRAME_TIMES: "(0054,1300)",
    DECAY_FACTOR: "(0054,1321)",
    "GE scan time": "(0009,100D)",
    "Siemens decay correction time": "(0071,1022)",
}


class ReferenceTime(NamedTuple):
    name: str
    timestamp: datetime

    def __str__(self) -> str:
        return f"{self.timestamp:%H:%M:%S} by its {self.name} {SOURCE_TAGS.get(self.name, '')}".rstrip()


def resolve_reference_time(frames: list[Frame], decay: DecayTimeline, warnings: list[AnalysisWarning]) -> ReferenceTime:
    """Return the reference time of a PET whose Decay Correction is START. May append to `warnings`."""
    if not (sources := _collect_reference_times(frames, decay)):
        _check_frame_duration(frames, decay)
    start = _select_by_majority(sources, decay, warnings)
    is_confirmed = _count_votes(start.timestamp, sources, decay) > 1
    is_too_far_from_scan = (
        abs(start.timestamp - decay.scanned_at).total_seconds() > MAX_LEAD_HALF_LIVES * decay.half_life_s
    )
    if start.timestamp < decay.injected_at - (MAX_EARLY_START if is_confirmed else MIN_UPTAKE) or is_too_far_from_scan:
        raise make_attribute_error("SeriesTime", f"{start.timestamp:%H:%M:%S} (from the {start.name})")
    return start


def _check_frame_duration(frames: list[Frame], decay: DecayTimeline) -> None:
    """Raise if the correction may refer to a time before the first frame, which only its duration would determine."""
    first = min(
        frames, key=lambda frame: (frame.get_number("FrameReferenceTime") or 0, frame.get_number("DecayFactor") or 0)
    )
    elapsed_s = max(
        (first.get_number("FrameReferenceTime") or 0) / 1000,
        math.log2(max(first.get_number("DecayFactor") or 1, 1)) * decay.half_life_s,
    )
    if elapsed_s > decay.time_tolerance.total_seconds():
        decay.compute_mean_activity_time(first)  # raises an error that names the missing attribute


def _count_votes(timestamp: datetime, sources: list[ReferenceTime], decay: DecayTimeline) -> int:
    # Frame times and decay factor both derive from the acquisition times, so they count as one vote.
    agreeing_names = [name for name, other in sources if abs(other - timestamp) <= decay.time_tolerance]
    return len({FRAME_TIMES if name == DECAY_FACTOR else name for name in agreeing_names})


def check_corrected_to_injection(frames: list[Frame], decay: DecayTimeline, warnings: list[AnalysisWarning]) -> None:
    """Warn if Decay Correction is ADMIN but Decay Factor corresponds to the scan start."""
    reference_time = _derive_from_decay_factor(frames, decay)
    if reference_time and abs(reference_time - decay.scanned_at) <= decay.time_tolerance < abs(
        reference_time - decay.injected_at
    ):
        detail = (
            "The PET's Decay Correction (0054,1102) is ADMIN, but its Decay Factor (0054,1321) corrects only to the "
            "start of the scan. If that is right, the SUVs are "
            f"{1 - decay.compute_remaining_fraction(reference_time):.0%} too low."
        )
        warnings.append(_make_scan_time_warning(detail, decay.compute_remaining_fraction(reference_time)))


def check_not_corrected(frames: list[Frame], decay: DecayTimeline, warnings: list[AnalysisWarning]) -> None:
    """Warn if Decay Correction is NONE but Decay Factor indicates a significant correction."""
    factor = max(frame.get_number("DecayFactor") or 1 for frame in frames)
    if factor > MAX_SINGLE_FRAME_DECAY_FACTOR and _derive_from_decay_factor(frames, decay):
        detail = (
            f"The PET's Decay Correction (0054,1102) is NONE, but its Decay Factor (0054,1321) reaches {factor:.3g}. "
            f"If that was applied, the SUVs are up to {factor - 1:.0%} too high."
        )
        warnings.append(_make_scan_time_warning(detail, factor))


def _make_scan_time_warning(detail: str, suv_ratio: float) -> AnalysisWarning:
    return AnalysisWarning(code="scan_time_uncertain", detail=detail, affects_suv=is_significant_suv_ratio(suv_ratio))


def _select_by_majority(
    sources: list[ReferenceTime], decay: DecayTimeline, warnings: list[AnalysisWarning]
) -> ReferenceTime:
    """Return the time with the most votes. The earliest acquisition only breaks ties, as slices may be missing."""
    acquisition = ReferenceTime("earliest acquisition time", decay.scanned_at)

    def list_agreeing_sources(source: ReferenceTime) -> list[ReferenceTime]:
        return [other for other in sources if abs(other.timestamp - source.timestamp) <= decay.time_tolerance]

    def count_votes(source: ReferenceTime) -> tuple[int, bool]:
        fits_acquisition = abs(source.timestamp - acquisition.timestamp) <= decay.time_tolerance
        return _count_votes(source.timestamp, sources, decay), fits_acquisition

    best = max(sources, key=count_votes, default=acquisition)
    runner_up = max(
        (candidate for candidate in sources if candidate not in list_agreeing_sources(best)),
        key=count_votes,
        default=None,
    )
    vote_count, fits_acquisition = count_votes(best)
    if (
        runner_up
        and count_votes(runner_up)[0] == vote_count
        and (not fits_acquisition or runner_up.name in (DECAY_CORRECTION_TIME, *VENDOR_TIMES))
    ):
        raise SuvNotComputableError(
            f"The PET's decay reference time is ambiguous: {best}, but {runner_up}. "
            "Export it from the scanner again, or set use_pet=false."
        )
    is_unconfirmed = vote_count == 1 and (runner_up or (best.name == SERIES_TIME and not fits_acquisition))
    if is_unconfirmed:
        other = runner_up or acquisition
        suv_change = (
            decay.compute_remaining_fraction(best.timestamp) / decay.compute_remaining_fraction(other.timestamp) - 1
        )
        detail = (
            f"The PET is corrected to {best}, which was used, but {other}. That would change SUVs by {suv_change:+.0%}."
        )
        warnings.append(_make_scan_time_warning(detail, 1 + suv_change))
    # Report the series time, the conventional source, if it equals the selected time.
    return next(
        (candidate for candidate in sources if candidate.name == SERIES_TIME and candidate.timestamp == best.timestamp),
        best,
    )


def _collect_reference_times(frames: list[Frame], decay: DecayTimeline) -> list[ReferenceTime]:
    """Return the candidate reference time from each available source, most precise first."""
    times = {
        name: find_nearest_datetime(header_time.time(), decay.scanned_at)
        for name, (creator_tag, creator, tag) in VENDOR_TIMES.items()
        if frames[0].get(creator_tag) in (None, creator) and (header_time := frames[0].get_datetime(tag))
    }
    if header_time := frames[0].get_datetime("DecayCorrectionDateTime"):
        # With an explicit correction time, the series time and frame times need not equal it.
        other_times = times | {DECAY_FACTOR: _derive_from_decay_factor(frames, decay)}
        return [ReferenceTime(DECAY_CORRECTION_TIME, find_nearest_datetime(header_time.time(), decay.scanned_at))] + [
            ReferenceTime(name, timestamp) for name, timestamp in other_times.items() if timestamp
        ]
    series_time_frames = select_distinct_frames(frames, "SeriesTime")
    series_times = {
        find_nearest_datetime(frame.series_time, decay.scanned_at)
        for frame in series_time_frames
        if frame.series_time is not None
    }
    # Post-processing often overwrites Series Time. Ignore it if it follows the first acquisition, or if it
    # precedes the injection and no other source confirms it.
    if (
        len(series_times) == 1
        and decay.injected_at - MAX_EARLY_START <= min(series_times) <= decay.scanned_at + TIME_TOLERANCE
    ):
        times[SERIES_TIME] = min(series_times)
    derived = {
        FRAME_TIMES: _derive_from_frame_times(frames, decay, [*times.values()]),
        DECAY_FACTOR: _derive_from_decay_factor(frames, decay),
    }
    sources = [ReferenceTime(name, timestamp) for name, timestamp in (times | derived).items() if timestamp]
    return [
        source
        for source in sources
        if source.name != SERIES_TIME
        or source.timestamp >= decay.injected_at - MIN_UPTAKE
        or _count_votes(source.timestamp, sources, decay) > 1
    ]


def _derive_from_frame_times(frames: list[Frame], decay: DecayTimeline, other_times: list[datetime]) -> datetime | None:
    """Subtract Frame Reference Time, which GE measures to the frame start and others to the mean activity time."""
    offsets = [frame.get_number("FrameReferenceTime") for frame in frames]
    if not any(offsets) or not all(offset_ms is not None and 0 <= offset_ms < 86_400_000 for offset_ms in offsets):
        return None

    def get_reference_offset(frame: Frame) -> timedelta:
        return timedelta(milliseconds=frame.get_number("FrameReferenceTime") or 0)

    def get_acquisition_start(frame: Frame) -> datetime:
        if frame.acquisition_time is None:
            raise make_attribute_error("AcquisitionTime", None)
        return find_nearest_datetime(frame.acquisition_time, decay.scanned_at)

    from_mean = _find_consistent_time(
        frames, decay, lambda frame: decay.compute_mean_activity_time(frame) - get_reference_offset(frame)
    )
    from_start = _find_consistent_time(
        frames, decay, lambda frame: get_acquisition_start(frame) - get_reference_offset(frame)
    )
    is_ge = 0 in offsets or frames[0].get_text("Manufacturer").upper().startswith("GE")
    candidates = [
        timestamp for timestamp in ((from_start, from_mean) if is_ge else (from_mean, from_start)) if timestamp
    ]
    confirmed = (
        timestamp
        for timestamp in candidates
        if any(abs(timestamp - other) <= decay.time_tolerance for other in other_times)
    )
    return next(confirmed, from_start if is_ge else from_mean)


def _derive_from_decay_factor(frames: list[Frame], decay: DecayTimeline) -> datetime | None:
    # A factor of exactly 1 is a placeholder, since the activity also decays during the frame.
    if not all(1 < (frame.get_number("DecayFactor") or 0) < 2**8 for frame in frames):
        return None

    def derive_reference_time(frame: Frame) -> datetime:
        elapsed_s = math.log2(frame.get_number("DecayFactor") or 1) * decay.half_life_s
        return decay.compute_mean_activity_time(frame) - timedelta(seconds=elapsed_s)

    return _find_consistent_time(frames, decay, derive_reference_time)


def _find_consistent_time(
    frames: list[Frame], decay: DecayTimeline, derive_time: Callable[[Frame], datetime]
) -> datetime | None:
    """Return the median of `derive_time` over a sample of `frames`, or None if it fails or exceeds the tolerance."""
    try:
        starts = [derive_time(frame) for frame in frames[:: 1 + len(frames) // 20] + frames[-1:]]
    except McifError:
        return None
    return median_low(starts) if max(starts) - min(starts) <= decay.time_tolerance else None
