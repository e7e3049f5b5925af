"""Load and validate the images for one analysis, from a DICOM study or from NIfTI files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_core.dicom.frame_of_reference import check_pet_alignment
from model_core.dicom.header_warnings import (
    collect_pair_warnings,
    collect_pet_warnings,
    collect_reference_warnings,
    collect_series_warnings,
    collect_unsupported_file_warnings,
)
from model_core.dicom.parsing.frames import combine_date_time
from model_core.dicom.parsing.instances import MODALITY_DISPLAY_NAMES
from model_core.dicom.segmentations.structures import open_label_objects
from model_core.dicom.series.image_series import Series
from model_core.dicom.series.ranking import SeriesPair
from model_core.dicom.series.volumes import read_anatomical_volume, read_suv
from model_core.dicom.study import Study
from model_core.dicom.suv.body_size import BodySize
from model_core.errors import McifError
from model_core.errors.study import (
    FramesOfReferenceDifferError,
    MissingSlicesError,
    NoLungsError,
    NoOverlapError,
    UnsupportedTracerError,
)
from model_core.imaging.body import downsample_ct, segment_body
from model_core.imaging.coverage import LungCoverage, compute_lung_coverage
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.imaging.hounsfield import scale_mr_to_hu
from model_core.imaging.lungs import Lungs, segment_lungs
from model_core.imaging.mask_geometry import shift_volume
from model_core.imaging.plausibility import check_air_hu, check_nifti_units, check_suv_plausibility
from model_core.io.label_maps import is_label_map_file
from model_core.io.nifti import DEFAULT_AXIS_ORDER, AxisOrder
from model_core.io.nrrd import read_image_file
from model_core.options import AnatomicalModality, Options, Region
from model_core.result import PEAK_METHOD, AnalysisWarning, PetAlignment, Point, StudyUsed, SuvMethod

MAX_COMPARED_PAIRS = 6  # whose images are read in search of an aligned one
TRACER_UNSTATED_WARNING = AnalysisWarning(
    code="tracer_unstated", detail="The PET header does not name the tracer. FDG was assumed."
)
CT_ONLY_WARNING = AnalysisWarning(
    code="ct_only", detail="The analysis used CT alone, so there are no SUV measurements."
)


@dataclass(frozen=True)
class Scan:
    """The CT, PET and lung masks of one study, with their metadata and warnings."""

    ct: Volume  # in HU; for an MR model, the MR rescaled to the HU range
    suv: Volume | None
    lungs: Lungs | None
    study: StudyUsed = field(default_factory=StudyUsed)
    warnings: list[AnalysisWarning] = field(default_factory=list)
    pair: SeriesPair | None = None  # the source DICOM series; None for NIfTI input
    axis_order: AxisOrder = DEFAULT_AXIS_ORDER
    pet_axis_order: AxisOrder = DEFAULT_AXIS_ORDER
    all_series: list[Series] = field(default_factory=list)  # every series of the study, including unused ones
    options: Options = field(default_factory=Options)  # those with which a DICOM study was read

    @property
    def region(self) -> Volume | None:
        """The mask of the region to search for lesions, or None to search the whole image."""
        return self.lungs.region if self.lungs and self.study.region == "lungs" else None

    @property
    def pet_offset_mm(self) -> Point:
        return self.study.pet_offset_mm

    @cached_property
    def aligned_suv(self) -> Volume | None:
        """The PET, moved so that its anatomy lies on that of the CT."""
        return shift_volume(self.suv, -np.array(self.pet_offset_mm)) if self.suv else None

    def get_image_number(self, point: Array) -> int | None:
        """Return the Instance Number, or the frame number, of the CT image at `point`. None if there is none."""
        slice_index = int(self.ct.grid.to_indices(point[None])[0, 0])
        if self.pair is None or not 0 <= slice_index < len(self.pair.ct.frames):
            return None
        frame = self.pair.ct.frames[slice_index]
        number = frame.number or frame.get_number("InstanceNumber")
        return None if number is None else round(number)

    @cached_property
    def coarse_ct(self) -> Volume:
        """The CT downsampled to the upright 4 mm grid of the lung and body masks."""
        return self.lungs.coarse_ct if self.lungs else downsample_ct(self.ct)

    @cached_property
    def body(self) -> Volume | None:
        """The body mask. None for MR, which has no fixed intensity threshold for skin."""
        if self.study.anatomy == "MR":
            return None
        return segment_body(self.coarse_ct, self.lungs.aerated.voxels if self.lungs else None)


class PairImages(NamedTuple):
    pair: SeriesPair
    ct: Volume
    lungs: Lungs | None
    suv: Volume | None
    alignment: PetAlignment | None
    alignment_warnings: list[AnalysisWarning]


def load_scan_for_measurement(study: Study, mask_path: Path | None = None, patterns: Sequence[str] = ()) -> Scan:
    """Load a scan of any body region and tracer. If `mask_path` is a SEG or RTSTRUCT, use the CT that it references."""
    if mask_path and not is_label_map_file(mask_path):
        with open_label_objects(mask_path) as datasets:
            pair, _ = study.select_labelled_pair(datasets, patterns)
        study = replace(study, cts=[pair.ct])
    return load_dicom_scan(study, "all", tracers=None)


def load_dicom_scan(
    study: Study,
    region: Region,
    tracers: tuple[str, ...] | None,
    model_region: Region | None = None,
    reject_mismatch: bool = True,
) -> Scan:
    """Select, read and validate the CT and PET of `study`.

    `tracers` lists the supported tracers; None accepts any. `model_region` is the region that the model was trained
    on, or None if no model will run. `reject_mismatch` is passed to `check_pet_alignment`.
    """
    pairs = study.select_pairs() if tracers is None else _filter_by_tracer(study.select_pairs(), tracers)
    pair, ct, lungs, suv, alignment, alignment_warnings = read_best_pair(pairs, region, reject_mismatch)
    search_z_range_mm = lungs.search_z_range_mm if lungs and region == "lungs" else None
    warnings = [
        warning for series in pair.series for warning in collect_series_warnings(series, study, search_z_range_mm)
    ]
    warnings += collect_reference_warnings(pair.ct) + collect_unsupported_file_warnings(study, pair.pet is not None)
    if pair.pet and suv:
        tracer = pair.pet.scale.method.tracer
        warnings += collect_pet_warnings(pair.pet, [candidate.pet for candidate in pairs if candidate.pet])
        warnings += alignment_warnings + collect_pair_warnings(pair, study)
        warnings += [TRACER_UNSTATED_WARNING] * (tracer is None)
        warnings += check_suv_plausibility(suv, ct, is_fdg=tracer in ("FDG", None))
    elif study.anatomy == "CT":
        warnings.append(CT_ONLY_WARNING)
    warnings += _check_region(ct, suv, lungs, region, model_region)
    return Scan(
        ct,
        suv,
        lungs,
        _describe_study(study, pair, region, alignment),
        warnings,
        pair,
        all_series=study.series,
        options=study.options,
    )


def read_best_pair(pairs: list[SeriesPair], region: Region, reject_mismatch: bool = True) -> PairImages:
    """Read the pair that covers `region` best, of those whose PET is aligned with their CT."""
    pair, ct, lungs = _select_pair_by_coverage(pairs, region)
    for series in pair.series:
        check_no_missing_slices(series, lungs if region == "lungs" else None)
    if not pair.pet:
        return PairImages(pair, ct, lungs, None, None, [])
    suv = read_suv(pair.pet.series, pair.pet.scale.factors)
    try:
        return PairImages(pair, ct, lungs, suv, *check_pet_alignment(pair, ct, lungs, suv, reject_mismatch))
    except FramesOfReferenceDifferError:
        if len(pairs) == 1:
            raise
    del ct, lungs, suv  # keep only one study's images in memory
    return read_best_pair([other for other in pairs[:MAX_COMPARED_PAIRS] if other is not pair], region)


def _describe_study(study: Study, pair: SeriesPair, region: Region, alignment: PetAlignment | None) -> StudyUsed:
    is_ct = study.anatomy == "CT"
    study_datetime = combine_date_time(pair.ct.first_frame.get("StudyDate"), "00")
    return StudyUsed(
        region=region,
        anatomy=study.anatomy,
        patient_id=pair.ct.first_frame.get_text("PatientID") or None,
        accession_number=pair.ct.first_frame.get_text("AccessionNumber") or None,
        study_date=study_datetime.date().isoformat() if study_datetime else None,
        study_instance_uid=study.uid,
        pet_scanner=pair.pet.series.scanner if pair.pet else None,
        pet_alignment=alignment,
        ct_series_uid=pair.ct.uid if is_ct else None,
        mr_series_uid=None if is_ct else pair.ct.uid,
        pet_series_uid=pair.pet.series.uid if pair.pet else None,
        ct_reconstruction=pair.ct.reconstruction if is_ct else None,
        pet_reconstruction=pair.pet.series.reconstruction if pair.pet else None,
        suv=pair.pet.scale.method.model_copy(update={"peak_method": PEAK_METHOD}) if pair.pet else None,
        skipped_series=study.list_skipped_series(pair.series),
        ignored_files=study.ignored_files,
        images_received=sum(len(series.frames) for series in study.series) + study.repeated_images,
        images_used=sum(len(series.frames) for series in pair.series),
        repeated_images=study.repeated_images,
    )


def load_nifti_scan(
    ct_path: Path,
    pet_path: Path | None,
    region: Region,
    anatomy: AnatomicalModality = "CT",
    options: Options | None = None,
    model_region: Region | None = None,
) -> Scan:
    ct = read_image_file(ct_path)
    if anatomy == "MR":
        return Scan(
            scale_mr_to_hu(ct.volume), None, None, StudyUsed(region="all", anatomy="MR"), axis_order=ct.axis_order
        )
    pet = read_image_file(pet_path) if pet_path else None
    suv = pet.volume if pet else None
    warnings = check_nifti_units(ct.volume, suv) + [CT_ONLY_WARNING] * (suv is None)
    lungs = segment_lungs(ct.volume)
    alignment, alignment_warnings = check_pet_alignment(None, ct.volume, lungs, suv) if suv else (None, [])
    warnings += alignment_warnings + _check_region(ct.volume, suv, lungs, region, model_region)
    body_size_fields = BodySize.from_options(options or Options()).to_method_fields()
    method = (
        SuvMethod(method="NIfTI in SUVbw", factor=1.0, peak_method=PEAK_METHOD, **body_size_fields) if suv else None
    )
    return Scan(
        ct.volume,
        suv,
        lungs,
        StudyUsed(region=region, pet_alignment=alignment, suv=method),
        warnings,
        axis_order=ct.axis_order,
        pet_axis_order=(pet or ct).axis_order,
    )


def _check_region(
    ct: Volume, suv: Volume | None, lungs: Lungs | None, region: Region, model_region: Region | None
) -> list[AnalysisWarning]:
    if coverage := _check_lung_coverage(lungs, suv, region):
        return check_air_hu(ct) + coverage.get_warnings()
    detail = (
        "A lung model was run outside the lungs (region=all). It was not trained on other parts of the body: "
        "there it marks normal tissue and misses tumours."
    )
    return [AnalysisWarning(code="beyond_lungs", detail=detail)] if model_region == "lungs" else []


def _filter_by_tracer(pairs: list[SeriesPair], tracers: tuple[str, ...]) -> list[SeriesPair]:
    supported_pairs = [pair for pair in pairs if not pair.pet or pair.pet.scale.method.tracer in (None, *tracers)]
    if not supported_pairs and (pet := pairs[0].pet):
        check_tracer_supported(pet.scale.method.tracer, tracers)
    return supported_pairs


def check_tracer_supported(tracer: str | None, tracers: tuple[str, ...]) -> None:
    if tracer not in (None, *tracers):
        raise UnsupportedTracerError(
            f"The PET's tracer is {tracer}, and the model is for {', '.join(tracers)}. "
            "Choose another model, or set use_pet=false.",
        )


def _select_pair_by_coverage(pairs: list[SeriesPair], region: Region) -> tuple[SeriesPair, Volume, Lungs | None]:
    """Return the first pair that fully covers the lungs, or else the best-covering one, with its CT and lung masks."""
    read_ct_cached = lru_cache(1)(read_anatomical_volume)  # keep only one CT in memory
    find_lungs_cached = cache(lambda ct: segment_lungs(read_ct_cached(ct)) if ct.sop_modality == "CT" else None)
    candidates: list[tuple[SeriesPair, Lungs | None, LungCoverage | None]] = []
    errors = []
    for pair in pairs:
        if candidates and not _is_readable(pair.ct, find_lungs_cached):
            continue
        lungs = find_lungs_cached(pair.ct)
        try:
            coverage = _check_lung_coverage(lungs, pair.pet.series.grid if pair.pet else None, region)
        except McifError as error:
            errors.append(error)
            continue
        candidates.append((pair, lungs, coverage))
        if coverage is None or coverage.is_complete:
            break
    if not candidates:
        raise errors[0]
    pair, lungs, _ = max(candidates, key=lambda candidate: candidate[2].rank if candidate[2] else 0)
    return pair, read_ct_cached(pair.ct), lungs


def _is_readable(ct: Series, read: Callable[[Series], object]) -> bool:
    """Return whether `read(ct)` succeeds. An unreadable fallback series is skipped and does not fail the study."""
    try:
        read(ct)
    except McifError:
        return False
    return True


def _check_lung_coverage(lungs: Lungs | None, pet: Grid | Volume | None, region: Region) -> LungCoverage | None:
    if region == "all":
        return None
    if lungs is None:
        raise NoLungsError(
            "No lungs are in view on the CT. Send a chest study. For another part of the body, use mcif measure, "
            "or region=all with a model trained on that part."
        )
    coverage = compute_lung_coverage(lungs, pet)
    if coverage.fraction_outside_pet == 1:
        raise NoOverlapError("The PET covers none of the lungs. Send the chest PET, or set use_pet=false.")
    return coverage


def check_no_missing_slices(series: Series, lungs: Lungs | None = None) -> None:
    """Raise `MissingSlicesError` if `series` has a gap within the z range of `lungs`, or anywhere if that is None."""
    low, high = lungs.z_range_mm if lungs else (-np.inf, np.inf)
    for gap_start, gap_end in series.find_gaps():
        if gap_start < high and gap_end > low:
            raise MissingSlicesError(
                f"The {MODALITY_DISPLAY_NAMES[str(series.sop_modality)]} has no slices between z = {gap_start:.1f} and "
                f"{gap_end:.1f} mm. Send the whole series again.",
            )
