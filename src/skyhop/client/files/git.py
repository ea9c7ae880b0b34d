"""Git workdirs. The client makes the checkout, so a node needs neither git nor credentials."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from skyhop.client.files.cache import unused
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.types import GitSource

_HOST = r"(?P<host>\w[\w.-]*|\[[0-9a-fA-F:]+\])"
_URL = rf"(?P<scheme>https?|ssh|git)://(?:(?P<login>[^/]*)@)?{_HOST}(?P<port>:\d+)?/(?P<path>.+)"
_SCP = rf"(?:\w[\w.-]*@)?{_HOST}:(?![-:]|//)(?P<path>.+)"
_REF = r"(?![-+/])(?!.*(\.\.|@\{))[^\x00-\x20\x7f~^:?*\[\\]+"
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$SKYHOP_GIT_USER" "$SKYHOP_GIT_PASSWORD"; }; f'
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.autocrlf=false",
    "core.logAllRefUpdates=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=120",
)
# Set when skyhop is run from a git hook, and they would point git at the user's own repository.
_OTHER_REPOSITORY = (
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_SHALLOW_FILE",
    "GIT_NAMESPACE",
)


class _GitFailed(Exception):
    """The argument is what git said, without secrets."""


@dataclass(frozen=True)
class _Remote:
    """One way to reach a repository. Secrets are in `env` alone."""

    url: str
    settings: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    secret: str = field(default="", repr=False)

    def git(self, folder: Path, *args: str) -> str:
        env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
        env |= {"GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file", "GIT_TERMINAL_PROMPT": "0", **self.env}
        settings = [word for setting in (*_SETTINGS, *self.settings) for word in ("-c", setting)]
        done = subprocess.run(
            ["git", *settings, *args], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").replace("\r\n", "\n").strip()  # ssh's line ends
            raise _GitFailed(said.replace(self.secret, "***") if self.secret else said)
        return done.stdout.decode(errors="replace").strip()


@contextmanager
def checkout(source: GitSource, cache_dir: Path, notify: Callable[[str], None]) -> Iterator[Path]:
    """A folder with the ref checked out, which no other client changes until the block ends."""
    remotes = _remotes(source.url)
    url, ref = remotes[0].url, source.ref or "HEAD"
    if not re.fullmatch(_REF, ref):
        raise InvalidTaskError(f"workdir.ref: {ref!r} is not the name of a branch, a tag or a commit.")
    if not shutil.which("git"):
        raise InvalidTaskError("A git workdir needs git on this machine. Install it, or use a local folder.")
    clones = cache_dir.resolve() / "git"
    clones.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = clones / hashlib.sha256(os.fsencode(f"{url} {ref}")).hexdigest()[:32]
    # Names what the folder holds, and is empty while that changes. The lock is on this file too.
    state = folder.with_suffix(".state")
    with state.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.utime(state)
        failures = []
        for remote in remotes:
            try:
                _update(remote, ref, folder, state, notify)
                break
            except _GitFailed as failure:
                failures.append(f"Cannot fetch {remote.url}:\n{failure}\n")
        else:
            raise InvalidTaskError("".join(failures) + _advice(url))
        yield folder
    _prune(clones)


def _advice(url: str) -> str:
    given = [name for name in ("GIT_TOKEN", "GIT_SSH_KEY_PATH") if os.environ.get(name, "").strip()]
    if not given:
        return "Check the address. For a private repository, set GIT_TOKEN or GIT_SSH_KEY_PATH."
    if url.startswith(("http://", "git://")):
        return f"Check the address. {given[0]} is not used for one that is unencrypted: write https://."
    return f"Check the address, and that {' or '.join(given)} gives access to it."


def _remotes(url: str) -> list[_Remote]:
    """The address as written, then the same repository by the protocol that the user has a credential for."""
    token, key = os.environ.get("GIT_TOKEN", "").strip(), os.environ.get("GIT_SSH_KEY_PATH", "")
    found = (re.fullmatch(_URL, url) or re.fullmatch(_SCP, url)) if url.isprintable() else None
    if url.isprintable() and url.startswith(("/", "file:///")):
        return [_Remote(url)]
    if not found:
        # Not repeated, since it may hold a password.
        raise InvalidTaskError(
            "workdir.url is not a git address. Write https://HOST/PATH, ssh://HOST/PATH or git@HOST:PATH."
        )
    host, path, parts = found["host"], found["path"], found.groupdict()
    scheme, login = parts.get("scheme", "ssh"), parts.get("login") or ""
    if scheme == "ssh":
        if ":" in login or login.startswith("-"):
            raise InvalidTaskError("workdir.url: an SSH address takes a plain user name, and no password.")
        other = [_over_http(f"https://{host}", path.lstrip("/"), "", token)] if token else []
        return [_over_ssh(url, key), *other]
    server = f"{scheme}://{host}{parts['port'] or ''}"
    first = _over_http(server, path, login, token if scheme == "https" else "")
    return [first, _over_ssh(f"git@{host}:{path}", key)] if key and scheme == "https" else [first]


def _over_http(server: str, path: str, login: str, token: str) -> _Remote:
    user, _, password = (unquote(part) for part in login.partition(":"))
    password = password or token
    if not (user or password):
        return _Remote(f"{server}/{path}")
    if not (user + password).isprintable():
        raise InvalidTaskError("The git user name or token holds a line break or a control character.")
    # The empty setting turns off the user's own helpers, which would answer first, or store the token.
    settings = ("credential.helper=",) * bool(password) + (f"credential.{server}.helper={_HELPER}",)
    env = {"SKYHOP_GIT_USER": user or "x-access-token", "SKYHOP_GIT_PASSWORD": password}
    return _Remote(f"{server}/{path}", settings, env, password or user)


def _over_ssh(url: str, key: str) -> _Remote:
    if not key:
        return _Remote(url)
    key = os.path.abspath(os.path.expanduser(key))
    if not os.path.isfile(key):
        raise InvalidTaskError("GIT_SSH_KEY_PATH does not name a file. Set it to the path of a private key.")
    options = f"-i {shlex.quote(key)} -o IdentitiesOnly=yes -o StrictHostKeyChecking=accept-new"
    return _Remote(url, env={"GIT_SSH_COMMAND": f"{os.environ.get('GIT_SSH_COMMAND') or 'ssh'} {options}"})


def _update(remote: _Remote, ref: str, folder: Path, state: Path, notify: Callable[[str], None]) -> None:
    held = state.read_text(errors="replace").split() if (folder / ".git/HEAD").exists() else []
    if held[:1] == [ref.lower()]:
        return  # A commit never changes.
    commit, name = _look_up(remote, ref, folder.parent)
    if held == [commit, name]:
        return
    notify(f"Fetching {remote.url}" + ("" if ref == "HEAD" else f" at {ref}"))
    state.write_text("")
    if not held:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        remote.git(folder, "init", "--quiet", "--template=")
        remote.git(folder, "remote", "add", "--", "origin", remote.url)
    remote.git(folder, "remote", "set-url", "--", "origin", remote.url)
    if name.startswith("refs/heads/"):
        branch = name.removeprefix("refs/heads/")
        tracking = f"refs/remotes/origin/{branch}"
        _fetch(remote, folder, f"+{name}:{tracking}", or_all=f"+{name}:{tracking}")
        remote.git(folder, "checkout", "--quiet", "--force", "--track", "-B", branch, tracking, "--")
    else:
        if name == "commit":
            _fetch_commit(remote, folder, commit)
        else:
            spec = f"+{name}:{name}" if name != "HEAD" else name
            _fetch(remote, folder, spec, or_all=spec)
        target = commit if name == "commit" else "FETCH_HEAD"
        remote.git(folder, "checkout", "--quiet", "--force", "--detach", target, "--")
    state.write_text(f"{commit} {name}\n")


def _look_up(remote: _Remote, ref: str, folder: Path) -> tuple[str, str]:
    """The object that `ref` names now, and its full name, or "commit" when it is a hash."""
    names = [ref] if ref == "HEAD" or ref.startswith("refs/") else [f"refs/heads/{ref}", f"refs/tags/{ref}"]
    listing = remote.git(folder, "ls-remote", "--symref", "--", remote.url, *names)
    for name in names:
        if found := re.search(rf"(?m)^([0-9a-f]+)\t{re.escape(name)}$", listing):
            points_to = re.search(rf"(?m)^ref: (refs/heads/[^-\s]\S*)\t{re.escape(name)}$", listing)
            return found[1], points_to[1] if points_to else name
    if re.fullmatch(r"[0-9a-fA-F]{4,64}", ref):
        return ref.lower(), "commit"
    raise _no_such(remote, ref)


def _fetch(remote: _Remote, folder: Path, spec: str, *, or_all: str) -> None:
    try:
        remote.git(folder, "fetch", "--quiet", "--no-tags", "--depth=1", "--", "origin", spec)
    except _GitFailed:  # Some servers cannot cut history short, or serve a commit by its hash.
        remote.git(folder, "fetch", "--quiet", "--", "origin", *or_all.split())


def _fetch_commit(remote: _Remote, folder: Path, commit: str) -> None:
    _fetch(remote, folder, commit, or_all="+refs/heads/*:refs/remotes/origin/* +refs/tags/*:refs/tags/*")
    try:
        remote.git(folder, "rev-parse", "--verify", f"{commit}^{{commit}}")
    except _GitFailed:
        raise _no_such(remote, commit) from None


def _no_such(remote: _Remote, ref: str) -> InvalidTaskError:
    if ref == "HEAD":
        return InvalidTaskError(f"{remote.url} has no default branch. Name one in workdir.ref.")
    return InvalidTaskError(f"{remote.url} has no branch, tag or commit {ref!r}. Check workdir.ref.")


def _prune(clones: Path) -> None:
    with suppress(OSError):
        for state in unused(clones, "*.state"):
            with state.open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock.truncate(0)  # The file stays: another client may be waiting for its lock.
                shutil.rmtree(state.with_suffix(""), ignore_errors=True)
