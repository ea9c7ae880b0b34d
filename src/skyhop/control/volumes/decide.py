"""Decides what a back end's answer means for a volume and its requests. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from msgspec.structs import replace

from skyhop.control.runtime.effects import Outcome
from skyhop.control.runtime.result import PassResult
from skyhop.control.volumes.commands import APPLY, DELETE
from skyhop.providers.base import VolumeState
from skyhop.spec.errors import RequestCancelled, SkyhopError, Unreachable
from skyhop.store.records import Request
from skyhop.store.volumes import NamedVolume
from skyhop.wire.reasons import NO_REASON, Reason, ReasonCode
from skyhop.wire.requests import Event, Failure
from skyhop.wire.statuses import RequestStatus

# How long a request waits for the back end. The work goes on after that.
BIND_TIMEOUT_S = 3
DELETE_TIMEOUT_S = 60
_LONGEST_PAUSE_S = 120


@dataclass
class VolumeStep(PassResult):
    row: NamedVolume | None  # None: forget it
    finished: list[Request] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def finish(self, request: Request, error: SkyhopError | None = None, hint: str = "") -> None:
        finished_at = max(self.now, request.created_at)
        request = replace(request, status=RequestStatus.SUCCEEDED, finished_at=finished_at)
        if error:
            cancelled = isinstance(error, RequestCancelled)
            request.status = RequestStatus.CANCELLED if cancelled else RequestStatus.FAILED
            request.failure = Failure.of(error, hint=hint)
        self.finished.append(request)

    def warn(self, request: Request, message: str) -> None:
        self.events.append(Event(self.now, "warning", message, request.id))


def decide(
    row: NamedVolume, requests: Sequence[Request], outcome: Outcome, now: float, since: float
) -> VolumeStep:
    """The volume's next step. `outcome.value` is a `VolumeState`, or for a delete whether it is gone.

    `since` is when this server began to work on the present goal.
    """
    row = copy(row)
    step = VolumeStep(row, now=now)
    (_after_delete if row.goal == "gone" else _after_apply)(step, row, requests, outcome)
    if step.row and not is_settled(row):
        # The longer it has lasted, the less often it is polled.
        step.requeue_at(now + min(_LONGEST_PAUSE_S, max(0.1, (now - since) / 2)))
    return step


def is_settled(row: NamedVolume) -> bool:
    return row.goal == "present" and row.made and not row.reason


def record_state(row: NamedVolume, state: VolumeState) -> None:
    message = state.reason or "The back end does not say why it is not ready."
    row.set_reason(NO_REASON if state.ready else Reason(ReasonCode.VOLUME_NOT_READY, message))
    row.size_gb = state.size_gb or row.size_gb


def _after_apply(step: VolumeStep, row: NamedVolume, requests: Sequence[Request], outcome: Outcome) -> None:
    if not outcome.error:
        row.made = True
        record_state(row, outcome.value)
    elif not row.made:
        row.set_reason(Reason.from_error(outcome.error))
    for request in requests:
        if outcome.error:
            hint = f"It is recorded, and skyhop keeps trying. To give up: skyhop volumes delete {row.name}"
            step.finish(request, outcome.error, "" if row.made else hint)
        elif not row.reason:
            step.finish(request)
        elif step.now - request.created_at >= BIND_TIMEOUT_S:
            step.warn(request, f"Volume {row.name} is not ready yet. {row.reason}")
            step.finish(request)


def _after_delete(step: VolumeStep, row: NamedVolume, requests: Sequence[Request], outcome: Outcome) -> None:
    error, is_gone, backend_name = outcome.error, bool(outcome.value), row.volume.name_on_backend
    deletes = [request for request in requests if request.name == DELETE]
    for request in requests:
        if request.name == APPLY:
            step.finish(request, RequestCancelled(f"Volume {row.name} was deleted meanwhile."))
    purge = f"To forget it instead: skyhop volumes delete --purge {row.name}"
    if is_gone or row.purged:
        step.row = None
        for request in deletes:
            if not is_gone:
                left = f"Volume {row.name} is forgotten, but {backend_name} may still exist."
                step.warn(request, f"{left} {error or ''}".strip())
            elif row.volume.spec.use_existing:
                kept = f"{backend_name} and its data stay, since skyhop only registered it."
                step.events.append(Event(step.now, "info", kept, request.id))
            step.finish(request)
    elif error and not isinstance(error, Unreachable):
        # Data must not vanish days later, when whatever refused this happens to end.
        row.goal = "present"
        for request in deletes:
            step.finish(request, error, purge)
    else:
        unfinished = SkyhopError(f"The back end has not finished deleting {backend_name}.")
        for request in deletes:
            if error or step.now - request.created_at >= DELETE_TIMEOUT_S:
                step.finish(request, error or unfinished, f"The deletion is recorded, and goes on. {purge}")
