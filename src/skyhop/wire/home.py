"""The state folder, through which a client finds its local server."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

import msgspec

from skyhop.spec.config_files import skyhop_home
from skyhop.spec.errors import ApiServerConnectionError

API_VERSION = 1
KEYS_HEADER = "x-skyhop-keys"  # a caller's secret variables, as a query string; only on the socket
NO_BACKUP = ".no-backup"  # a folder that holds a file of this name is left out of backups


class Address(msgspec.Struct, frozen=True):
    socket: str
    host: str
    pid: int
    version: str
    on_network_disk: bool = False
    # Those that the providers declare, which a client sends with each call without importing the providers.
    secret_variables: tuple[str, ...] = ()


class Home:
    """The paths in SKYHOP_HOME that the client and the server both use."""

    def __init__(self, path: str | Path | None = None) -> None:
        chosen = path or skyhop_home(os.environ)
        self.path = Path(os.path.abspath(os.path.expanduser(chosen)))
        # Replicas share the folder, and each keeps what is about its own process apart.
        apart = None if path else os.environ.get("SKYHOP_RUN_DIR")
        self._apart = Path(os.path.abspath(os.path.expanduser(apart))) if apart else None

    # Lazy, because every call of the SDK makes several of these.
    @cached_property
    def run(self) -> Path:
        return self._apart or self.path / "run"

    @cached_property
    def address_file(self) -> Path:
        return self.run / "server.json"

    @property
    def server_lock(self) -> Path:
        """The lock file that a server holds for as long as it lives."""
        return self.run / "server.lock"

    @property
    def start_lock(self) -> Path:
        """The lock file held by the one client that starts the server."""
        return self.run / "start.lock"

    @property
    def server_log(self) -> Path:
        return (self._apart or self.path) / "server.log"

    def make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self.run.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if self.run.parent == self.path:
                raise
            advice = "Set SKYHOP_RUN_DIR to a folder that you can write."
            raise ApiServerConnectionError(f"Cannot make {self.run}: {error.strerror}. {advice}") from None

    def address(self) -> Address | None:
        """The running server's address, or None if it has left none. Raises OSError if that is unknown."""
        try:
            return msgspec.json.decode(self.address_file.read_bytes(), type=Address)
        except (FileNotFoundError, NotADirectoryError, msgspec.MsgspecError):
            return None
