"""Generate DICOM studies from the phantom, edit their instances, and pack them for upload."""

import io
import tarfile
import zipfile
from collections import defaultdict
from functools import cache

import numpy as np
import pydicom
from pydicom.uid import generate_uid

from model_core.phantom.chest import NODULES, phantom
from model_core.phantom.study import study_instances

RIGHT_NODULE = NODULES[0]


def make_chest_study(nodules=NODULES):
    """Return the instances of the whole phantom, with new UIDs."""
    return _decode_as_new_study(_encode_phantom(nodules, -1000, 1000))


def make_slab_study(half_length_mm=22):
    """Return the slices within `half_length_mm` of the right nodule: a small study that is fast to analyse."""
    centre_z_mm = RIGHT_NODULE.centre_mm[2]
    return _decode_as_new_study(_encode_phantom(NODULES, centre_z_mm - half_length_mm, centre_z_mm + half_length_mm))


@cache
def _encode_phantom(nodules, min_z_mm, max_z_mm):
    instances = study_instances(*phantom(nodules))
    return [encode_instance(instance) for instance in instances if min_z_mm <= get_z(instance) <= max_z_mm]


def _decode_as_new_study(files):
    return assign_new_study_uids([pydicom.dcmread(io.BytesIO(file)) for file in files])


def assign_new_study_uids(instances):
    """Assign new Study, Series and SOP Instance UIDs in place, and return `instances`."""
    instances_by_series = defaultdict(list)
    for instance in instances:
        instances_by_series[instance.SeriesInstanceUID].append(instance)
    for series_instances in instances_by_series.values():
        assign_new_series_uids(series_instances)
    return set_attributes(instances, StudyInstanceUID=generate_uid())


def get_z(instance):
    return float(instance.ImagePositionPatient[2])


def filter_modality(instances, modality):
    return [instance for instance in instances if instance.Modality == modality]


def set_attributes(instances, **values):
    """Set DICOM attributes by keyword in place, and return `instances`. The value `...` deletes the attribute."""
    for instance in instances:
        for keyword, value in values.items():
            if value is ...:
                instance.pop(keyword, None)
            else:
                setattr(instance, keyword, value)
    return instances


def assign_new_series_uids(instances, **values):
    for instance in instances:
        instance.SOPInstanceUID = instance.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    return set_attributes(instances, SeriesInstanceUID=generate_uid(), **values)


def copy_instances(instances):
    return [pydicom.dcmread(io.BytesIO(encode_instance(instance))) for instance in instances]


def set_pixels(instance, stored_values):
    instance.Rows, instance.Columns = stored_values.shape
    instance.PixelData = np.ascontiguousarray(stored_values, np.int16).tobytes()


def encode_instance(instance):
    if isinstance(instance, bytes):
        return instance
    instance.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def build_zip(files, compression=zipfile.ZIP_STORED):
    """Return a zip of `files`: a list of datasets or bytes, or a dict of them by member name."""
    files_by_name = files if isinstance(files, dict) else {f"{number}.dcm": file for number, file in enumerate(files)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in files_by_name.items():
            archive.writestr(name, encode_instance(content))
    return buffer.getvalue()


def build_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number, content in enumerate(map(encode_instance, files)):
            member = tarfile.TarInfo(f"study/{number}.dcm")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def save_files(files, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(files):
        (directory / f"{number}.dcm").write_bytes(encode_instance(content))
    return directory


def build_multipart_related(files, boundary="part"):
    parts = (
        f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + encode_instance(file) + b"\r\n"
        for file in files
    )
    return b"".join(parts) + f"--{boundary}--\r\n".encode()


RELATED_HEADERS = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=part'}
ZIP_HEADERS = {"Content-Type": "application/zip"}


def find_lesion_at(result, point_mm):
    """Return the only lesion in `result` whose bounding box contains `point_mm`."""
    (lesion,) = (
        candidate
        for candidate in result["lesions"]
        if np.all(candidate["box_mm"][:3] <= np.array(point_mm))
        and np.all(np.array(point_mm) <= candidate["box_mm"][3:])
    )
    return lesion
