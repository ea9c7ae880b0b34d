"""SSH sessions and forwarded ports, as the streams that nodes are reached through."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import suppress

import asyncssh

from skyhop.providers.error_text import extract_cause
from skyhop.spec.errors import AccessDenied, Unreachable

_READ_BYTES = 256 << 10
_MAX_PREAMBLE_BYTES = 64 << 10  # a shell that refuses a command may quote all of it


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

    def _broken_error(self, cause: object) -> Unreachable:
        return Unreachable(f"The connection to {self._host} broke: {str(cause) or 'no answer'}.")

    async def _read(self, reader: asyncssh.SSHReader[bytes]) -> bytes:
        try:
            return await reader.read(_READ_BYTES)
        except (OSError, asyncssh.Error) as error:
            raise self._broken_error(error) from None

    async def write(self, data: bytes) -> None:
        try:
            self._writer.write(data)
            await self._writer.drain()
        except (OSError, asyncssh.Error) as error:
            raise self._broken_error(error) from None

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


class _SessionOutput:
    """A session's stdout or stderr. What the login shell writes before the mark is set aside."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self.preamble = b""
        self.begun = False

    def after_mark(self, data: bytes) -> bytes:
        if self.begun:
            return data
        before, mark, after = (self.preamble + data).partition(self._mark)
        self.preamble, self.begun = before[-_MAX_PREAMBLE_BYTES:], bool(mark)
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
        self._stdout, self._stderr = _SessionOutput(mark), _SessionOutput(mark)

    async def _read_after_mark(self, reader: asyncssh.SSHReader[bytes], output: _SessionOutput) -> bytes:
        while data := await self._read(reader):
            if data := output.after_mark(data):
                break
        return data

    async def read(self) -> bytes:
        data = await self._read_after_mark(self._process.stdout, self._stdout)
        if not self._stdout.begun and self._release:
            await self.wait()
            cause = extract_cause(self._stdout.preamble + self._stderr.preamble)
            quoted = f', and said "{cause}"' if cause else ""
            hint = f"Check that `ssh {self._host} true` works."
            raise AccessDenied(f"The login shell on {self._host} did not run a command{quoted}.", hint=hint)
        return data

    async def read_stderr(self) -> bytes:
        return await self._read_after_mark(self._process.stderr, self._stderr)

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
        raise self._broken_error("it closed before the command ended")

    async def close(self) -> None:
        if self._release and self._process.returncode is None:
            # Without a terminal, sshd leaves the process running, and counts it against MaxSessions.
            with suppress(OSError, asyncssh.Error):
                self._process.send_signal("HUP")
        await super().close()
