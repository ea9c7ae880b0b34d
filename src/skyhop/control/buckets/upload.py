"""Passes a client's files on to a bucket as they arrive. Nothing is kept on the server."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable

from skyhop.control.buckets.objects import ObjectStore
from skyhop.spec.errors import InvalidTaskError
from skyhop.wire.storage import MAX_BATCH_OBJECTS, OBJECT_HEAD

PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_MAX_OBJECT_BYTES = 1 << 40
_MAX_HELD_BYTES = 48 << 20
_MAX_REQUESTS = 16


class BucketUploader:
    def __init__(self, objects: ObjectStore, chunks: AsyncIterable[bytes]) -> None:
        self._objects, self._chunks = objects, aiter(chunks)
        self._buffer = bytearray()
        self._sending: dict[asyncio.Future[str], int] = {}

    async def run(self) -> dict[str, str]:
        """Returns each object's etag."""
        etags: dict[str, asyncio.Future[str]] = {}
        try:
            while await self._has(1):
                length, size = OBJECT_HEAD.unpack(await self._take(OBJECT_HEAD.size))
                key = (await self._take(length)).decode(errors="replace")
                if (
                    {"", ".", ".."} & set(key.split("/"))
                    or size > _MAX_OBJECT_BYTES
                    or len(etags) >= MAX_BATCH_OBJECTS
                ):
                    raise InvalidTaskError(f"The upload is not valid at {key[:200]!r}.")
                etags[key] = await self._store(key, size)
            return {key: await etag for key, etag in etags.items()}
        finally:
            for task in self._sending:
                task.cancel()
            await asyncio.gather(*self._sending, return_exceptions=True)

    async def _store(self, key: str, size: int) -> asyncio.Future[str]:
        objects = self._objects
        if size <= PART_BYTES:
            return await self._send(size, lambda data: objects.put(key, data))
        step, upload, parts = max(PART_BYTES, -(-size // _MAX_PARTS)), await objects.begin_parts(key), []
        try:
            for number, start in enumerate(range(0, size, step), 1):

                def put(data: bytes, number: int = number) -> Awaitable[str]:
                    return objects.put_part(key, upload, number, data)

                parts.append(await self._send(min(step, size - start), put))
            joined = asyncio.ensure_future(objects.join_parts(key, upload, [await part for part in parts]))
            await joined
        except BaseException:
            for part in parts:
                part.cancel()
            await objects.drop_parts(key, upload)
            raise
        return joined

    async def _send(self, size: int, put: Callable[[bytes], Awaitable[str]]) -> asyncio.Future[str]:
        while len(self._sending) >= _MAX_REQUESTS or sum(self._sending.values()) >= _MAX_HELD_BYTES:
            done, _ = await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
                del self._sending[task]
        task = asyncio.ensure_future(put(await self._take(size)))
        self._sending[task] = size
        return task

    async def _has(self, size: int) -> bool:
        while len(self._buffer) < size:
            if (chunk := await anext(self._chunks, None)) is None:
                return False
            self._buffer += chunk
        return True

    async def _take(self, size: int) -> bytes:
        if not await self._has(size):
            raise InvalidTaskError("The upload ended in the middle of a file. Run the command again.")
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data
