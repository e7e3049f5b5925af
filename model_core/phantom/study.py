"""Encode the phantom as DICOM instances."""

from copy import deepcopy
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from model_core.dicom.parsing.frames import make_dataset
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.phantom.chest import phantom

WEIGHT_KG, DOSE_BQ, HALF_LIFE_S = 75, 300e6, 6586.2
DATE, INJECTION_TIME, SCAN_TIME, UPTAKE_S = "20250101", "090000", "100000", 3600


def write_phantom_study(directory: Path) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for instance in study_instances(*phantom()):
        paths.append(directory / f"{instance.Modality}{instance.InstanceNumber:03}.dcm")
        instance.save_as(paths[-1], enforce_file_format=True)
    return paths


def study_instances(ct: Volume, suv: Volume) -> list[Dataset]:
    """Return the CT and PET instances of a study with newly generated UIDs."""
    study = {
        "PatientName": "Phantom^Chest",
        "PatientID": "MCIF-PHANTOM",
        "PatientSex": "O",
        "PatientWeight": WEIGHT_KG,
        "StudyInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "PatientPosition": "HFS",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        **dict.fromkeys(("StudyDate", "SeriesDate", "AcquisitionDate"), DATE),
        **dict.fromkeys(("StudyTime", "SeriesTime", "AcquisitionTime"), SCAN_TIME),
    }
    return _build_ct_instances(ct, study) + _build_pet_instances(suv, study)


def _build_ct_instances(ct: Volume, study: dict[str, object]) -> list[Dataset]:
    series = (
        study | _build_series_attributes("CT", uid.CTImageStorage, 1) | {"RescaleSlope": 1, "RescaleIntercept": -1024}
    )
    return [_build_instance(series, ct.grid, index, plane + 1024) for index, plane in enumerate(ct.voxels)]


def _build_pet_instances(suv: Volume, study: dict[str, object]) -> list[Dataset]:
    injection = Dataset()
    injection.Radiopharmaceutical = "Fluorodeoxyglucose"
    injection.RadiopharmaceuticalStartTime = INJECTION_TIME
    injection.RadionuclideTotalDose, injection.RadionuclideHalfLife = DOSE_BQ, HALF_LIFE_S
    series = study | _build_series_attributes("PT", uid.PositronEmissionTomographyImageStorage, 2)
    series |= {
        "SeriesType": ["WHOLE BODY", "IMAGE"],
        "Units": "BQML",
        "CorrectedImage": ["DECY", "ATTN", "SCAT"],
        "DecayCorrection": "START",
        "ActualFrameDuration": 120_000,
        "RescaleIntercept": 0,
    }
    instances = []
    for index, activity in enumerate(suv.voxels * (DOSE_BQ * 0.5 ** (UPTAKE_S / HALF_LIFE_S) / (WEIGHT_KG * 1000))):
        slope = round(max(float(activity.max()), 1.0) / 32000, 8)
        instance = _build_instance(
            series | {"RescaleSlope": f"{slope:.8f}"}, suv.grid, index, np.rint(activity / slope)
        )
        instance.RadiopharmaceuticalInformationSequence = [deepcopy(injection)]
        instances.append(instance)
    return instances


def _build_series_attributes(modality: str, sop_class: str, number: int) -> dict[str, object]:
    return {
        "Modality": modality,
        "SOPClassUID": sop_class,
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": number,
        "SeriesDescription": f"Phantom {'CT' if modality == 'CT' else 'PET'}",
    }


def _build_instance(series: dict[str, object], grid: Grid, index: int, stored_values: Array) -> Dataset:
    instance = make_dataset(**series)
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    instance.set_pixel_data(stored_values.astype(np.int16), "MONOCHROME2", 16)
    instance.InstanceNumber = index + 1
    instance.ImagePositionPatient = _round_decimals(grid.origins[index])
    instance.ImageOrientationPatient = _round_decimals(
        np.r_[grid.column_step / grid.pixel_mm[1], grid.row_step / grid.pixel_mm[0]]
    )
    instance.PixelSpacing = _round_decimals(grid.pixel_mm)
    instance.SliceThickness = round(grid.thickness, 6)
    return instance


def _round_decimals(numbers: Array) -> list[float]:
    return np.round(numbers, 6).tolist()
