"""The server, and the back ends that it can use."""

from __future__ import annotations

import os
from collections.abc import Sequence

from skyhop.client import local_server
from skyhop.client.caller import caller
from skyhop.client.requests import RequestId, answered
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import NotSupportedError
from skyhop.wire.backends import CheckResult
from skyhop.wire.clusters import CheckCall
from skyhop.wire.home import Home
from skyhop.wire.requests import ServerInfo

_LOCAL_ONLY = "skyhop has no team server yet: it serves one user, over a socket on this machine."


def api_start(*, deploy: bool = False, foreground: bool = False) -> None:
    """Start the server unless it runs; any other call does that too. `foreground` never returns."""
    if deploy:
        raise NotSupportedError(_LOCAL_ONLY)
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


def check(infra_list: Sequence[str] | None = None) -> RequestId[list[CheckResult]]:
    """Whether each back end can be used, with every problem and its fix."""
    call = CheckCall(caller(), tuple(infra_list or ()))
    return answered(lambda: Transport().call("POST", url("check"), call, reply=list[CheckResult]))
