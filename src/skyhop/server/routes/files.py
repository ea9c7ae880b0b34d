"""Uploads. `wire/files.py` describes the requests."""

from __future__ import annotations

from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from skyhop.spec.errors import InvalidTaskError, RequestCancelled
from skyhop.store.files import FileStore
from skyhop.wire.files import MAX_MANIFEST_BYTES, TreeStatus

router = APIRouter(prefix="/api/v1/files")


@router.post("/trees")
async def add_manifest(request: Request) -> Response:
    encoded = bytearray()
    async for chunk in _body(request):
        encoded += chunk
        if len(encoded) > MAX_MANIFEST_BYTES:
            raise InvalidTaskError(
                f"The list of files is longer than {MAX_MANIFEST_BYTES >> 20} MiB, the limit. "
                "Leave some out with a .skyignore file."
            )
    return _reply(await _store(request).add_manifest(bytes(encoded)))


@router.post("/trees/{tree}")
async def claim(tree: str, request: Request) -> Response:
    return _reply(await _store(request).claim(tree))


@router.post("/trees/{tree}/blobs")
async def add_blobs(tree: str, request: Request) -> Response:
    await _store(request).add_blobs(tree, _body(request))
    return _reply({})


async def _body(request: Request) -> AsyncIterator[bytes]:
    try:
        async for chunk in request.stream():
            yield chunk
    except ClientDisconnect:
        raise RequestCancelled("The client left before its upload ended.") from None


def _store(request: Request) -> FileStore:
    store: FileStore = request.app.state.context.files
    return store


def _reply(value: TreeStatus | dict[str, str]) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
