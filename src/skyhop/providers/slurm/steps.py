"""A process on a compute node, as a step of the allocation. It needs no SSH to the node."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from skyhop.node.channel import Channel
from skyhop.providers.error_text import extract_cause
from skyhop.providers.slurm.login_node import LoginNode
from skyhop.spec.errors import Unreachable

_START_TIMEOUT_S = 90

# Marks tell the process's output from srun's own. The exit code follows the last mark,
# because srun would announce a failure in the midst of the output.
# `--unbuffered` makes stdout a terminal, which `cat` hides.
_PIPED = """mark=$1; shift
printf '\\001%s' "$mark"; printf '\\001%s' "$mark" >&2
exec 3>&1
code=$({ { ("$@") 3>&- 4>&-; echo $? >&4; } | cat >&3 4>&-; } 4>&1)
printf '\\001%s%s ' "$mark" "${code:-1}" >&2
"""
_ON_TERMINAL = """mark=$1; shift
printf '\\001%s' "$mark"
trap : INT QUIT
("$@")
printf '\\001%s%s ' "$mark" $?
"""
# Says whether it has connected, then copies both ways. bash cannot close one direction alone.
_CONNECT = r"""
perl -MSocket -e 1 2>/dev/null && exec perl -MSocket -e '
socket(S, PF_INET, SOCK_STREAM, 0) && connect(S, sockaddr_in($ARGV[0], INADDR_LOOPBACK)) or exit 1;
sub copy { while (sysread($_[0], $b, 65536)) { while (length $b) { $n = syswrite($_[1], $b) or return;
    substr($b, 0, $n) = "" } } }
syswrite(STDOUT, "+");
if (!($child = fork)) { close STDOUT; copy(\*STDIN, \*S); shutdown(S, 1); exit }
copy(\*S, \*STDOUT); kill 9, $child' "$1"
exec bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$1" || exit 1
printf +; cat <&0 >&3 2>&- & cat <&3; kill $!' bash "$1"
"""


class MarkedOutput:
    """What an output carries after a mark and, if it `has_end`, before the next."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], mark: bytes, *, has_end: bool) -> None:
        self.before = b""
        self.after: bytes | None = None  # set once the second mark has come
        self._read, self._mark, self._has_end = read, mark, has_end
        self._ready = self._held = b""
        self._begun = self._ended = False
        self._lock = asyncio.Lock()

    async def wait_for_mark(self) -> bool:
        await self._read_until(lambda: self._begun)
        return self._begun

    async def read(self) -> bytes:
        await self._read_until(lambda: bool(self._ready))
        ready, self._ready = self._ready, b""
        return ready

    async def skip_byte(self) -> bool:
        """Drops the next byte. False if the output has ended."""
        first = await self.read()
        self._ready = first[1:] + self._ready
        return bool(first)

    async def finish(self) -> None:
        """Reads to the end, and keeps what `read` has yet to give."""
        await self._read_until(lambda: False)

    async def _read_until(self, is_enough: Callable[[], bool]) -> None:
        async with self._lock:
            while not self._ended and not is_enough():
                self._feed(await self._read())

    def _feed(self, data: bytes) -> None:
        self._ended = not data
        if not self._begun:
            before, mark, data = (self.before + data).partition(self._mark)
            self.before, self._begun = before[-2000:], bool(mark)
        if self.after is not None:
            self.after = (self.after + data)[:20]
            return
        data, self._held = self._held + data, b""
        if self._has_end and not self._ended:
            data, mark, after = data.partition(self._mark)
            last = data.rfind(self._mark[:1], -len(self._mark))
            if mark:
                self.after = after
            elif last >= 0 and self._mark.startswith(data[last:]):
                data, self._held = data[:last], data[last:]
        self._ready += data


class SrunStep:
    def __init__(self, channel: Channel, mark: bytes, on_break: Callable[[], None], *, tty: bool) -> None:
        self._channel = channel
        self._on_break = on_break
        self._stdout = MarkedOutput(channel.read, mark, has_end=tty)
        self._stderr = MarkedOutput(channel.read_stderr, mark, has_end=True)
        self._exit_code_output = self._stdout if tty else self._stderr

    @classmethod
    async def start(
        cls,
        login: LoginNode,
        srun: list[str],
        argv: Sequence[str],
        on_break: Callable[[], None],
        *,
        tty: bool,
    ) -> SrunStep:
        """Starts a step. `on_break` is called if the process cannot start, or is cut off."""
        token = secrets.token_hex(12)
        mode, wrapper = ("--pty", _ON_TERMINAL) if tty else ("--unbuffered", _PIPED)
        channel = await login.exec([*srun, mode, "/bin/sh", "-c", wrapper, "skyhop", token, *argv], tty=tty)
        step = cls(channel, b"\x01" + token.encode(), on_break, tty=tty)
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                if await step._stdout.wait_for_mark():
                    return step
                await step._stderr.wait_for_mark()
            cause = extract_cause(step._stderr.before + step._stdout.before) or "srun gave no reason"
        except TimeoutError:
            cause = f"srun did not start it in {_START_TIMEOUT_S} s"
        except BaseException:
            await channel.close()
            raise
        await channel.close()
        on_break()
        raise Unreachable(f"Cannot run a command on the node: {cause}.")

    async def wait_connected(self, port: int) -> None:
        """For a step that runs `connect_command`: returns once it is a stream to that port."""
        is_connected = False
        try:
            with suppress(TimeoutError):
                is_connected = await asyncio.wait_for(self._stdout.skip_byte(), _START_TIMEOUT_S)
        finally:
            if not is_connected:
                await self.close()
        if not is_connected:
            raise Unreachable(f"Nothing listens on port {port} of the node.")

    async def write(self, data: bytes) -> None:
        await self._channel.write(data)

    async def write_eof(self) -> None:
        await self._channel.write_eof()

    async def read(self) -> bytes:
        return await self._stdout.read()

    async def read_stderr(self) -> bytes:
        data = await self._stderr.read()
        if not data and self._exit_code_output is self._stderr and self._stderr.after is None:
            self._on_break()
        return data

    async def resize(self, columns: int, rows: int) -> None:
        await self._channel.resize(columns, rows)

    async def wait(self) -> int:
        await self._exit_code_output.finish()
        srun_code = await self._channel.wait()
        code = (self._exit_code_output.after or b"").partition(b" ")[0]
        return int(code) if code.isdigit() else srun_code or 1

    async def close(self) -> None:
        await self._channel.close()


def connect_command(port: int) -> list[str]:
    """A command that joins its stdin and stdout to a TCP port on the node's loopback."""
    return ["sh", "-c", _CONNECT, "skyhop-forward", str(port)]
