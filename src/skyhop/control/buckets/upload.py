"""Passes a client's files on to a bucket as they arrive. Nothing is kept on the server."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial

from skyhop.common.tasks import cancel_and_wait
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
        """Stores all the objects of the stream, and returns the etag of each."""
        etags: dict[str, asyncio.Future[str]] = {}
        try:
            while await self._buffer_at_least(1):
                length, size = OBJECT_HEAD.unpack(await self._read_exactly(OBJECT_HEAD.size))
                key = (await self._read_exactly(length)).decode(errors="replace")
                is_plain = not {"", ".", ".."} & set(key.split("/"))
                if not is_plain or size > _MAX_OBJECT_BYTES or len(etags) >= MAX_BATCH_OBJECTS:
                    raise InvalidTaskError(f"The upload is not valid at {key[:200]!r}.")
                etags[key] = await self._store(key, size)
            return {key: await etag for key, etag in etags.items()}
        finally:
            await cancel_and_wait(self._sending)

    async def _store(self, key: str, size: int) -> asyncio.Future[str]:
        objects = self._objects
        if size <= PART_BYTES:
            return await self._send(size, partial(objects.put, key))
        step, upload, parts = max(PART_BYTES, -(-size // _MAX_PARTS)), await objects.begin_multipart(key), []
        try:
            for number, start in enumerate(range(0, size, step), 1):
                put = partial(objects.put_part, key, upload, number)
                parts.append(await self._send(min(step, size - start), put))
            etags = [await part for part in parts]
            joined = asyncio.ensure_future(objects.complete_multipart(key, upload, etags))
            await joined
        except BaseException:
            for part in parts:
                part.cancel()
            await objects.abort_multipart(key, upload)
            raise
        return joined

    async def _send(self, size: int, put: Callable[[bytes], Awaitable[str]]) -> asyncio.Future[str]:
        while len(self._sending) >= _MAX_REQUESTS or sum(self._sending.values()) >= _MAX_HELD_BYTES:
            done, _ = await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
                del self._sending[task]
        task = asyncio.ensure_future(put(await self._read_exactly(size)))
        self._sending[task] = size
        return task

    async def _buffer_at_least(self, size: int) -> bool:
        while len(self._buffer) < size:
            if (chunk := await anext(self._chunks, None)) is None:
                return False
            self._buffer += chunk
        return True

    async def _read_exactly(self, size: int) -> bytes:
        if not await self._buffer_at_least(size):
            raise InvalidTaskError("The upload ended in the middle of a file. Run the command again.")
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data
