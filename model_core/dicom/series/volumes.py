"""Decode a series into a volume in HU or SUVbw."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np

from model_core.dicom.parsing.decoding import StoredPixels
from model_core.dicom.parsing.frames import Frame, get_first_item
from model_core.dicom.series.image_series import Series
from model_core.errors.study import DamagedFileError, SuvNotComputableError, WrongUnitsError
from model_core.imaging.geometry import Array, Volume
from model_core.imaging.hounsfield import AIR_HU, is_intercept_missing, sample_voxels, scale_mr_to_hu
from model_core.system.cores import map_in_parallel_chunks

MAX_SUV = 1e5  # equivalent to the entire dose in 1 mL
RESCALE_TAGS = "Rescale Slope (0028,1053) or Rescale Intercept (0028,1052)"
BRIGHT_PADDING_HU = 1000
MAX_JUMP_HU = 60  # limit for the median difference between adjacent slices
INT16 = np.iinfo(np.int16)

Rescale = tuple[float, float]  # (slope, intercept)
SliceConverter = Callable[[int, Array, Array], object]  # (slice index, stored values, output slice)


def read_anatomical_volume(series: Series) -> Volume:
    if series.sop_modality == "CT":
        return read_hu(series)
    return scale_mr_to_hu(
        _read_rescaled_volume(series, [(frame.get_number("RescaleSlope") or 1.0, 0.0) for frame in series.frames])
    )


def read_hu(series: Series) -> Volume:
    header_rescales = [_get_rescale(frame) for frame in series.frames]
    # A slice without rescale parameters uses those of another slice. If none has any, assume stored values are HU.
    default_rescale = next(iter(set(header_rescales) - {None}), None) or (1.0, 0.0)
    rescales = [rescale or default_rescale for rescale in header_rescales]

    def to_hu(index: int, stored: Array, hu: Array) -> None:
        slope, intercept = rescales[index]
        min_hu, max_hu = int(stored.min()) + intercept, int(stored.max()) + intercept
        if slope == 1 and intercept.is_integer() and min_hu >= INT16.min and max_hu <= INT16.max:
            np.add(
                stored,
                np.int64(intercept).astype(stored.dtype if stored.itemsize > 1 else np.int16),
                hu,
                casting="unsafe",
            )
        else:
            hu[:] = np.rint(stored * np.float32(slope) + np.float32(intercept)).clip(INT16.min, INT16.max)
        # Only bright padding is replaced. Padding below the HU of air is harmless.
        padding = _get_padding_range(series.frames[index])
        if padding and padding[0] * slope + intercept > BRIGHT_PADDING_HU:
            hu[(stored >= padding[0]) & (stored <= padding[1])] = AIR_HU

    ct = _read_volume(series, np.int16, to_hu)
    if is_intercept_missing(ct.voxels) or (not any(header_rescales) and ct.voxels.min() > -50):
        raise WrongUnitsError(f"The CT's values are not HU: its {RESCALE_TAGS} is missing or wrong. Export it again.")
    for index in range(1, len(rescales)):
        if rescales[index] != rescales[index - 1] and _has_hu_discontinuity(*ct.voxels[index - 1 : index + 1]):
            raise WrongUnitsError(
                f"The CT's values jump at z = {ct.grid.origins[index, 2]:.1f} mm, where its {RESCALE_TAGS} changes. "
                "Export it again."
            )
    return ct


def read_suv(series: Series, factors: Array) -> Volume:
    """Read a PET volume in SUVbw. `factors` has one multiplier per slice, applied after the rescale."""
    rescales = []
    for frame, factor in zip(series.frames, factors.tolist(), strict=True):
        if (rescale := _get_rescale(frame)) is None:
            raise DamagedFileError(
                f"Instance {frame.instance_uid} has no valid Rescale Slope (0028,1053), so its values are unknown. "
                "Export the study again.",
            )
        rescales.append((rescale[0] * factor, rescale[1] * factor))
    suv = _read_rescaled_volume(series, rescales)
    if not -MAX_SUV < suv.voxels.min() <= suv.voxels.max() < MAX_SUV:
        raise SuvNotComputableError(
            f"The PET's SUVs reach {abs(suv.voxels).max():g}, so its Rescale Slope (0028,1053) or its units are "
            "wrong. Export it again, or set use_pet=false.",
        )
    return suv


def _read_rescaled_volume(series: Series, rescales: list[Rescale]) -> Volume:
    def rescale_slice(index: int, stored: Array, values: Array) -> None:
        with np.errstate(all="ignore"):  # read_suv rejects the values after an overflow
            values[:] = stored * np.float32(rescales[index][0]) + np.float32(rescales[index][1])

    return _read_volume(series, np.float32, rescale_slice)


def _read_volume(series: Series, dtype: type, convert: SliceConverter) -> Volume:
    if series.read_error:
        raise series.read_error
    frames = series.frames
    voxels: Array = np.empty(series.grid.shape, dtype)

    def decode_slice(index: int, shared_pixels: StoredPixels | None = None) -> None:
        convert(
            index, (shared_pixels or StoredPixels(frames[index].instance)).decode_frame(frames[index]), voxels[index]
        )

    map_in_parallel_chunks(decode_slice, [index for index, frame in enumerate(frames) if not frame.number])
    multi_frame_slices = sorted((id(frame.instance), index) for index, frame in enumerate(frames) if frame.number)
    for _, group in groupby(multi_frame_slices, key=lambda entry: entry[0]):
        indices = [index for _, index in group]
        map_in_parallel_chunks(partial(decode_slice, shared_pixels=StoredPixels(frames[indices[0]].instance)), indices)
    return Volume(voxels, series.grid)


def _get_rescale(frame: Frame) -> Rescale | None:
    slope, intercept = frame.get_number("RescaleSlope"), frame.get_number("RescaleIntercept")
    is_enhanced = frame.number and not frame.get("Units")
    if is_enhanced and get_first_item(frame.get("MeasurementUnitsCodeSequence")).get("CodeValue"):
        # An enhanced image defines its units only in the Real World Value Mapping, so use that slope and intercept.
        slope, intercept = frame.get_number("RealWorldValueSlope"), frame.get_number("RealWorldValueIntercept")
    if frame.get_text("Modality") == "CT" and (not slope or intercept is None):
        return None if intercept is None else (1.0, intercept)
    return None if slope is None else (slope, intercept or 0.0)


def _get_padding_range(frame: Frame) -> list[float]:
    """Return [min, max] of the stored values that are padding, or [] if no padding is defined."""
    if (value := frame.get_number("PixelPaddingValue")) is None:
        return []
    limit = frame.get_number("PixelPaddingRangeLimit")
    return sorted((value, value if limit is None else limit))


def _has_hu_discontinuity(below: Array, above: Array) -> bool:
    below, above = sample_voxels(below).astype(int), sample_voxels(above).astype(int)
    # A wrong slope may leave air unchanged, so also compare the tissue pixels separately.
    in_tissue = np.maximum(below, above) > -500
    return any(
        abs(np.median(difference)) > MAX_JUMP_HU
        for difference in (above - below, (above - below)[in_tissue])
        if len(difference)
    )
