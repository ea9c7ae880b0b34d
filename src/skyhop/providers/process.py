"""A child process, or a socket, as a channel to a node."""

from __future__ import annotations

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Mapping, Sequence
from contextlib import suppress
from signal import SIGHUP

from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_READ_BYTES = 256 << 10


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def write(self, data: bytes) -> None:
        try:
            if self._writer.is_closing():
                raise BrokenPipeError("closed")
            self._writer.write(data)
            await self._writer.drain()
        except OSError as error:
            raise Unreachable(f"The connection to the node broke: {error}") from None

    async def write_eof(self) -> None:
        with suppress(OSError):
            self._writer.write_eof()

    async def read(self) -> bytes:
        try:
            return await self._reader.read(_READ_BYTES)
        except OSError as error:
            raise Unreachable(f"The connection to the node broke: {error}") from None

    async def close(self) -> None:
        self._writer.close()


class PipeChannel(SocketStream):
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stdin and process.stderr
        super().__init__(process.stdout, process.stdin)
        self._process = process
        self._stderr = process.stderr

    async def read_stderr(self) -> bytes:
        return await self._stderr.read(_READ_BYTES)

    async def resize(self, columns: int, rows: int) -> None:
        """Does nothing: pipes have no size."""

    async def wait(self) -> int:
        return _exit_code(await self._process.wait())

    async def close(self) -> None:
        _hang_up(self._process)
        # asyncio has no public way to close the pipes of a process whose children may keep them open.
        transport = self._process._transport  # type: ignore[attr-defined]
        for descriptor in (0, 1, 2):
            transport.get_pipe_transport(descriptor).close()


class TerminalChannel:
    def __init__(self, process: asyncio.subprocess.Process, terminal: int) -> None:
        self._process = process
        self._terminal = terminal
        os.set_blocking(terminal, False)

    async def write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._terminal, data) :]
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except OSError as error:
                raise Unreachable(f"The terminal closed: {error}") from None

    async def write_eof(self) -> None:
        await self.write(b"\x04")

    async def read(self) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            try:
                return os.read(self._terminal, _READ_BYTES)
            except BlockingIOError:
                self._readable = asyncio.Event()
                loop.add_reader(self._terminal, self._readable.set)
                try:
                    await self._readable.wait()
                finally:
                    if self._terminal >= 0:
                        loop.remove_reader(self._terminal)
            except OSError:  # how Linux says that the other side has closed
                return b""

    async def read_stderr(self) -> bytes:
        return b""

    async def resize(self, columns: int, rows: int) -> None:
        with suppress(OSError, ValueError):
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    async def wait(self) -> int:
        return _exit_code(await self._process.wait())

    async def close(self) -> None:
        _hang_up(self._process)
        terminal, self._terminal = self._terminal, -1
        if terminal >= 0:
            if asyncio.get_running_loop().remove_reader(terminal):
                self._readable.set()
            os.close(terminal)


async def spawn(
    argv: Sequence[str], env: Mapping[str, str], cwd: str, *, tty: bool
) -> PipeChannel | TerminalChannel:
    try:
        if not tty:
            pipe = asyncio.subprocess.PIPE
            return PipeChannel(
                await asyncio.create_subprocess_exec(
                    *argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
                )
            )
        ours, theirs = os.openpty()
        try:
            # A session leader takes the first terminal that it opens as its controlling one.
            opener = ("sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(theirs))
            process = await asyncio.create_subprocess_exec(
                *opener, *argv, env=env, cwd=cwd, stdin=theirs, start_new_session=True
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return TerminalChannel(process, ours)
    except OSError as error:
        raise_if_exhausted(error)
        raise Unreachable(f"Cannot run {argv[0]} on the node: {error.strerror}.") from None


def _hang_up(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, SIGHUP)


def _exit_code(code: int) -> int:
    return code if code >= 0 else 128 - code
