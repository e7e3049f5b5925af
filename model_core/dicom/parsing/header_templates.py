"""Templates of parsed headers. About 90% of a slice's elements are byte-identical to those of the other slices."""

import io
from typing import Any, Literal, NamedTuple

from pydicom.charset import convert_encodings
from pydicom.dataelem import RawDataElement, empty_value_for_VR
from pydicom.filereader import data_element_generator
from pydicom.tag import BaseTag
from pydicom.values import convert_string

from model_core.dicom.parsing.frames import get_interned_tag

CHARACTER_SET, PIXEL_DATA = get_interned_tag(0x00080005), get_interned_tag(0x7FE00010)
DEFER_SIZE_BYTES = 4096
UNDEFINED_LENGTH = 0xFFFFFFFF
TAG_BYTES, LONG_ELEMENT_HEADER_BYTES = 4, 12
MAX_TEMPLATES = 16

Elements = dict[Any, Any]  # pydicom data elements by tag


class ElementSpan(NamedTuple):
    """A parsed element and its byte range in the file."""

    tag: BaseTag
    element: Any
    start: int
    end: int


class ParsedElements(NamedTuple):
    elements: Elements
    end: int  # the byte offset after the last element
    encodings: list[str]


class _VariableElement(NamedTuple):
    prefix: bytes  # the constant bytes since the previous variable element, up to this one's length field
    tag: BaseTag
    vr: str | None
    length_bytes: int  # the size of the length field; 0 if pydicom parses the element, which then starts after `prefix`


class TemplateCache:
    """The templates of the headers that have one transfer syntax."""

    def __init__(self, is_implicit: bool, is_little_endian: bool) -> None:
        self._syntax = is_implicit, is_little_endian
        self._templates: dict[object, _HeaderTemplate] = {}  # by structure, oldest first

    def match(self, head_bytes: bytes, position: int) -> ParsedElements | None:
        """Return the leading elements at `position` of `head_bytes`, or None if no template matches them."""
        for template in reversed(self._templates.values()):
            if match := template.match(head_bytes, position):
                return match
        return None

    def add_header(self, head_bytes: bytes, spans: list[ElementSpan]) -> None:
        """Create or generalize the template for `spans`, the consecutive elements of a header."""
        spans = spans[: next((i for i, span in enumerate(spans) if not _is_in_head(span, head_bytes)), len(spans))]
        encoded = {span.tag: head_bytes[span.start : span.end] for span in spans}
        if not spans or len(encoded) < len(spans):  # a repeated tag would make the order of the elements matter
            return
        structure = tuple(map(int, encoded)), encoded.get(CHARACTER_SET)
        variable_tags = {span.tag for span in spans if _is_deferred(span.element)}
        if previous := self._templates.pop(structure, None):
            variable_tags |= previous.variable_tags | {tag for tag in encoded if encoded[tag] != previous.encoded[tag]}
        self._templates[structure] = _HeaderTemplate(head_bytes, spans, encoded, variable_tags, *self._syntax)
        if len(self._templates) > MAX_TEMPLATES:
            del self._templates[next(iter(self._templates))]


class _HeaderTemplate:
    """A header as runs of constant bytes, whose parsed elements are reused, between the elements of `variable_tags`."""

    def __init__(
        self,
        head_bytes: bytes,
        spans: list[ElementSpan],
        encoded: dict[BaseTag, bytes],
        variable_tags: set[BaseTag],
        is_implicit: bool,
        is_little_endian: bool,
    ) -> None:
        self.encoded, self.variable_tags = encoded, variable_tags
        self._syntax = is_implicit, is_little_endian
        self._byte_order: Literal["little", "big"] = "little" if is_little_endian else "big"
        self._elements = {span.tag: span.element for span in spans}
        self._encodings = get_encodings(self._elements)
        self._variable_elements, position = list[_VariableElement](), spans[0].start
        for tag, element, start, end in spans:
            if tag in variable_tags:
                length_bytes = _count_length_bytes(element, start)
                prefix_end = element.value_tell - length_bytes if length_bytes else start + TAG_BYTES
                prefix = head_bytes[position:prefix_end]
                self._variable_elements.append(_VariableElement(prefix, tag, element.VR, length_bytes))
                position = end
        # The suffix includes the next tag, so that the template of a shorter header does not match.
        self._suffix = head_bytes[position : spans[-1].end + TAG_BYTES * (spans[-1].tag != PIXEL_DATA)]
        self._suffix_element_bytes = spans[-1].end - position

    def match(self, head_bytes: bytes, position: int) -> ParsedElements | None:
        variable_elements = {}
        for prefix, tag, vr, length_bytes in self._variable_elements:
            if not head_bytes.startswith(prefix, position):
                return None
            position += len(prefix)
            if not length_bytes:
                variable_elements[tag], position = self._parse_with_pydicom(head_bytes, position - TAG_BYTES)
                continue
            start = position + length_bytes
            length = int.from_bytes(head_bytes[position:start], self._byte_order)
            position, is_deferred = start + length, length > DEFER_SIZE_BYTES
            if length == UNDEFINED_LENGTH or (start if is_deferred else position) > len(head_bytes):
                return None
            value = None if is_deferred else head_bytes[start:position] or empty_value_for_VR(vr, raw=True)
            variable_elements[tag] = RawDataElement(tag, vr, length, value, start, *self._syntax)  # type: ignore[arg-type]
        if self._suffix and not head_bytes.startswith(self._suffix, position):
            return None
        return ParsedElements(
            self._elements | variable_elements, position + self._suffix_element_bytes, self._encodings
        )

    def _parse_with_pydicom(self, head_bytes: bytes, position: int) -> tuple[Any, int]:
        """Return the element at `position` and its end offset. The end of `head_bytes` fails the rest of the match."""
        stream = io.BytesIO(head_bytes)
        stream.seek(position)
        try:
            element = next(data_element_generator(stream, *self._syntax, None, DEFER_SIZE_BYTES, self._encodings))
        except Exception:  # pydicom raises arbitrary exception types for a truncated sequence
            return None, len(head_bytes)
        return element, stream.tell()


def get_encodings(elements: Elements) -> list[str]:
    """Return the Python encodings for the Specific Character Set (0008,0005) in `elements`."""
    return convert_encodings(convert_string(getattr(elements.get(CHARACTER_SET), "value", None) or b"", True))


def _is_deferred(element: Any) -> bool:
    return isinstance(element, RawDataElement) and element.value is None and element.length > 0


def _is_in_head(span: ElementSpan, head_bytes: bytes) -> bool:
    """Return whether `head_bytes` alone determine the element, as they do for deferred Pixel Data of defined length."""
    if span.tag == PIXEL_DATA:
        has_length = _is_deferred(span.element) and _count_length_bytes(span.element, span.start) > 0
        return has_length and span.element.value_tell <= len(head_bytes)
    return span.end + TAG_BYTES <= len(head_bytes)


def _count_length_bytes(element: Any, start: int) -> int:
    """Return the size of the length field of the element at `start`, or 0 if it has no defined length or regular VR."""
    if not isinstance(element, RawDataElement) or element.length == UNDEFINED_LENGTH:
        return 0
    if element.is_implicit_VR or element.value_tell - start == LONG_ELEMENT_HEADER_BYTES:
        return 4
    return 2 if element.VR else 0
