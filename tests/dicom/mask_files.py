"""Write masks as NIfTI, NRRD, SEG and RTSTRUCT, without the product's writers."""

import nibabel
import nrrd
import numpy as np
from pydicom import FileMetaDataset, uid

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.segmentations.structures import LABEL_MAP_SEGMENTATION
from tests.studies import assign_new_series_uids, encode_instance


def write_nifti(path, voxels, affine):
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.uint8), np.diag([-1, -1, 1, 1]) @ affine), path)
    return path


def write_nrrd(path, voxels, affine, fields=""):
    """`fields` are extra header lines, which are written as UTF-8."""
    header = {"space": "left-posterior-superior", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(path), voxels.astype(np.uint8) if voxels.dtype == bool else voxels, header, compression_level=1)
    path.write_bytes(path.read_bytes().replace(b"\n\n", f"\n{fields}\n".encode(), 1))
    return path


def write_dataset(path, dataset):
    path.write_bytes(encode_instance(dataset))
    return path


def make_label_object(ct, sop_class, **values):
    labels = make_dataset(SOPClassUID=sop_class, PatientID=ct[0].PatientID, StudyInstanceUID=ct[0].StudyInstanceUID)
    labels.file_meta = FileMetaDataset()
    labels.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return assign_new_series_uids([labels], **values)[0]


def make_circle(centre, radius_mm, point_count=48):
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    return centre + radius_mm * np.c_[np.cos(angles), np.sin(angles), np.zeros(point_count)]


def make_rtstruct(ct, contours_by_name, kind="CLOSED_PLANAR"):
    """Each contour is an (n, 3) array. A single point is a POINT contour."""
    rois, roi_contours = [], []
    for number, (name, contours) in enumerate(contours_by_name.items(), start=1):
        items = [
            make_dataset(
                ContourGeometricType=kind if len(points) > 1 else "POINT", ContourData=points.round(4).ravel().tolist()
            )
            for points in contours
        ]
        rois.append(
            make_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=ct[0].FrameOfReferenceUID)
        )
        roi_contours.append(make_dataset(ReferencedROINumber=number, ContourSequence=items))
    study = make_dataset(RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=ct[0].SeriesInstanceUID)])
    return make_label_object(
        ct,
        uid.RTStructureSetStorage,
        ReferencedFrameOfReferenceSequence=[make_dataset(RTReferencedStudySequence=[study])],
        StructureSetROISequence=rois,
        ROIContourSequence=roi_contours,
    )


def make_seg(ct, mask, kind="BINARY"):
    """Return a SEG of the nonempty slices of `mask`, as segment 3, GTV."""
    grid, is_occupied = mask.grid, mask.voxels.any(axis=(1, 2))
    frames = mask.voxels[is_occupied].astype(np.uint8)
    cosines = np.r_[grid.column_step / grid.pixel_mm[1], grid.row_step / grid.pixel_mm[0]].round(8).tolist()
    measures = make_dataset(PixelSpacing=grid.pixel_mm.round(6).tolist(), SliceThickness=round(grid.thickness, 6))
    shared = make_dataset(
        PixelMeasuresSequence=[measures],
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=cosines)],
        SegmentIdentificationSequence=[] if kind == "LABELMAP" else [make_dataset(ReferencedSegmentNumber=3)],
    )
    positions = [make_dataset(ImagePositionPatient=origin.round(3).tolist()) for origin in grid.origins[is_occupied]]
    names = {0: "Background", 3: "GTV"} if kind == "LABELMAP" else {3: "GTV"}
    seg = make_label_object(
        ct,
        LABEL_MAP_SEGMENTATION if kind == "LABELMAP" else uid.SegmentationStorage,
        SegmentationType=kind,
        FrameOfReferenceUID=ct[0].FrameOfReferenceUID,
        SegmentSequence=[make_dataset(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[make_dataset(PlanePositionSequence=[position]) for position in positions],
    )
    seg.set_pixel_data(frames * np.uint8(3 if kind == "LABELMAP" else 200), "MONOCHROME2", 8)
    if kind == "BINARY":
        seg.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0})
        seg.PixelData = np.packbits(frames, bitorder="little").tobytes()
    if kind == "FRACTIONAL":
        seg.MaximumFractionalValue = 255
    return seg
