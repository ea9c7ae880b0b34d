"""The processes that run a policy class, so that it can neither stall nor end the server."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from weakref import WeakKeyDictionary

import msgspec

from skyhop.control.admission.policy.answer import MAX_ANSWER_BYTES, TOO_LARGE, TOO_SLOW, Answer

_MOST_AT_ONCE = 4
_KEEP_IDLE_S = 300


class _Pool:
    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._idle: dict[Process, tuple[str, asyncio.Task[None]]] = {}

    async def take(self, policy: str) -> Process:
        """The latest used, so that those which a burst started can expire."""
        for process, (loaded, keeper) in reversed(self._idle.items()):
            if loaded == policy and process.returncode is None:
                del self._idle[process]
                keeper.cancel()
                return process
        command = (sys.executable, "-P", "-m", "skyhop.control.admission.policy.worker", policy)
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=MAX_ANSWER_BYTES, start_new_session=True
        )

    def keep(self, policy: str, process: Process) -> None:
        self._idle[process] = policy, asyncio.create_task(self._expire(process))

    async def _expire(self, process: Process) -> None:
        try:
            await asyncio.sleep(_KEEP_IDLE_S)
        finally:  # also when the server stops
            if self._idle.get(process, (None, None))[1] is asyncio.current_task():
                del self._idle[process]
                await _end(process)


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, _Pool] = WeakKeyDictionary()


async def ask(policy: str, request: str, limit_s: float) -> Answer:
    pool = _pools.setdefault(asyncio.get_running_loop(), _Pool())
    try:
        async with asyncio.timeout(limit_s), pool.turns:
            while (answer := await _ask_one(pool, policy, request)).outdated:
                pass
            return answer
    except TimeoutError:
        return Answer(refusal=TOO_SLOW.format(f"{limit_s:g}"))


async def _ask_one(pool: _Pool, policy: str, request: str) -> Answer:
    process, reusable = await pool.take(policy), False
    assert process.stdin and process.stdout
    try:
        process.stdin.write(request.encode() + b"\n")
        try:
            line = await process.stdout.readline()
        except ValueError:
            return Answer(refusal=TOO_LARGE)
        if not line.endswith(b"\n"):
            code = await process.wait()
            how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
            return Answer(refusal=f"{how} before it answered, so the request is rejected.")
        answer = msgspec.json.decode(line, type=Answer)
        reusable = not answer.outdated
        return answer
    finally:
        if reusable:
            pool.keep(policy, process)
        else:
            await _end(process)


async def _end(process: Process) -> None:
    """With whatever it started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.stdin
    process.stdin.close()
    with suppress(TimeoutError):  # a process that left the group may hold the pipe
        await asyncio.wait_for(process.wait(), 1)
