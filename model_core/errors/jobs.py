"""Errors of the service's jobs, which both the workers and the client use."""

from model_core.errors import McifError


class WorkerCrashedError(McifError):
    """The inference subprocess exited on every attempt."""

    code = "worker_crashed"


class WorkerLostError(McifError):
    """The worker's lease on the job expired on every attempt, usually because the worker died."""

    code = "worker_lost"


class WorkerTimeoutError(McifError):
    """The analysis made no progress for `MCIF_STALL_SECONDS` on every attempt."""

    code = "worker_timeout"


class AnalysisError(McifError):
    """The analysis raised an unexpected exception."""

    code = "analysis_error"


class ImagesMissingError(McifError):
    """The worker cannot find the job's input files in the store."""

    code = "images_missing"


class ImagesChangedError(McifError):
    """The study now loads with different slices from those that the stored result refers to."""

    code = "images_changed"


class JobNotFoundError(McifError):
    """The job does not exist, has expired or belongs to another API key."""

    code = "job_not_found"


class ArtifactNotFoundError(McifError):
    """The job has no such artifact, image or revision, or the file is no longer in the store."""

    code = "artifact_not_found"


class JobNotFinishedError(McifError):
    """The job is still queued or running."""

    code = "job_not_finished"


class JobFailedError(McifError):
    """The job failed, so it has no result."""

    code = "job_failed"


class JobCancelledError(McifError):
    """The job was cancelled, so it has no result."""

    code = "job_cancelled"


class WrongJobStateError(McifError):
    """The operation is not allowed in the job's current state."""

    code = "wrong_job_state"


class StaleRevisionError(McifError):
    """`based_on` is not the latest revision, because a newer one has been saved."""

    code = "stale_revision"


class UnknownLesionError(McifError):
    """A review refers to a `tracking_uid` that is not in the job's result."""

    code = "unknown_lesion"


class UnknownDestinationError(McifError):
    """A name in `deliver_to` is not in `MCIF_DESTINATIONS`."""

    code = "unknown_destination"


class UnknownSourceError(McifError):
    """`source` is not in `MCIF_SOURCES`, or the API key may not use it."""

    code = "unknown_source"


class IdempotencyKeyReusedError(McifError):
    """The `Idempotency-Key` was already used with different files or options."""

    code = "idempotency_key_reused"


class QueueFullError(McifError):
    """The number of queued jobs has reached its limit."""

    code = "queue_full"
    is_transient = True


class StoreUnavailableError(McifError):
    """The file store cannot be read or written."""

    code = "store_unavailable"
    is_transient = True


class ModelUnavailableError(McifError):
    """The worker cannot load the job's model bundle, which is missing or incomplete."""

    code = "model_unavailable"
    is_transient = True


class DiskLowError(McifError):
    """The data directory has too little free disk space."""

    code = "disk_low"
    is_transient = True
