"""Write the lesions as an RT Structure Set."""

import contourpy
import numpy as np
from pydicom import Dataset, uid

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.series.image_series import Series
from model_core.dicom.writing import derived
from model_core.dicom.writing.source import build_frame_reference, copy_patient_and_study, group_by_series
from model_core.imaging.colours import get_lesion_colour
from model_core.imaging.geometry import Array, compute_pairwise_distances
from model_core.io.rle import decode_mask_slice
from model_core.result import Lesion, LesionSlice, Result

DETACHED_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # retired, but treatment planning systems expect it


def build_rtstruct(ct: Series, result: Result) -> Dataset:
    identity = copy_patient_and_study(ct)
    structures = derived.create_object(result, derived.RTSTRUCT, identity)
    # The standard requires at least one ROI, so a result without lesions gets one without contours.
    structures.update(
        make_dataset(
            OperatorsName=None,
            StructureSetLabel=f"MCIF revision {result.revision}"[:16],
            StructureSetDescription=derived.format_warnings(result, 1024),
            StructureSetDate=derived.get_creation_time(result, identity).date(),
            StructureSetTime=derived.get_creation_time(result, identity).time(),
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_build_frame_of_reference_item(ct, identity)],
            StructureSetROISequence=[_build_roi_item(lesion, identity, result) for lesion in result.lesions]
            or [_build_roi_item(None, identity, result)],
            ROIContourSequence=[_build_roi_contour_item(lesion, ct) for lesion in result.lesions]
            or [make_dataset(ReferencedROINumber=1)],
            RTROIObservationsSequence=[
                make_dataset(
                    ObservationNumber=number,
                    ReferencedROINumber=number,
                    RTROIInterpretedType="GTV" if result.lesions else None,
                    ROIInterpreter=None,
                )
                for number in [lesion.id for lesion in result.lesions] or [1]
            ],
        )
    )
    if result.review:
        predecessor_uid = derived.derive_instance_uid(result.review.predecessor_uid, derived.RTSTRUCT)
        structures.PredecessorStructureSetSequence = [
            make_dataset(ReferencedSOPClassUID=uid.RTStructureSetStorage, ReferencedSOPInstanceUID=predecessor_uid)
        ]
    return derived.finalize_object(structures, result, derived.RTSTRUCT, identity)


def trace_contours(mask: Array) -> list[Array]:
    """Return an (n, 2) polygon of (row, column) for each connected component of `mask`, along pixel boundaries.

    Holes are connected to the outer contour by the keyhole technique, which all RTSTRUCT readers support.
    """
    generator = contourpy.contour_generator(z=np.pad(mask, 1).astype(float), fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        outer, *holes = (ring[:-1, ::-1] - 1 for ring in np.split(points, offsets[1:-1]))
        for hole in holes:
            outer_index, hole_index = divmod(int(compute_pairwise_distances(outer, hole).argmin()), len(hole))
            outer = np.concatenate(
                [outer[: outer_index + 1], hole[hole_index:], hole[: hole_index + 1], outer[outer_index:]]
            )
        polygons.append(outer)
    return polygons


def _build_frame_of_reference_item(ct: Series, identity: Dataset) -> Dataset:
    series = [
        make_dataset(
            SeriesInstanceUID=series_uid, ContourImageSequence=[build_frame_reference(frame) for frame in frames]
        )
        for series_uid, frames in group_by_series(ct.frames).items()
    ]
    study = make_dataset(
        ReferencedSOPClassUID=DETACHED_STUDY_CLASS,
        ReferencedSOPInstanceUID=identity.StudyInstanceUID,
        RTReferencedSeriesSequence=series,
    )
    return make_dataset(FrameOfReferenceUID=identity.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _build_roi_item(lesion: Lesion | None, identity: Dataset, result: Result) -> Dataset:
    algorithm = derived.get_segment_algorithm(lesion, result)
    return make_dataset(
        ROINumber=lesion.id if lesion else 1,
        ROIName=derived.format_lesion_name(lesion),
        ROIDescription=derived.describe_lesion(lesion),
        ReferencedFrameOfReferenceUID=identity.FrameOfReferenceUID,
        ROIGenerationAlgorithm=algorithm.type,
        ROIGenerationDescription=algorithm.name,
    )


def _build_roi_contour_item(lesion: Lesion, ct: Series) -> Dataset:
    return make_dataset(
        ReferencedROINumber=lesion.id,
        ROIDisplayColor=list(get_lesion_colour(lesion.id)),
        ContourSequence=[
            contour for lesion_slice in lesion.slices for contour in _build_slice_contours(lesion_slice, ct)
        ],
    )


def _build_slice_contours(lesion_slice: LesionSlice, ct: Series) -> list[Dataset]:
    x0, y0, x1, y1 = lesion_slice.box
    contours = []
    for polygon in trace_contours(decode_mask_slice(lesion_slice)[y0:y1, x0:x1]):
        points = ct.grid.to_points(np.c_[np.full(len(polygon), lesion_slice.slice_index), polygon + np.array([y0, x0])])
        contours.append(
            make_dataset(
                ContourImageSequence=[build_frame_reference(ct.frames[lesion_slice.slice_index])],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{value:.3f}" for value in points.ravel()],
            )
        )
    return contours
