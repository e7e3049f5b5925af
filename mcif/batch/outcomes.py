"""What a batch records about each study, so that it can resume and apply the study's options to a correction."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from model_core.options import Options
from model_core.system.files import write_atomically

STATE_DIRECTORY = ".mcif-batch"  # inside the batch's output directory: one outcome file per study, and scratch space


class JobLink(BaseModel):
    """The service's job for a study, as of the last download."""

    job_id: str | None = None
    revision: int = 1
    job_result_uid: str | None = None  # the result that the batch wrote from that revision


class StudyOutcome(JobLink):
    fingerprint: str  # a hash of the study's options and the model
    status_digest: str | None = None
    content_digest: str | None = None
    study_instance_uid: str | None = None
    options: Options = Options()
    result_uid: str | None = None  # the result in the study's directory that this outcome describes
    error_code: str | None = None
    error_detail: str | None = None
    is_final: bool = True  # False for a failure that the input did not cause, which the next run retries


def read_outcome(study_directory: Path) -> StudyOutcome | None:
    """Return the outcome of the study whose output directory is `study_directory`, if a batch has recorded one."""
    try:
        return StudyOutcome.model_validate_json(_get_outcome_path(study_directory).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValidationError:
        return None


def write_outcome(study_directory: Path, outcome: StudyOutcome) -> None:
    write_atomically(_get_outcome_path(study_directory), outcome.model_dump_json().encode())


def _get_outcome_path(study_directory: Path) -> Path:
    return study_directory.parent / STATE_DIRECTORY / f"{study_directory.name}.json"
