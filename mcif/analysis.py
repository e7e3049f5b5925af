"""Local analysis of one study: `analyse` runs the model, and `measure` measures the user's masks or seed points."""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Unpack

from PIL.Image import Image

from mcif.arguments import (
    AnalysisKwargs,
    AnyPath,
    Paths,
    Structures,
    StudyKwargs,
    build_measurement_request,
    flatten_paths,
    to_optional_path,
    translate_os_errors,
)
from mcif.models import load_model
from model_core import pipeline
from model_core.comparison.overview import Overview
from model_core.comparison.timepoint import Timepoint
from model_core.dicom.study import open_study
from model_core.errors.commands import InvalidOptionError
from model_core.errors.validation import validate_model
from model_core.options import Options
from model_core.outputs.artifact_names import ARTIFACTS
from model_core.outputs.directory import OutputDirectory, has_user_edits, open_output_directory
from model_core.outputs.png import encode_png
from model_core.pipeline import StageTimer
from model_core.progress import ProgressCallback, ignore_progress
from model_core.result import Result

ARTIFACT_WRITER_MODULE = "model_core.outputs.artifacts"  # slow to import, so it is imported during inference


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(pipeline.AnalysisOutput):
    """A study's `result`, its `labels` (a lesion ID per voxel of the CT grid), and the `scan` that was measured."""

    inputs: list[Path]  # `save` never overwrites these

    @property
    def picture(self) -> Image:
        """The summary image."""
        from model_core.outputs.artifacts import get_summary_image

        return get_summary_image(self)

    @translate_os_errors()
    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Write the artifacts to the directory `folder`, as `mcif predict` does, and return its path.

        A model's result replaces a reader's only with `overwrite`.
        """
        overwrite = overwrite or has_user_edits(self.result)
        with open_output_directory(Path(folder), ARTIFACTS, self.inputs, overwrite=overwrite) as output_directory:
            self.write_to(output_directory)
        return Path(folder)

    def to_timepoint(self) -> Timepoint:
        return Timepoint(self.result, Overview.from_scan(self.scan, self.labels, self.result))

    def write_to(self, output_directory: OutputDirectory) -> Result:
        from model_core.outputs.artifacts import write_artifacts

        # NIfTI input has no StudyInstanceUID, so a checksum of the CT identifies the study.
        study = self.result.study
        output_directory.set_study(
            study.study_instance_uid or str(zlib.crc32(self.scan.ct.voxels.tobytes())), study.patient_id
        )
        return write_artifacts(self, output_directory.staging_path, _WriteStageTimer(self.result))

    def __repr__(self) -> str:
        return f"<mcif.Analysis: {self.result.format_headline()}>"

    def _repr_png_(self) -> bytes:
        return encode_png(self.picture)


@translate_os_errors()
def analyse(
    *paths: Paths,
    ct: AnyPath | None = None,
    pet: AnyPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[AnalysisKwargs],
) -> Analysis:
    """Detect, segment and measure one study's lesions.

    Pass either DICOM directories, files or archives as `paths`, or NIfTI files as `ct` (in HU) and optionally `pet`
    (in SUVbw). `progress` is called with the stage's name and the completed fraction. Failures raise `mcif.Error`.
    """
    job_options = validate_model(Options, **options)
    study_inputs = _StudyInputs(flatten_paths(paths), to_optional_path(ct), to_optional_path(pet), job_options)
    model, timer = load_model(job_options.model), StageTimer(progress)
    if study_inputs.ct:
        return study_inputs.to_analysis(
            pipeline.analyse_nifti(study_inputs.ct, study_inputs.pet, model, job_options, timer)
        )
    with (
        open_study(study_inputs.dicom, job_options, model.manifest.anatomy) as study,
        ThreadPoolExecutor(1) as executor,
    ):
        executor.submit(import_module, ARTIFACT_WRITER_MODULE)
        return study_inputs.to_analysis(pipeline.analyse_study(study, model, timer))


@translate_os_errors()
def measure(
    *paths: Paths,
    ct: AnyPath | None = None,
    pet: AnyPath | None = None,
    mask: AnyPath | None = None,
    structure: Structures = (),
    at: Sequence[float] | Iterable[Sequence[float]] = (),
    rule: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[StudyKwargs],
) -> Analysis:
    """Measure a mask or seed points on one study, without running a model. The study is passed as to `analyse`.

    `mask` is a NIfTI, NRRD, SEG or RTSTRUCT file, and `structure` selects its segments by name or label value.
    `at` is one or more seed points in LPS millimetres. Each is segmented by `rule`, such as "41%" or "suv4".
    """
    job_options = validate_model(Options, **options)
    request = build_measurement_request(structure, at, rule, has_mask=mask is not None)
    study_inputs = _StudyInputs(flatten_paths(paths), to_optional_path(ct), to_optional_path(pet), job_options)
    mask_path = to_optional_path(mask)
    timer = StageTimer(progress)
    if study_inputs.ct:
        return study_inputs.to_analysis(
            pipeline.measure_nifti(study_inputs.ct, study_inputs.pet, job_options, request, mask_path, timer), mask_path
        )
    with open_study(study_inputs.dicom, job_options, anatomy=None) as study:
        return study_inputs.to_analysis(pipeline.measure_study(study, request, mask_path, timer), mask_path)


@dataclass(frozen=True)
class _StudyInputs:
    """A study's validated input paths: either `dicom`, or the NIfTI files `ct` and optionally `pet`."""

    dicom: list[Path]
    ct: Path | None
    pet: Path | None
    options: Options

    def __post_init__(self) -> None:
        if bool(self.dicom) == bool(self.ct) or (self.pet and not self.ct):
            raise InvalidOptionError("Give either DICOM paths, or NIfTI as --ct FILE with an optional --pet FILE.")
        if self.ct and (self.options.ct_series_uid or self.options.pet_series_uid):
            raise InvalidOptionError("Series UIDs apply to DICOM only.")

    def to_analysis(self, pipeline_analysis: pipeline.AnalysisOutput, mask: Path | None = None) -> Analysis:
        inputs = [path.absolute() for path in (*self.dicom, self.ct, self.pet, mask) if path]
        return Analysis(**vars(pipeline_analysis), inputs=inputs)


class _WriteStageTimer(StageTimer):
    """Adds the write stage to a result's timings, excluding the idle time between the analysis and `save`."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self._analysis_timings_ms = result.timings_ms

    def get_timings_ms(self) -> dict[str, float]:
        return self._analysis_timings_ms | {"write": super().get_timings_ms()["write"]}
