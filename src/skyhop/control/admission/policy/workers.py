"""The processes that run a policy class, so that it can neither stall nor end the server."""

from __future__ import annotations

import asyncio
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from weakref import WeakKeyDictionary

import msgspec

from skyhop.common.tasks import TaskSet, kill_group
from skyhop.control.admission.policy import MAX_ANSWER_BYTES, TOO_LARGE, PolicyAnswer

_MAX_AT_ONCE = 4
_KEEP_IDLE_S = 300


class _WorkerProcesses:
    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(_MAX_AT_ONCE)
        self.expiries = TaskSet()
        self._idle: dict[Process, tuple[str, asyncio.Task[None]]] = {}

    async def take(self, policy: str) -> Process:
        """An idle worker, or a new one. The latest used goes first, so that a burst's others expire."""
        for process, (loaded, expiry) in reversed(self._idle.items()):
            if loaded == policy and process.returncode is None:
                del self._idle[process]
                expiry.cancel()
                return process
        command = (sys.executable, "-P", "-m", "skyhop.control.admission.policy.worker", policy)
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=MAX_ANSWER_BYTES, start_new_session=True
        )

    def keep(self, policy: str, process: Process) -> None:
        self._idle[process] = policy, self.expiries.spawn(self._expire(process))

    async def _expire(self, process: Process) -> None:
        try:
            await asyncio.sleep(_KEEP_IDLE_S)
        finally:  # also when the server stops
            if self._idle.get(process, (None, None))[1] is asyncio.current_task():
                del self._idle[process]
                await _kill(process)


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, _WorkerProcesses] = WeakKeyDictionary()


async def ask(policy: str, request: str) -> PolicyAnswer:
    pool = _pools.setdefault(asyncio.get_running_loop(), _WorkerProcesses())
    async with pool.slots:
        while (answer := await _ask_one(pool, policy, request)).outdated:
            pass
        return answer


async def close() -> None:
    """Ends the idle workers, as the server stops."""
    if pool := _pools.pop(asyncio.get_running_loop(), None):
        await pool.expiries.close()


async def _ask_one(pool: _WorkerProcesses, policy: str, request: str) -> PolicyAnswer:
    process, reusable = await pool.take(policy), False
    assert process.stdin and process.stdout
    try:
        process.stdin.write(request.encode() + b"\n")
        answer = msgspec.json.decode(await process.stdout.readuntil(), type=PolicyAnswer)
        reusable = not answer.outdated
        return answer
    except asyncio.LimitOverrunError:
        return PolicyAnswer(refusal=TOO_LARGE)
    except asyncio.IncompleteReadError:
        code = await process.wait()
        how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
        return PolicyAnswer(refusal=f"{how} before it answered, so the request is rejected.")
    finally:
        if reusable:
            pool.keep(policy, process)
        else:
            await _kill(process)


async def _kill(process: Process) -> None:
    """Ends the worker, and whatever it started."""
    kill_group(process)
    assert process.stdin
    process.stdin.close()
    with suppress(TimeoutError):  # a process that left the group may hold the pipe
        await asyncio.wait_for(process.wait(), 1)
