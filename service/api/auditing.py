"""Write a request's audit event before its response is sent."""

import re
from http import HTTPStatus

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.audit_notes import AuditNotes, current_notes
from service.api.problems import build_problem_response, to_mcif_error
from service.api.route_rules import PUBLIC, find_rule
from workers.audit import MAX_REPEATED_REJECTIONS, AuditEvent, AuditSubject, AuditTrail
from workers.jobs.record import ID_PATTERN


class AuditMiddleware:
    def __init__(self, app: ASGIApp, trail: AuditTrail) -> None:
        self._app, self._trail = app, trail

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        notes, is_replaced = AuditNotes(self._trail), False

        async def record_and_send(message: Message) -> None:
            nonlocal is_replaced
            if message["type"] == "http.response.start":
                try:
                    await self._record_request(Request(scope), notes, message["status"])
                except OSError as error:
                    # Nothing is revealed unrecorded, except to an operator, who may have to free disk space.
                    if is_replaced := not (notes.error_code or notes.user_fields.get("role") == "operator"):
                        await build_problem_response(to_mcif_error(error))(scope, receive, send)
            if not is_replaced:
                await send(message)

        with current_notes.set(notes):
            return await self._app(scope, receive, record_and_send)

    async def _record_request(self, request: Request, notes: AuditNotes, status: int) -> None:
        rule = find_rule(request.scope) or PUBLIC
        is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if not (rule.audit_event or is_denied):
            return
        event = self._build_event(request, notes, rule.audit_event, status)
        if notes.error_code or not event.user:
            await run_in_threadpool(self._trail.record_repeated, event, MAX_REPEATED_REJECTIONS)
        elif rule.is_repeated:
            await run_in_threadpool(self._trail.record_repeated, event, 1)
        else:
            await run_in_threadpool(self._trail.record, event)

    def _build_event(self, request: Request, notes: AuditNotes, name: str | None, status: int) -> AuditEvent:
        address = request.client.host if request.client else None
        event = AuditEvent(event=name or "", address=address, details=notes.details).model_copy(
            update=notes.user_fields
        )
        if notes.error_code:
            event.event = "request_failed" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "request_rejected"
            event.details |= {"route": getattr(request.scope.get("route"), "name", ""), "code": notes.error_code}
        if event.user:  # an anonymous client cannot add entries to a patient's trail
            event.subjects = self._list_subjects(request, notes)
        return event

    def _list_subjects(self, request: Request, notes: AuditNotes) -> list[AuditSubject]:
        """Return the jobs that the route accessed, and what the request asked for, even if it was not found."""
        subjects, query = list(notes.subjects.values()), request.query_params
        job_id = request.path_params.get("id", "")
        if re.fullmatch(ID_PATTERN, job_id) and job_id not in notes.subjects:
            subjects.append(AuditSubject(job=job_id))
        patient_id = query.get("patient_id") or query.get("search")
        if patient_id or query.get("study_instance_uid"):
            subjects.append(self._trail.build_subject(None, patient_id, query.get("study_instance_uid")))
        return subjects
