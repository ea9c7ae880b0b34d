"""Turns a context's user into request headers and a TLS context, and renews them."""

from __future__ import annotations

import asyncio
import base64
import math
import os
import ssl
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import msgspec
from msgspec import Struct

from skyhop.common.tasks import SharedCall, kill_group
from skyhop.providers.base import LoginExpired
from skyhop.providers.error_text import extract_cause
from skyhop.providers.kubernetes.client.kubeconfig import ExecPlugin, KubeContext
from skyhop.providers.kubernetes.client.objects import Json, dig
from skyhop.spec.errors import AccessDenied, Unreachable
from skyhop.spec.exhaustion import reporting_exhaustion

PLUGIN_TIMEOUT_S = 60
_REREAD_S = 60  # for files that something else rotates
_RENEW_EARLY_S = 10


@dataclass(frozen=True)
class KubeCredentials:
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    tls: ssl.SSLContext
    expires_at: float


class _ExecCredentialStatus(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct):
    status: _ExecCredentialStatus


class CredentialCache:
    """The credentials of one context. However many callers need them, a plugin runs once."""

    def __init__(self, context: KubeContext) -> None:
        self.context = context
        self._cached: KubeCredentials | None = None
        self._renewal = SharedCall(self._load)
        self._tls: tuple[object, ssl.SSLContext] | None = None

    async def get(self) -> KubeCredentials:
        if self._cached is None or time.time() >= self._cached.expires_at:
            with reporting_exhaustion():
                self._cached = await self._renewal.get()
        return self._cached

    def invalidate(self, credentials: KubeCredentials) -> None:
        if self._cached is credentials:
            self._cached = None

    async def close(self) -> None:
        await self._renewal.close()

    async def _load(self) -> KubeCredentials:
        context, user = self.context, self.context.user
        token = read_token(context)
        certificate = context.pem(user.client_certificate_data, user.client_certificate, "client certificate")
        key = context.pem(user.client_key_data, user.client_key, "client key")
        expires_at = time.time() + _REREAD_S if user.token_file or user.client_certificate else math.inf
        if user.exec and not token and not certificate:
            issued = await _run_plugin(context, user.exec)
            token = issued.token
            if issued.client_certificate_data and issued.client_key_data:
                certificate, key = issued.client_certificate_data.encode(), issued.client_key_data.encode()
            if issued.expiration_timestamp:
                expires_at = max(issued.expiration_timestamp.timestamp() - _RENEW_EARLY_S, time.time() + 1)
        material = (context.authority(), certificate, key)
        if self._tls is None or self._tls[0] != material:  # connections are pooled by TLS context
            self._tls = material, _tls_context(context, *material)
        return KubeCredentials(_headers(context, token), self._tls[1], expires_at)


def read_token(context: KubeContext) -> str | None:
    user = context.user
    if user.token_file:
        return (context.pem(None, user.token_file, "token") or b"").decode(errors="replace").strip()
    config = dig(user.auth_provider, "config")
    provided = dig(config, "id-token") or dig(config, "access-token")
    return user.token or (str(provided) if provided else None)


def _headers(context: KubeContext, token: str | None) -> tuple[tuple[str, str], ...]:
    user = context.user
    headers = []
    if token:
        headers.append(("Authorization", f"Bearer {token.strip()}"))
    elif user.username:
        pair = base64.b64encode(f"{user.username}:{user.password or ''}".encode()).decode()
        headers.append(("Authorization", f"Basic {pair}"))
    if user.act_as:
        headers.append(("Impersonate-User", user.act_as))
        headers += [("Impersonate-Group", group) for group in user.as_groups or ()]
    if not all(value.isprintable() for _, value in headers):
        raise AccessDenied(f"The token or user name of context {context.name!r} has a line break in it.")
    return tuple(headers)


def _tls_context(
    context: KubeContext, authority: bytes | None, certificate: bytes | None, key: bytes | None
) -> ssl.SSLContext:
    # Not `create_default_context`: from Python 3.13 its strict mode refuses the CAs of many real clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    what = "CA certificate"
    try:
        if context.cluster.insecure_skip_tls_verify:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        elif authority:
            tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            tls.load_default_certs()
        if certificate:
            what = "client certificate or key"
            with tempfile.NamedTemporaryFile() as file:  # `ssl` reads only files. Its mode is 0600
                file.write(certificate + b"\n" + (key or b""))
                file.flush()
                tls.load_cert_chain(file.name, password="")
    except (ssl.SSLError, ValueError):
        raise AccessDenied(
            f"The {what} of context {context.name!r} is not valid, unencrypted PEM.",
            hint="Fix it in the kubeconfig.",
        ) from None
    return tls


def _plugin_input(context: KubeContext, plugin: ExecPlugin) -> str:
    spec: Json = {"interactive": False}
    if plugin.provide_cluster_info:
        extensions = {item.get("name"): item.get("extension") for item in context.cluster.extensions or ()}
        spec["cluster"] = {
            "server": context.cluster.server,
            "tls-server-name": context.cluster.tls_server_name,
            "insecure-skip-tls-verify": bool(context.cluster.insecure_skip_tls_verify),
            "certificate-authority-data": context.authority(),
            "proxy-url": context.cluster.proxy_url,
            "config": extensions.get("client.authentication.k8s.io/exec"),
        }
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    return msgspec.json.encode(request).decode()


async def _run_plugin(context: KubeContext, plugin: ExecPlugin) -> _ExecCredentialStatus:
    who = f"The login plugin {plugin.command!r} of context {context.name!r}"
    env = {**os.environ, **dict(context.plugin_env), **{item.name: item.value for item in plugin.env or ()}}
    env["KUBERNETES_EXEC_INFO"] = _plugin_input(context, plugin)
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env=env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        hint = " ".join((plugin.install_hint or "Install it, or put it on PATH.").split())
        raise AccessDenied(f"{who} cannot be run ({getattr(error, 'strerror', error)}).", hint=hint) from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), PLUGIN_TIMEOUT_S)
    except TimeoutError:
        raise Unreachable(
            f"{who} gave no answer in {PLUGIN_TIMEOUT_S} s.",
            hint="If it asks questions, run it in a terminal first.",
        ) from None
    finally:
        kill_group(process)
        # `wait` also waits for the pipes, which a browser that the plugin opened may hold.
        for descriptor in (1, 2):
            process._transport.get_pipe_transport(descriptor).close()  # type: ignore[attr-defined]
        await process.wait()
    if process.returncode:
        cause = extract_cause(errors) or "it printed no reason"
        raise LoginExpired(
            f"{who} failed with exit code {process.returncode}: {cause}.", hint="Log in again."
        )
    with suppress(msgspec.DecodeError):
        issued = msgspec.json.decode(output, type=_ExecCredential).status
        if issued.token or issued.client_certificate_data:
            return issued
    raise AccessDenied(f"{who} did not print an ExecCredential with a token or a certificate.")
