"""The routes with which a browser signs in at the OpenID Connect provider, and signs out."""

import hmac
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from model_core.errors import McifError
from service.api.audit_notes import note_error_code
from service.api.authorization import find_session_identity, note_identity, require_role
from service.api.cookies import LOGGED_OUT_COOKIE, LOGIN_COOKIE, SESSION_COOKIE, is_https
from service.api.problems import describe_problems
from service.errors import NotFoundError, UnauthorizedError
from service.oidc.sessions import LoginSecrets

if TYPE_CHECKING:
    from service.oidc.provider import OidcProvider

router = APIRouter(prefix="/auth", tags=["login"], responses=describe_problems(403, 404, 503))


@router.get("/login", status_code=303, response_class=RedirectResponse)
async def start_login(request: Request) -> Response:
    """Redirect the browser to the OpenID Connect provider."""
    # After a logout, the provider must ask for credentials: its own session may still be the previous user's.
    url, login_secrets = await _get_provider(request).start_login(
        _build_redirect_uri(request), force_login=bool(LOGGED_OUT_COOKIE.read(request))
    )
    response = RedirectResponse(url, 303)
    LOGIN_COOKIE.write(request, response, ".".join(login_secrets))
    return response


@router.get("/callback", status_code=303, response_class=RedirectResponse)
async def finish_login(request: Request, code: str = "", state: str = "") -> Response:
    """Start a session and redirect to the page. After a failure, the query has its code in `login_error`."""
    provider, response = _get_provider(request), RedirectResponse("/", 303)
    try:
        login_secrets = _read_login_secrets(request, code, state)
        identity = await provider.finish_login(_build_redirect_uri(request), code, login_secrets)
        require_role(request, identity)
    except McifError as error:
        note_error_code(error.code)
        return RedirectResponse(f"/?login_error={error.code}", 303)
    SESSION_COOKIE.write(request, response, await run_in_threadpool(request.app.state.sessions.create, identity))
    for cookie in (LOGIN_COOKIE, LOGGED_OUT_COOKIE):
        cookie.write(request, response, "")
    return response


@router.post("/logout", status_code=204)
async def log_out(request: Request, response: Response) -> None:
    """End the browser's session."""
    _get_provider(request)
    if identity := await find_session_identity(request):
        note_identity(identity)
        await run_in_threadpool(request.app.state.sessions.delete, SESSION_COOKIE.read(request))
    SESSION_COOKIE.write(request, response, "")
    LOGGED_OUT_COOKIE.write(request, response, "true")


def _get_provider(request: Request) -> OidcProvider:
    provider: OidcProvider | None = request.app.state.oidc_provider
    if provider is None:
        raise NotFoundError("Single sign-on is disabled, because MCIF_OIDC_ISSUER is not set.")
    return provider


def _build_redirect_uri(request: Request) -> str:
    return str(request.url_for("finish_login").replace(scheme="https" if is_https(request) else "http"))


def _read_login_secrets(request: Request, code: str, state: str) -> LoginSecrets:
    values = LOGIN_COOKIE.read(request).split(".")
    if not code or len(values) != len(LoginSecrets._fields):
        raise UnauthorizedError("The provider returned no code, or this browser has no login in progress.")
    if not hmac.compare_digest((login_secrets := LoginSecrets(*values)).state.encode(), state.encode()):
        raise UnauthorizedError("The state does not match the login that this browser started.")
    return login_secrets
