"""The cookies of single sign-on. Scripts cannot read them, and over HTTPS no other host can set them."""

from dataclasses import dataclass
from typing import Literal

from fastapi import Request, Response

from workers.settings import is_loopback


@dataclass(frozen=True)
class Cookie:
    name: str
    same_site: Literal["lax", "strict"]
    max_age_seconds: int | None = None  # None: until the browser closes

    def read(self, request: Request) -> str:
        return request.cookies.get(self._get_name(request), "")

    def write(self, request: Request, response: Response, value: str) -> None:
        """Set the cookie, or delete it if `value` is empty."""
        response.set_cookie(
            self._get_name(request),
            value,
            max_age=self.max_age_seconds if value else 0,
            secure=is_https(request),
            httponly=True,
            samesite=self.same_site,
        )

    def _get_name(self, request: Request) -> str:
        return f"__Host-{self.name}" if is_https(request) else self.name


SESSION_COOKIE = Cookie("mcif_session", "strict")
LOGIN_COOKIE = Cookie("mcif_login", "lax", 600)  # lax, because the provider's site redirects to the callback
LOGGED_OUT_COOKIE = Cookie("mcif_logged_out", "lax", 30 * 86400)


def is_https(request: Request) -> bool:
    """Return whether the browser uses HTTPS. Beyond loopback it does, even if a proxy has terminated TLS."""
    return request.url.scheme == "https" or not is_loopback(request.url.hostname or "")
