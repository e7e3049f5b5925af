"""The user that a provider's token describes, and their role."""

import unicodedata
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from service.roles import ROLE_PERMISSIONS, Caller
from workers.settings import Settings

MAX_NAME_LENGTH = 200


def _is_client_credentials_token(claims: Mapping[str, Any]) -> bool:
    """Return whether the subject is an OAuth client. Many providers do not follow RFC 9068, section 2.2, in this."""
    client_ids = [claims[name] for name in ("client_id", "azp", "cid") if name in claims]
    return (
        claims["sub"] in client_ids  # RFC 9068 and Okta
        or claims["sub"] in [f"{client_id}@clients" for client_id in client_ids]  # Auth0
        or str(claims.get("preferred_username")).startswith("service-account-")  # Keycloak
        or claims.get("idtyp") == "app"  # Microsoft Entra ID, which sends this claim only if configured
    )


class Identity(BaseModel):
    subject: str
    login: str
    display_name: str
    groups: list[str]  # only those in MCIF_OIDC_ROLES
    is_device: bool

    @classmethod
    def from_claims(cls, claims: Mapping[str, Any], settings: Settings) -> Self:
        def get_text(*names: str) -> str:
            text = next((claims[name] for name in names if isinstance(claims.get(name), str) and claims[name]), "")
            printable = "".join(" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in text)
            return " ".join(printable.split())[:MAX_NAME_LENGTH]

        groups = claims.get(settings.oidc_groups_claim)
        groups = groups if isinstance(groups, list) else [groups]  # some providers send a single group as a string
        login = get_text("preferred_username", "email", "sub")
        return cls(
            subject=str(claims["sub"]),
            login=login,
            display_name=get_text("name") or login,
            groups=[group for group in settings.oidc_roles if group in groups],
            is_device=_is_client_credentials_token(claims),
        )

    @property
    def name(self) -> str:
        """A name that no API key can have, and that a user cannot change."""
        return f"oidc:{self.subject}"

    def find_caller(self, settings: Settings) -> Caller | None:
        """Return the caller with the highest role of this user's groups, or None if they have no role."""
        roles = {settings.oidc_roles.get(group) for group in self.groups}
        role = next((role for role in reversed(ROLE_PERMISSIONS) if role in roles), None)
        return role and Caller(name=self.name, role=role, **self.model_dump(exclude={"subject", "groups"}))
