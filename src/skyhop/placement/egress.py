"""What moving data costs, and so which place is best for one step of a pipeline given all the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from msgspec import Struct

from skyhop.placement.offers import Choice, Terms
from skyhop.spec.types import ResourceSpec

Site = tuple[str, str | None]  # a provider and a region
Surcharge = Callable[[Site], float]

# Nothing says how long a step takes, so rent is weighed against egress as if each took this long.
STEP_HOURS = 1


class DataSource(Struct, frozen=True, omit_defaults=True):
    """Data that a task reads. A bucket's region is not known, and is taken to be the reader's."""

    provider: str
    region: str | None
    gb: float
    is_output: bool = False  # of the step before, as opposed to a bucket


class PipelineStep(Struct, frozen=True, omit_defaults=True):
    """A step that is still to come."""

    resources: tuple[ResourceSpec, ...]
    ordered: bool
    num_nodes: int
    reads_gb: float  # from the step before it


class DataRoute(Struct, frozen=True, omit_defaults=True):
    """The data that goes into a task, and the steps that its own output goes through."""

    sources: tuple[DataSource, ...] = ()
    later: tuple[PipelineStep, ...] = ()


def site(choice: Choice) -> Site:
    return choice.offer.provider, choice.offer.region


def rent_cost(choice: Choice, num_nodes: int) -> float:
    return (choice.price or 0) * num_nodes * STEP_HOURS


def egress(gb: float, origin: Site, to: Site, terms: Mapping[str, Terms]) -> float:
    """What moving the data costs. Leaving what the team owns is free."""
    if (rates := terms.get(origin[0])) is None:
        return 0
    if origin[0] != to[0]:
        return gb * rates.egress_per_gb
    return 0 if origin[1] in (None, to[1]) else gb * rates.region_egress_per_gb


def fetch_cost(route: DataRoute, to: Site, terms: Mapping[str, Terms]) -> float:
    return sum(egress(source.gb, (source.provider, source.region), to, terms) for source in route.sources)


def surcharge(route: DataRoute, options: Sequence[Sequence[Choice]], terms: Mapping[str, Terms]) -> Surcharge:
    """All that running a task at a site costs besides its own rent: bringing its data there, and the cheapest
    way through the later steps from there. `options` holds the choices for each of those."""
    onward = _cheapest_way(0, {}, terms)
    for stage, choices in reversed(list(zip(route.later, options, strict=True))):
        dearest_first = sorted(choices, key=lambda it: it.price or 0, reverse=True)
        rents = {site(choice): rent_cost(choice, stage.num_nodes) for choice in dearest_first}
        onward = _cheapest_way(stage.reads_gb, {at: cost + onward(at) for at, cost in rents.items()}, terms)
    return cache(lambda at: fetch_cost(route, at, terms) + onward(at))


def _cheapest_way(gb: float, costs: Mapping[Site, float], terms: Mapping[str, Terms]) -> Surcharge:
    return lambda origin: min((egress(gb, origin, to, terms) + cost for to, cost in costs.items()), default=0)
