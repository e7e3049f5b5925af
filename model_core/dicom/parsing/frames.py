"""Uniform attribute access for single-frame and multi-frame instances, and parsers for DICOM values."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.uid import UID
from pydicom.valuerep import DA, DT, TM
from pydicom.values import convert_value

from model_core.imaging.geometry import Array

CHARSET_INDEPENDENT_VRS = {"CS", "DA", "DS", "DT", "IS", "TM", "UI", "US", "SS"}  # ASCII or binary
TEXT_VRS = {"LO", "LT", "PN", "SH", "ST"}
MAX_CACHED_VALUE_BYTES = 256
PLAUSIBLE_YEARS = range(1800, 3000)


@dataclass(frozen=True, eq=False)
class Frame:
    instance: Dataset
    number: int | None  # 1-based frame number; None in a single-frame instance
    scopes: tuple[Dataset, ...]  # attribute lookup order: per-frame groups, shared groups, instance

    def get(self, name: str | int) -> Any:
        """Return the value for a keyword or tag, or None if it is absent, empty or unparsable."""
        for scope in self.scopes:
            if (value := get_value(scope, name)) is not None:
                return value
        return None

    def get_text(self, name: str | int) -> str:
        value = self.get(name)
        return str(value).strip() if isinstance(value, str) else " ".join(self.get_strings(name))

    def get_strings(self, name: str | int) -> list[str]:
        value = self.get(name)
        values = value if isinstance(value, (list, MultiValue)) else [] if value is None else [value]
        return [str(item).strip() for item in values]

    def get_number(self, name: str | int) -> float | None:
        return parse_number(self.get(name))

    def get_numbers(self, name: str, length: int) -> tuple[float, ...] | None:
        value = self.get(name)
        numbers: Any = tuple(map(parse_number, value)) if isinstance(value, (list, MultiValue)) else ()
        return numbers if len(numbers) == length and None not in numbers else None

    def get_vector(self, name: str, length: int) -> Array | None:
        numbers = self.get_numbers(name, length)
        return None if numbers is None else np.array(numbers)

    @cached_property
    def sop_class(self) -> UID:
        value = self.get("SOPClassUID")
        return value if isinstance(value, UID) else UID(self.get_text("SOPClassUID"))

    @cached_property
    def instance_uid(self) -> str:
        return self.get_text("SOPInstanceUID")

    @cached_property
    def series_uid(self) -> str:
        return self.get_text("SeriesInstanceUID")

    @cached_property
    def position(self) -> Array | None:
        return self.get_vector("ImagePositionPatient", 3)

    @cached_property
    def acquisition_time(self) -> time | None:
        """The acquisition time of day. The date is separate, since anonymizers blank or shift dates."""
        if timestamp := self.get_datetime("FrameAcquisitionDateTime"):
            return timestamp.time()
        time_of_day = parse_time(self.get("AcquisitionTime"))
        return (
            timestamp.time()
            if time_of_day is None and (timestamp := self.get_datetime("AcquisitionDateTime"))
            else time_of_day
        )

    @property
    def acquisition_date(self) -> date | None:
        """The acquisition date, or None if it is missing or a placeholder."""
        timestamps = [
            self.get_datetime("FrameAcquisitionDateTime"),
            combine_date_time(self.get("AcquisitionDate"), "00"),
        ]
        timestamps += [
            self.get_datetime("AcquisitionDateTime"),
            *(combine_date_time(self.get(f"{level}Date"), "00") for level in ("Series", "Study")),
        ]
        return next(
            (timestamp.date() for timestamp in timestamps if timestamp and timestamp.year in PLAUSIBLE_YEARS), None
        )

    def get_datetime(self, name: str | int, item: Frame | None = None) -> datetime | None:
        """Return a DT value as naive scanner-local time, from the sequence `item` if given, else from this frame."""
        text = (item or self).get_text(name)
        if (timestamp := parse_datetime(text)) is None:
            return None
        value_offset, instance_offset = (
            _parse_utc_offset(text),
            _parse_utc_offset(self.get_text("TimezoneOffsetFromUTC")),
        )
        if value_offset is None or instance_offset is None:
            return timestamp
        return (
            (timestamp if timestamp.year in PLAUSIBLE_YEARS else timestamp.replace(year=2000))
            + instance_offset
            - value_offset
        )

    @cached_property
    def series_time(self) -> time | None:
        return parse_time(self.get("SeriesTime"))


def list_frames(instance: Dataset) -> list[Frame]:
    per_frame = get_value(instance, "PerFrameFunctionalGroupsSequence")
    if not per_frame:
        return [Frame(instance, None, (instance,))]
    shared = [
        macro
        for groups in get_value(instance, "SharedFunctionalGroupsSequence") or []
        for macro in _list_macros(groups)
    ]
    return [
        Frame(instance, number, (*_list_macros(groups), *shared, instance))
        for number, groups in enumerate(per_frame, 1)
    ]


def _list_macros(groups: Dataset) -> list[Dataset]:
    return [element.value[0] for element in groups if element.VR == "SQ" and element.value]


def get_value(dataset: Dataset, name: str | int) -> Any:
    """Return the value for a keyword or tag, or None. Text elements stay undecoded in `dataset`."""
    tag, default_vr = _resolve_tag(name)
    try:
        stored = dataset._dict.get(tag)
        if stored is None:
            return None
        if isinstance(stored, RawDataElement) and stored.value and len(stored.value) <= MAX_CACHED_VALUE_BYTES:
            vr = default_vr if stored.VR in (None, "UN") else stored.VR
            if vr in CHARSET_INDEPENDENT_VRS:
                return _parse_cached_value(vr, stored.value, stored.is_little_endian)
            if vr in TEXT_VRS:
                encodings = dataset.original_character_set or dataset._character_set
                return _parse_cached_value(
                    vr, stored.value, True, *([encodings] if isinstance(encodings, str) else encodings)
                )
        element = dataset[tag]
    except Exception:  # pydicom raises arbitrary exception types for damaged values
        return None
    if element.is_empty:
        return None
    # With implicit VR, pydicom returns private elements as bytes.
    is_private_text = element.tag.is_private and isinstance(element.value, bytes)
    return element.value.decode("ascii", "replace").strip("\0 ") if is_private_text else element.value


@cache
def _resolve_tag(name: str | int) -> tuple[BaseTag, str]:
    """Return the tag and its dictionary VR."""
    tag = get_interned_tag(int(Tag(name)))
    return tag, dictionary_VR(tag) if dictionary_has_tag(tag) else "UN"


@lru_cache(10_000)
def get_interned_tag(number: int) -> BaseTag:
    """Return a shared BaseTag, so that dict lookups match by identity and skip pydicom's slow `__eq__`."""
    return BaseTag(number)


@lru_cache(4096)
def _parse_cached_value(vr: str, encoded: bytes, is_little_endian: bool, *encodings: str) -> Any:
    """Parse an element value. Cached, since most values repeat on every slice and parsing is slow."""
    if vr == "DS":
        # Accept the decimal comma that some locales write. It is unambiguous in a DS.
        with suppress(ValueError):
            numbers = [float(part) for part in encoded.rstrip(b"\0").replace(b",", b".").split(b"\\")]
            return numbers if len(numbers) > 1 else numbers[0]
    raw = RawDataElement(BaseTag(0), vr, len(encoded), encoded, 0, False, is_little_endian)
    value = convert_value(vr, raw, list(encodings) or None)
    return None if value == "" else value


def select_distinct_frames(frames: list[Frame], name: str | int) -> list[Frame]:
    """Return one frame for each distinct encoded value of attribute `name`, without parsing every frame's value."""
    frames_by_value = dict[object, Frame]()
    for frame in frames:
        frames_by_value.setdefault(get_encoded_key(frame, name), frame)
    return [frame for frame in frames_by_value.values() if frame.get(name) is not None]


def get_encoded_key(frame: Frame, name: str | int) -> object:
    """Return a key that is equal for two frames only if attribute `name` has the same encoded value in both."""
    tag = _resolve_tag(name)[0]
    for scope in frame.scopes:
        if (stored := scope._dict.get(tag)) is not None:
            return stored.value if isinstance(stored, RawDataElement) and stored.value is not None else id(stored)
    return None


def make_dataset(**values: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def get_first_item(value: Any) -> Frame:
    """Return the first item of a sequence as a Frame, or an empty Frame if there is none."""
    item = value[0] if value and isinstance(value[0], Dataset) else Dataset()
    return Frame(item, None, (item,))


def parse_number(value: Any) -> float | None:
    try:
        number = float(value)
    except TypeError, ValueError:
        return None
    return number if math.isfinite(number) else None


def parse_time(value: Any) -> time | None:
    try:
        return _parse_cached_time(str(value)) if value else None
    except ValueError:
        return None


@lru_cache(1024)
def _parse_cached_time(text: str) -> time | None:
    time_of_day = TM(text.replace(":", "").replace(",", ".").strip())
    return time_of_day and time(time_of_day.hour, time_of_day.minute, time_of_day.second, time_of_day.microsecond)


def parse_datetime(value: Any) -> datetime | None:
    """Parse a DT value, discarding its UTC offset. Return None if it is invalid or less precise than minutes."""
    text = str(value or "").strip().split("+")[0].split("-")[0]
    try:
        # A date without a time would parse as midnight.
        return datetime.fromisoformat(DT(text).isoformat()) if len(text) >= len("YYYYMMDDHHMM") else None
    except ValueError:
        return None


def _parse_utc_offset(text: str) -> timedelta | None:
    match = re.search(r"([+-])(\d\d)(\d\d)$", text)
    return timedelta(hours=int(match[1] + match[2]), minutes=int(match[1] + match[3])) if match else None


def has_utc_offset(text: str) -> bool:
    return _parse_utc_offset(text) is not None


def find_nearest_datetime(time_of_day: time, anchor: datetime) -> datetime:
    """Return the datetime with `time_of_day` that is within 12 hours of `anchor`."""
    timestamp = datetime.combine(anchor, time_of_day)
    return timestamp + timedelta(days=round((anchor - timestamp) / timedelta(days=1)))


def combine_date_time(date: Any, time_of_day: Any) -> datetime | None:
    try:
        day, parsed_time = DA(str(date)) if date else None, parse_time(time_of_day)
    except ValueError:
        return None
    return datetime.combine(day, parsed_time) if day and parsed_time is not None else None
