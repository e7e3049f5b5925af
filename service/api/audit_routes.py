"""The route that searches the audit trail."""

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from model_core.result import Record
from service.api.dependencies import BackendDependency
from service.api.problems import describe_problems
from service.audit_search import AuditFilter
from workers.audit import AuditEvent

router = APIRouter(prefix="/v1/audit", tags=["service"], responses=describe_problems(401, 403, 422, 503))


class AuditQuery(AuditFilter):
    limit: int = Field(1000, ge=1, le=10_000)
    cursor: str | None = Field(
        None, pattern=r"^[0-9-]{10}:[0-9]{1,12}$", description="The `next` value of the previous page."
    )


class AuditPage(Record):
    events: list[AuditEvent] = Field(description="Oldest first.")
    next: str | None = Field(description="The `cursor` value for the next page. Null on the last page.")


@router.get("")
def list_audit_events(query: Annotated[AuditQuery, Query()], backend: BackendDependency) -> AuditPage:
    """Search the audit trail. A patient's events can be found even after their jobs are erased."""
    matches = list(islice(query.find_events(backend.audit, query.cursor), query.limit + 1))
    next_cursor = matches.pop()[0] if len(matches) > query.limit else None
    return AuditPage(events=[event for _, event in matches], next=next_cursor)
