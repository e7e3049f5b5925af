"""Convert a study's CT and PET to NIfTI. No model is involved, so any tracer and body region is accepted."""

from pathlib import Path

from model_core.dicom.header_warnings import (
    collect_pair_warnings,
    collect_pet_warnings,
    collect_series_warnings,
    collect_unsupported_file_warnings,
)
from model_core.dicom.series.volumes import read_hu, read_suv
from model_core.dicom.study import Study
from model_core.errors.study import NoUsableSeriesError
from model_core.imaging.hounsfield import AIR_HU
from model_core.imaging.plausibility import check_suv_plausibility
from model_core.io.nifti import write_image
from model_core.outputs.artifact_names import CT_IMAGE, SUV_IMAGE
from model_core.result import AnalysisWarning
from model_core.scan import check_no_missing_slices, read_best_pair


def convert_study(study: Study, directory: Path) -> tuple[list[Path], list[AnalysisWarning]]:
    """Write the highest-ranked CT and PET, or whichever exists, to `directory`. Return the paths and the warnings."""
    pets = study.select_pets()
    has_only_scouts = all(series.skip_reason for series in study.series if series.sop_modality == "CT")
    cts = [] if pets and has_only_scouts and not study.options.ct_series_uid else study.select_cts()
    ct, pet = next(iter(cts), None), next(iter(pets), None)
    warnings = collect_unsupported_file_warnings(study, pet is not None)
    hu, suv = None, None
    if ct and pet:
        pair, hu, _, suv, _, alignment_warnings = read_best_pair(study.select_pairs(), "all")
        ct, pet = pair.ct, pair.pet
        warnings += alignment_warnings + collect_pair_warnings(pair, study)
    elif ct:
        hu = read_hu(ct)
    elif pet:
        suv = read_suv(pet.series, pet.scale.factors)
    else:
        raise NoUsableSeriesError(f"The study has no CT or PET series. {study.describe_contents()}")
    images = {CT_IMAGE: (hu, AIR_HU)} if hu else {}
    if pet and suv:
        images[SUV_IMAGE] = suv, 0
        warnings += collect_pet_warnings(pet, pets) + check_suv_plausibility(
            suv, hu, pet.scale.method.tracer in ("FDG", None)
        )
    for series in filter(None, (ct, pet.series if pet else None)):
        check_no_missing_slices(series)
        warnings += collect_series_warnings(series, study, None)
    directory.mkdir(parents=True, exist_ok=True)
    for name, (volume, fill) in images.items():
        write_image(volume, directory / name, fill)
    return [directory / name for name in images], warnings
