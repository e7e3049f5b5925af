"""overview.npz: a downsampled copy of a study's images, which allows comparison without the DICOM files."""

import zipfile
import zlib
from compression.zstd import ZstdError
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from model_core.errors.cohorts import InvalidResultError
from model_core.imaging.geometry import Array, Grid, Volume, find_bounding_box
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.resampling import resample, resample_labels
from model_core.result import Result
from model_core.scan import Scan

VOXEL_MM = 3.0
MARGIN_MM = 60  # above and below the lungs and the lesions: the part of the body that is registered
TISSUE_HU = -400
HU_STEP, SUV_STEP = 8, 0.01  # quantization steps of the stored integers


@dataclass(frozen=True)
class Overview:
    """Four volumes on one regular, upright grid, and the patient attributes that result.json does not have."""

    ct: Volume  # HU
    suv: Volume  # zero only outside the PET
    labels: Volume  # label map of lesion ids
    landmarks: Volume  # registration mask: the lungs and mediastinum, or else the body around the lungs and lesions
    birth_date: str = ""
    sex: str = ""
    patient_name: str = ""
    is_whole_study: bool = True  # before release 0.3.0, it ended `MARGIN_MM` beyond the lungs and the lesions

    @classmethod
    def from_scan(cls, scan: Scan, labels: Volume, result: Result) -> Self:
        grid = scan.ct.grid.to_upright(VOXEL_MM, VOXEL_MM)
        ct = resample(scan.ct, grid, AIR_HU)
        if (is_tissue := ct.voxels > TISSUE_HU).any():
            ct = ct.crop((slice(0, len(is_tissue)), *find_bounding_box(is_tissue)[1:]))
        grid = ct.grid
        suv = resample_suv(scan.suv, grid) if scan.suv else Volume(np.zeros(grid.shape, np.float32), grid)
        birth_date, sex, name = (
            scan.pair.ct.first_frame.get_text(keyword) if scan.pair else ""
            for keyword in ("PatientBirthDate", "PatientSex", "PatientName")
        )
        landmarks = _build_landmarks(scan, ct, result)
        return cls(ct, suv, resample_labels(labels, grid), landmarks, birth_date, sex, name)

    @cached_property
    def registration_ct(self) -> Volume:
        """The slices of the CT within `MARGIN_MM` of the landmarks."""
        grid, indices = self.ct.grid, np.flatnonzero(self.landmarks.voxels.any(axis=(1, 2)))
        if not len(indices):
            return self.ct
        margin = round(MARGIN_MM / grid.slab_thicknesses.mean())
        slices = slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, len(grid.origins)))
        return self.ct.crop((slices, slice(0, grid.rows), slice(0, grid.columns)))

    @cached_property
    def has_pet(self) -> bool:
        return bool(self.suv.voxels.any())

    def save(self, path: Path) -> None:
        arrays: dict[str, Array] = {
            "affine": self.ct.grid.affine,
            "ct": np.rint((self.ct.voxels - AIR_HU) / HU_STEP).clip(0, 2**8 - 1).astype(np.uint8),
            "suv": np.rint(self.suv.voxels / SUV_STEP).clip(0, 2**16 - 1).astype(np.uint16),
            "labels": self.labels.voxels,
            "landmarks": self.landmarks.voxels,
            "patient": np.array([self.birth_date, self.sex, self.patient_name]),
        }
        # np.savez_compressed has no choice of method, and its deflate takes many times as long.
        with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD, compresslevel=1) as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array)

    @classmethod
    def load(cls, file: BinaryIO) -> Self:
        try:
            arrays = dict(np.load(file))
            grid = Grid.from_affine(arrays["affine"], arrays["ct"].shape)
            ct, suv = arrays["ct"] * np.float32(HU_STEP) + AIR_HU, arrays["suv"] * np.float32(SUV_STEP)
            birth_date, sex, name = map(str, arrays.get("patient", ("", "", "")))
            labels, landmarks = Volume(arrays["labels"], grid), Volume(arrays["landmarks"], grid)
            return cls(
                Volume(ct, grid), Volume(suv, grid), labels, landmarks, birth_date, sex, name, "patient" in arrays
            )
        except (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, KeyError, ValueError) as error:
            raise InvalidResultError("overview.npz is truncated or damaged. Analyse the study again.") from error


def resample_suv(suv: Volume, grid: Grid) -> Volume:
    """Resample `suv`, clipped to at least `SUV_STEP`, so that zero only marks voxels outside the PET."""
    return resample(Volume(np.maximum(suv.voxels, SUV_STEP), suv.grid), grid)


def _build_landmarks(scan: Scan, ct: Volume, result: Result) -> Volume:
    if not scan.lungs:
        return Volume(ct.voxels > TISSUE_HU, ct.grid)
    low, high = scan.lungs.z_range_mm
    lesion_z = [z for lesion in result.lesions for z in lesion.box_mm[2::3]]
    if all(low - MARGIN_MM < z < high + MARGIN_MM for z in lesion_z):
        region = Volume(scan.lungs.region.voxels.astype(np.uint8), scan.lungs.region.grid)
        return Volume(resample_labels(region, ct.grid).voxels > 0, ct.grid)
    slice_z = ct.grid.get_slice_corners().mean(axis=1)[:, 2]
    is_in_range = (slice_z > min(low, *lesion_z) - MARGIN_MM) & (slice_z < max(high, *lesion_z) + MARGIN_MM)
    return Volume((ct.voxels > TISSUE_HU) & is_in_range[:, None, None], ct.grid)
