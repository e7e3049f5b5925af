"""Convert exceptions to RFC 9457 problem documents."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from model_core.errors import McifError
from model_core.errors.commands import InvalidOptionError
from model_core.errors.jobs import DiskLowError, StoreUnavailableError
from model_core.errors.validation import format_validation_errors
from service.api.audit_notes import note_error_code
from service.api.error_statuses import get_http_status, get_retry_after_seconds
from service.errors import InternalError, QueueUnavailableError
from workers.errors import TruncatedUploadError
from workers.jobs.connection import JobsUnavailableError
from workers.logs import log_event
from workers.storage.disk_space import is_disk_full_error

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str = Field(examples=["Conflict"])
    status: int = Field(examples=[409])
    code: str = Field(description="A stable identifier of the error.", examples=["job_not_finished"])
    detail: str = Field(
        description="The cause and the resolution, in English.", examples=["The job is running, and has no result."]
    )


def build_problem_response(error: McifError, status: int | None = None) -> JSONResponse:
    note_error_code(error.code)
    status = status or get_http_status(error)
    detail = error.detail.encode(errors="replace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, code=error.code, detail=detail)
    response = JSONResponse(body.model_dump(), status, media_type=MEDIA_TYPE)
    if retry_after_seconds := get_retry_after_seconds(error):
        response.headers["Retry-After"] = str(retry_after_seconds)
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def describe_problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def to_mcif_error(error: Exception) -> McifError:
    if isinstance(error, McifError):
        return error
    if isinstance(error, RequestValidationError):
        return InvalidOptionError(format_validation_errors(error.errors()[:5]))
    if isinstance(error, ClientDisconnect):
        return TruncatedUploadError("The connection closed before the body ended.")
    log_event("request_failed", logging.ERROR, error)
    if isinstance(error, JobsUnavailableError):
        return QueueUnavailableError("Redis is not responding. Try again shortly.")
    if is_disk_full_error(error):
        return DiskLowError("The service's disk is full. Try again after the operator has freed space.")
    if isinstance(error, OSError):
        return StoreUnavailableError("The store cannot be read or written. Try again shortly.")
    return InternalError("Internal error. The traceback is in the API log.")


def install_exception_handlers(app: FastAPI) -> None:
    for error_class in (McifError, RequestValidationError, ClientDisconnect, JobsUnavailableError, OSError):
        app.add_exception_handler(error_class, lambda _, error: build_problem_response(to_mcif_error(error)))
    app.add_exception_handler(Exception, lambda _, error: build_problem_response(to_mcif_error(error), 500))
    app.add_exception_handler(HTTPException, _handle_http_exception)


def _handle_http_exception(_: Request, error: Any) -> JSONResponse:
    if isinstance(error.__cause__, McifError):  # FastAPI wraps exceptions raised while it reads the body
        return build_problem_response(error.__cause__)
    response = build_problem_response(
        McifError.from_code(HTTPStatus(error.status_code).name.lower(), f"{error.detail}."), error.status_code
    )
    response.headers.update(error.headers or {})
    return response
