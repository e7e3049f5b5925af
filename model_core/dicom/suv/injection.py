"""Injected dose, injection time and radioactive decay."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

import numpy as np

from model_core.dicom.parsing.frames import (
    Frame,
    find_nearest_datetime,
    has_utc_offset,
    parse_time,
    select_distinct_frames,
)
from model_core.dicom.suv.body_size import get_consistent_value, make_attribute_error
from model_core.dicom.suv.tracers import get_injection_item, is_fluorine
from model_core.result import AnalysisWarning

DOSE_RANGE_BQ = (2e6, 5e9)
DOSE_RANGE_MBQ = (40, 2000)  # a smaller value could also be in mCi
HALF_LIFE_RANGE_S = (60, 15 * 86400)
MIN_UPTAKE = timedelta(minutes=1)
MAX_UPTAKE_HALF_LIVES = 4
TIME_TOLERANCE_HALF_LIVES = 0.015  # a time error of this size changes SUVs by about 1%
DAY = timedelta(days=1)
PLACEHOLDER_DATE = date(2000, 1, 1)  # replaces dates that an anonymizer has removed
MIDNIGHT = time()


def _get_injection_value[Value](
    frames: list[Frame], keyword: str, read_value: Callable[[Frame, Frame], Value | None]
) -> Value | None:
    """Return the value of `read_value(frame, injection_item)` common to all `frames`. Raise if they conflict."""
    distinct_frames = select_distinct_frames(frames, "RadiopharmaceuticalInformationSequence")
    return get_consistent_value(keyword, [read_value(frame, get_injection_item(frame)) for frame in distinct_frames])


def _get_injection_number(frames: list[Frame], keyword: str) -> float | None:
    return _get_injection_value(frames, keyword, lambda _, injection: injection.get_number(keyword))


def read_dose_bq(frames: list[Frame], warnings: list[AnalysisWarning]) -> float:
    dose = _get_injection_number(frames, "RadionuclideTotalDose")
    if dose and DOSE_RANGE_MBQ[0] <= dose <= DOSE_RANGE_MBQ[1]:
        if frames[0].get("Units"):  # Enhanced PET has no Units attribute, and its standard dose unit is MBq
            warnings.append(
                AnalysisWarning(code="unit_inferred", detail=f"Radionuclide Total Dose {dose:g} was read as MBq.")
            )
        return dose * 1e6
    if not dose or not DOSE_RANGE_BQ[0] <= dose <= DOSE_RANGE_BQ[1]:
        raise make_attribute_error("RadionuclideTotalDose", dose)
    return dose


@dataclass(frozen=True)
class DecayTimeline:
    """The half-life, injection time and scan time of a PET on a common time base.

    Anonymizers blank dates or shift them inconsistently. Each time of day is therefore resolved relative to
    the scan time, and dates are used only for long-lived nuclides.
    """

    half_life_s: float
    injected_at: datetime
    scanned_at: datetime  # earliest acquisition time
    has_date: bool

    @classmethod
    def from_frames(cls, frames: list[Frame], tracer: str | None, warnings: list[AnalysisWarning]) -> DecayTimeline:
        half_life = _get_injection_number(frames, "RadionuclideHalfLife")
        if not half_life or not HALF_LIFE_RANGE_S[0] <= half_life <= HALF_LIFE_RANGE_S[1]:
            raise make_attribute_error("RadionuclideHalfLife", half_life)
        if tracer in ("FDG", None) and not is_fluorine(half_life):
            raise make_attribute_error("RadionuclideHalfLife", f"{half_life:g} s for FDG")
        day, scanned_at = frames[0].acquisition_date, _find_first_acquisition_time(frames, warnings)
        if day is None and MAX_UPTAKE_HALF_LIVES * half_life > DAY.total_seconds():
            raise make_attribute_error("AcquisitionDate", frames[0].get("AcquisitionDate"))
        return cls(
            half_life, _resolve_injection_time(frames, scanned_at, half_life, warnings), scanned_at, day is not None
        )

    @property
    def time_tolerance(self) -> timedelta:
        """The maximum difference at which two times are considered equal."""
        return timedelta(seconds=TIME_TOLERANCE_HALF_LIVES * self.half_life_s)

    def format_time(self, timestamp: datetime) -> str:
        return (timestamp if self.has_date else timestamp.time()).isoformat()

    def compute_remaining_fraction(self, timestamp: datetime) -> float:
        return float(0.5 ** ((timestamp - self.injected_at).total_seconds() / self.half_life_s))

    def compute_mean_activity_time(self, frame: Frame) -> datetime:
        """Return the time within `frame` at which the decaying activity equals its mean over the frame."""
        duration_ms = frame.get_number("ActualFrameDuration") or frame.get_number("FrameAcquisitionDuration")
        if frame.acquisition_time is None:
            raise make_attribute_error("AcquisitionTime", frame.get("AcquisitionTime"))
        if not duration_ms or not 0 < duration_ms < 86_400_000:
            raise make_attribute_error("ActualFrameDuration", duration_ms)
        rate = np.log(2) / self.half_life_s
        decayed = rate * duration_ms / 1000
        lag = timedelta(seconds=np.log(decayed / -np.expm1(-decayed)) / rate)
        return find_nearest_datetime(frame.acquisition_time, self.scanned_at) + lag


def _find_first_acquisition_time(frames: list[Frame], warnings: list[AnalysisWarning]) -> datetime:
    times_of_day = list(dict.fromkeys(frame.acquisition_time for frame in frames if frame.acquisition_time is not None))
    series_time = frames[0].series_time
    # Anonymizers replace times with exactly 00:00:00.
    if times_of_day in ([], [MIDNIGHT]) and series_time is not None:
        times_of_day = [series_time]
    if not times_of_day:
        raise make_attribute_error("AcquisitionTime", None)
    if times_of_day == [MIDNIGHT]:
        detail = "The PET's scan time is midnight exactly, which may be an anonymiser's. If so, its SUVs are wrong."
        warnings.append(AnalysisWarning(code="scan_time_uncertain", detail=detail))
    anchor = datetime.combine(frames[0].acquisition_date or PLACEHOLDER_DATE, times_of_day[0])
    return min(find_nearest_datetime(time_of_day, anchor) for time_of_day in times_of_day)


def _resolve_injection_time(
    frames: list[Frame], scanned_at: datetime, half_life_s: float, warnings: list[AnalysisWarning]
) -> datetime:
    datetime_keyword, time_keyword = "RadiopharmaceuticalStartDateTime", "RadiopharmaceuticalStartTime"
    start_datetime = _get_injection_value(
        frames, datetime_keyword, lambda frame, injection: frame.get_datetime(datetime_keyword, injection)
    )
    time_of_day = _get_injection_value(
        frames, time_keyword, lambda _, injection: parse_time(injection.get(time_keyword))
    )
    max_uptake = timedelta(seconds=MAX_UPTAKE_HALF_LIVES * half_life_s)
    if max_uptake > DAY:
        if start_datetime is None or not MIN_UPTAKE <= scanned_at - start_datetime <= max_uptake:
            raise make_attribute_error(
                datetime_keyword, start_datetime and f"{start_datetime} for a scan at {scanned_at}"
            )
        return start_datetime
    is_timezone_unknown = has_utc_offset(get_injection_item(frames[0]).get_text(datetime_keyword)) and not frames[
        0
    ].get("TimezoneOffsetFromUTC")
    header_times = [
        candidate
        for candidate in (time_of_day, start_datetime.time() if start_datetime else None)
        if candidate is not None
    ]
    # Treat 00:00:00 as a placeholder, unless it is the only value and the scan follows within two hours.
    times_of_day = [candidate for candidate in header_times if candidate != MIDNIGHT][
        : 1 if is_timezone_unknown else 2
    ] or header_times
    if not times_of_day:
        raise make_attribute_error(time_keyword, get_injection_item(frames[0]).get(time_keyword))
    times = [find_nearest_datetime(candidate, scanned_at - DAY / 2) for candidate in times_of_day]
    limit = min(max_uptake, timedelta(hours=2)) if times_of_day[0] == MIDNIGHT else max_uptake
    plausible_times = [timestamp for timestamp in times if MIN_UPTAKE <= scanned_at - timestamp <= limit]
    if not plausible_times:
        raise make_attribute_error(
            time_keyword, f"{times[0]:%H:%M:%S} for an Acquisition Time (0008,0032) of {scanned_at:%H:%M:%S}"
        )
    if (max(plausible_times) - min(plausible_times)).total_seconds() > TIME_TOLERANCE_HALF_LIVES * half_life_s:
        raise make_attribute_error(
            time_keyword, f"{times[0]:%H:%M:%S} with a Start DateTime (0018,1078) of {times[1]:%H:%M:%S}"
        )
    if len(plausible_times) < len(times):
        detail = (
            f"The PET states two injection times. Only {plausible_times[0]:%H:%M:%S} fits its scan, and it was used."
        )
        warnings.append(AnalysisWarning(code="injection_time_uncertain", detail=detail))
    return plausible_times[-1]
