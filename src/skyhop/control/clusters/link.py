"""The server's copy of one node: its journal in memory, and its logs in the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager

from skyhop.control.clusters.assignment import Target, hook_target
from skyhop.control.clusters.step import View
from skyhop.node.driver import READ_BYTES, Cursor, Driver, Query
from skyhop.node.journal import Journal, Part, Stage, hook_event, job_id_of
from skyhop.node.report import read_report
from skyhop.spec.errors import Unreachable
from skyhop.store.logs import Log, LogStore
from skyhop.store.signals import Signal

# How often the node checks its logs for growth. Each check costs it two forks.
_PAUSES_AT_START_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.05, 0.1, 0.1, 0.2)
_PAUSES_FOLLOWED_S = (0.05, 0.1, 0.1, 0.2)
_PAUSES_UNFOLLOWED_S = (1.0,)
# With this many followers in all, fewer and larger pieces leave the server time for other calls.
_CROWD, _PAUSES_CROWDED_S = 50, (0.4,)
_START_S = 1
# Where nodes share a log, an unfinished line waits this long for its end, so that lines do not interleave.
_HOLD_S = 0.2
# News is a hint. A look now and then finds a connection that died without a word, and renews
# the hold on the idle timer.
_HEARTBEAT_S = 60


class Link:
    def __init__(
        self,
        owner: str,
        rank: int,
        uid: str,
        logs: LogStore,
        wake: Callable[[], None],
        clock: Callable[[], float],
        is_sealed: Callable[[int], bool],
    ) -> None:
        self.uid = uid
        self._owner = owner
        self._rank = rank
        self._store = logs
        self._wake = wake
        self._clock = clock
        self._is_sealed = is_sealed
        self._journal = Journal(is_sealed)
        self._news = Signal()
        self._next_look = asyncio.Event()
        self._driver: Driver | None = None
        self._final = False
        self._busy = False
        self._targets: Mapping[str, Target] = {}
        self._parked: Callable[[int], Target | None] = lambda job_id: None
        self._logs: dict[str, Log] = {}
        self._copied: set[str] = set()
        self._untold: set[str] = set()
        self._held: dict[tuple[str, Stage], tuple[int, float]] = {}
        self._changed_at = 0.0

    @property
    def driver(self) -> Driver:
        if self._driver is None:
            raise Unreachable("The connection to the node broke.")
        return self._driver

    def aim(
        self, targets: Mapping[str, Target], parked: Callable[[int], Target | None], *, busy: bool
    ) -> None:
        """Set the jobs to copy, and whether the node is kept from idling.

        `parked` knows the rest of a long queue. One of those is copied too, once the journal names it.
        """
        parts, self._parked = self._journal.parts, parked
        dropped = [key for key in self._targets if key not in targets and key in parts]
        targets = {**targets, **self._among_parked(dropped)}
        for key in dropped:
            if self._is_sealed(int(key)):
                del parts[key]
        if busy != self._busy or any(key in parts for key in targets.keys() - self._targets.keys()):
            self._news.set()
        self._targets, self._busy = targets, busy
        self._copied &= targets.keys() | self._journal.hooks

    def hurry(self) -> None:
        """Look now if a job is writing. One that has yet to start sends news when it does."""
        if self._logs:
            self._news.set()

    def nudge(self) -> asyncio.Event:
        """Look now. The event is set once that is done."""
        self._news.set()
        if self._driver is None:
            (nothing_to_wait_for := asyncio.Event()).set()
            return nothing_to_wait_for
        return self._next_look

    def view(self) -> View:
        journal = self._journal
        ids = {key: target.job_id for key, target in self._targets.items() if target.job_id is not None}
        trusted = self._final or self._changed_at > 0  # half a journal may end in an earlier boot
        return View(
            self.uid,
            connected=self._driver is not None,
            final=self._final,
            parts={job_id: journal.parts[key] for key, job_id in ids.items() if key in journal.parts},
            copied={ids[key] for key in self._copied if key in ids},
            retiring=journal.retiring if trusted else None,
            unsaved=journal.unsaved,
            retired=trusted and journal.retired and not self._uncopied(),
        )

    async def attend(
        self,
        connect: Callable[[Callable[[], None]], AbstractAsyncContextManager[Driver]],
        ready: Callable[[], None],
    ) -> None:
        """Runs until it is cancelled or the connection breaks."""
        try:
            async with connect(self._news.set) as driver:
                while True:
                    looked, self._next_look = self._next_look, asyncio.Event()
                    self._news.take()  # this look covers it
                    journal_ended, has_more = await self._look(driver)
                    looked.set()
                    if journal_ended and self._driver is None:
                        self._driver, self._changed_at = driver, self._clock()
                        ready()
                        self._wake()
                    if not has_more:
                        at_work = self._targets or self._busy
                        await self._news.wait(_HOLD_S if self._held else _HEARTBEAT_S if at_work else None)
        finally:
            self._driver = None

    async def read_report(self, chunks: AsyncIterator[bytes]) -> None:
        async for piece in read_report(chunks, self._journal):
            if target := self._target(piece.key):
                prefix = target.prefix(piece.stage, piece.pid)
                self._log(piece.key, target).append(
                    self._source(piece.key, piece.stage), prefix, piece.offset, piece.data
                )
        for key, (target, part) in self._uncopied().items():
            for stage, size in part.sizes.items():
                prefix = target.prefix(stage, part.pids.get(stage, 0))
                self._log(key, target).append(self._source(key, stage), prefix, size, b"")
            await self._complete(key, target, part)
        self._final = True

    async def _look(self, driver: Driver) -> tuple[bool, bool]:
        uncopied = self._uncopied()
        cursors = [
            Cursor(key, stage, self._log(key, target).offset(self._source(key, stage)))
            for key, (target, part) in uncopied.items()
            for stage in part.pids
        ]
        told = frozenset(self._untold)
        pauses_s = self._pauses() if any(part.ending is None for _, part in uncopied.values()) else ()
        answer = await driver.look(Query(self._journal.offset, cursors, told, self._busy, pauses_s))
        self._untold -= told
        behind: set[str] = set()
        for cursor, data in zip(cursors, answer.logs, strict=True):
            # All of a job's setup goes before any of its run.
            if cursor.key not in behind:
                self._store_output(cursor, data, *uncopied[cursor.key])
            if len(data) == READ_BYTES:
                behind.add(cursor.key)
        if answer.journal:
            self._journal.feed(answer.journal)
            self._adopt_named()
            self._changed_at = self._changed_at and self._clock()
        # The node reads its journal first, so a job that has ended in it has no more to write.
        whole = {(cursor.key, cursor.stage) for cursor in cursors if cursor.key not in behind}
        whole -= self._held.keys()
        for key, (target, part) in self._uncopied().items():
            if part.ending and all((key, stage) in whole for stage in part.pids):
                await self._complete(key, target, part)
        if self._driver and (answer.journal or self._untold):
            self._wake()
        journal_ended = len(answer.journal) < READ_BYTES
        has_output = answer.journal and any(part.pids or part.ending for _, part in self._uncopied().values())
        # A busy node is told what was copied at its next look, unless it waits for that to end.
        must_tell = self._untold and (self._journal.retiring or not self._busy)
        return journal_ended, bool(has_output or not journal_ended or behind or must_tell)

    def _store_output(self, cursor: Cursor, data: bytes, target: Target, part: Part) -> None:
        stream = (cursor.key, cursor.stage)
        held = self._held.pop(stream, None)
        whole = data.rfind(b"\n") + 1
        is_live = part.ending is None and cursor.stage == list(part.pids)[-1]
        if target.shared and whole < len(data) and (is_live or len(data) == READ_BYTES):
            if held is None or held[0] != cursor.offset + whole:
                held = (cursor.offset + whole, self._clock())
            if self._clock() - held[1] < _HOLD_S and (whole or len(data) < READ_BYTES):
                self._held[stream], data = held, data[:whole]
        prefix = target.prefix(cursor.stage, part.pids[cursor.stage])
        self._log(cursor.key, target).append(self._source(*stream), prefix, cursor.offset, data)

    async def _complete(self, key: str, target: Target, part: Part) -> None:
        log = self._log(key, target)
        if target.job_id is None and (part.ending != "exit" or part.code):
            how = f"exited with code {part.code}" if part.ending == "exit" else "ran out of time"
            prefix = target.prefix("run", part.pids.get("run", 0))
            log.append(self._source(key, "end"), prefix, 0, f"[skyhop: the hook {how}]\n".encode())
        await log.flush()
        del self._logs[key]
        self._copied.add(key)
        self._untold.add(key)

    def _adopt_named(self) -> None:
        if started := self._among_parked(sorted(self._journal.take_named().difference(self._targets))):
            self._targets = {**self._targets, **started}

    def _among_parked(self, keys: Iterable[str]) -> dict[str, Target]:
        found = ((key, self._parked(job_id)) for key in keys if (job_id := job_id_of(key)) is not None)
        return {key: target for key, target in found if target}

    def _uncopied(self) -> dict[str, tuple[Target, Part]]:
        parts = self._journal.parts
        keys = (key for key in (*self._targets, *sorted(self._journal.hooks)) if key in parts)
        return {
            key: (target, parts[key])
            for key in keys
            if key not in self._copied and (target := self._target(key))
        }

    def _target(self, key: str) -> Target | None:
        event = hook_event(key)
        return hook_target(event, self._rank) if event else self._targets.get(key)

    def _log(self, key: str, target: Target) -> Log:
        if key not in self._logs:
            self._logs[key] = self._store.get(self._owner, target.log_name)
        return self._logs[key]

    def _source(self, key: str, stage: str) -> str:
        target = self._targets.get(key)
        return f"{self._rank}/{key}/{stage}/{target.attempt if target else 0}"

    def _pauses(self) -> tuple[float, ...]:
        followed = self._store.is_followed(self._owner)
        steady = _PAUSES_FOLLOWED_S if followed else _PAUSES_UNFOLLOWED_S
        if followed and self._store.followers >= _CROWD:
            return _PAUSES_CROWDED_S
        # Ranks are slower to start, and may be many to a machine.
        if any(target.shared for target in self._targets.values()):
            return _PAUSES_FOLLOWED_S[1:] + steady[-1:]
        return _PAUSES_AT_START_S + steady[-1:] if self._clock() - self._changed_at < _START_S else steady
