"""Build large studies from a real one. Usage: python -m benchmarks.generated_studies STUDY.zip OUTPUT.zip"""

import sys
from pathlib import Path

import cv2
import numpy as np
from pydicom import Dataset

from benchmarks.inputs import read_decompressed_instances
from model_core.imaging.geometry import Array
from model_core.imaging.hounsfield import AIR_HU
from tests import studies

CT_PIXELS = 512
# The kernel of each CT series, and the standard deviation of its noise in HU. MCIF selects the first series.
NOISE_HU_BY_KERNEL = {"STANDARD": 12, "LUNG": 40, "BONE": 30}


def build_whole_body_study(instances: list) -> list[bytes]:
    """Return a PET/CT as a PACS exports it: three CT reconstructions at 512 × 512, the PET and an uncorrected copy.

    `instances` are modified.
    """
    ct, pet = (studies.filter_modality(instances, modality) for modality in ("CT", "PT"))
    files = list(map(studies.encode_instance, pet))
    studies.assign_new_series_uids(pet, CorrectedImage=["DECY"], SeriesDescription="PET NAC")
    files += map(studies.encode_instance, pet)
    hu = np.stack([_upsample_ct_slice(instance) for instance in ct])
    noise = np.random.default_rng(0).standard_normal(hu.shape, np.float32) * (hu.max(axis=0) > AIR_HU)
    for number, (kernel, noise_hu) in enumerate(NOISE_HU_BY_KERNEL.items(), start=2):
        studies.assign_new_series_uids(ct, SeriesNumber=number, ConvolutionKernel=kernel, SeriesDescription=kernel)
        for index, instance in enumerate(ct):
            studies.set_pixels(instance, (hu[index] + noise_hu * noise[index] - AIR_HU).round().clip(0, 4095))
            files.append(studies.encode_instance(instance))
    return files


def resample_ct_slices(instances: list, count: int) -> list:
    """Return the study with its CT resampled to `count` slices over the same z range."""
    ct = sorted(studies.filter_modality(instances, "CT"), key=studies.get_z)
    resliced = studies.assign_new_series_uids(
        studies.copy_instances(ct[index * len(ct) // count] for index in range(count))
    )
    for instance, z in zip(resliced, np.linspace(studies.get_z(ct[0]), studies.get_z(ct[-1]), count), strict=True):
        instance.ImagePositionPatient[2] = round(z, 3)
    return resliced + studies.filter_modality(instances, "PT")


def _upsample_ct_slice(instance: Dataset) -> Array:
    """Return the axial slice `instance` in HU at CT_PIXELS, and update its header for 12-bit values of that size."""
    hu = instance.pixel_array * np.float32(instance.RescaleSlope) + np.float32(instance.RescaleIntercept)
    spacing_mm = instance.PixelSpacing[0] * instance.Rows / CT_PIXELS
    shift_mm = (spacing_mm - instance.PixelSpacing[0]) / 2
    instance.ImagePositionPatient = np.add(instance.ImagePositionPatient, [shift_mm, shift_mm, 0]).round(3).tolist()
    instance.PixelSpacing = [round(spacing_mm, 6)] * 2
    instance.RescaleSlope, instance.RescaleIntercept = 1, AIR_HU
    instance.BitsStored, instance.HighBit, instance.PixelRepresentation = 12, 11, 0
    return cv2.resize(hu, (CT_PIXELS, CT_PIXELS))


if __name__ == "__main__":
    whole_body_study = build_whole_body_study(read_decompressed_instances(Path(sys.argv[1])))
    Path(sys.argv[2]).write_bytes(studies.build_zip(whole_body_study))
