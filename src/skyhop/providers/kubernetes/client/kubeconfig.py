"""Finds a context in the user's kubeconfig files, by kubectl's rules."""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml
from msgspec import Struct
from msgspec.structs import replace

from skyhop.net.proxy import proxy_for
from skyhop.spec.errors import AccessDenied
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.ports import host_and_port

SERVICE_ACCOUNT_DIR = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_MAX_BYTES = 16 * 2**20
_MAX_DEPTH = 50
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class KubeconfigCluster(Struct, frozen=True, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[dict[str, Any]] | None = None


class ExecVariable(Struct, frozen=True):
    name: str
    value: str


class ExecPlugin(Struct, frozen=True, rename="camel", omit_defaults=True):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[ExecVariable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: str | None = None


class KubeconfigUser(Struct, frozen=True, rename="kebab", omit_defaults=True):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    username: str | None = None
    password: str | None = None
    act_as: str | None = msgspec.field(default=None, name="as")
    as_groups: list[str] | None = None
    auth_provider: dict[str, Any] | None = None
    exec: ExecPlugin | None = None


@dataclass(frozen=True)
class KubeContext:
    name: str
    namespace: str
    cluster: KubeconfigCluster = field(repr=False)
    user: KubeconfigUser = field(repr=False)
    proxy: str | None = field(default=None, repr=False)
    plugin_env: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def pem(self, data: str | None, path: str | None, what: str) -> bytes | None:
        """A certificate or key, which a kubeconfig gives inline or as a file."""
        try:
            if data:
                return base64.b64decode(data)
            return Path(path).read_bytes() if path else None
        except (binascii.Error, ValueError):
            cause = "is not base64"
        except OSError as error:
            raise_if_exhausted(error)
            cause = f"cannot be read from {path}: {error.strerror}"
        raise AccessDenied(
            f"The {what} of context {self.name!r} {cause}.", hint="Fix that in the kubeconfig."
        )

    def authority(self) -> bytes | None:
        cluster = self.cluster
        return self.pem(cluster.certificate_authority_data, cluster.certificate_authority, "CA certificate")

    def identity(self) -> list[str]:
        """Digests of the address and the CA. While either stays, it is the same Kubernetes cluster."""
        parts = (self.cluster.server.encode(), self.authority())
        return [hashlib.sha256(part).hexdigest()[:16] for part in parts if part]


class _NamedEntry(NamedTuple):
    body: Any
    file: Path


@dataclass(frozen=True)
class Kubeconfig:
    """The files merged: for each name, the first file that has it wins."""

    paths: tuple[Path, ...]
    current: str | None
    entries: dict[str, dict[str, _NamedEntry]] = field(repr=False)  # by "context", "cluster" or "user"
    problems: tuple[str, ...]  # one for each file that was left out

    @property
    def contexts(self) -> list[str]:
        return list(self.entries["context"])


def load(env: Mapping[str, str]) -> Kubeconfig:
    """The merged kubeconfig of these variables. Files are read again only when they have changed."""
    listed = [part for part in env.get("KUBECONFIG", "").split(os.pathsep) if part]
    home = env.get("HOME") or os.path.expanduser("~")
    paths = [Path(home + part[1:] if part.startswith("~/") else part) for part in listed]
    return _merge(tuple((path, _file_version(path)) for path in paths or [Path(home, ".kube", "config")]))


def _file_version(path: Path) -> tuple[int, ...]:
    try:
        info = path.stat()
    except OSError as error:
        return (error.errno or 0,)
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


@lru_cache(maxsize=32)
def _merge(versioned: tuple[tuple[Path, tuple[int, ...]], ...]) -> Kubeconfig:
    entries: dict[str, dict[str, _NamedEntry]] = {"context": {}, "cluster": {}, "user": {}}
    current, problems = None, []
    for path, _ in versioned:
        try:
            document = _read(path)
        except ValueError as error:
            problems.append(f"The kubeconfig {path} {error}.")
            continue
        current = current or document.get("current-context")
        for kind, known in entries.items():
            items = document.get(f"{kind}s")
            for item in items if isinstance(items, list) else ():
                if isinstance(item, dict) and item.get("name") is not None:
                    known.setdefault(str(item["name"]), _NamedEntry(item.get(kind) or {}, path))
    paths = tuple(path for path, _ in versioned)
    return Kubeconfig(paths, str(current) if current else None, entries, tuple(problems))


def _read(path: Path) -> dict[str, Any]:
    """Parses one file. A ValueError holds the end of a sentence, and never quotes the file's secrets."""
    try:
        info = path.stat()
        if str(path) != os.devnull and not stat.S_ISREG(info.st_mode):
            raise ValueError("is not a file")
        if info.st_size > _MAX_BYTES:
            raise ValueError(f"is larger than {_MAX_BYTES >> 20} MiB")
        text = path.read_bytes()
        depth = 0
        for event in yaml.parse(text, _Loader):  # the C loader would overflow its stack
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise ValueError(f"is nested more than {_MAX_DEPTH} deep")
        document = _parse(text)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise_if_exhausted(error)
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError("is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(document, dict):
        raise ValueError("is not a YAML map")
    return document


def _parse(text: bytes) -> object:
    try:
        return yaml.load(text, _Loader) or {}
    except (ValueError, KeyError, AttributeError) as error:  # how PyYAML refuses a bad date or tagged value
        raise yaml.YAMLError from error


def in_cluster_name(env: Mapping[str, str]) -> str | None:
    """What the server's own service account is called as a context, when the server runs in a pod."""
    if not _server_variable(env, "KUBERNETES_SERVICE_HOST") or not (SERVICE_ACCOUNT_DIR / "token").exists():
        return None
    return _server_variable(env, "SKYPILOT_IN_CLUSTER_CONTEXT_NAME") or "in-cluster"


def _server_variable(env: Mapping[str, str], name: str) -> str | None:
    # These describe where the server runs, which a client cannot know.
    return env.get(name) or os.environ.get(name)


def _in_cluster(env: Mapping[str, str], name: str) -> KubeContext:
    variable, folder = partial(_server_variable, env), SERVICE_ACCOUNT_DIR
    host, port = variable("KUBERNETES_SERVICE_HOST") or "", variable("KUBERNETES_SERVICE_PORT") or 443
    own = folder / "namespace"
    namespace = variable("SKYPILOT_IN_CLUSTER_NAMESPACE") or (own.exists() and own.read_text().strip())
    cluster = KubeconfigCluster(f"https://{host_and_port(host, port)}", str(folder / "ca.crt"))
    user = KubeconfigUser(token_file=str(folder / "token"))
    return KubeContext(name, namespace or "default", cluster, user)


class _ContextEntry(Struct):
    cluster: str | int
    user: str | int | None = None
    namespace: str | int | None = None


_T = TypeVar("_T")


def _entry(config: Kubeconfig, kind: str, name: str, type_: type[_T]) -> tuple[_T, Path]:
    entry = config.entries[kind].get(name)
    if entry is None:
        files = ", ".join(map(str, config.paths))
        known = ", ".join(list(config.entries[kind])[:10]) or "none"
        missing = f"There is no {kind} {name!r} in {files} (known: {known})."
        raise AccessDenied(" ".join((*config.problems, missing)), hint="Add it, or set KUBECONFIG.")
    try:
        return msgspec.convert(entry.body, type_), entry.file.parent
    except msgspec.ValidationError as error:
        raise AccessDenied(f"The {kind} {name!r} in {entry.file} is not valid: {error}.") from None


def resolve(env: Mapping[str, str], name: str) -> KubeContext:
    """The context of that name. Raises AccessDenied when the files do not describe it fully."""
    if name == in_cluster_name(env):
        return _in_cluster(env, name)
    config = load(env)
    names, _ = _entry(config, "context", name, _ContextEntry)
    cluster, folder = _entry(config, "cluster", str(names.cluster), KubeconfigCluster)
    server = cluster.server if "://" in cluster.server else f"https://{cluster.server}"
    authority = _relative_to(folder, cluster.certificate_authority)
    cluster = replace(cluster, server=server.rstrip("/"), certificate_authority=authority)
    user = KubeconfigUser()
    if names.user:
        user = _with_absolute_paths(*_entry(config, "user", str(names.user), KubeconfigUser))
    try:
        proxy = proxy_for(cluster.server, env, configured=cluster.proxy_url, upper_case_first=True)
    except ValueError as error:
        raise AccessDenied(f"Context {name!r} cannot be used: {error}.") from None
    if proxy and proxy.startswith("socks") and cluster.tls_server_name:
        raise AccessDenied(
            f"Context {name!r} has both a SOCKS proxy and tls-server-name, which skyhop cannot combine.",
            hint="Use an HTTP proxy, or give the server by a name that is in its certificate.",
        )
    plugin_env = tuple(sorted(env.items())) if user.exec else ()
    return KubeContext(name, str(names.namespace or "default"), cluster, user, proxy, plugin_env)


def _relative_to(folder: Path, path: str | None) -> str | None:
    return str(folder / path) if path else None


def _with_absolute_paths(user: KubeconfigUser, folder: Path) -> KubeconfigUser:
    """Resolves the user's paths against the folder of the file that holds them."""
    if user.exec and os.sep in user.exec.command:
        user = replace(user, exec=replace(user.exec, command=str(folder / user.exec.command)))
    keys = ("token_file", "client_certificate", "client_key")
    return replace(user, **{key: _relative_to(folder, getattr(user, key)) for key in keys})
