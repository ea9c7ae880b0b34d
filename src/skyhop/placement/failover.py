"""What an error rules out, for this launch and for those that soon follow it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from skyhop.placement.offers import Choice
from skyhop.placement.rank import Refusal, RuledOut, place, shape
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError, QuotaExceeded, SkyhopError
from skyhop.spec.infra import format_infra

REMEMBERED_S = 600


def refusal(choice: Choice, error: SkyhopError, *, is_transient: bool, at: float | None = None) -> Refusal:
    """What the error rules out. With `at`, a cloud's shortage is also one for `Shortages` to remember."""
    offer, is_rented = choice.offer, choice.price is not None
    scope = error.scope if isinstance(error, ProviderError) else "region"
    # A cloud's quotas are for one family of machines, and count spot ones apart.
    is_short = is_rented and isinstance(error, NoCapacity | QuotaExceeded)
    its_shape = shape(choice) if is_short or isinstance(error, NoCapacity | InvalidRequest) else None
    short_at = at if is_short else None
    where = (offer.provider, offer.region, offer.zone)
    return Refusal(*where, scope, error.message, its_shape, is_transient, short_at, error.hint)


def start_refusal(choice: Choice, error: SkyhopError, *, is_transient: bool, is_repeat: bool) -> Refusal:
    """The refusal for a node that found room and did not start, as for its image. That is no shortage.

    When it happens again the task is at fault, and no more machines of that cloud are rented to prove it.
    """
    plain = refusal(choice, error, is_transient=is_transient)
    return replace(plain, scope="provider") if is_repeat and choice.price is not None else plain


def merge_zones(places: Iterable[RuledOut]) -> list[str]:
    """A line for each place. The zones or partitions of a region that give one reason share a line."""
    groups: dict[tuple[RuledOut, bool], dict[RuledOut, None]] = {}
    for each in places:
        is_zone = each.region is not None and each.zone is not None
        groups.setdefault((each._replace(zone=None) if is_zone else each, is_zone), {})[each] = None
    lines = []
    for first, *others in groups.values():
        zones = ", ".join(str(each.zone) for each in (first, *others))
        merged = f"{format_infra(first.provider, first.region)} ({zones}): {first.why}"
        lines.append(merged if others else str(first))
    return lines


class Shortages:
    """Rented machines that lately could not be had. They are tried last, and never ruled out.

    What the team owns is not remembered: asking it again is cheap, and passing it over costs money.
    """

    def __init__(self) -> None:
        self._known: set[Refusal] = set()

    def recall(self, recent: Iterable[Refusal], now: float) -> Sequence[Refusal]:
        """Adds the shortages among `recent`, and returns all that have not expired."""
        known, since = (*self._known, *recent), now - REMEMBERED_S
        self._known = {it for it in known if it.short_at is not None and it.short_at > since}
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
            ordered += owned
            owned = []
        held = owned if choice.price is None else rented
        (held if _was_at(choice, last_place) else ordered).append(choice)
    return sorted(ordered + owned + rented, key=lambda it: not _was_at(it, first_place))


def _was_at(choice: Choice, where: str | None) -> bool:
    """Whether the choice is in that place. In a cloud, the whole region counts."""
    if where is None:
        return False
    if choice.price is None:
        return place(choice.offer) == where
    return f"{where}/".startswith(f"{format_infra(choice.offer.provider, choice.offer.region)}/")
