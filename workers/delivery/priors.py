"""Find a patient's earlier PET/CT studies at a source, and submit a job for each."""

from model_core.errors.cohorts import DifferentPatientsError
from model_core.errors.jobs import WrongJobStateError
from model_core.options import Options
from workers.backend import Backend
from workers.delivery.dicomweb import build_source_error
from workers.delivery.qido import StudyMatch, search_patient_studies
from workers.delivery.transfer import PeerError
from workers.jobs import indexes, submissions
from workers.jobs.record import MAX_LABEL_LENGTH, Job, PatientQualifiers, StudyLabel

# The options that describe the patient or the model. The weight and the series belong to one study.
INHERITED_OPTIONS = {"model", "score_threshold", "region", "patient_height_m", "patient_sex"}
IDENTITY_ATTRIBUTES = {"patient_id_issuer": "issuers", "birth_date": "birth dates"}


def find_prior_studies(backend: Backend, job: Job, source: str) -> list[StudyMatch]:
    """Return the PET/CT studies at `source` that precede the study of `job`, oldest first."""
    if not (job.study and job.study.patient_id and job.study.date):
        raise WrongJobStateError("The job's study has not been read yet, or it has no patient ID or no study date.")
    try:
        matches = search_patient_studies(backend.settings, backend.settings.sources[source], job.study.patient_id, "PT")
    except PeerError as error:
        raise build_source_error(f"The search at {source} failed.", [error]) from error
    return select_prior_studies(matches, job.study, str(job.study_instance_uid), job.patient_qualifiers)


def select_prior_studies(
    matches: list[StudyMatch], study: StudyLabel, study_uid: str, qualifiers: PatientQualifiers
) -> list[StudyMatch]:
    """Filter the source's `matches`: it may ignore a key, ignore letter case, or treat * and ? as wildcards."""
    matches = [match for match in matches if match.patient_id == study.patient_id]
    current = next((match for match in matches if match.uid == study_uid), None)
    for name, description in IDENTITY_ATTRIBUTES.items():
        expected = getattr(current, name, "") or getattr(qualifiers, name)  # the source may have corrected its copy
        matches = [match for match in matches if not expected or getattr(match, name) in ("", expected)]
        if len({getattr(match, name) for match in matches} - {""}) > 1:
            raise DifferentPatientsError(
                f"The source has studies with this patient ID and different {description}. "
                "Fetch the right ones by their study_instance_uid."
            )
    start = study.date, current.time if current else ""
    priors = [
        match
        for match in matches
        if match.uid != study_uid
        and match.date
        and (match.date, match.time) < start
        and (not match.modalities or match.modalities >= {"CT", "PT"})
    ]
    return sorted(priors, key=lambda match: (match.date, match.time))


def submit_prior(backend: Backend, job: Job, source: str, match: StudyMatch, owner: str, can_read_all: bool) -> Job:
    """Return a job of the study `match` that `owner` can read: an existing one if it suffices, or else a new one."""
    existing_jobs = [
        existing
        for existing in backend.jobs.iter_newest_first(indexes.get_study_index(match.uid))
        if (can_read_all or existing.owner == owner)
        and (existing.study is None or existing.study.patient_id == match.patient_id)
    ]
    # An unsigned job does not suffice if the source may hold a signed review of its study.
    may_have_review = not match.modalities or match.modalities >= {"SEG", "SR"}
    for existing in sorted(existing_jobs, key=lambda existing: not existing.is_reviewed):
        if existing.status != "failed" and (existing.is_reviewed or existing.is_prior or not may_have_review):
            return existing
    # The key makes concurrent requests create one job, and changes after a failure so that a retry creates another.
    failed_ids = [existing.id for existing in existing_jobs if existing.status == "failed"]
    idempotency_key = " ".join(["prior", job.id, source, match.uid, *failed_ids])
    options = Options(**job.options.model_dump(include=INHERITED_OPTIONS))
    prior = submissions.build_job(backend, owner, options, [], idempotency_key)
    labels = {name: getattr(match, name)[:MAX_LABEL_LENGTH] for name in StudyLabel.model_fields}
    prior.is_prior, prior.study = True, StudyLabel(**labels)
    return submissions.submit_from_source(backend, prior, source, match.uid)
