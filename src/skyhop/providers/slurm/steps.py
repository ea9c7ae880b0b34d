"""A process on a compute node, as a step of the allocation. It needs no SSH to the node."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from skyhop.node.channel import Channel
from skyhop.providers.error_text import extract_cause
from skyhop.providers.remote.connections import MarkedOutput, new_mark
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


class SrunStep:
    def __init__(self, channel: Channel, mark: bytes, on_break: Callable[[], None], *, tty: bool) -> None:
        self._channel = channel
        self._on_break = on_break
        self._stdout = MarkedOutput(channel.read, mark, has_end=tty)
        self._stderr = MarkedOutput(channel.read_stderr, mark, has_end=True)
        self._exit_code_output = self._stdout if tty else self._stderr
        self.read, self.write, self.write_eof = self._stdout.read, channel.write, channel.write_eof
        self.resize, self.close = channel.resize, channel.close

    @classmethod
    async def start(
        cls, login: LoginNode, srun: list[str], argv: Sequence[str], on_break: Callable[[], None], tty: bool
    ) -> SrunStep:
        """Starts a step. `on_break` is called if the process cannot start, or is cut off."""
        token = new_mark()
        mode, wrapper = ("--pty", _ON_TERMINAL) if tty else ("--unbuffered", _PIPED)
        channel = await login.exec([*srun, mode, "/bin/sh", "-c", wrapper, "skyhop", token, *argv], tty=tty)
        step = cls(channel, b"\x01" + token.encode(), on_break, tty=tty)
        try:
            cause = f"srun did not start it in {_START_TIMEOUT_S} s"
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_TIMEOUT_S):
                    if await step._stdout.wait_for_mark():
                        return step
                    await step._stderr.wait_for_mark()
                cause = extract_cause(step._stderr.before + step._stdout.before) or "srun gave no reason"
            on_break()
            raise Unreachable(f"Cannot run a command on the node: {cause}.")
        except BaseException:
            await channel.close()
            raise

    async def wait_connected(self, port: int) -> None:
        """For a step that runs `connect_command`: returns once it is a stream to that port."""
        try:
            with suppress(TimeoutError):
                if await asyncio.wait_for(self._stdout.skip_byte(), _START_TIMEOUT_S):
                    return
            raise Unreachable(f"Nothing listens on port {port} of the node.")
        except BaseException:
            await self.close()
            raise

    async def read_stderr(self) -> bytes:
        data = await self._stderr.read()
        if not data and self._exit_code_output is self._stderr and self._stderr.after is None:
            self._on_break()
        return data

    async def wait(self) -> int:
        await self._exit_code_output.finish()
        srun_code = await self._channel.wait()
        code = (self._exit_code_output.after or b"").partition(b" ")[0]
        return int(code) if code.isdigit() else srun_code or 1


def connect_command(port: int) -> list[str]:
    """A command that joins its stdin and stdout to a TCP port on the node's loopback."""
    return ["sh", "-c", _CONNECT, "skyhop-forward", str(port)]
