"""One attempt at a job: analyse its study, or write the artifacts that are still missing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from model_core.dicom.study import Study, open_study
from model_core.errors.commands import ModelCorruptError, UnknownModelError
from model_core.errors.jobs import ImagesMissingError, ModelUnavailableError, UnknownSourceError
from model_core.inference.model_cache import ModelCache
from model_core.inference.runtime import Model
from model_core.options import AnatomicalModality
from model_core.outputs.artifact_names import KEY_SLICES, RESULT, SEG, list_artifact_names
from model_core.outputs.artifacts import attach_timings, write_artifact
from model_core.pipeline import (
    AnalysisOutput,
    StageTimer,
    analyse_study,
    create_revision,
    measure_study,
    restore_analysis,
)
from model_core.result import Review
from workers.backend import Backend
from workers.delivery.dicomweb import fetch_study
from workers.execution.priors import analyse_prior
from workers.execution.task import Task
from workers.jobs.pushes import compute_images_digest
from workers.jobs.receiver import read_patient_qualifiers, read_study_label
from workers.jobs.record import MAX_LABEL_LENGTH, ModelLabel, Revision, SeriesLabel
from workers.jobs.reviews import read_corrections
from workers.jobs.states.worker_events import ArtifactStored, Progressed, StudyMetadataRead, Succeeded, WorkerEvent
from workers.jobs.submissions import UPLOAD_FILE_NAME, read_result

PROGRESS_INTERVAL_SECONDS = 0.25
MIN_TIME_SLICE_SECONDS = 2.0
MAX_LISTED_SERIES = 50


@dataclass
class Attempt:
    task: Task
    backend: Backend
    models: ModelCache
    scratch_directory: Path
    send_event: Callable[[WorkerEvent], None]
    is_study_waiting: Callable[[], bool]

    def __post_init__(self) -> None:
        self.job, self.lease = self.task.job, self.task.lease
        self._last_progress, self._started_at = ("", 0.0), time.monotonic()

    def run(self) -> None:
        if self.job.status == "running":
            analysis, succeeded = self._analyse()
            self.send_event(succeeded)
            succeeded.apply(self.job, self.backend.settings)
        else:
            result = read_result(self.backend, self.job.revisions[0])
            with self._open_study(result.study.anatomy) as study:
                analysis = restore_analysis(study, result)
        self._write_artifacts(analysis, self.job.list_missing_files())

    def _analyse(self) -> tuple[AnalysisOutput, Succeeded]:
        model, timer = None if self.job.marks else self._load_model(), StageTimer(self._report_progress)
        with self._open_study(model.manifest.anatomy if model else None) as study:
            header, audit = study.series[0].first_frame.instance, self.backend.audit
            label, qualifiers = read_study_label(header), read_patient_qualifiers(header)
            audit.record_worker_event("study_read", audit.build_subject(self.job.id, label.patient_id, study.uid))
            self.send_event(StudyMetadataRead(self.lease, study.uid, label, _build_series_labels(study), qualifiers))
            if model and self.job.is_prior:
                analysis, restored = analyse_prior(self.backend, self.job, study, model, timer)
            else:
                analysis, restored = analyse_study(study, model, timer) if model else self._measure(study, timer), None
        timer("write")
        files = {SEG: self._store_artifact(analysis, SEG)}
        analysis = attach_timings(analysis, timer)
        files[RESULT], result, scan = self._store_artifact(analysis, RESULT), analysis.result, analysis.scan
        first_revision = Revision(
            number=1,
            result_uid=result.result_uid,
            created_at=result.created_at,
            lesion_count=len(result.lesions),
            files=files,
            requested=[KEY_SLICES, *list_artifact_names(result.has_pet)],
        )
        assert scan.pair is not None
        used_instance_uids = (frame.instance_uid for series in scan.pair.series for frame in series.frames)
        input_digest = compute_images_digest(used_instance_uids, self.task.content_hashes) if self.job.push else None
        return analysis, Succeeded(
            self.lease,
            first_revision,
            result.has_pet,
            [warning.code for warning in result.warnings],
            result.timings_ms,
            input_digest,
            suv_warning_codes=tuple(warning.code for warning in result.warnings if warning.affects_suv),
            model=ModelLabel(name=result.model.name, version=result.model.version) if result.model else None,
            restored=restored,
        )

    def _measure(self, study: Study, timer: StageTimer) -> AnalysisOutput:
        assert self.job.marks is not None
        masks = self.backend.store.fetch(self.job.mask_prefix, self.scratch_directory)
        return measure_study(study, self.job.marks, masks[0] if masks else None, timer)

    def _write_artifacts(self, first_analysis: AnalysisOutput, files: list[tuple[Revision, str]]) -> None:
        get_revision_analysis = lru_cache(1)(
            lambda number: self._apply_revision(first_analysis, self.job.revisions[number - 1])
        )
        errors, deadline = [], self._compute_time_slice_deadline()
        for revision, name in files:
            try:
                key = self._store_artifact(get_revision_analysis(revision.number), name)
                self.send_event(ArtifactStored(self.lease, revision.number, name, key))
            except Exception as error:  # one failing artifact must not block the others
                errors.append(error)
            if not errors and time.monotonic() > deadline and self.is_study_waiting():
                break
        if errors:
            raise errors[0]

    def _compute_time_slice_deadline(self) -> float:
        """Return the monotonic time after which artifact writing yields to a queued study.

        The next attempt must read the study again, so the time slice is at least as long as this attempt's setup.
        """
        return time.monotonic() + max(MIN_TIME_SLICE_SECONDS, time.monotonic() - self._started_at)

    def _apply_revision(self, first_analysis: AnalysisOutput, revision: Revision) -> AnalysisOutput:
        """Return the analysis of `revision`, from its stored result or by applying its corrections to revision 1."""
        if revision.number == 1:
            return first_analysis
        if RESULT in revision.files:  # keep the stored values, which an earlier release may have measured
            return AnalysisOutput.from_result(first_analysis.scan, read_result(self.backend, revision))
        corrections = read_corrections(self.backend, revision, first_analysis.result)
        review = Review(
            predecessor_uid=self.job.revisions[revision.number - 2].result_uid,
            at=revision.created_at,
            **revision.model_dump(include={"reviewer", "device", "comment", "rejected", "changes"}),
        )
        return create_revision(first_analysis, corrections, revision.number, revision.result_uid, review)

    def _load_model(self) -> Model:
        try:
            return self.models.get(self.job.options.model)
        except (ModelCorruptError, UnknownModelError) as error:  # retryable: it was valid when the job was accepted
            raise ModelUnavailableError(error.detail) from error

    @contextmanager
    def _open_study(self, anatomy: AnatomicalModality | None) -> Iterator[Study]:
        job, store = self.job, self.backend.store
        if job.source and not store.list_files(job.inputs_prefix):
            self._fetch_from_source(job.source)
        if not (paths := store.fetch(job.inputs_prefix, self.scratch_directory)):
            raise ImagesMissingError(
                "The store has no images for this job. The API and the workers must share one store."
            )
        with open_study(paths, job.options, anatomy, self.scratch_directory) as study:
            yield study

    def _fetch_from_source(self, source: str) -> None:
        settings = self.backend.settings
        if source not in settings.sources:
            raise UnknownSourceError(f"The source {source} is not in this worker's MCIF_SOURCES.")
        fetch_study(
            settings,
            source,
            str(self.job.study_instance_uid),
            self.scratch_directory / UPLOAD_FILE_NAME,
            self._report_progress,
        )
        self.backend.store.put(self.job.inputs_prefix + UPLOAD_FILE_NAME, self.scratch_directory / UPLOAD_FILE_NAME)

    def _store_artifact(self, analysis: AnalysisOutput, name: str) -> str:
        key = f"{self.job.prefix}{self.lease}/{analysis.result.revision}-{name}"
        write_artifact(analysis, self.scratch_directory / name)
        self.backend.store.put(key, self.scratch_directory / name)
        return key

    def _report_progress(self, stage: str, fraction: float) -> None:
        if stage != self._last_progress[0] or time.monotonic() > self._last_progress[1] + PROGRESS_INTERVAL_SECONDS:
            self._last_progress = stage, time.monotonic()
            self.send_event(Progressed(self.lease, stage, fraction))


def _build_series_labels(study: Study) -> list[SeriesLabel]:
    return [
        SeriesLabel(
            series_instance_uid=series.uid[:MAX_LABEL_LENGTH],
            modality=series.sop_modality,
            description=series.description[:MAX_LABEL_LENGTH],
            images=len(series.frames),
            is_usable=series not in study.unusable,
        )
        for series in study.series
        if series.sop_modality
    ][:MAX_LISTED_SERIES]
