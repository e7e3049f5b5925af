"""Parse DICOM headers. Reading Pixel Data is deferred until it is needed."""

import io
import warnings

import pydicom
from pydicom import Dataset, FileDataset, FileMetaDataset, uid
from pydicom.filereader import data_element_generator

from model_core.dicom.parsing.frames import get_interned_tag
from model_core.dicom.parsing.header_templates import (
    DEFER_SIZE_BYTES,
    PIXEL_DATA,
    ElementSpan,
    ParsedElements,
    TemplateCache,
    get_encodings,
)
from model_core.io.input_files import FileSpan, FileSpanReader, InputFile

PREAMBLE_BYTES, DICOM_PREFIX = 128, b"DICM"
# A file without a preamble starts with a tag in group 0002 or 0008.
FIRST_TAG_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
META_GROUP, COMMAND_GROUP = b"\x02\x00", b"\0\0"
TRANSFER_SYNTAX = get_interned_tag(0x00020010)
MAX_ELEMENTS = 100_000  # top-level elements; only padding or garbage exceeds this
SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_EMPTY_FILE_META = FileMetaDataset()
_EMPTY_DATASETS = {syntax: FileDataset("", {}, None, None, *syntax) for syntax in SYNTAX_BY_ENCODING}

# pydicom's warnings and log lines quote header values, which would put patient data in logs.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.logger.disabled = True
warnings.filterwarnings("ignore", module="pydicom|highdicom")


def has_dicom_prefix(head_bytes: bytes) -> bool:
    return head_bytes.startswith(DICOM_PREFIX, PREAMBLE_BYTES)


def is_possibly_dicom(head_bytes: bytes) -> bool:
    return has_dicom_prefix(head_bytes) or head_bytes.startswith((DICOM_PREFIX, *FIRST_TAG_GROUPS))


def get_file_meta_offset(head_bytes: bytes) -> int:
    """Return the byte offset of the first element. A file may have the DICM prefix without the preamble."""
    return (
        PREAMBLE_BYTES + len(DICOM_PREFIX)
        if has_dicom_prefix(head_bytes)
        else len(DICOM_PREFIX) * head_bytes.startswith(DICOM_PREFIX)
    )


class HeaderParser:
    """Parses the headers of a study sequentially.

    pydicom parses the first few headers of each structure, which become templates for the others. That saves most of
    the parsing time and memory.
    """

    def __init__(self) -> None:
        self._caches = {
            (*syntax, group): TemplateCache(*syntax)
            for syntax in SYNTAX_BY_ENCODING
            for group in (META_GROUP, COMMAND_GROUP, b"")
        }

    def parse_file_meta(self, file: InputFile) -> tuple[FileMetaDataset, int]:
        """Return the file meta group and the byte offset of the dataset."""
        position = get_file_meta_offset(file.head_bytes)
        meta, end, _ = self._parse_elements(file, position, _is_implicit(file.head_bytes, position), True, META_GROUP)
        if file.head_bytes.startswith(COMMAND_GROUP, end):  # some PACS also store the C-STORE command set
            end = self._parse_elements(file, end, True, True, COMMAND_GROUP).end
        return _copy_dataset(_EMPTY_FILE_META, _dict=meta), end

    def parse_dataset(self, file: InputFile, meta: FileMetaDataset, position: int) -> FileDataset:
        # Detect the encoding from the first element, since the declared transfer syntax may be missing or wrong.
        is_implicit = _is_implicit(file.head_bytes, position)
        is_little_endian = is_implicit or not file.head_bytes.startswith(b"\x00\x08", position)
        elements, _, encodings = self._parse_elements(file, position, is_implicit, is_little_endian)
        if not getattr(meta.get_item(TRANSFER_SYNTAX), "length", 0):
            meta.TransferSyntaxUID = SYNTAX_BY_ENCODING[is_implicit, is_little_endian]
        is_path = isinstance(source := _get_deferred_read_source(file), str)
        return _copy_dataset(
            _EMPTY_DATASETS[is_implicit, is_little_endian],
            _dict=elements,
            _read_charset=encodings,
            file_meta=meta,
            filename=source if is_path else None,
            buffer=None if is_path else source,
            fileobj_type=open if is_path else type(source),
        )

    def _parse_elements(
        self, file: InputFile, position: int, is_implicit: bool, is_little_endian: bool, group: bytes = b""
    ) -> ParsedElements:
        """Parse from `position` through Pixel Data, or to the end of `group` if it is given."""
        head_bytes, cache = file.head_bytes, self._caches[is_implicit, is_little_endian, group]
        match = cache.match(head_bytes, position)
        elements, position, encodings = match or ParsedElements({}, position, get_encodings({}))

        def is_complete() -> bool:
            return not head_bytes.startswith(group, position) if group else PIXEL_DATA in elements

        if match and is_complete():
            return match
        spans: list[ElementSpan] = []
        with io.BytesIO(head_bytes) if group else file.open() as stream:
            stream.seek(position)
            parsed = data_element_generator(stream, is_implicit, is_little_endian, None, DEFER_SIZE_BYTES, encodings)
            while len(spans) < MAX_ELEMENTS and not is_complete() and (element := next(parsed, None)) is not None:
                spans.append(span := ElementSpan(get_interned_tag(int(element.tag)), element, position, stream.tell()))
                elements[span.tag], position = element, span.end
        if not match:
            cache.add_header(head_bytes, spans)
        return ParsedElements(elements, position, get_encodings(elements))


def _copy_dataset[AnyDataset: Dataset](empty: AnyDataset, **state: object) -> AnyDataset:
    """Return a copy of `empty` with the attributes `state`. pydicom's constructors take longer than the parsing."""
    dataset = object.__new__(type(empty))
    vars(dataset).update(vars(empty), _private_blocks={}, _pixel_id={}, _pixel_array_opts={"use_pdh": False}, **state)
    return dataset


def _is_implicit(head_bytes: bytes, position: int) -> bool:
    vr = head_bytes[position + 4 : position + 6]
    return not (vr.isalpha() and vr.isupper())


def _get_deferred_read_source(file: InputFile) -> str | io.IOBase:
    """Return the path or stream from which pydicom reads deferred values."""
    if isinstance(file.content, FileSpan):
        return FileSpanReader(file.content)
    return io.BytesIO(file.content) if isinstance(file.content, bytes) else str(file.content)
