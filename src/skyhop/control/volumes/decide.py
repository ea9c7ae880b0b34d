"""What follows for a volume and its requests from one attempt at the back end. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from skyhop.control.volumes.commands import APPLY, DELETE
from skyhop.providers.base import VolumeState
from skyhop.spec.errors import RequestCancelled, SkyhopError, Unreachable
from skyhop.store.records import Request
from skyhop.store.volumes import NamedVolume
from skyhop.wire.requests import Event, Failure
from skyhop.wire.statuses import RequestStatus

BIND_PATIENCE_S = 3
DELETE_PATIENCE_S = 60
_LONGEST_PAUSE_S = 120


@dataclass(frozen=True)
class Attempt:
    state: VolumeState | None = None  # of one that should be present
    gone: bool = False  # of one that should be gone
    error: SkyhopError | None = None


@dataclass
class Verdict:
    row: NamedVolume | None  # None: forget it
    requests: list[Request]
    now: float
    events: list[Event] = field(default_factory=list)
    again_s: float | None = None

    def finish(self, request: Request, error: SkyhopError | None = None, note: str = "") -> None:
        request.status, request.finished_at = RequestStatus.SUCCEEDED, self.now
        if error:
            cancelled = isinstance(error, RequestCancelled)
            request.status = RequestStatus.CANCELLED if cancelled else RequestStatus.FAILED
            request.failure = Failure(Failure.of(error).kind, f"{error}\n{note}".strip())

    def warn(self, request: Request, message: str) -> None:
        self.events.append(Event(self.now, "warning", message, request.id))

    def look_again(self, since: float) -> None:
        """The longer something has lasted, the less often it is looked at."""
        self.again_s = min(_LONGEST_PAUSE_S, max(0.1, (self.now - since) / 2))


def decide(
    row: NamedVolume, requests: Sequence[Request], attempt: Attempt, now: float, since: float
) -> Verdict:
    """`since` is when this server began to work on the present goal."""
    row = copy(row)
    verdict = Verdict(row, [copy(request) for request in requests], now)
    (_present if row.goal == "present" else _gone)(verdict, row, attempt, since)
    return verdict


def record_state(row: NamedVolume, state: VolumeState) -> None:
    row.reason = "" if state.ready else state.reason or "The back end does not say why it is not ready."
    row.size_gb = state.size_gb or row.size_gb


def _present(verdict: Verdict, row: NamedVolume, attempt: Attempt, since: float) -> None:
    if attempt.state:
        row.made = True
        record_state(row, attempt.state)
    elif not row.made:
        row.reason = str(attempt.error)
    for request in verdict.requests:
        if attempt.error:
            note = f"It is recorded, and skyhop keeps trying. To give up: skyhop volumes delete {row.name}"
            verdict.finish(request, attempt.error, "" if row.made else note)
        elif not row.reason:
            verdict.finish(request)
        elif verdict.now - request.created_at >= BIND_PATIENCE_S:
            verdict.warn(request, f"Volume {row.name} is not ready yet. {row.reason}")
            verdict.finish(request)
    if row.reason:
        verdict.look_again(since)


def _gone(verdict: Verdict, row: NamedVolume, attempt: Attempt, since: float) -> None:
    error, deletes = attempt.error, [request for request in verdict.requests if request.name == DELETE]
    for request in verdict.requests:
        if request.name == APPLY:
            verdict.finish(request, RequestCancelled(f"Volume {row.name} was deleted meanwhile."))
    purge = f"To forget it instead: skyhop volumes delete --purge {row.name}"
    if attempt.gone or row.purged:
        verdict.row = None
        for request in deletes:
            if not attempt.gone:
                left = f"Volume {row.name} is forgotten, but {row.volume.name_on_backend} may still exist."
                verdict.warn(request, f"{left} {error or ''}".strip())
            elif row.volume.spec.use_existing:
                kept = f"{row.volume.name_on_backend} and its data stay, since skyhop only registered it."
                verdict.events.append(Event(verdict.now, "info", kept, request.id))
            verdict.finish(request)
    elif error and not isinstance(error, Unreachable):
        # Data must not vanish days later, when whatever refused this happens to end.
        row.goal = "present"
        for request in deletes:
            verdict.finish(request, error, purge)
        verdict.look_again(since)
    else:
        error = error or SkyhopError(f"The back end has not finished deleting {row.volume.name_on_backend}.")
        for request in deletes:
            if attempt.error or verdict.now - request.created_at >= DELETE_PATIENCE_S:
                verdict.finish(request, error, f"The deletion is recorded, and goes on. {purge}")
        verdict.look_again(since)
