"""Calls and replies about logins, users, tokens, workspaces and the audit log."""

from __future__ import annotations

import base64
import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from skyhop.wire.record import Record
from skyhop.wire.requests import Caller

Role = Literal["admin", "user", "viewer"]

FIRST_ADMIN = "admin"
DEFAULT_WORKSPACE = "default"
DEFAULT_TOKEN_DAYS = 90
MAX_TOKEN_DAYS = 3650


class Identity(Record):
    name: str
    role: Role
    workspaces: list[str]  # those that they may use
    is_team: bool  # False on a server that only its owner uses
    expires_at: float | None = None  # of the token or session


class LoginOptions(Record):
    oidc: bool


class SessionCall(Struct, omit_defaults=True):
    """Opens a browser's session, with either a token or a code."""

    token: str = ""
    code: str = ""  # from `LoginLink` or an OIDC login; it works once


class Session(Record):
    identity: Identity
    csrf: str  # told once, and needed beside the cookie in every call


class LoginLink(Record):
    code: str
    endpoint: str | None = None  # the loopback port that a local server has opened


class RedeemCall(Struct):
    code: str
    verifier: str


class UserRecord(Record):
    name: str
    role: Role
    kind: Literal["person", "service", "oidc"]
    created_at: float
    gpus_used: float = 0
    gpu_quota: int | None = None


class UserCall(Struct, omit_defaults=True):
    name: str
    role: Role | None = None  # None: `rbac.default_role`
    service_account: bool = False


class RoleCall(Struct):
    role: Role


class TokenRecord(Record):
    id: str
    name: str
    user_name: str
    created_at: float
    expires_at: float
    last_used_at: float | None = None


class TokenCall(Struct, omit_defaults=True):
    name: Annotated[str, Meta(max_length=100)] = ""
    user: str | None = None  # None: the caller
    days: Annotated[float, Meta(gt=0, le=MAX_TOKEN_DAYS)] = DEFAULT_TOKEN_DAYS


class NewToken(Record):
    token: str  # shown this once
    record: TokenRecord
    role: Role | None = None  # its user's, for now


class WorkspaceRecord(Record):
    name: str
    private: bool
    members: list[str]  # of a private one
    backends: list[str]
    gpus_used: float = 0
    gpu_quota: int | None = None


class WorkspaceCall(Struct, omit_defaults=True):
    caller: Caller
    name: str | None = None  # for `use`; None clears the choice


class WorkspaceInfo(Record):
    name: str | None  # in which a launch would be; None if one must be chosen
    preferred: str | None
    workspaces: list[WorkspaceRecord]  # those that the caller may use


class ServerLog(Struct):
    text: str
    offset: int  # where to go on from


class AuditRecord(Record):
    id: int
    at: float
    user_name: str
    action: str  # the method and the path
    subject: str
    status: int  # of the reply
    address: str


def challenge_of(verifier: str) -> str:
    """The PKCE challenge of a verifier, by the method S256."""
    digest = hashlib.sha256(verifier.encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
