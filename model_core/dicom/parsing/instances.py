"""Read the headers of DICOM instances and identify the input files that are not instances."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from pydicom import Dataset, uid

from model_core.dicom.parsing.deflated import is_deflated, iter_inflated_blocks
from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.headers import HeaderParser, has_dicom_prefix, is_possibly_dicom
from model_core.errors.study import DamagedFileError
from model_core.io.input_files import InputFile
from model_core.io.unsupported_files import UnsupportedFile, identify_unsupported_file

MANUFACTURER = "MCIF"  # Manufacturer (0008,0070) of the objects that MCIF writes
CT_CLASSES = {uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage}
PET_CLASSES = {
    uid.PositronEmissionTomographyImageStorage,
    uid.EnhancedPETImageStorage,
    uid.LegacyConvertedEnhancedPETImageStorage,
}
MR_CLASSES = {uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage}
MODALITY_BY_SOP_CLASS = (
    dict.fromkeys(CT_CLASSES, "CT") | dict.fromkeys(PET_CLASSES, "PT") | dict.fromkeys(MR_CLASSES, "MR")
)
MODALITY_DISPLAY_NAMES = {"CT": "CT", "PT": "PET", "MR": "MR"}
# (single-frame, multi-frame) SOP classes by modality.
STANDARD_CLASSES = {
    "CT": (uid.CTImageStorage, uid.EnhancedCTImageStorage),
    "PT": (uid.PositronEmissionTomographyImageStorage, uid.EnhancedPETImageStorage),
    "MR": (uid.MRImageStorage, uid.EnhancedMRImageStorage),
}
DICOM_ROOT = "1.2.840.10008."
REQUIRED_UIDS = {
    "SOPClassUID": "SOP Class UID (0008,0016)",
    "SOPInstanceUID": "SOP Instance UID (0008,0018)",
    "SeriesInstanceUID": "Series Instance UID (0020,000E)",
    "StudyInstanceUID": "Study Instance UID (0020,000D)",
}
HEADER_BLOCKS = 3  # blocks to inflate for a deflated file's header: the file meta group and 2 MiB


@dataclass
class ParsedInstances:
    datasets: list[Dataset] = field(default_factory=list)
    ignored_files: int = 0
    unsupported_files: dict[str, UnsupportedFile] = field(default_factory=dict)  # by file name


def read_instances(files: Iterable[InputFile]) -> ParsedInstances:
    instances, parser = ParsedInstances(), HeaderParser()
    for file in files:
        if (dataset := read_header(file, parser)) is not None:
            instances.datasets.append(dataset)
            continue
        instances.ignored_files += 1
        if unsupported_file := identify_unsupported_file(file):
            instances.unsupported_files[file.name] = unsupported_file
    return instances


def read_header(file: InputFile, parser: HeaderParser | None = None) -> Dataset | None:
    """Return the header of an instance, or None for any other file, such as a DICOMDIR or a viewer executable.

    Only the first HEADER_BLOCKS of a deflated file are inflated. To read its pixels, pass it through Unpacker first.
    """
    if not is_possibly_dicom(file.head_bytes):
        return None
    if is_deflated(file):
        file = InputFile(file.name, b"".join(islice(iter_inflated_blocks(file), HEADER_BLOCKS)))
    meta, dataset = _parse_file(file, parser or HeaderParser())
    _restore_sop_class(dataset, meta)
    missing = [name for keyword, name in REQUIRED_UIDS.items() if not isinstance(get_value(dataset, keyword), str)]
    if not missing:
        return dataset
    # Do not skip a damaged image: if it is the first or last slice of a series, no gap would reveal the loss.
    sop_class = get_value(dataset, "SOPClassUID") or get_value(meta, "MediaStorageSOPClassUID")
    if str(sop_class) in MODALITY_BY_SOP_CLASS or (has_dicom_prefix(file.head_bytes) and not sop_class):
        raise DamagedFileError(
            f"The header of {file.name} is truncated or damaged, or lacks its {missing[0]}. Export the study again."
        )
    return None


def _parse_file(file: InputFile, parser: HeaderParser) -> tuple[Dataset, Dataset]:
    """Return the file meta group and the dataset. Each is empty if it cannot be parsed."""
    meta = None
    try:
        meta, position = parser.parse_file_meta(file)
        return meta, parser.parse_dataset(file, meta, position)
    except Exception as error:  # pydicom raises arbitrary exception types for damaged values
        if isinstance(error, OSError) and error.errno:
            raise
        return meta or Dataset(), Dataset()


def _restore_sop_class(dataset: Dataset, meta: Dataset) -> None:
    """Restore the SOP Class UID of an image if an anonymizer has replaced or removed it."""
    if str(get_value(dataset, "SOPClassUID")).startswith(DICOM_ROOT):
        return
    modality = str(get_value(dataset, "Modality"))
    is_multi_frame = "PerFrameFunctionalGroupsSequence" in dataset
    if (
        modality in STANDARD_CLASSES
        and "PixelData" in dataset
        and (is_multi_frame or "ImagePositionPatient" in dataset)
    ):
        declared = str(get_value(meta, "MediaStorageSOPClassUID"))
        restored = declared if declared.startswith(DICOM_ROOT) else STANDARD_CLASSES[modality][is_multi_frame]
        dataset.add_new("SOPClassUID", "UI", restored)
