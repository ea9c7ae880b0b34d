"""Makes this process the one server of a state folder, and gives it a socket that only its user can reach."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import socket
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from skyhop._version import __version__
from skyhop.common.files import write_atomic
from skyhop.spec import declarations
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.wire.home import Address, Home

_NETWORK_TYPES = re.compile(
    r"nfs\d*|cifs|smb\w*|lustre|gpfs|beegfs|ceph|afs|panfs|wekafs|fuse\.(sshfs|glusterfs)"
)
_MAX_SOCKET_PATH = 100
# Not every network file system shares its locks, so a server there also keeps its address file fresh.
_STALE_S = 60


def claim(home: Home) -> tuple[socket.socket, Address]:
    home.make()
    on_network_disk = is_on_network_disk(home.run)
    # A client that asks whether a server runs holds the lock for a moment too.
    is_ours, other = try_lock(home.server_lock, 0.5), home.address()
    if not is_ours:
        raise _in_use_error(home, other)
    if on_network_disk and other and other.host != socket.gethostname():
        with suppress(FileNotFoundError):
            if time.time() - home.address_file.stat().st_mtime < _STALE_S:
                raise _in_use_error(home, other)
    # A killed server's address names a process id that may be another's by now.
    home.address_file.unlink(missing_ok=True)
    path = _socket_path(home, on_network_disk=on_network_disk)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(1024)
    secrets = tuple(name for each in declarations.installed().values() for name in each.secret_variables)
    return listener, Address(
        str(path), socket.gethostname(), os.getpid(), __version__, on_network_disk, secrets
    )


def try_lock(path: Path, timeout_s: float = 0) -> bool:
    """Locks the file until this process ends. False if another process holds it for longer than that."""
    lock, deadline = os.open(path, os.O_CREAT | os.O_RDWR, 0o600), time.monotonic() + timeout_s
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            os.close(lock)
            return False
        time.sleep(0.01)


def publish(home: Home, address: Address) -> None:
    write_atomic(home.address_file, msgspec.json.encode(address), fsync=False)


def is_on_network_disk(path: Path) -> bool:
    real = os.path.realpath(path)
    under = [
        (len(point), kind) for point, kind in _mounts() if f"{real}/".startswith(f"{point.rstrip('/')}/")
    ]
    # Of two mounts on one point, the later hides the earlier.
    return bool(under and _NETWORK_TYPES.fullmatch(max(reversed(under), key=lambda mount: mount[0])[1]))


def _mounts() -> list[tuple[str, str]]:
    with suppress(FileNotFoundError):
        rows = (line.split() for line in Path("/proc/mounts").read_text(errors="replace").splitlines())
        return [(row[1].replace("\\040", " "), row[2]) for row in rows]
    with suppress(FileNotFoundError):
        listed = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
        return re.findall(r" on (.+) \((\w+)", os.fsdecode(listed))
    return []


def _socket_path(home: Home, *, on_network_disk: bool) -> Path:
    beside = home.run / "server.sock"
    home.run.chmod(0o700)
    if not on_network_disk and len(os.fsencode(beside)) <= _MAX_SOCKET_PATH:
        return beside
    folder = Path(f"/tmp/skyhop-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ApiServerConnectionError(f"{folder} must be a folder that only you can open. Remove it.")
    return folder / f"{hashlib.sha256(os.fsencode(home.run)).hexdigest()[:16]}.sock"


def _in_use_error(home: Home, other: Address | None) -> ApiServerConnectionError:
    if other and other.host != socket.gethostname():
        return ApiServerConnectionError(
            f"A server on host {other.host} is using {home.path}. Run skyhop there, run `skyhop api stop` "
            "there first, or set SKYHOP_HOME to another folder."
        )
    return ApiServerConnectionError(f"A server is already using {home.path}. `skyhop api stop` ends it.")
