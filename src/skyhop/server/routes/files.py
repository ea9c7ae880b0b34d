"""Uploads. `wire/files.py` describes the requests."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Request
from starlette.requests import ClientDisconnect

from skyhop.server.auth.gate import principal
from skyhop.server.auth.uploads import Uploads, UploadTarget
from skyhop.server.calls import server_context
from skyhop.spec.errors import InvalidTaskError
from skyhop.wire.files import MAX_MANIFEST_BYTES, TreeStatus


async def add_manifest(request: Request) -> TreeStatus:
    encoded = bytearray()
    async for chunk in request.stream():
        encoded += chunk
        if len(encoded) > MAX_MANIFEST_BYTES:
            raise InvalidTaskError(
                f"The list of files is longer than {MAX_MANIFEST_BYTES >> 20} MiB, the limit. "
                "Leave some out with a .skyignore file."
            )
    return await _store(request).add_manifest(bytes(encoded))


async def claim(tree: str, request: Request) -> TreeStatus:
    return await _store(request).claim(tree)


async def add_blobs(tree: str, request: Request) -> dict[str, str]:
    await _store(request).add_blobs(tree, _until_client_leaves(request))
    return {}


async def _until_client_leaves(request: Request) -> AsyncIterator[bytes]:
    """The body, which simply ends if the client leaves, so that the files that arrived whole are stored."""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            yield chunk


def _store(request: Request) -> UploadTarget:
    me, deps = principal(request), server_context(request).deps
    return Uploads(deps, me.name) if me.remote else deps.files
