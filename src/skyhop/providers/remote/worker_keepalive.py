"""Keeps workers from idling out before their head does, which they cannot see from another host."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from skyhop.common.tasks import cancel_and_wait
from skyhop.node.channel import Channel
from skyhop.providers.base import NodeState, Phase
from skyhop.providers.remote.nodes import NodeName
from skyhop.spec.errors import ProviderError

# The link leads somewhere for as long as this process lives. Without a server, a worker has its own timer.
_SCRIPT = 'mkdir -p "$1" && ln -sfn "/proc/$$" "$1/ready" && exec cat'


def leader_of(root: str) -> str:
    """The folder that a worker's supervisor watches in place of its head's."""
    return f"{root}/leader"


Exec = Callable[[int, Sequence[str]], Awaitable[Channel]]  # takes a rank and a command


class WorkerKeepalives:
    def __init__(self) -> None:
        self._tasks: dict[NodeName, asyncio.Task[None]] = {}

    def sync(
        self, nodes: Sequence[tuple[NodeName, str]], states: Sequence[NodeState | None], run: Exec
    ) -> None:
        """Keeps each running worker alive while the head has not exited. `nodes` are names and roots."""
        has_head = states[0] is not None and states[0].phase is not Phase.EXITED
        for (name, root), state in zip(nodes[1:], states[1:], strict=True):
            if not (has_head and state and state.phase is Phase.RUNNING):
                self.release(name)
            elif name not in self._tasks:
                self._tasks[name] = asyncio.create_task(_keep_alive(name.rank, root, run))
                self._tasks[name].add_done_callback(partial(self._tasks.pop, name))

    def release(self, name: NodeName) -> None:
        if task := self._tasks.get(name):
            task.cancel()

    async def close(self) -> None:
        await cancel_and_wait(self._tasks.values())


async def _keep_alive(rank: int, root: str, run: Exec) -> None:
    """Runs until the node or the connection ends. Either causes an `observe`, which may start it again."""
    with suppress(ProviderError):
        channel = await run(rank, ["sh", "-c", _SCRIPT, "skyhop-tether", leader_of(root)])
        try:
            await channel.read()
        finally:
            await channel.write_eof()  # a signal would not reach into a container
            await channel.close()
