"""The HTTP status and the Retry-After header of each error that the API can return."""

from http import HTTPStatus

from model_core.errors import McifError
from model_core.errors.cohorts import DifferentPatientsError, InvalidResultError
from model_core.errors.commands import (
    InvalidOptionError,
    InvalidSettingsError,
    ModelCorruptError,
    ModelTooNewError,
    UnknownModelError,
)
from model_core.errors.files import (
    InvalidMaskEncodingError,
    InvalidReferenceError,
    InvalidRuleError,
    NothingToSegmentError,
)
from model_core.errors.jobs import (
    ArtifactNotFoundError,
    DiskLowError,
    IdempotencyKeyReusedError,
    JobCancelledError,
    JobFailedError,
    JobNotFinishedError,
    JobNotFoundError,
    QueueFullError,
    StaleRevisionError,
    StoreUnavailableError,
    UnknownDestinationError,
    UnknownLesionError,
    UnknownSourceError,
    WrongJobStateError,
)
from model_core.errors.study import InputTooLargeError, InvalidZipError
from service.errors import (
    ArtifactFailedError,
    ArtifactNotReadyError,
    BadRequestError,
    ForbiddenOriginError,
    ForbiddenRoleError,
    ForbiddenUserError,
    InternalError,
    ListenerUnavailableError,
    MethodNotAllowedError,
    NotFoundError,
    NoWorkerError,
    ProviderUnavailableError,
    QueueUnavailableError,
    TooManyUploadsError,
    UnauthorizedError,
    UnsupportedMediaTypeError,
    UploadStalledError,
)
from workers.errors import EmptyUploadError, InvalidMultipartError, SourceOutageError, TruncatedUploadError

HTTP_STATUSES: dict[type[McifError], HTTPStatus] = {
    InvalidZipError: HTTPStatus.BAD_REQUEST,
    EmptyUploadError: HTTPStatus.BAD_REQUEST,
    TruncatedUploadError: HTTPStatus.BAD_REQUEST,
    InvalidMultipartError: HTTPStatus.BAD_REQUEST,
    BadRequestError: HTTPStatus.BAD_REQUEST,
    UnauthorizedError: HTTPStatus.UNAUTHORIZED,
    ForbiddenOriginError: HTTPStatus.FORBIDDEN,
    ForbiddenRoleError: HTTPStatus.FORBIDDEN,
    ForbiddenUserError: HTTPStatus.FORBIDDEN,
    JobNotFoundError: HTTPStatus.NOT_FOUND,
    ArtifactNotFoundError: HTTPStatus.NOT_FOUND,
    NotFoundError: HTTPStatus.NOT_FOUND,
    MethodNotAllowedError: HTTPStatus.METHOD_NOT_ALLOWED,
    UploadStalledError: HTTPStatus.REQUEST_TIMEOUT,
    JobNotFinishedError: HTTPStatus.CONFLICT,
    JobFailedError: HTTPStatus.CONFLICT,
    JobCancelledError: HTTPStatus.CONFLICT,
    WrongJobStateError: HTTPStatus.CONFLICT,
    StaleRevisionError: HTTPStatus.CONFLICT,
    ArtifactFailedError: HTTPStatus.CONFLICT,
    InputTooLargeError: HTTPStatus.CONTENT_TOO_LARGE,
    UnsupportedMediaTypeError: HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    InvalidRuleError: HTTPStatus.UNPROCESSABLE_CONTENT,
    NothingToSegmentError: HTTPStatus.UNPROCESSABLE_CONTENT,
    InvalidMaskEncodingError: HTTPStatus.UNPROCESSABLE_CONTENT,
    InvalidReferenceError: HTTPStatus.UNPROCESSABLE_CONTENT,
    InvalidResultError: HTTPStatus.UNPROCESSABLE_CONTENT,
    DifferentPatientsError: HTTPStatus.UNPROCESSABLE_CONTENT,
    UnknownLesionError: HTTPStatus.UNPROCESSABLE_CONTENT,
    UnknownDestinationError: HTTPStatus.UNPROCESSABLE_CONTENT,
    UnknownSourceError: HTTPStatus.UNPROCESSABLE_CONTENT,
    IdempotencyKeyReusedError: HTTPStatus.UNPROCESSABLE_CONTENT,
    InvalidOptionError: HTTPStatus.UNPROCESSABLE_CONTENT,
    UnknownModelError: HTTPStatus.UNPROCESSABLE_CONTENT,
    ModelCorruptError: HTTPStatus.UNPROCESSABLE_CONTENT,
    ModelTooNewError: HTTPStatus.UNPROCESSABLE_CONTENT,
    QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    TooManyUploadsError: HTTPStatus.TOO_MANY_REQUESTS,
    InternalError: HTTPStatus.INTERNAL_SERVER_ERROR,
    StoreUnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    QueueUnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    ProviderUnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    SourceOutageError: HTTPStatus.SERVICE_UNAVAILABLE,
    NoWorkerError: HTTPStatus.SERVICE_UNAVAILABLE,
    ArtifactNotReadyError: HTTPStatus.SERVICE_UNAVAILABLE,
    ListenerUnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    InvalidSettingsError: HTTPStatus.SERVICE_UNAVAILABLE,
    DiskLowError: HTTPStatus.INSUFFICIENT_STORAGE,
}
DEFAULT_RETRY_AFTER_SECONDS = 5
RETRY_AFTER_SECONDS: dict[type[McifError], int] = {QueueFullError: 30, DiskLowError: 300}


def get_http_status(error: McifError) -> HTTPStatus:
    """Return the status in `HTTP_STATUSES`, or 422 for an error class that is not listed."""
    return HTTP_STATUSES.get(type(error), HTTPStatus.UNPROCESSABLE_CONTENT)


def get_retry_after_seconds(error: McifError) -> int | None:
    """Return the value of the Retry-After header, or None if `error` is not transient."""
    return RETRY_AFTER_SECONDS.get(type(error), DEFAULT_RETRY_AFTER_SECONDS) if error.is_transient else None
