"""Errors in receiving a study, as an upload or from a DICOMweb source."""

from model_core.errors import McifError


class EmptyUploadError(McifError):
    """The request has no body, or its multipart body has no file."""

    code = "empty_upload"


class TruncatedUploadError(McifError):
    """The body ended before its closing boundary, or the connection closed early."""

    code = "truncated_upload"


class InvalidMultipartError(McifError):
    """The multipart body or its boundary cannot be parsed."""

    code = "invalid_multipart"


class SourceUnavailableError(McifError):
    """The DICOMweb source did not return the study, and a retry would not help."""

    code = "source_unavailable"


class SourceOutageError(McifError):
    """The DICOMweb source is unreachable or overloaded."""

    code = "source_outage"
    is_transient = True


class WrongStudyFetchedError(McifError):
    """The DICOMweb source returned instances of a different study."""

    code = "wrong_study_fetched"
