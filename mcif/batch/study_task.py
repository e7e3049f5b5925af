"""Bring one study's output directory up to date, and describe it as a table entry."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

from mcif.arguments import translate_os_errors
from mcif.batch.executors import StudyExecutor
from mcif.batch.outcomes import JobLink, StudyOutcome, read_outcome, write_outcome
from mcif.batch.remeasurement import has_outdated_options, write_remeasured_result
from mcif.batch.studies import DiscoveredStudy, hash_texts
from mcif.client import RemoteAnalysis
from model_core.errors import McifError
from model_core.errors import study as study_errors
from model_core.errors.commands import ServiceUnreachableError
from model_core.errors.files import OutputExistsError
from model_core.options import Options
from model_core.outputs.artifact_names import ARTIFACTS
from model_core.outputs.directory import has_user_edits, open_output_directory, read_result
from model_core.outputs.tables import TableEntry
from model_core.outputs.transaction import recover_directory
from model_core.result import Result

_remeasurement_lock = Lock()  # remeasuring loads a study into this process, so only one runs at a time


@dataclass(eq=False)
class StudyTask:
    study: DiscoveredStudy
    directory: Path
    options: Options
    executor: StudyExecutor
    notify: Callable[[str], None]
    is_pending: bool = False
    _later_revision: RemoteAnalysis | None = None

    def plan(self) -> None:
        """Set `is_pending` if the study needs to be analysed, downloaded or remeasured."""
        recover_directory(self.directory, self.notify)
        outcome, result = read_outcome(self.directory), self._read_result()
        if outcome and outcome.status_digest != self.study.status_digest:
            with suppress(OSError):  # an unreadable file counts as changed
                if outcome.content_digest and outcome.content_digest == self.study.content_digest:
                    outcome.status_digest = self.study.status_digest
                    write_outcome(self.directory, outcome)
        self._later_revision = self._find_later_revision(outcome, result) if outcome else None
        status = self._build_entry(outcome, result).status
        should_retry = status == "failed" and outcome is not None and not outcome.is_final
        self.is_pending = status == "pending" or should_retry or self._later_revision is not None
        if not self.is_pending and outcome and not self._has_same_inputs(outcome):
            self.notify(
                f"warning: {self.directory.name} contains a reader's segmentation, so it is left unchanged. "
                "Delete that directory to analyse the study with the model, using the current files and options."
            )

    def run(self, scratch_directory: Path) -> None:
        """Update the directory, and record the outcome. Raise only what would make every other study fail too."""
        previous = read_outcome(self.directory)
        outcome = StudyOutcome(
            fingerprint=self._compute_fingerprint(),
            status_digest=self.study.status_digest,
            study_instance_uid=self.study.identity.study_instance_uid,
            options=self.options,
            **(previous.model_dump(include=set(JobLink.model_fields)) if previous else {}),
        )
        try:
            with translate_os_errors():
                outcome.content_digest = self.study.content_digest
                self._update_directory(outcome, scratch_directory)
        except ServiceUnreachableError:
            raise
        except McifError as error:
            outcome.error_code, outcome.error_detail = error.code, error.detail
            outcome.is_final = type(error).__module__ == study_errors.__name__
            self._remove_model_result()
        write_outcome(self.directory, outcome)
        self.is_pending, self._later_revision = False, None

    def build_entry(self) -> TableEntry:
        if self.is_pending:
            return self._build_entry(None, None)
        return self._build_entry(read_outcome(self.directory), self._read_result())

    def _update_directory(self, outcome: StudyOutcome, scratch_directory: Path) -> None:
        if self._later_revision:
            if (previous := self._read_result()) and has_user_edits(previous):
                outcome.result_uid = previous.result_uid  # if the download fails, this outdated result gives no row
            self._later_revision.save(self.directory)
            outcome.revision = self._later_revision.result.revision
            outcome.job_result_uid = self._later_revision.result.result_uid
        result = self._read_result()
        if not result or not has_user_edits(result):
            outcome.job_id = self.executor.analyse(self.study.files, self.options, self.directory, scratch_directory)
            result = self._read_result()
            outcome.result_uid = result.result_uid if result and not has_user_edits(result) else None
            outcome.revision, outcome.job_result_uid = 1, outcome.result_uid
            return
        outcome.result_uid = result.result_uid
        if has_outdated_options(result, self.options):
            outcome.result_uid = self._remeasure_result(result).result_uid
            if outcome.job_result_uid == result.result_uid:
                outcome.job_result_uid = outcome.result_uid

    def _remeasure_result(self, result: Result) -> Result:
        with (
            _remeasurement_lock,
            open_output_directory(self.directory, ARTIFACTS, notify=self.notify, overwrite=True) as output_directory,
        ):
            if read_result(self.directory) != result:
                raise OutputExistsError(f"Another mcif command has written to {self.directory}.")
            self.notify(f"Measuring the reader's masks in {self.directory.name} again, with the study's options.")
            return write_remeasured_result(result, self.study.files, self.options, output_directory)

    def _find_later_revision(self, outcome: StudyOutcome, result: Result | None) -> RemoteAnalysis | None:
        """Return the job's latest revision if it is new, and would not replace a reader's result from elsewhere."""
        analysis = self.executor.find_analysis(outcome.job_id) if outcome.job_id else None
        if not analysis or len(analysis.job["revisions"]) <= outcome.revision:
            return None
        job_result_uids = {outcome.job_result_uid, *(revision["result_uid"] for revision in analysis.job["revisions"])}
        if result and has_user_edits(result) and result.result_uid not in job_result_uids:
            self.notify(
                f"warning: {self.directory.name} contains a reader's segmentation, which the tables use, but its job "
                f"{outcome.job_id} has also been reviewed. Delete that directory to use the job's latest revision."
            )
            return None
        return analysis

    def _build_entry(self, outcome: StudyOutcome | None, result: Result | None) -> TableEntry:
        identity, result_uid = self.study.identity, result.result_uid if result else None
        entry = TableEntry(
            "pending",
            patient_id=identity.patient_id,
            study_date=identity.study_date,
            study_instance_uid=identity.study_instance_uid,
            accession_number=identity.accession_number,
            source=str(self.study.source),
            folder=self.directory.name,
        )
        is_current = outcome is not None and self._has_same_inputs(outcome) and outcome.result_uid == result_uid
        if outcome and is_current and outcome.error_code:
            return replace(entry, status="failed", error_code=outcome.error_code, error_detail=outcome.error_detail)
        if result and (is_current or (has_user_edits(result) and not has_outdated_options(result, self.options))):
            job_id = outcome.job_id if outcome and outcome.job_result_uid == result_uid else None
            return replace(entry, status="succeeded", result=result, job_id=job_id)
        return entry

    def _has_same_inputs(self, outcome: StudyOutcome) -> bool:
        return (outcome.status_digest, outcome.fingerprint) == (self.study.status_digest, self._compute_fingerprint())

    def _compute_fingerprint(self) -> str:
        options = self.options.model_dump_json(exclude={"model"}, exclude_defaults=True)
        return hash_texts([options, self.executor.model_fingerprint])

    def _read_result(self) -> Result | None:
        """Return the result in the study's directory, or None if it is missing, invalid or of another study."""
        result = read_result(self.directory)
        uids = None, self.study.identity.study_instance_uid
        return result if result and result.study.study_instance_uid in uids else None

    def _remove_model_result(self) -> None:
        """Move an outdated result of the model to the backup directory. A reader's result stays."""
        if read_result(self.directory):
            with suppress(McifError, OSError), open_output_directory(self.directory, ARTIFACTS, notify=self.notify):
                pass
