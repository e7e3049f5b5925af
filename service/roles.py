"""The permissions of each role, and the authenticated caller."""

from typing import Literal

from pydantic import Field, computed_field

from model_core.result import Record
from workers.settings import Role

Permission = Literal["read", "read_all", "submit", "edit", "sign", "deliver", "erase", "administer"]

# In ascending order of precedence: a member of several groups has the last of their roles.
ROLE_PERMISSIONS: dict[Role, tuple[Permission, ...]] = {
    "sender": ("read", "submit", "edit", "deliver", "erase"),
    "viewer": ("read", "read_all"),
    "reader": ("read", "read_all", "submit", "edit", "sign", "deliver"),
    "operator": ("read", "read_all", "submit", "edit", "sign", "deliver", "erase", "administer"),
}


class Caller(Record):
    name: str = Field(description="The owner of the caller's jobs: the API key's name, or oidc:SUBJECT.")
    display_name: str = Field(description="The name in the caller's signatures.")
    role: Role
    login: str | None = Field(None, description="The user name at the OpenID Connect provider. Null for an API key.")
    is_device: bool = Field(False, exclude=True)  # an OAuth client that acts for no person

    @computed_field  # type: ignore[prop-decorator]
    @property
    def permissions(self) -> list[Permission]:
        return [name for name in ROLE_PERMISSIONS[self.role] if not (self.is_device and name == "sign")]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_operator(self) -> bool:
        return self.role == "operator"

    def can(self, permission: Permission) -> bool:
        return permission in self.permissions


def list_roles(permission: Permission) -> list[Role]:
    return [role for role, permissions in ROLE_PERMISSIONS.items() if permission in permissions]
