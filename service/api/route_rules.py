"""The access rule of every route: the permission that it requires, and the audit event that it writes."""

from dataclasses import dataclass
from typing import Any

from starlette.types import Scope

from service.roles import Permission, list_roles

SECURITY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "An API key, or an access token of the OpenID Connect provider. Until a key or a provider exists, "
    "the user who runs the service needs neither.",
}


@dataclass(frozen=True)
class Rule:
    permission: Permission | None  # None: the route is public
    audit_event: str | None = None  # None: the route neither reveals nor changes patient data
    is_repeated: bool = False  # clients poll or repeat it, so identical events in quick succession are recorded once
    allows_other_os_users: bool = False  # on a service without authentication


PUBLIC = Rule(None)

# By the name of the route's function, which is also its operationId. A route without a rule is rejected.
ROUTE_RULES = {
    "create_job": Rule("submit", "job_created"),
    "list_jobs": Rule("read", "jobs_searched", is_repeated=True),
    "get_job": Rule("read", "job_read", is_repeated=True),
    "delete_job": Rule("erase", "job_erased"),
    "rerun_job": Rule("submit", "job_created"),
    "fetch_priors": Rule("submit", "priors_requested"),
    "deliver_job": Rule("deliver", "delivery_requested"),
    "create_measurement": Rule("submit", "job_created"),
    "measure_again": Rule("submit", "job_created"),
    "preview_outline": Rule("edit", "job_measured"),
    "preview_reference": Rule("edit", "job_measured"),
    "create_revision": Rule("edit", "job_reviewed"),
    "list_rejected_lesions": Rule("read", "job_read", is_repeated=True),
    "get_result": Rule("read", "file_read"),
    "get_artifact": Rule("read", "file_read"),
    "get_image": Rule("read", "file_read"),
    "compare_jobs": Rule("read", "job_compared"),
    "get_comparison_picture": Rule("read", "job_compared"),
    "get_comparison_report": Rule("read", "job_compared"),
    "get_timeline": Rule("read", "job_compared"),
    "get_timeline_picture": Rule("read", "job_compared"),
    "get_timeline_report": Rule("read", "job_compared"),
    "get_table": Rule("read", "table_read"),
    "store_instances": Rule("submit", "instances_received", is_repeated=True),
    "store_study_instances": Rule("submit", "instances_received", is_repeated=True),
    "list_audit_events": Rule("administer", "audit_read"),
    "get_caller": Rule("read"),
    "list_models": Rule("read"),
    "list_destinations": Rule("read"),
    "list_sources": Rule("read"),
    "get_model_table": Rule("read"),
    "get_phantom": Rule("read"),
    "get_metrics": Rule("read", allows_other_os_users=True),  # Prometheus runs as another user
    "start_login": PUBLIC,
    "finish_login": Rule(None, "logged_in"),
    "log_out": Rule(None, "logged_out"),
    "check_health": PUBLIC,
    "check_readiness": PUBLIC,
}


def find_rule(scope: Scope) -> Rule | None:
    return ROUTE_RULES.get(getattr(scope.get("route"), "name", ""))


def document_rules(document: dict[str, Any]) -> None:
    """Add `security`, `x-roles` and `x-audit-event` to the operations of the OpenAPI `document`."""
    document["components"]["securitySchemes"] = {"HTTPBearer": SECURITY_SCHEME}
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        rule = ROUTE_RULES.get(operation["operationId"], PUBLIC)
        if rule.permission:
            operation |= {"security": [{"HTTPBearer": []}], "x-roles": list_roles(rule.permission)}
        if rule.audit_event:
            operation["x-audit-event"] = rule.audit_event
