"""Derive a synthetic follow-up study from a baseline's DICOM instances."""

from datetime import datetime, timedelta

import numpy as np
from pydicom.uid import ExplicitVRLittleEndian, generate_uid
from scipy.spatial.transform import Rotation

from tests import studies


def make_follow_up(instances):
    """Return a copy of the study with new UIDs, dated 90 days later."""
    copies = studies.set_attributes(
        studies.copy_instances(instances), StudyInstanceUID=generate_uid(), FrameOfReferenceUID=generate_uid()
    )
    for uid in {item.SeriesInstanceUID for item in copies}:
        studies.assign_new_series_uids([item for item in copies if item.SeriesInstanceUID == uid])
    for instance in copies:
        for element in (item for item in instance if item.VR == "DA" and item.value and "Birth" not in item.keyword):
            element.value = f"{datetime.strptime(element.value, '%Y%m%d') + timedelta(days=90):%Y%m%d}"
    return copies


def transform_values_in_sphere(instances, centre_mm, radius_mm, transform):
    """Apply `transform` to the rescaled values within a sphere, in place."""
    for instance in instances:
        row_direction, column_direction = np.reshape(instance.ImageOrientationPatient, (2, 3)).astype(float)
        offset = np.subtract(instance.ImagePositionPatient, centre_mm, dtype=float)
        if abs(offset @ np.cross(row_direction, column_direction)) > radius_mm:
            continue
        rows, columns = np.indices((instance.Rows, instance.Columns))[..., None]
        points = (
            offset
            + rows * float(instance.PixelSpacing[0]) * column_direction
            + columns * float(instance.PixelSpacing[1]) * row_direction
        )
        inside = np.linalg.norm(points, axis=2) <= radius_mm
        values = instance.pixel_array * float(instance.RescaleSlope) + float(instance.RescaleIntercept)
        values[inside] = transform(values[inside])
        if instance.Modality == "PT":
            instance.RescaleSlope = f"{max(values.max(), 1) / 32000:.8f}"
        stored = np.rint((values - float(instance.RescaleIntercept)) / float(instance.RescaleSlope)).astype(np.int16)
        instance.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        instance.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
    return instances


def apply_rigid_transform(instances, rotation_degrees, translation_mm):
    """Rotate the study about the origin by a rotation vector, then translate it, in place."""
    rotation = Rotation.from_rotvec(rotation_degrees, degrees=True)
    for instance in instances:
        position = rotation.apply(np.array(instance.ImagePositionPatient, float)) + translation_mm
        directions = rotation.apply(np.reshape(instance.ImageOrientationPatient, (2, 3)).astype(float))
        instance.ImagePositionPatient = position.round(4).tolist()
        instance.ImageOrientationPatient = directions.ravel().round(8).tolist()
    return instances


def extend_uptake_time(instances, minutes):
    """Move the injection time `minutes` earlier, in place."""
    for instance in studies.filter_modality(instances, "PT"):
        (injection,) = instance.RadiopharmaceuticalInformationSequence
        time = datetime.strptime(injection.RadiopharmaceuticalStartTime[:6], "%H%M%S") - timedelta(minutes=minutes)
        injection.RadiopharmaceuticalStartTime = f"{time:%H%M%S}"
    return instances
