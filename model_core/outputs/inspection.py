"""Report which series an analysis would select or skip, for `mcif inspect`."""

from model_core.dicom.series.image_series import Series
from model_core.dicom.study import Study
from model_core.errors import McifError
from model_core.inference.bundle import Manifest
from model_core.result import AnalysisWarning, Record, SuvMethod
from model_core.scan import load_dicom_scan


class SeriesInspection(Record):
    series_instance_uid: str
    modality: str
    description: str
    images: int
    used: bool
    reason: str
    suv: SuvMethod | None


class Inspection(Record):
    study_instance_uid: str
    series: list[SeriesInspection]
    ignored_files: int
    warnings: list[AnalysisWarning]
    refusal: AnalysisWarning | None


def inspect_study(study: Study, manifest: Manifest) -> Inspection:
    """Run series selection without inference. This decodes pixels, because selection depends on lung coverage."""
    used_series: list[Series] = []
    warnings, rejection = [], None
    try:
        scan = load_dicom_scan(study, study.options.region or manifest.region, manifest.tracers)
        used_series, warnings = scan.pair.series if scan.pair else [], scan.warnings
    except McifError as error:
        rejection = AnalysisWarning(code=error.code, detail=error.detail)
    suv_methods = {pet.series: pet.scale.method for pet in study.pets}
    series_inspections = [
        SeriesInspection(
            series_instance_uid=series.uid,
            modality=series.modality,
            description=series.description,
            images=len(series.frames),
            used=series in used_series,
            reason=f"It ranks highest of its kind: {series.reconstruction}."
            if series in used_series
            else study.describe_skip_reason(series, used_series),
            suv=suv_methods.get(series),
        )
        for series in study.series
    ]
    return Inspection(
        study_instance_uid=study.uid,
        series=series_inspections,
        ignored_files=study.ignored_files,
        warnings=warnings,
        refusal=rejection,
    )
