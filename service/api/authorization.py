"""Authenticate each request, and check the caller's role against the route's rule."""

from urllib.parse import unquote

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from starlette.concurrency import run_in_threadpool

from service.api.audit_notes import note_caller, note_user
from service.api.cookies import SESSION_COOKIE
from service.api.middleware import is_same_origin
from service.api.route_rules import Rule, find_rule
from service.errors import (
    ForbiddenOriginError,
    ForbiddenRoleError,
    ForbiddenUserError,
    InternalError,
    UnauthorizedError,
)
from service.keys import OPERATOR_CALLER, KeyStore
from service.local_users import is_own_user
from service.oidc.identity import Identity
from service.roles import Caller, list_roles


async def authorize_request(request: Request) -> None:
    """Enforce the route's rule, and set `request.state.caller` unless the route is public."""
    if (rule := find_rule(request.scope)) is None:
        raise InternalError("The route has no entry in ROUTE_RULES.")
    if rule.permission is None:
        return
    caller = request.state.caller = await _authenticate(request, rule)
    note_caller(caller)
    if not caller.can(rule.permission):
        raise ForbiddenRoleError(
            f"The role {caller.role} does not allow this. It requires {' or '.join(list_roles(rule.permission))}."
        )


async def find_session_identity(request: Request) -> Identity | None:
    """Return the user of the session cookie. Raise `ForbiddenOriginError` if another site caused the request."""
    if not is_same_origin(request.headers):
        raise ForbiddenOriginError("A browser session accepts only same-origin requests.")
    token = SESSION_COOKIE.read(request)
    identity: Identity | None = await run_in_threadpool(request.app.state.sessions.get, token) if token else None
    # The page names its user, because another user may have signed in since, in another tab.
    expected_user = unquote(request.headers.get("mcif-expected-user", ""))
    return identity if identity and expected_user in ("", identity.name) else None


def note_identity(identity: Identity) -> None:
    note_user(identity.name, identity.display_name, identity.login)


def require_role(request: Request, identity: Identity) -> Caller:
    note_identity(identity)
    if (caller := identity.find_caller(request.app.state.backend.settings)) is None:
        raise ForbiddenRoleError("None of the user's groups has a role in MCIF_OIDC_ROLES.")
    note_caller(caller)
    return caller


async def _authenticate(request: Request, rule: Rule) -> Caller:
    if not request.app.state.keys.are_required:
        if not rule.allows_other_os_users:
            _require_own_user(request)
        return OPERATOR_CALLER
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer" and (caller := _find_key_caller(request.app.state.keys, token)):
        return caller
    if provider := request.app.state.oidc_provider:
        if scheme.lower() == "bearer" and token.count(".") == 2:  # a JWT
            return require_role(request, await provider.verify_access_token(token))
        if scheme.lower() != "bearer" and (identity := await find_session_identity(request)):
            return require_role(request, identity)
        raise UnauthorizedError("The API key, JWT access token or session is missing, invalid or expired.")
    raise UnauthorizedError("The API key is missing or invalid. Send the header Authorization: Bearer KEY.")


def _find_key_caller(keys: KeyStore, key: str) -> Caller | None:
    caller, has_expired = keys.find_caller(key)
    if caller and has_expired:
        note_caller(caller)
        raise UnauthorizedError(f"The API key {caller.name} has expired. Ask the operator for a new one.")
    return caller


def _require_own_user(request: Request) -> None:
    socket_addresses = getattr(request.state, "socket_addresses", None)  # None for an in-process request
    if socket_addresses and not is_own_user(*socket_addresses):
        raise ForbiddenUserError(
            "The service has no API key, so it accepts requests only from the user who runs it. "
            "That user can create a key with mcif keys add NAME."
        )
