"""Read label objects (SEG and RTSTRUCT instances): their referenced images, structure names and masks."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from pydicom import Dataset, uid

from model_core.dicom.parsing.frames import get_value
from model_core.dicom.parsing.instances import MANUFACTURER, read_instances
from model_core.dicom.parsing.unpacking import Unpacker
from model_core.dicom.segmentations.rtstruct import (
    has_closed_contours,
    list_contours,
    rasterize_contours,
    read_roi_names,
)
from model_core.dicom.segmentations.seg import SegReader
from model_core.dicom.series.image_series import Series
from model_core.errors import McifError
from model_core.errors.study import InvalidMaskError
from model_core.imaging.geometry import Grid, Volume

LABEL_MAP_SEGMENTATION = uid.UID("1.2.840.10008.5.1.4.1.1.66.7")
STRUCTURE_CLASSES = (uid.SegmentationStorage, LABEL_MAP_SEGMENTATION, uid.RTStructureSetStorage)
# Paths of nested sequences from a label object to its referenced series, and below to its referenced images.
SERIES_PATHS = (
    ("ReferencedSeriesSequence",),
    ("StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence"),
    ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
)
IMAGE_PATHS = (
    ("SourceImageSequence",),
    ("SharedFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"),
    ("ReferencedSeriesSequence", "ReferencedInstanceSequence"),
    ("StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence", "ReferencedInstanceSequence"),
    (*SERIES_PATHS[2], "ContourImageSequence"),
    ("ReferencedImageSequence",),
)


@dataclass(frozen=True, eq=False)
class DicomStructure:
    """A segment of a SEG or an ROI of an RTSTRUCT."""

    labels: Dataset
    number: int
    name: str
    seg_reader: SegReader | None  # None for an RTSTRUCT

    def is_marker(self) -> bool:
        """Return whether it has contours, but none that encloses an area."""
        with _translate_read_errors(self.labels):
            return bool(self._list_contours()) and not has_closed_contours(self.labels, self.number)

    def read_masks(self, image_grids: Sequence[Grid]) -> list[Volume]:
        """Return disjoint, nonempty masks on the structure's own grid. `image_grids` starts with the CT's."""
        with _translate_read_errors(self.labels):
            if self.seg_reader:
                return self.seg_reader.read_masks(self.number, image_grids)
            return rasterize_contours(self.labels, self.number, self.name, image_grids, is_written_by_mcif(self.labels))

    def is_drawn_on(self, ct: Series, all_series: list[Series]) -> bool:
        """Return whether the structure applies to `ct`, given `all_series` of the study.

        The most specific reference decides: it applies if that is to `ct`, and not if it is to another series of that
        modality, such as another respiratory phase. Otherwise its Frame of Reference UID must match: references to
        absent images are often stale, and references to the PET are valid for its CT.
        """
        patient_ids = {str(get_value(self.labels, "PatientID") or "").strip(), ct.first_frame.get_text("PatientID")}
        if len(patient_ids - {""}) > 1:
            return False
        rois = _get_nested_items(self.labels, ("StructureSetROISequence",))
        own_rois = (roi for roi in rois if get_value(roi, "ROINumber") == self.number)
        own_uids = {str(value) for roi in own_rois if (value := get_value(roi, "ReferencedFrameOfReferenceUID"))}
        object_uids = _get_frame_of_reference_uids(self.labels)
        is_same_frame = ct.frame_of_reference in (own_uids or object_uids)
        if ct.frame_of_reference in object_uids and not is_same_frame:
            return False
        others = [other for other in all_series if other.sop_modality == ct.sop_modality and other is not ct]
        references = [
            (self._get_image_uids(), Series.get_instance_uids),
            *(
                (_get_nested_values(self.labels, path, "ReferencedSOPInstanceUID"), Series.get_instance_uids)
                for path in IMAGE_PATHS
            ),
            (_get_referenced_series_uids(self.labels), Series.get_series_uids),
        ]
        for uids, get_uids in references:
            if uids & get_uids(ct):
                return True
            if any(uids & get_uids(other) for other in others if not other.skip_reason):
                return False
        return is_same_frame

    def _get_image_uids(self) -> set[str]:
        with _translate_read_errors(self.labels):
            if self.seg_reader:
                frames = self.seg_reader.list_segment_frames(self.number)
                images = [image for frame in frames for image in frame.get("SourceImageSequence") or []]
            else:
                images = [image for item in self._list_contours() for image in item.get("ContourImageSequence") or []]
            return {str(get_value(image, "ReferencedSOPInstanceUID")) for image in images}

    def _list_contours(self) -> list[Dataset]:
        return list_contours(self.labels, self.number)


def list_structures(objects: list[Dataset]) -> list[DicomStructure]:
    structures = []
    for labels in objects:
        with _translate_read_errors(labels):
            reader = None if labels.SOPClassUID == uid.RTStructureSetStorage else SegReader(labels)
            names = reader.segment_names if reader else read_roi_names(labels)
        structures += [DicomStructure(labels, number, name, reader) for number, name in names.items()]
    return structures


def select_label_objects(instances: list[Dataset]) -> list[Dataset]:
    """Return the SEGs and RTSTRUCTs in `instances`, deduplicated by SOP Instance UID."""
    objects = (instance for instance in instances if get_value(instance, "SOPClassUID") in STRUCTURE_CLASSES)
    return list({instance.SOPInstanceUID: instance for instance in objects}.values())


@contextmanager
def open_label_objects(path: Path) -> Iterator[list[Dataset]]:
    """Yield the label objects in a file, directory or archive. Unreviewed MCIF predictions are only a fallback."""
    with tempfile.TemporaryDirectory(prefix="mcif-") as scratch_directory:
        objects = select_label_objects(read_instances(Unpacker(Path(scratch_directory)).iter_files([path])).datasets)
        if not objects:
            raise InvalidMaskError(f"{path.name} is not NIfTI or NRRD, and holds no DICOM SEG or RTSTRUCT.")
        yield [labels for labels in objects if not is_unreviewed_prediction(labels)] or objects


def is_written_by_mcif(labels: Dataset) -> bool:
    """Return whether MCIF wrote `labels`. Uses Contributing Equipment if an anonymizer removed Manufacturer."""
    manufacturer = get_value(labels, "Manufacturer")
    return MANUFACTURER in (
        {manufacturer}
        if manufacturer
        else _get_nested_values(labels, ("ContributingEquipmentSequence",), "Manufacturer")
    )


def is_unreviewed_prediction(labels: Dataset) -> bool:
    """Return whether `labels` is unreviewed MCIF model output, which must not be used as ground truth."""
    algorithm_types = _get_nested_values(labels, ("SegmentSequence",), "SegmentAlgorithmType")
    algorithm_types |= _get_nested_values(labels, ("StructureSetROISequence",), "ROIGenerationAlgorithm")
    is_revision = bool(get_value(labels, "RelatedSeriesSequence"))
    return is_written_by_mcif(labels) and not is_revision and algorithm_types <= {"AUTOMATIC"}


def group_by_study(instances: list[Dataset]) -> dict[str, list[Dataset]]:
    """Group by Study Instance UID. A label object joins the study of its referenced images, whatever its own UID."""
    studies, studies_by_uid = defaultdict(list), defaultdict(set)
    for instance in instances:
        if get_value(instance, "SOPClassUID") not in STRUCTURE_CLASSES:
            studies[instance.StudyInstanceUID].append(instance)
            for keyword in ("SeriesInstanceUID", "FrameOfReferenceUID"):
                studies_by_uid[get_value(instance, keyword)].add(instance.StudyInstanceUID)
    for labels in select_label_objects(instances):
        by_series, by_frame_of_reference = (
            set().union(*(studies_by_uid[value] for value in get_uids(labels)))
            for get_uids in (_get_referenced_series_uids, _get_frame_of_reference_uids)
        )
        candidates = by_series or by_frame_of_reference
        studies[candidates.pop() if len(candidates) == 1 else labels.StudyInstanceUID].append(labels)
    return dict(studies)


def get_structure_names(labels: Dataset) -> dict[int, str]:
    """Return the structure names by segment or ROI number, excluding a label map's background."""
    return {structure.number: structure.name for structure in list_structures([labels])}


def get_revision_sort_key(labels: Dataset) -> tuple[int, bool]:
    """Sort MCIF's objects by revision (SeriesNumber grows by 10 each), then prefer the SEG, which is voxel-exact."""
    return (get_value(labels, "SeriesNumber") or 0) // 10, labels.SOPClassUID == uid.SegmentationStorage


def select_latest_revision(objects: list[Dataset]) -> Dataset | None:
    """Return the latest of MCIF's `objects`, or None if there are none. Raise if they belong to several results."""
    by_key = {get_revision_sort_key(labels): labels for labels in objects}
    has_other_predecessor = any(
        str(get_value(previous, "SeriesInstanceUID"))
        not in _get_nested_values(labels, ("RelatedSeriesSequence",), "SeriesInstanceUID")
        for (revision_key, is_seg), labels in by_key.items()
        if (previous := by_key.get((revision_key - 1, is_seg))) is not None
    )
    if has_other_predecessor or len(by_key) < len({labels.SOPInstanceUID for labels in objects}):
        raise InvalidMaskError("The mask holds several MCIF results for this CT. Give one result's directory or file.")
    return by_key[max(by_key)] if by_key else None


def has_matching_name(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` matches any of `patterns`, literally or as a glob, ignoring case."""
    folded = name.strip().casefold()
    return any(folded == pattern.casefold() or fnmatchcase(folded, pattern.casefold()) for pattern in patterns)


@contextmanager
def _translate_read_errors(labels: Dataset) -> Iterator[None]:
    try:
        yield
    except McifError:
        raise
    except Exception as error:  # pydicom and the codecs raise arbitrary types for missing or damaged attributes
        modality = "RTSTRUCT" if labels.SOPClassUID == uid.RTStructureSetStorage else "SEG"
        raise InvalidMaskError(f"The {modality} {labels.SOPInstanceUID} cannot be read: {error!s:.200}.") from error


def _get_referenced_series_uids(labels: Dataset) -> set[str]:
    return {value for path in SERIES_PATHS for value in _get_nested_values(labels, path, "SeriesInstanceUID")}


def _get_frame_of_reference_uids(labels: Dataset) -> set[str]:
    roi_uids = _get_nested_values(labels, ("StructureSetROISequence",), "ReferencedFrameOfReferenceUID")
    listed_uids = _get_nested_values(labels, ("ReferencedFrameOfReferenceSequence",), "FrameOfReferenceUID")
    return roi_uids | listed_uids or _get_nested_values(labels, (), "FrameOfReferenceUID")


def _get_nested_items(dataset: Dataset, path: tuple[str, ...]) -> list[Dataset]:
    """Return all items reached by following the sequence keywords in `path`."""
    items = [dataset]
    for keyword in path:
        items = [inner for item in items for inner in get_value(item, keyword) or [] if isinstance(inner, Dataset)]
    return items


def _get_nested_values(dataset: Dataset, path: tuple[str, ...], keyword: str) -> set[str]:
    return {str(value) for item in _get_nested_items(dataset, path) if (value := get_value(item, keyword))}
