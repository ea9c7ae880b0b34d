"""What an error rules out, for this launch and for those that soon follow it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from skyhop.placement.offers import Choice
from skyhop.placement.rank import Refusal, place, shape
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError, QuotaExceeded, SkyhopError
from skyhop.spec.infra import format_infra

REMEMBERED_S = 600


def refusal(choice: Choice, error: SkyhopError, *, is_transient: bool, at: float | None = None) -> Refusal:
    """With `at`, a cloud's shortage is one for `Shortages` to remember."""
    offer, is_rented = choice.offer, choice.price is not None
    scope = error.scope if isinstance(error, ProviderError) else "region"
    # A cloud's quotas are for one family of machines, and count spot ones apart.
    is_short = is_rented and isinstance(error, NoCapacity | QuotaExceeded)
    its_shape = shape(choice) if is_short or isinstance(error, NoCapacity | InvalidRequest) else None
    short_at = at if is_short else None
    return Refusal(
        offer.provider, offer.region, offer.zone, scope, str(error), its_shape, is_transient, short_at
    )


def false_start(choice: Choice, error: SkyhopError, *, is_transient: bool, is_repeat: bool) -> Refusal:
    """A node that found room and did not start, for its image say, tells nothing about the next task's.

    When that happens again the task is at fault, and no more machines of that cloud are rented to prove it.
    """
    plain = refusal(choice, error, is_transient=is_transient)
    return replace(plain, scope="provider") if is_repeat and choice.price is not None else plain


def said_once(reasons: Iterable[str]) -> list[str]:
    """Of lines `PLACE: WHY`, those of a region's zones or partitions that give one reason become one."""
    zones: dict[tuple[str, str], dict[str, None]] = {}
    for line in reasons:
        found = re.fullmatch(r"([^/\s]+/[^/\s]+)/([^/\s:]+): (.*)", line, re.DOTALL)
        region, zone, why = found.groups() if found else ("", "", line)
        zones.setdefault((region, why), {})[zone] = None
    lines = []
    for (region, why), names in zones.items():
        where = f"{region} ({', '.join(names)})" if len(names) > 1 else f"{region}/{next(iter(names))}"
        lines.append(f"{where}: {why}" if region else why)
    return lines


class Shortages:
    """Rented machines that lately could not be had. They are tried last, and never ruled out.

    What the team owns is not remembered: asking it again is cheap, and passing it over costs money.
    """

    def __init__(self) -> None:
        self._known: set[Refusal] = set()

    def recall(self, news: Iterable[Refusal], now: float) -> Sequence[Refusal]:
        self._known = {
            it for it in (*self._known, *news) if it.short_at is not None and now - it.short_at < REMEMBERED_S
        }
        return list(self._known)


def after_loss(choices: Sequence[Choice], first_place: str | None, last_place: str | None) -> list[Choice]:
    """The order for a job that lost its node, and is to go back first or last to where that was.

    What the team owns goes behind its other places only, never behind a cloud that it was ahead of.
    """
    ordered: list[Choice] = []
    owned: list[Choice] = []
    rented: list[Choice] = []
    for choice in choices:
        if choice.price is not None:
            ordered, owned = ordered + owned if owned else ordered, []
        held = owned if choice.price is None else rented
        (held if _was_at(choice, last_place) else ordered).append(choice)
    return sorted(ordered + owned + rented, key=lambda it: not _was_at(it, first_place))


def _was_at(choice: Choice, where: str | None) -> bool:
    """In a cloud, the whole region counts."""
    if where is None or choice.price is None:
        return where is not None and place(choice.offer) == where
    return f"{where}/".startswith(f"{format_infra(choice.offer.provider, choice.offer.region)}/")
