"""The server, and the back ends that it can use."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from skyhop.client import local_server
from skyhop.client.caller import caller
from skyhop.client.notices import warn
from skyhop.client.requests import RequestId, answered
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import NotSupportedError, SkyhopError
from skyhop.wire.backends import CheckResult
from skyhop.wire.clusters import CheckCall
from skyhop.wire.home import Home
from skyhop.wire.requests import ServerInfo

_LOCAL_ONLY = "skyhop has no team server yet: it serves one user, over a socket on this machine."


def api_start(
    *,
    deploy: bool = False,
    host: str | None = None,
    port: int | None = None,
    foreground: bool = False,
    enable_basic_auth: bool = False,
    metrics: bool = False,
    metrics_port: int | None = None,
) -> None:
    """Start the server unless it runs; any other call does that too. `foreground` never returns."""
    if deploy or enable_basic_auth or host not in (None, "127.0.0.1", "localhost"):
        raise NotSupportedError(_LOCAL_ONLY)
    if host or port:
        warn("The host and port are ignored: the server listens on a socket that only you can reach.")
    if metrics or metrics_port:
        warn("`metrics` is ignored: the server has none yet.")
    if foreground:
        command = local_server.server_command()
        os.execv(command[0], command)
    api_info()


def api_stop() -> bool:
    """Stop the server, if it runs. Jobs, queues and autostop go on without it."""
    return local_server.stop(Home())


def api_info(*, start: bool = True) -> ServerInfo:
    return Transport(start_server=start).call("GET", url("health"), reply=ServerInfo)


def api_login(endpoint: str | None = None, *args: object, **kwargs: object) -> None:
    raise NotSupportedError(_LOCAL_ONLY)


def api_logout() -> None:
    raise NotSupportedError(_LOCAL_ONLY)


def api_server_logs(follow: bool = True, tail: int | None = None) -> None:
    """Print the server's own log, or its last `tail` lines. With `follow` it never returns."""
    path, offset = Home().server_log, 0
    if not path.exists():
        raise SkyhopError(f"There is no {path}: no server has run yet.")
    while True:
        with suppress(FileNotFoundError), open(path, "rb") as file:  # it is absent while it is rotated
            file.seek(offset if offset <= os.fstat(file.fileno()).st_size else 0)
            for line in deque(file, tail) if tail and not offset else file:
                sys.stdout.write(line.decode(errors="replace"))
            offset = file.tell()
        sys.stdout.flush()
        if not follow:
            return
        time.sleep(0.25)


def check(
    infra_list: Sequence[str] | None = None, verbose: bool = False, workspace: str | None = None
) -> RequestId[list[CheckResult]]:
    """Whether each back end can be used, with every problem and its fix, `verbose` or not."""
    if workspace not in (None, "default"):
        warn(f"The workspace {workspace} is ignored: there is only the default one.")
    call = CheckCall(caller(), tuple(infra_list or ()))
    return answered(lambda: Transport().call("POST", url("check"), call, reply=list[CheckResult]))
