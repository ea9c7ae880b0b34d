"""Moving bytes between a user's connection and a node's."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from skyhop.common.tasks import cancel_and_wait
from skyhop.node.channel import Stream
from skyhop.spec.errors import Unreachable
from skyhop.wire.tunnels import Control

T = TypeVar("T")

# Some back ends cannot pass on the end of input, so the port's owner would keep such a connection for ever.
HALF_CLOSED_SILENCE_S = 60


class UserStream(Protocol):
    """The user's end. Writes apply back-pressure."""

    controls: asyncio.Queue[Control]

    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...

    async def write_stderr(self, data: bytes) -> None: ...

    async def write_eof(self) -> None: ...


async def race(*work: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled and awaited."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    return next(task for task in tasks if task in done).result()


async def copy(read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]) -> None:
    while data := await read():
        await write(data)


async def run_both(one: Awaitable[None], other: Awaitable[None]) -> None:
    """Runs both to their end. If one fails, the other is cancelled."""
    tasks = [asyncio.ensure_future(one), asyncio.ensure_future(other)]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def splice(client: UserStream, stream: Stream) -> None:
    """Carries one TCP connection, whose directions end separately."""
    moved, delivering = 0, False
    drained = asyncio.Event()

    async def to_client() -> None:
        nonlocal moved, delivering
        while data := await stream.read():
            delivering = True
            await client.write(data)
            moved, delivering = moved + 1, False
        await client.write_eof()
        drained.set()
        await asyncio.Future()

    async def to_node() -> None:
        try:
            await copy(client.read, stream.write)
            await stream.write_eof()
        except Unreachable:
            pass  # What the port sent before it closed is still on its way, and reading tells of a failure.
        seen = -1
        while not drained.is_set() and (delivering or seen != moved):
            seen = moved
            with suppress(TimeoutError):
                await asyncio.wait_for(drained.wait(), HALF_CLOSED_SILENCE_S)

    await race(to_client(), to_node())
