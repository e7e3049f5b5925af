"""Write the lesions as a binary DICOM Segmentation on the grid of the source CT.

Frames are encoded directly from each lesion's slice masks. highdicom's Segmentation requires one array, which
for overlapping lesions has the size of the CT times the lesion count.
"""

from itertools import batched

import highdicom
import numpy as np
from highdicom.seg import SegmentDescription
from highdicom.sr import CodedConcept
from pydicom import DataElement, Dataset
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.series.image_series import Series
from model_core.dicom.uids import derive_uid
from model_core.dicom.writing import derived
from model_core.dicom.writing.source import (
    build_frame_reference,
    build_instance_references,
    copy_patient_and_study,
    format_decimal_strings,
    group_by_series,
)
from model_core.imaging.colours import get_lesion_colour
from model_core.imaging.geometry import Grid
from model_core.io.rle import decode_mask_slice
from model_core.result import OVERLAP_WARNING_CODE, Lesion, LesionSlice, Result

ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
SEGMENTATION = CodedConcept("113076", "DCM", "Segmentation")
SOURCE_IMAGE = CodedConcept("121322", "DCM", "Source image for image processing operation")
DIMENSIONS = {
    "Referenced Segment Number": ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
    "Image Position Patient": ("ImagePositionPatient", "PlanePositionSequence"),
}


def build_seg(ct: Series, result: Result) -> Dataset:
    """Build the SEG. A result without lesions gets one segment with one empty frame."""
    identity, grid = copy_patient_and_study(ct), ct.grid
    reviewer = result.review.reviewer if result.review else None
    lesion_slices = [(lesion.id, lesion_slice) for lesion in result.lesions for lesion_slice in reversed(lesion.slices)]
    frames = [(segment_number, lesion_slice.slice_index) for segment_number, lesion_slice in lesion_slices] or [(1, 0)]
    position_indices = {
        index: position_index
        for position_index, index in enumerate(sorted({index for _, index in frames}, reverse=True), 1)
    }
    organisation = derive_uid(result.result_uid, "dimensions")
    seg = derived.create_object(result, derived.SEG, identity)
    seg.update(
        make_dataset(
            ImageType=["DERIVED", "PRIMARY"],
            ImageComments=derived.format_warnings(result),
            ContentLabel="LESIONS",
            ContentDescription=derived.RESEARCH_USE,
            ContentCreatorName=derived.format_person_name(reviewer) if reviewer else None,
            ContentQualification="RESEARCH",
            SegmentationType="BINARY",
            SegmentsOverlap="YES" if any(warning.code == OVERLAP_WARNING_CODE for warning in result.warnings) else "NO",
            SegmentSequence=[_build_segment(lesion, result) for lesion in result.lesions]
            or [_build_segment(None, result)],
            # Viewers derive the label map's size from these references, so list all instances of the stack.
            ReferencedSeriesSequence=[
                make_dataset(
                    SeriesInstanceUID=series_uid, ReferencedInstanceSequence=build_instance_references(series_frames)
                )
                for series_uid, series_frames in group_by_series(ct.frames).items()
            ],
            DimensionOrganizationSequence=[make_dataset(DimensionOrganizationUID=organisation)],
            DimensionIndexSequence=[
                make_dataset(
                    DimensionOrganizationUID=organisation,
                    DimensionIndexPointer=Tag(attribute),
                    FunctionalGroupPointer=Tag(group),
                    DimensionDescriptionLabel=label,
                )
                for label, (attribute, group) in DIMENSIONS.items()
            ],
            SharedFunctionalGroupsSequence=[_build_shared_groups(grid)],
            PerFrameFunctionalGroupsSequence=[
                _build_frame_groups(ct, *frame, position_indices[frame[1]]) for frame in frames
            ],
        )
    )
    seg.update(_build_pixel_module([lesion_slice for _, lesion_slice in lesion_slices], grid))
    return derived.finalize_object(seg, result, derived.SEG, identity)


def _build_segment(lesion: Lesion | None, result: Result) -> SegmentDescription:
    algorithm, name, kind = (
        derived.get_segment_algorithm(lesion, result),
        derived.format_lesion_name(lesion),
        lesion.kind if lesion else None,
    )
    identification = highdicom.AlgorithmIdentificationSequence(algorithm.name, algorithm.family, algorithm.version)
    segment = SegmentDescription(
        lesion.id if lesion else 1,
        name,
        ANATOMICAL_STRUCTURE if kind == "node" else derived.ABNORMAL_STRUCTURE,
        derived.FINDINGS[kind],
        algorithm.type,
        None if algorithm.type == "MANUAL" else identification,
        tracking_id=name if lesion else None,
        tracking_uid=lesion.tracking_uid if lesion else None,
        display_color=highdicom.color.CIELabColor.from_rgb(*get_lesion_colour(lesion.id)) if lesion else None,
    )
    segment.SegmentDescription = derived.describe_lesion(lesion)
    if lesion and (site := derived.get_site_codes(lesion)):
        region, laterality = site
        segment.AnatomicRegionSequence = [highdicom.AnatomicRegion(region, [laterality] if laterality else None)]
    return segment


def _build_shared_groups(grid: Grid) -> Dataset:
    step = format_decimal_strings(np.round([grid.to_regular().slab_thicknesses.mean()], 6))[0]
    cosines = np.r_[grid.column_step / grid.pixel_mm[1], grid.row_step / grid.pixel_mm[0]]
    spacing = format_decimal_strings(grid.pixel_mm.round(10))
    return make_dataset(
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=format_decimal_strings(cosines.round(10)))],
        PixelMeasuresSequence=[make_dataset(PixelSpacing=spacing, SliceThickness=step, SpacingBetweenSlices=step)],
    )


def _build_frame_groups(ct: Series, segment_number: int, index: int, position_index: int) -> Dataset:
    source = build_frame_reference(ct.frames[index])
    source.SpatialLocationsPreserved, source.PurposeOfReferenceCodeSequence = "YES", [SOURCE_IMAGE]
    return make_dataset(
        DerivationImageSequence=[make_dataset(SourceImageSequence=[source], DerivationCodeSequence=[SEGMENTATION])],
        FrameContentSequence=[make_dataset(DimensionIndexValues=[segment_number, position_index])],
        PlanePositionSequence=[make_dataset(ImagePositionPatient=format_decimal_strings(ct.grid.origins[index]))],
        SegmentIdentificationSequence=[make_dataset(ReferencedSegmentNumber=segment_number)],
    )


def _build_pixel_module(lesion_slices: list[LesionSlice], grid: Grid) -> Dataset:
    # Frames are bit-packed without padding. A batch of eight frames always ends on a byte boundary.
    packed = b"".join(
        np.packbits([decode_mask_slice(lesion_slice) for lesion_slice in batch], bitorder="little").tobytes()
        for batch in batched(lesion_slices, 8, strict=False)
    ) or bytes(-(-grid.rows * grid.columns // 8))
    pixels = make_dataset(
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=len(lesion_slices) or 1,
        Rows=grid.rows,
        Columns=grid.columns,
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
        LossyImageCompression="00",
        PresentationLUTShape="IDENTITY",
    )
    pixels.add(DataElement("PixelData", "OB", packed + bytes(len(packed) % 2)))
    return pixels
