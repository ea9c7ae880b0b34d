"""Finds this user's server, and starts it when there is none or it is older than this client."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skyhop._version import __version__
from skyhop.spec.config_files import SERVER_CONFIG_VARIABLE
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire.home import Address, Home

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 10
_STOP_REQUEST = b"POST /api/v1/server/stop HTTP/1.1\r\nHost: skyhop\r\nContent-Length: 0\r\n\r\n"


def connect(home: Home, *, start: bool) -> socket.socket | None:
    """Connects to the server. With `start`, it starts one, or replaces an older one, if need be."""
    try:
        address = home.address()
        if address and not (start and _is_older(address)) and (connection := _dial(address)):
            return connection
        if not start:
            return None
        home.make()
        with start_lock(home):
            return start_and_connect(home)
    except OSError as error:
        if lacking := exhausted_resource(error):
            raise ApiServerConnectionError(
                f"Cannot reach the server of {home.path}, because this command is out of {lacking}."
            ) from None
        if not start:
            return None
        raise ApiServerConnectionError(
            f"Cannot start the server: {error.filename or home.path}: {error.strerror}. "
            "Set SKYHOP_HOME to a folder that you can write."
        ) from None


def stop(home: Home) -> bool:
    """Stops the server, and returns whether one was running."""
    address = home.address()
    if not is_running(home):
        return False
    # A laptop's name changes with its network, but a socket that answers is on this machine.
    connection = _dial(address) if address else None
    if address is None or (connection is None and address.host != socket.gethostname()):
        where = (
            f"on host {address.host}. Stop it there" if address else "still starting or stopping. Try again"
        )
        raise ApiServerConnectionError(f"The server of {home.path} is {where}.")
    if connection:
        with connection, suppress(OSError):
            connection.sendall(_STOP_REQUEST)
            connection.settimeout(_STOP_TIMEOUT_S)
            connection.recv(4096)
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while is_running(home) and home.address() in (None, address) and time.monotonic() < deadline:
        time.sleep(0.01)
    if is_running(home) and home.address() == address:
        # It hangs. The lock proves that the id is still its own, and a kill is a normal stop.
        os.kill(address.pid, signal.SIGKILL)
        while is_running(home) and home.address() == address:
            time.sleep(0.01)
    return True


def is_running(home: Home) -> bool:
    try:
        with open(home.server_lock, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if exhausted_resource(error):
            raise
    return False


def server_command(*flags: str) -> list[str]:
    return [sys.executable, "-P", "-m", "skyhop.server", *flags]


def start_and_connect(home: Home, flags: tuple[str, ...] = ()) -> socket.socket:
    """Starts the server and connects to it. The caller holds `start_lock`, so no other client does."""
    import subprocess

    deadline, child, stderr_file = time.monotonic() + _START_TIMEOUT_S, None, home.run / "server.stderr"
    while time.monotonic() < deadline:
        address = home.address()
        if address and (connection := _dial(address)):
            if not _is_older(address) or child is not None:
                return connection
            connection.close()
            stop(home)
        elif child and (code := child.poll()) is not None and code >= 0 and not _is_starting(home):
            output = stderr_file.read_text(errors="replace").strip()[-2000:]
            if not output and not os.statvfs(home.run).f_bavail:  # it could not even write why
                output = f"The disk of {home.path} is full."
            raise ApiServerConnectionError(f"The server could not start. {output}")
        elif (child is None or child.returncode is not None) and not _is_starting(home):
            with open(stderr_file, "wb") as stderr:
                child = subprocess.Popen(
                    server_command("--detached", *flags),
                    cwd=home.path,
                    env=_server_env(home),
                    stdin=subprocess.DEVNULL,
                    stdout=stderr,
                    stderr=stderr,
                    start_new_session=True,
                )
            warnings.filterwarnings("ignore", f"subprocess {child.pid} is still", ResourceWarning)
        time.sleep(0.01)
    raise ApiServerConnectionError(
        f"The server did not start in {_START_TIMEOUT_S} s. See {home.server_log}."
    )


def _is_starting(home: Home) -> bool:
    """Whether a server here is starting or stopping. The new process refuses one on another host."""
    address = home.address()
    return is_running(home) and (address is None or address.host == socket.gethostname())


def _server_env(home: Home) -> dict[str, str]:
    # Without the marks of a job, or cancelling the job that ran this command would end the server.
    marks = ("SKYHOP_JOB", "SKYHOP_NODE_ROOT")
    env = {name: value for name, value in os.environ.items() if name not in marks}
    for name in ("PYTHONPATH", SERVER_CONFIG_VARIABLE):
        if env.get(name):
            paths = env[name].split(os.pathsep)
            env[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return {**env, "SKYHOP_HOME": str(home.path)}


@contextmanager
def start_lock(home: Home) -> Iterator[None]:
    with open(home.start_lock, "a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _dial(address: Address) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address.socket)
    except OSError as error:
        connection.close()
        if exhausted_resource(error):
            raise
        return None
    return connection


def _is_older(address: Address) -> bool:
    """Whether it is older than this client. A newer one is kept, or each would restart the other."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".") if part.isdigit()]

    return numbers(address.version) < numbers(__version__)
