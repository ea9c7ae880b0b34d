"""Listing and labelling accelerators, and the manifests that back ends print."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from skyhop.control.reports.accelerators import all_accelerators
from skyhop.providers.base import LabelsAccelerators, PrintsManifests
from skyhop.server.calls import HEARTBEAT_S, access_of, body, context, reply
from skyhop.server.guard import allow
from skyhop.spec.errors import InvalidTaskError, NotSupportedError, SkyhopError
from skyhop.spec.infra import parse_cloud
from skyhop.spec.quantities import parse_accelerator
from skyhop.wire.gpus import Inventory, LabelCall, LabelLine, ListCall, ManifestCall
from skyhop.wire.requests import Failure

router = APIRouter(prefix="/api/v1")


@router.post("/accelerators")
@allow("viewer", call=ListCall, reply=Inventory)
async def list_accelerators(request: Request) -> Response:
    call = await body(request, ListCall)
    try:
        wanted = None if call.accelerator is None else parse_accelerator(call.accelerator)
    except ValueError as error:
        raise InvalidTaskError(str(error)) from None
    providers, access = context(request).deps.providers, access_of(request, call.caller)
    any_count = not re.search(r":\s*[\d.]+\s*$", call.accelerator or "")
    return reply(
        await all_accelerators(
            providers, access, call.infra, wanted, any_count=any_count, all_regions=call.all_regions
        )
    )


@router.post("/accelerators/label")
@allow("admin", call=LabelCall, reply="application/x-ndjson")
async def label(request: Request) -> Response:
    """Lines of JSON. The work ends with the connection, and may be repeated."""
    call, providers = await body(request, LabelCall), context(request).deps.providers
    for name in providers.names:
        if isinstance(provider := providers[name], LabelsAccelerators):
            lines = provider.label_accelerators(access_of(request, call.caller), call.region, call.cleanup)
            return StreamingResponse(_with_heartbeats(lines), media_type="application/x-ndjson")
    raise NotSupportedError("No back end here labels accelerators.")


@router.post("/manifests")
@allow("admin", call=ManifestCall, reply=list[dict[str, Any]])
async def manifest(request: Request) -> Response:
    call = await body(request, ManifestCall)
    provider = context(request).deps.providers[parse_cloud(call.infra) or ""]
    if not isinstance(provider, PrintsManifests):
        raise NotSupportedError(f"{call.infra} has no manifests.")
    return reply(provider.manifest(call.kind, access_of(request, call.caller), call.options))


async def _with_heartbeats(lines: AsyncIterator[str]) -> AsyncIterator[bytes]:
    async def following() -> LabelLine:
        try:
            text = await anext(lines, None)
        except SkyhopError as error:
            return LabelLine(done=True, failure=Failure.of(error))
        return LabelLine(text or "", done=text is None)

    line = LabelLine()
    while not line.done:
        waiting = asyncio.create_task(following())
        try:
            while not (await asyncio.wait([waiting], timeout=HEARTBEAT_S))[0]:
                yield b"{}\n"
        finally:
            waiting.cancel()
        line = waiting.result()
        yield msgspec.json.encode(line) + b"\n"
