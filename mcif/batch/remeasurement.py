"""Apply a study's options to a reader's result that was measured with other ones."""

from contextlib import ExitStack
from pathlib import Path

from mcif.batch.studies import StudyFiles
from mcif.batch.study_options import PATIENT_COLUMNS
from model_core.options import Options
from model_core.outputs.directory import OutputDirectory
from model_core.result import Result


def has_outdated_options(result: Result, options: Options) -> bool:
    """Return whether `options` sets a PET series, weight, height or sex other than `result` was measured with."""
    if not options.use_pet:
        return result.has_pet
    if options.pet_series_uid not in (None, result.study.pet_series_uid):
        return True
    return result.has_pet and any(
        getattr(options, name) not in (None, getattr(result.study.suv, name, None)) for name in PATIENT_COLUMNS
    )


def write_remeasured_result(
    result: Result, files: StudyFiles, options: Options, output_directory: OutputDirectory
) -> Result:
    """Measure the masks of `result` with `options`. Where `options` has no value, that of `result` still applies."""
    # These imports load ONNX Runtime, which a batch otherwise needs only in its subprocesses.
    from mcif.analysis import Analysis
    from model_core import pipeline
    from model_core.dicom.study import open_study
    from model_core.scan import load_nifti_scan

    values = {name: getattr(options, name) or getattr(result.study.suv, name, None) for name in PATIENT_COLUMNS}
    options = options.model_copy(update=values)
    with ExitStack() as stack:
        if files.ct:
            pet_path = Path(files.pet) if files.pet and options.use_pet else None
            scan = load_nifti_scan(Path(files.ct), pet_path, "all", options=options)
        else:
            pet_series_uid = (options.pet_series_uid or result.study.pet_series_uid) if options.use_pet else None
            study_used = result.study.model_copy(update={"pet_series_uid": pet_series_uid})
            study = stack.enter_context(open_study(files.list_paths(), options, result.study.anatomy))
            scan = pipeline.restore_analysis(study, result.model_copy(update={"study": study_used})).scan
        return Analysis(**vars(pipeline.remeasure_result(scan, result)), inputs=[]).write_to(output_directory)
