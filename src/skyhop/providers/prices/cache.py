"""Keeps one cloud's offers, and serves old ones when new ones cannot be had."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access
from skyhop.providers.prices.catalog import edition
from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted

_log = logging.getLogger(__name__)

Fetch = Callable[[Access], Awaitable[Sequence[Offer]]]

MAX_AGE_S = 6 * 3600
# With old prices at hand, a launch waits this long for new ones, and a failed fetch is not soon repeated.
_PATIENCE_S = 3.0
_RETRY_S = 60.0


class PriceList:
    """`fetch` gives the offers of all regions. If it raises `Unreachable`, the last ones are served."""

    def __init__(
        self,
        folder: Path,
        fetch: Fetch,
        *,
        max_age_s: float = MAX_AGE_S,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._path = folder / "prices.json"
        self._fetch = fetch
        self._max_age_s = max_age_s
        self._clock = clock
        self._offers: Sequence[Offer] = ()
        self._refresh: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._failure = ""
        self._edition: object = None

    async def offers(self, access: Access, region: str | None = None) -> Sequence[Offer]:
        """Of one region, or of all. Each says in `priced_at` how old it is."""
        if not self._offers:
            self._offers = await asyncio.to_thread(self._read) or self._offers
        is_edited, self._edition = (latest := edition(access)) != self._edition, latest
        if not self._offers:
            if self._clock() < self._retry_at and not is_edited:
                raise Unreachable(self._failure, scope="provider")
            await asyncio.shield(self._refreshing(access))
        elif is_edited or self._is_due():
            refresh = self._refreshing(access)
            await asyncio.wait([refresh], timeout=_PATIENCE_S)
            if refresh.done():
                refresh.result()
        return self._offers if region is None else [it for it in self._offers if it.region == region]

    async def close(self) -> None:
        if self._refresh:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])

    def _is_due(self) -> bool:
        now = self._clock()
        return not 0 <= now - (self._offers[0].priced_at or 0) < self._max_age_s and now >= self._retry_at

    def _refreshing(self, access: Access) -> asyncio.Task[None]:
        """One fetch serves all who ask, and outlives any of them that gives up."""
        if self._refresh is None or self._refresh.done():
            self._refresh = asyncio.create_task(self._renew(access))
            self._refresh.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._refresh

    async def _renew(self, access: Access) -> None:
        started = self._clock()
        try:
            fetched = await self._fetch(access)
        except Unreachable as error:
            if not self._offers:
                raise_if_exhausted(error)
            # With nothing to serve, only a failure that kept someone waiting is worth not repeating.
            if self._offers or self._clock() - started > _PATIENCE_S:
                self._retry_at, self._failure = self._clock() + _RETRY_S, str(error)
            if not self._offers:
                raise
            _log.warning("Keeping the old prices in %s: %s", self._path, error)
            return
        now = self._clock()
        self._offers = [replace(offer, priced_at=now) for offer in fetched]
        await asyncio.to_thread(self._write, self._offers)

    def _read(self) -> Sequence[Offer]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[Offer])
        except (OSError, msgspec.DecodeError) as error:
            raise_if_exhausted(error)
            return ()

    def _write(self, offers: Sequence[Offer]) -> None:
        draft = self._path.with_suffix(".part")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(offers))
            draft.replace(self._path)
        except OSError as error:
            _log.warning("Cannot keep prices in %s: %s", self._path, error)
