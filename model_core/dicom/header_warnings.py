"""Warnings about the selected series that can be derived from the DICOM headers."""

import numpy as np

from model_core.dicom.parsing.decoding import has_same_pixels
from model_core.dicom.parsing.instances import MODALITY_DISPLAY_NAMES
from model_core.dicom.series.acquisitions import COVERAGE_THICKNESS_FRACTION, compute_nearest_distances
from model_core.dicom.series.image_series import Series
from model_core.dicom.series.planes import ImagePlane
from model_core.dicom.series.ranking import PetSeries, SeriesPair, is_attenuation_corrected
from model_core.dicom.study import Study
from model_core.dicom.suv.body_size import BodySize
from model_core.result import AnalysisWarning, is_significant_suv_ratio

TYPICAL_UPTAKE_MINUTES = (45, 90)  # for FDG; guidelines recommend 55 to 75
WEIGHT_TOLERANCE_FRACTION = 0.05

ZRange = tuple[float, float]  # (min, max) in mm


def collect_series_warnings(series: Series, study: Study, required_range: ZRange | None) -> list[AnalysisWarning]:
    """Return the warnings for `series` within `required_range`, or for the whole series if that is None."""
    name, warnings = MODALITY_DISPLAY_NAMES[str(series.sop_modality)], []
    low, high = required_range or (-np.inf, np.inf)
    if series.sop_modality != "PT" and series.is_lossy:
        warnings.append(AnalysisWarning(code="lossy_ct", detail=f"The {name} has been through lossy compression."))
    if shifts := [z for z in series.find_in_plane_shifts() if low <= z <= high]:
        detail = (
            f"The {name}'s slices shift in-plane at z = {shifts[0]:.1f} mm. "
            "Their Image Position (Patient) was used as is."
        )
        warnings.append(AnalysisWarning(code="slices_shifted", detail=detail))
    if excluded_positions := [
        z for z in _find_excluded_positions(series, study, required_range is None) if low <= z <= high
    ]:
        detail = (
            f"{len(excluded_positions)} {name} images from z = {min(excluded_positions):.1f} to "
            f"{max(excluded_positions):.1f} mm are not in the stack that was "
            "used, which does not cover those positions. The list of skipped series gives the reason."
        )
        warnings.append(AnalysisWarning(code="images_left_out", detail=detail))
    return warnings


def collect_pet_warnings(pet: PetSeries, usable_pets: list[PetSeries]) -> list[AnalysisWarning]:
    warnings, method = list(pet.scale.warnings), pet.scale.method
    if not is_attenuation_corrected(pet.series):
        detail = "The PET lists no corrections. Its units are quantitative, so it was taken as attenuation-corrected."
        warnings.append(AnalysisWarning(code="corrections_unstated", detail=detail))
    min_minutes, max_minutes = TYPICAL_UPTAKE_MINUTES
    if (
        method.tracer in ("FDG", None)
        and method.uptake_minutes
        and not min_minutes <= method.uptake_minutes <= max_minutes
    ):
        detail = (
            f"The uptake time is {method.uptake_minutes:.0f} minutes, "
            f"outside the usual {min_minutes} to {max_minutes}. "
            "SUVs are not comparable with those of a scan at 60 minutes."
        )
        warnings.append(AnalysisWarning(code="unusual_uptake_time", detail=detail))
    alternative_uids = {other.series.uid for other in usable_pets if other is not pet and not _is_duplicate(other, pet)}
    if uid_list := ", ".join(sorted(alternative_uids - {pet.series.uid})):
        detail = f"Another PET series is usable and may give different SUVs: {uid_list}. pet_series_uid chooses it."
        warnings.append(AnalysisWarning(code="other_pet_available", detail=detail))
    return warnings


def collect_pair_warnings(pair: SeriesPair, study: Study) -> list[AnalysisWarning]:
    """Return the warnings about inconsistencies between the PET and the CT of `pair`."""
    warnings: list[AnalysisWarning] = []
    pet_weight_kg, ct_weight_kg = (
        pair.pet and pair.pet.scale.method.patient_weight_kg,
        BodySize.from_frames(pair.ct.frames).weight_kg,
    )
    if (
        pet_weight_kg
        and ct_weight_kg
        and abs(ct_weight_kg / pet_weight_kg - 1) > WEIGHT_TOLERANCE_FRACTION
        and not study.options.patient_weight_kg
    ):
        detail = (
            f"The PET says that the patient weighs {pet_weight_kg:g} kg, and the CT says {ct_weight_kg:g}. "
            "The PET's weight was used, and SUVs are in proportion to it. patient_weight_kg replaces it."
        )
        affects_suv = is_significant_suv_ratio(ct_weight_kg / pet_weight_kg)
        warnings.append(AnalysisWarning(code="weight_uncertain", detail=detail, affects_suv=affects_suv))
    return warnings


def collect_unsupported_file_warnings(study: Study, has_pet: bool) -> list[AnalysisWarning]:
    """Warn about each unsupported archive and, if the PET is missing, about any unsupported image file."""
    lacks_pet = study.options.use_pet and study.anatomy == "CT" and not has_pet
    descriptions = {file.description for file in study.unsupported_files.values() if file.is_archive or lacks_pet}
    # Omit the file name: it may identify the patient, and warnings are drawn into the summary image.
    detail = "A file of the input is {}, and was not read. Any images in it were not considered."
    return [
        AnalysisWarning(code="files_not_read", detail=detail.format(description))
        for description in sorted(descriptions)
    ]


def collect_reference_warnings(ct: Series) -> list[AnalysisWarning]:
    if len({(frame.instance_uid, frame.number) for frame in ct.frames}) == len(ct.frames):
        return []
    detail = (
        "Several slices have one SOP Instance UID, so the DICOM objects cannot refer to them. "
        "A viewer must locate the segments by position."
    )
    return [AnalysisWarning(code="instance_uids_repeated", detail=detail)]


def _find_excluded_positions(used: Series, study: Study, same_series_only: bool) -> list[float]:
    """Return the z in mm of each unused slice at a position that the `used` series does not cover."""
    uids = used.get_series_uids()
    others = [series for series in study.series if series.sop_modality == used.sop_modality and series is not used]
    frames = [frame for series in others if uids & series.get_series_uids() for frame in series.frames]
    if not same_series_only:
        usable_series = (
            series for series in others if series not in study.unusable and not uids & series.get_series_uids()
        )
        frames += [
            frame
            for series in usable_series
            if series.frame_of_reference == used.frame_of_reference
            for frame in series.frames
        ]
    z = np.array([
        frame.position[2] + (plane.row_step[2] * plane.rows + plane.column_step[2] * plane.columns) / 2
        for frame in frames
        if frame.position is not None and (plane := ImagePlane.from_frame(frame)) and plane.is_axial
    ])  # fmt: skip
    is_covered = (z >= used.z_range_mm[0]) & (z <= used.z_range_mm[1])
    if used.first_frame.get_number("SliceThickness"):
        is_covered &= (
            compute_nearest_distances(used.grid.get_slice_corners()[:, :, 2].mean(axis=1), z)
            < COVERAGE_THICKNESS_FRACTION * used.grid.thickness
        )
    return z[~is_covered].tolist()


def _is_duplicate(other: PetSeries, used: PetSeries) -> bool:
    used_series, other_series = used.series, other.series
    return (
        (other_series.description, other_series.acquisition_time, other.scale.method)
        == (used_series.description, used_series.acquisition_time, used.scale.method)
        and len(other_series.frames) == len(used_series.frames)
        and all(map(has_same_pixels, other_series.frames, used_series.frames, strict=True))
    )
