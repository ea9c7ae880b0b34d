"""Asks the back ends what they have for a cluster, and none that could not change the choice."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from skyhop.control.clusters.placement.abilities import check_abilities
from skyhop.placement.egress import (
    DataRoute,
    DataSource,
    PipelineStep,
    Surcharge,
    fetch_cost,
    rent_cost,
    site,
    surcharge,
)
from skyhop.placement.failover import after_loss
from skyhop.placement.offers import Choice, Offer, Terms
from skyhop.placement.rank import Refusal, rank
from skyhop.providers.registry import Providers, bucket_host
from skyhop.providers.renting import Rents
from skyhop.spec.errors import NotSupportedError, SkyhopError, Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.infra import display_name, format_infra, parse_infra
from skyhop.spec.types import ResourceSpec, TaskSpec
from skyhop.store.records import ClusterSpec

# Once some place fits, one that comes earlier in the order, or may be cheaper, gets this long to answer.
STRAGGLER_S = 1.0
CLOUD_STRAGGLER_S = 15.0

Place = tuple[str, str | None]


class OfferDiscovery:
    """What the team owns is asked first. A cloud's module is not even imported before `ask_clouds`."""

    def __init__(self, providers: Providers, wanted: ClusterSpec, refusals: Sequence[Refusal] = ()) -> None:
        self.places: list[Place] = []
        self.errors: list[tuple[str, SkyhopError]] = []
        self.misfits: Sequence[str] = ()
        self.not_set_up: list[str] = []  # clouds that the task does not name
        self.warnings: list[str] = []
        self.has_asked_clouds = False
        self._fitting = 0  # how many choices there were, refused ones included
        self._providers, self._wanted, self._refusals = providers, wanted, refusals
        self._answers: dict[Place, Sequence[Offer]] = {}
        self._surcharge: Surcharge | None = None
        self._rates: dict[str, Terms] = {}

    async def ask_owned(self) -> None:
        places = self._places(rented=False)
        self.places += places
        await self._ask(places, STRAGGLER_S, self._is_first_of_owned)

    async def ask_clouds(self) -> None:
        self.has_asked_clouds = True
        places = self._places(rented=True)
        self.places += places
        await self._ask(places, CLOUD_STRAGGLER_S, lambda _: False)
        for where in places:
            name = format_infra(*where)
            if where not in self._answers:
                self.errors.append((name, Unreachable("Its prices are still loading.")))
            if failure := next((error for at, error in self.errors if at == name), None):
                self.warnings.append(f"{name} is left out. {failure}")
            elif not self._answers[where]:
                self.errors.append((name, SkyhopError(_sells_nothing(*where))))
        if places and self._wanted.route != DataRoute():
            self._surcharge = await self._weigh_route()

    def has_alternatives(self) -> bool:
        """Whether there may be somewhere else to go. Only a cluster that can wait in a queue cares."""
        if self._fitting > 1 or sum(not self._providers.is_rented(name) for name, _ in self.places) > 1:
            return True
        if self.has_asked_clouds or self._wanted.wait_policy is None:
            return False
        return bool(OfferDiscovery(self._providers, self._wanted)._places(rented=True))

    def is_settled(self, best: Choice) -> bool:
        """Whether no cloud could come before this choice, which is the team's own."""
        wanted = self._wanted
        before = wanted.resources[: wanted.resources.index(best.resources)] if wanted.ordered else ()
        rivals = [*before, *[best.resources] * bool(best.resources.instance_type)]
        returns_to = [wanted.first_place.partition("/")[0]] if wanted.first_place else []
        holders = [source.provider for source in wanted.route.sources if source.is_output]
        names = [*returns_to, *holders, *(name for asked in rivals for name in self._names(asked))]
        return not any(map(self._providers.is_rented, names))

    def choices(self) -> list[Choice]:
        """Those that nothing has refused, in the order to try."""
        wanted = self._wanted
        offers = [offer for where in self.places for offer in self._answers.get(where, ())]
        terms = self._terms(name for name, _ in self.places)
        ranking = rank(
            wanted.resources, offers, ordered=wanted.ordered, terms=terms, num_nodes=wanted.num_nodes
        )
        self.misfits, self._fitting = ranking.reasons, len(ranking.choices)
        choices = [it for it in ranking.choices if not any(no.covers(it) for no in self._refusals)]
        if self._surcharge:
            choices.sort(key=self._cost_order)
        return after_loss(choices, wanted.first_place, wanted.last_place)

    def turn(self, choice: Choice) -> int:
        """Its place in the task's own order."""
        return self._wanted.resources.index(choice.resources) if self._wanted.ordered else 0

    def egress(self, choice: Choice) -> float:
        """What bringing the task's data there would cost."""
        return fetch_cost(self._wanted.route, site(choice), self._rates)

    def _cost_order(self, choice: Choice) -> tuple[int, bool, float]:
        # Only the bill for fetching the last step's output can outweigh owning a machine.
        owned_first = not any(source.is_output for source in self._wanted.route.sources)
        assert self._surcharge is not None
        cost = rent_cost(choice, self._wanted.num_nodes) + self._surcharge(site(choice))
        return self.turn(choice), owned_first and choice.price is not None, cost

    async def _weigh_route(self) -> Surcharge:
        route = self._wanted.route
        options: list[Sequence[Choice]] = []
        for index, stage in enumerate(route.later):
            first = route.later.index(stage)
            options.append(options[first] if first < index else await self._options(stage))
        names = {name for name, _ in self.places} | {source.provider for source in route.sources}
        names |= {choice.offer.provider for choices in options for choice in choices}
        self._rates = self._terms(names)
        return surcharge(route, options, self._rates)

    async def _options(self, stage: PipelineStep) -> Sequence[Choice]:
        market = OfferDiscovery(
            self._providers, ClusterSpec(stage.resources, stage.num_nodes, self._wanted.access, stage.ordered)
        )
        await market.ask_owned()
        await market.ask_clouds()
        choices = market.choices()
        return [choice for choice in choices if market.turn(choice) == market.turn(choices[0])]

    def _terms(self, names: Iterable[str]) -> dict[str, Terms]:
        terms = {}
        for name in filter(self._providers.is_rented, set(names)):
            try:
                provider = self._providers[name]
            except NotSupportedError as error:
                raise_if_exhausted(error)
                continue
            if isinstance(provider, Rents):
                terms[name] = provider.terms
        return terms

    def _allowed(self) -> list[str]:
        return [
            name.lower() for name in self._wanted.access.config.get("allowed_clouds", self._providers.names)
        ]

    def _names(self, asked: ResourceSpec) -> list[str]:
        return [asked.cloud] if asked.cloud else [it for it in self._providers.names if it in self._allowed()]

    def _places(self, *, rented: bool) -> list[Place]:
        places: dict[Place, None] = {}
        for asked in self._wanted.resources:
            for name in self._names(asked):
                if self._providers.is_rented(name) != rented:
                    continue
                try:
                    places |= {(name, region): None for region in self._regions(name, asked, rented=rented)}
                except SkyhopError as error:
                    raise_if_exhausted(error)
                    self.errors.append((name, error))
        return list(places)

    def _regions(self, name: str, asked: ResourceSpec, *, rented: bool) -> Sequence[str | None]:
        wanted = self._wanted
        if rented and not asked.cloud:
            try:
                self._providers[name].regions(wanted.access, asked.region)
            except SkyhopError as error:
                raise_if_exhausted(error)
                self.not_set_up += [name] * (name not in self.not_set_up)
                return ()
        provider = self._providers[name]
        # One that nobody named, and that is not set up, has nothing to object to.
        if not asked.cloud and (provider.explicit_only or not provider.regions(wanted.access, asked.region)):
            return ()
        if name not in self._allowed() and not provider.explicit_only:
            raise NotSupportedError(f"{display_name(name)} is not in the config's allowed_clouds.")
        paths = (point.path for point in wanted.mount_points)
        # A bare host path is for the provider to judge.
        volumes = any(mount.volume or mount.spec.size_gb for mount in wanted.volumes)
        check_abilities(provider, asked, must_stop=wanted.must_stop, paths=paths, volumes=volumes)
        regions = provider.regions(wanted.access, asked.region)
        if asked.cloud and not regions:
            raise SkyhopError(f"It is not set up. Run `skyhop check {name}`.")
        return regions

    def _is_first_of_owned(self, best: Choice) -> bool:
        wanted = self._wanted
        ahead = self.places[: self.places.index((best.offer.provider, best.offer.region))]
        is_plain = not (self.turn(best) or wanted.first_place or wanted.last_place or wanted.crowded_places)
        return is_plain and self._answers.keys() >= set(ahead)

    async def _ask(
        self, places: Sequence[Place], patience_s: float, is_best: Callable[[Choice], bool]
    ) -> None:
        """All at once."""

        async def ask(where: Place) -> None:
            try:
                self._answers[where] = await self._providers[where[0]].offers(self._wanted.access, where[1])
            except SkyhopError as error:
                raise_if_exhausted(error)
                self._answers[where] = ()
                self.errors.append((format_infra(*where), error))

        loop = asyncio.get_running_loop()
        tasks = [asyncio.create_task(ask(where)) for where in places]
        deadline = None
        try:
            while pending := [task for task in tasks if not task.done()]:
                if best := self.choices():
                    deadline = deadline or loop.time() + patience_s
                    if is_best(best[0]) or loop.time() >= deadline:
                        break
                await asyncio.wait(
                    pending, timeout=deadline and deadline - loop.time(), return_when=asyncio.FIRST_COMPLETED
                )
            for task in tasks:
                if task.done():
                    task.result()
        finally:
            for task in tasks:
                task.cancel()


def _sells_nothing(cloud: str, region: str | None) -> str:
    if region is None:
        return "It lists no machines."
    return (
        f"It lists no machines in {region}. See `skyhop gpus list --infra {cloud} --all-regions`. "
        f"A zone is written {cloud}/REGION/ZONE."
    )


def route_of(steps: Sequence[TaskSpec], index: int = 0, came_from: str | None = None) -> DataRoute:
    """For one step of a pipeline. `came_from` is the place where the step before it ran."""
    read_gb = _output_gb(steps[index - 1]) if index else 0
    provider, region, _ = parse_infra(came_from or "")
    if read_gb and provider:
        sources = [DataSource(provider, region, read_gb, is_output=True)]
    else:
        inputs = steps[index].inputs.items()
        sources = [DataSource(cloud, None, gb) for url, gb in inputs if gb and (cloud := bucket_host(url))]
    later = []
    for before, step in pairwise(steps[index:]):
        if not (gb := _output_gb(before)):
            break  # what follows does not depend on where this runs
        later.append(PipelineStep(step.resources, step.resources_ordered, step.num_nodes, gb))
    return DataRoute(tuple(sources), tuple(later))


def _output_gb(task: TaskSpec) -> float:
    return sum(task.outputs.values())
