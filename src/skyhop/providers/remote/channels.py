"""SSH sessions and forwarded ports, as the streams that nodes are reached through."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import suppress

import asyncssh

from skyhop.spec.errors import AccessDenied, Unreachable

_READ_BYTES = 256 << 10
_CHATTER_KEPT = 1000


class ForwardedPort:
    def __init__(
        self,
        host: str,
        reader: asyncssh.SSHReader[bytes],
        writer: asyncssh.SSHWriter[bytes],
        release: Callable[[], None],
    ) -> None:
        self._host = host
        self._reader = reader
        self._writer = writer
        self._release: Callable[[], None] | None = release

    def _broke(self, cause: object) -> Unreachable:
        return Unreachable(f"The connection to {self._host} broke: {str(cause) or 'no answer'}.")

    async def _read(self, reader: asyncssh.SSHReader[bytes]) -> bytes:
        try:
            return await reader.read(_READ_BYTES)
        except (OSError, asyncssh.Error) as error:
            raise self._broke(error) from None

    async def write(self, data: bytes) -> None:
        try:
            self._writer.write(data)
            await self._writer.drain()
        except (OSError, asyncssh.Error) as error:
            raise self._broke(error) from None

    async def write_eof(self) -> None:
        with suppress(OSError, asyncssh.Error):
            self._writer.write_eof()

    async def read(self) -> bytes:
        return await self._read(self._reader)

    async def close(self) -> None:
        release, self._release = self._release, None
        if release:
            self._writer.close()
            release()


class _Output:
    """One output of a session, which the login shell writes to before the mark."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self.chatter = b""
        self.begun = False

    def after_mark(self, data: bytes) -> bytes:
        if self.begun:
            return data
        before, mark, after = (self.chatter + data).partition(self._mark)
        self.chatter, self.begun = before[-_CHATTER_KEPT:], bool(mark)
        return after


class SshSession(ForwardedPort):
    def __init__(
        self,
        host: str,
        process: asyncssh.SSHClientProcess[bytes],
        mark: str,
        release: Callable[[], None],
        *,
        tty: bool,
    ) -> None:
        super().__init__(host, process.stdout, process.stdin, release)
        self._process = process
        self._tty = tty
        self._stdout, self._stderr = _Output(mark), _Output(mark)

    async def _next(self, reader: asyncssh.SSHReader[bytes], output: _Output) -> bytes:
        while data := await self._read(reader):
            if data := output.after_mark(data):
                break
        return data

    async def read(self) -> bytes:
        data = await self._next(self._process.stdout, self._stdout)
        if not self._stdout.begun and self._release:
            await self.wait()
            said = " ".join((self._stdout.chatter + self._stderr.chatter).decode(errors="replace").split())
            raise AccessDenied(
                f"The login shell on {self._host} did not run a command"
                + (f', and said "{said}"' if said else "")
                + f". Check that `ssh {self._host} true` works."
            )
        return data

    async def read_stderr(self) -> bytes:
        return await self._next(self._process.stderr, self._stderr)

    async def write_eof(self) -> None:
        await (self.write(b"\x04") if self._tty else super().write_eof())

    async def resize(self, columns: int, rows: int) -> None:
        if self._tty:
            with suppress(OSError, asyncssh.Error):
                self._process.change_terminal_size(columns, rows)

    async def wait(self) -> int:
        await self._process.wait_closed()
        code = self._process.returncode
        if code is not None:
            return code if code >= 0 else 128 - code
        if self._release is None:
            return 128 + signal.SIGHUP
        raise self._broke("it closed before the command ended")

    async def close(self) -> None:
        if self._release and self._process.returncode is None:
            # Without a terminal, sshd leaves the process running, and counts it against MaxSessions.
            with suppress(OSError, asyncssh.Error):
                self._process.send_signal("HUP")
        await super().close()
