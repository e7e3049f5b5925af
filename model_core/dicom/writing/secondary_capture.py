"""Write rendered images as Secondary Capture instances, for viewers without SEG support."""

from collections.abc import Iterable, Iterator

import numpy as np
from highdicom.sc import SCImage
from pydicom import Dataset

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.series.image_series import Series
from model_core.dicom.writing import derived
from model_core.dicom.writing.source import copy_patient_and_study, format_decimal_strings
from model_core.imaging.geometry import Array, Grid
from model_core.result import Result


def build_captures(
    ct: Series, images: Iterable[tuple[Array, Grid | None]], result: Result, kind: derived.SeriesKind
) -> Iterator[Dataset]:
    """Yield one instance per RGB image, all in one series. An image of a single slice comes with its grid."""
    identity = copy_patient_and_study(ct)
    body_part = (
        make_dataset(BodyPartExamined="CHEST") if result.study.region == "lungs" else make_dataset(Laterality=None)
    )
    for number, (rgb, view) in enumerate(images, start=1):
        series = derived.build_series_arguments(result, kind, number)
        capture = SCImage(rgb, "RGB", "PATIENT", identity.StudyInstanceUID, patient_orientation=("L", "P"), **series)
        if view:
            capture.update(_build_image_plane(view))
        else:
            capture.PatientOrientation = []  # the summary's panels differ in orientation
        capture.BurnedInAnnotation = "NO"  # the pixels contain no patient identifiers
        capture.ImageComments = derived.format_warnings(result)
        capture.update(body_part)
        yield derived.finalize_object(capture, result, kind, identity)


def _build_image_plane(view: Grid) -> Dataset:
    """Return the Image Plane module, with which a viewer scrolls the series together with the CT."""
    directions = np.stack([view.column_step, view.row_step]) / view.pixel_mm[::-1, None]
    return make_dataset(
        ImagePositionPatient=format_decimal_strings(view.origins[0]),
        ImageOrientationPatient=format_decimal_strings(directions.ravel()),
        PixelSpacing=format_decimal_strings(view.pixel_mm),
        SliceThickness=None,
    )
