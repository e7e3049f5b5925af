"""Comparison of a patient's baseline with one or more follow-up analyses."""

import io
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Protocol, runtime_checkable

from PIL.Image import Image
from pydantic import PrivateAttr, ValidationError

from mcif.arguments import AnyPath, translate_os_errors
from mcif.client import RemoteAnalysis
from model_core.comparison.overview import Overview
from model_core.comparison.pipeline import compare_timepoints
from model_core.comparison.schemas import Comparison
from model_core.comparison.timeline import TimepointLoader, build_timeline, compare_first_with_last
from model_core.comparison.timeline_schemas import Timeline
from model_core.comparison.timepoint import Timepoint
from model_core.errors.cohorts import InvalidResultError
from model_core.outputs.artifact_names import OVERVIEW, REPORT_MEDIA_TYPES, RESULT
from model_core.outputs.comparison_image import draw_comparison
from model_core.outputs.directory import OutputDirectory, open_output_directory
from model_core.outputs.png import encode_png
from model_core.outputs.report.comparison import build_comparison_report
from model_core.outputs.report.content import Report, ReportImages
from model_core.outputs.report.formats import render_report
from model_core.outputs.report.timeline import build_timeline_report
from model_core.outputs.timeline_image import draw_timeline
from model_core.result import Result

COMPARISON_JSON, COMPARISON_IMAGE = "comparison.json", "comparison.png"
TIMELINE_JSON, TIMELINE_IMAGE = "timeline.json", "timeline.png"
REPORT_FILES = [f"{stem}.{suffix}" for stem in ("comparison", "timeline") for suffix in REPORT_MEDIA_TYPES]
COMPARISON_FILES = COMPARISON_JSON, COMPARISON_IMAGE, TIMELINE_JSON, TIMELINE_IMAGE, *REPORT_FILES


@runtime_checkable
class LocalAnalysis(Protocol):
    """The part of `mcif.Analysis` that is needed here. Importing that class would load ONNX Runtime."""

    def to_timepoint(self) -> Timepoint: ...


type AnalysisSource = LocalAnalysis | RemoteAnalysis | AnyPath


class Change(Comparison):
    """The result of `compare`: the fields of comparison.json, and the comparison image as `picture`.

    Of more than two studies, these compare the first with the last, and `timeline` has them all.
    """

    _timepoints: tuple[Timepoint, Timepoint] = PrivateAttr()
    _inputs: list[Path] = PrivateAttr()
    _timeline: Timeline | None = PrivateAttr(None)
    _timeline_picture: Image | None = PrivateAttr(None)
    _timeline_report: tuple[Report, ReportImages] | None = PrivateAttr(None)

    @property
    def timeline(self) -> Timeline | None:
        """The fields of timeline.json. None for two studies."""
        return self._timeline

    @property
    def timeline_picture(self) -> Image | None:
        return self._timeline_picture

    @cached_property
    def picture(self) -> Image:
        return draw_comparison(*self._timepoints, self)

    @translate_os_errors()
    def save(self, folder: AnyPath) -> Path:
        """Write the files of `mcif compare` to the directory `folder`, and return its path."""
        with open_output_directory(Path(folder), COMPARISON_FILES, self._inputs) as output_directory:
            self.write_to(output_directory)
        return Path(folder)

    def write_to(self, output_directory: OutputDirectory) -> None:
        output_directory.set_study(
            self.follow_up.study_instance_uid or self.follow_up.result_uid, self.follow_up.patient_id
        )
        for json_name, record, image_name, image in (
            (COMPARISON_JSON, self, COMPARISON_IMAGE, self.picture),
            (TIMELINE_JSON, self.timeline, TIMELINE_IMAGE, self.timeline_picture),
        ):
            if record and image:
                (output_directory.staging_path / image_name).write_bytes(encode_png(image))
                (output_directory.staging_path / json_name).write_text(
                    record.model_dump_json(indent=2) + "\n", encoding="utf-8"
                )
        reports = {"comparison": build_comparison_report(*self._timepoints, self), "timeline": self._timeline_report}
        for (stem, report), suffix in product(reports.items(), REPORT_MEDIA_TYPES):
            if report:
                (output_directory.staging_path / f"{stem}.{suffix}").write_bytes(render_report(*report, suffix))

    def __repr__(self) -> str:
        return f"<mcif.Change: {self.format_headline()}>"

    def _repr_png_(self) -> bytes:
        return encode_png(self.timeline_picture or self.picture)


@translate_os_errors()
def compare(
    baseline: AnalysisSource, follow_up: AnalysisSource, *others: AnalysisSource, allow_different_patients: bool = False
) -> Change:
    """Register a patient's studies, match their lesions and propose a PERCIST response.

    Each study is an `Analysis`, a `RemoteAnalysis`, or the directory that one was saved to. More than two are sorted
    by date, and each is also judged against the nadir.
    """
    sources = baseline, follow_up, *others
    if others:
        change = _compare_series([partial(_load_timepoint, source) for source in sources], allow_different_patients)
    else:
        timepoints = _load_timepoint(baseline), _load_timepoint(follow_up)
        change = Change(**dict(compare_timepoints(*timepoints, allow_different_patients)))
        change._timepoints = timepoints
    directories = (source for source in sources if not isinstance(source, LocalAnalysis | RemoteAnalysis))
    change._inputs = [Path(directory).absolute() / RESULT for directory in directories]
    return change


def _compare_series(loaders: list[TimepointLoader], allow_different_patients: bool) -> Change:
    timeline = build_timeline(loaders, allow_different_patients)
    picture = draw_timeline(timeline, loaders)
    first, last = (loaders[timeline.studies[index].input_index]() for index in (0, -1))
    change = Change(**dict(compare_first_with_last(first, last, timeline)))
    change._timepoints, change._timeline, change._timeline_picture = (first, last), timeline, picture
    change._timeline_report = build_timeline_report(timeline, loaders)
    return change


def _load_timepoint(source: AnalysisSource) -> Timepoint:
    if isinstance(source, LocalAnalysis):
        return source.to_timepoint()
    if isinstance(source, RemoteAnalysis):
        return Timepoint(source.result, Overview.load(io.BytesIO(source.fetch(OVERVIEW))))
    directory = Path(source)
    if not (directory / RESULT).is_file():
        raise InvalidResultError(
            f"{directory} is not a directory with a {RESULT}. Run mcif predict or mcif measure on the study first."
        )
    try:
        result = Result.model_validate_json((directory / RESULT).read_bytes())
    except ValidationError as error:
        raise InvalidResultError(
            f"{directory / RESULT} is corrupt, or was not written by MCIF. Analyse the study again."
        ) from error
    if not (directory / OVERVIEW).is_file():
        raise InvalidResultError(
            f"{directory} has no {OVERVIEW}, which is needed to register the studies. Analyse the study again."
        )
    with (directory / OVERVIEW).open("rb") as file:
        return Timepoint(result, Overview.load(file))
