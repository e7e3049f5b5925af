"""Errors that only the HTTP API returns. `service.api.error_statuses` maps them to HTTP statuses."""

from model_core.errors import McifError


class BadRequestError(McifError):
    """The request body cannot be parsed."""

    code = "bad_request"


class UnauthorizedError(McifError):
    """The API key, access token or session is missing, invalid or expired."""

    code = "unauthorized"


class ForbiddenOriginError(McifError):
    """A request without a key or token comes from another origin, or has a non-local `Host` on a keyless service."""

    code = "forbidden_origin"


class ForbiddenUserError(McifError):
    """The service has no API key, and the caller is not the operating system user who runs it."""

    code = "forbidden_user"


class ForbiddenRoleError(McifError):
    """The caller's role does not allow the request, or the caller has no role."""

    code = "forbidden_role"


class NotFoundError(McifError):
    """No route has this path."""

    code = "not_found"


class MethodNotAllowedError(McifError):
    """The route does not support this HTTP method."""

    code = "method_not_allowed"


class UploadStalledError(McifError):
    """The request body arrived too slowly, or stopped, for `MCIF_SENDER_TIMEOUT_SECONDS`."""

    code = "upload_stalled"


class ArtifactFailedError(McifError):
    """A worker could not generate the requested artifact."""

    code = "artifact_failed"


class UnsupportedMediaTypeError(McifError):
    """The route does not accept the request's `Content-Type`."""

    code = "unsupported_media_type"


class TooManyUploadsError(McifError):
    """The API process has reached its limit of concurrent uploads."""

    code = "too_many_uploads"
    is_transient = True


class InternalError(McifError):
    """The API raised an unexpected exception."""

    code = "internal_error"


class QueueUnavailableError(McifError):
    """Redis is not responding."""

    code = "queue_unavailable"
    is_transient = True


class ProviderUnavailableError(McifError):
    """The OpenID Connect provider is unreachable, or its metadata is invalid."""

    code = "provider_unavailable"
    is_transient = True


class NoWorkerError(McifError):
    """The readiness check found no running worker."""

    code = "no_worker"
    is_transient = True


class ArtifactNotReadyError(McifError):
    """No worker generated the requested artifact before the request timed out."""

    code = "artifact_not_ready"
    is_transient = True


class ListenerUnavailableError(McifError):
    """The readiness check found the DICOM listener stopped or at its connection limit."""

    code = "listener_unavailable"
    is_transient = True
