"""The order in which back ends are asked and tried, with providers that only keep a list of calls."""

import asyncio
from pathlib import Path

import pytest
from msgspec.structs import replace

from skyhop.control.clusters.placement import offer_discovery
from skyhop.control.clusters.placement.choose import Unschedulable, choose
from skyhop.control.clusters.placement.offer_discovery import route_of
from skyhop.placement.failover import Shortages, merge_zones, refusal
from skyhop.placement.offers import Offer, Terms
from skyhop.placement.plan import Access
from skyhop.placement.rank import RuledOut, place
from skyhop.providers.base import Prepared
from skyhop.providers.registry import Providers
from skyhop.spec.errors import AccessDenied, NoCapacity, QuotaExceeded
from skyhop.spec.task import parse_task
from skyhop.store.records import Cluster, ClusterSpec


class Owned:
    explicit_only, honours = False, frozenset()

    def __init__(self, name, offers, **errors):
        self.name, self._offers, self.errors, self.calls = name, offers, errors, []

    def _note(self, call):
        self.calls.append(call)
        if call in self.errors:
            raise self.errors[call]

    def regions(self, access, named):
        self._note("regions")
        return ["lab"]

    async def offers(self, access, region):
        self._note("offers")
        return self._offers

    async def prepare(self, plan):
        self._note("prepare")
        return Prepared(plan)


class Cloud(Owned):
    terms = Terms(egress_per_gb=0.1, region_egress_per_gb=0.02)

    def regions(self, access, named):
        self._note("regions")
        return [named]

    async def zones(self, access, offer):
        return [f"{offer.region}-a", f"{offer.region}-b"]


def gpu(cloud, region, price, name="L4"):
    return Offer(cloud, region, None, 4, 16, name, 1, instance_type=f"g-{name}", price=price)


class Backends:
    def __init__(self):
        self.built = []
        self.own = Owned("kubernetes", [Offer("kubernetes", "lab", accelerator="L4", accelerator_count=1)])
        self.aws = Cloud("aws", [gpu("aws", "west", 2), gpu("aws", "east", 1), gpu("aws", "west", 9, "H100")])
        self.gcp = Cloud("gcp", [gpu("gcp", "asia", 3), gpu("gcp", "asia", 5, "A100")])
        self.oci = Cloud("oci", [], regions=AccessDenied("No key."))
        every = (self.own, self.aws, self.gcp, self.oci)
        factories = {it.name: lambda host, it=it: self.built.append(it.name) or it for it in every}
        self.providers = Providers(factories, "test", Path("unused"))

    def choose(self, cluster, *args, **options):
        return asyncio.run(choose(self.providers, cluster, *args, **options))

    def where(self, cluster, *args):
        return place(self.choose(cluster, *args).plan.choice.offer)

    def refuse(self, cluster, *errors):
        """The places tried, as each of them gives the next error."""
        tried = []
        for error in errors:
            choice = self.choose(cluster).plan.choice
            cluster.refusals += (refusal(choice, error, is_transient=True, at=0),)
            tried.append(place(choice.offer))
        return tried


@pytest.fixture
def backends():
    return Backends()


def task(accelerators="L4", infra=None, **fields):
    return parse_task({"resources": {"accelerators": accelerators, "infra": infra}, **fields}).dag.tasks[0]


def cluster(of=None, **wanted):
    of = of or task()
    return Cluster(
        "id", "dev", "me", 0, ClusterSpec(of.resources, 1, Access(), of.resources_ordered, **wanted)
    )


def test_no_cloud_is_even_built_while_what_the_team_owns_will_do(backends):
    assert (backends.where(cluster()), backends.built) == ("kubernetes/lab", ["kubernetes"])
    assert backends.choose(cluster(wait_policy="room")).has_alternatives
    assert "offers" not in backends.aws.calls
    listed = backends.choose(cluster(), thorough=True).candidates
    assert [(it.infra, it.price) for it in listed] == [
        ("kubernetes/lab", None),
        ("aws/east", 1),
        ("aws/west", 2),
        ("gcp/asia", 3),
    ]


@pytest.mark.parametrize("clouds_fit", [True, False])
def test_one_that_has_waited_keeps_its_turn_unless_a_cloud_fits(backends, clouds_fit):
    if not clouds_fit:
        backends.aws._offers = backends.gcp._offers = [gpu("aws", "west", 9, "H100")]
    chosen = backends.choose(replace(cluster(wait_policy="room"), generation=1))
    assert (chosen.plan.choice.offer.provider, chosen.has_alternatives) == ("kubernetes", clouds_fit)


def test_the_tasks_own_order_comes_before_ownership(backends):
    assert backends.where(cluster(task(["H100", "L4"]))) == "aws/west/west-a"
    assert backends.where(cluster(task(["B200", "L4"]))) == "kubernetes/lab"


ZONE, REGION, CLOUD = (
    NoCapacity("Sold out.", scope="zone"),
    QuotaExceeded("Over."),
    AccessDenied("No.", scope="provider"),
)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([ZONE] * 5, "lab east-a east-b west-a west-b asia-a"),
        ([ZONE, REGION, REGION], "lab east-a west-a asia-a"),
        ([ZONE, CLOUD], "lab east-a asia-a"),
    ],
)
def test_failover_skips_the_scope_of_each_error(backends, errors, expected):
    tried = backends.refuse(cluster(), *errors, ZONE)
    assert " ".join(where.rpartition("/")[2] for where in tried) == expected


def test_an_error_before_anything_is_made_skips_its_scope_too(backends):
    backends.own.errors["prepare"], backends.aws.errors["prepare"] = ZONE, CLOUD
    assert backends.where(cluster()) == "gcp/asia/asia-a"
    assert (backends.own.calls.count("prepare"), backends.aws.calls.count("prepare")) == (1, 1)


def test_a_recent_shortage_is_tried_last_but_still_tried(backends):
    backends.refuse(earlier := cluster(), ZONE, ZONE, ZONE, ZONE)
    lately = Shortages().recall(earlier.refusals, 1)
    assert backends.where(cluster(), lately) == "kubernetes/lab"
    assert backends.where(cluster(task(infra="aws")), lately) == "aws/west/west-b"
    assert backends.where(cluster(task(infra="aws/east")), lately) == "aws/east/east-a"
    assert backends.where(cluster(task("H100")), lately) == "aws/west/west-a"


def test_replicas_spread_over_zones(backends):
    assert (
        backends.where(cluster(task(infra="aws"), crowded_places=("aws/east/east-a",))) == "aws/east/east-b"
    )


def test_when_nothing_is_left_each_back_end_has_its_reason(backends):
    backends.refuse(wish := cluster(task("H100")), ZONE, ZONE)
    with pytest.raises(Unschedulable) as raised:
        backends.choose(wish)
    assert raised.value.kind == "later"
    for words in (
        "aws/west (west-a, west-b): Sold out.",
        "lab: no node has H100",
        "gcp: no machine has H100:1",
        "Not set up: oci.",
    ):
        assert words in str(raised.value)
    with pytest.raises(Unschedulable, match="is not sold in east-z"):
        backends.choose(cluster(task(infra="aws/east/east-z")))


def test_a_cloud_whose_prices_hang_is_left_out_and_named(backends, monkeypatch):
    monkeypatch.setattr(offer_discovery, "CLOUD_STRAGGLER_S", 0.01)
    backends.aws.offers = lambda *_: asyncio.Future()
    chosen = backends.choose(cluster(task("A100")))
    assert chosen.warnings == ["aws is left out. Its prices are still loading."]


@pytest.mark.parametrize(("gb", "expected"), [(1, "aws/east"), (1000, "gcp/asia")])
def test_a_step_goes_where_the_next_one_needs_its_output(backends, gb, expected):
    backends.own.errors["prepare"] = ZONE
    steps = [task(outputs={"CLOUD://model": gb}), task("A100")]
    assert backends.where(cluster(steps[0], route=route_of(steps))).startswith(expected)


@pytest.mark.parametrize(("gb", "expected"), [(1, "kubernetes/lab"), (1000, "gcp/asia/asia-a")])
def test_a_step_stays_beside_the_last_ones_output_if_fetching_it_costs_more_than_rent(backends, gb, expected):
    steps = [task("A100", outputs={"CLOUD://model": gb}), task()]
    assert backends.where(cluster(steps[1], route=route_of(steps, 1, "gcp/asia/asia-b"))) == expected


def test_inputs_choose_among_clouds_only(backends):
    reader = task(inputs={"gs://data": 1000})
    wish = cluster(reader, route=route_of([reader]))
    assert backends.refuse(wish, ZONE, ZONE) == ["kubernetes/lab", "gcp/asia/asia-a"]
    wish.spec = replace(wish.spec, access=Access(config={"allowed_clouds": ["aws"]}))
    assert backends.choose(wish).candidates[0].egress == 100


def test_a_reason_is_given_once_for_a_regions_zones():
    lines = [
        RuledOut("no: never", "slurm", "lab", "a"),
        RuledOut("far", "aws"),
        RuledOut("full", "slurm", "lab", "b"),
        RuledOut("no: never", "slurm", "lab", "c"),
        RuledOut("full", "slurm", "other", "a"),
    ]
    assert merge_zones(lines) == [
        "slurm/lab (a, c): no: never",
        "aws: far",
        "slurm/lab/b: full",
        "slurm/other/a: full",
    ]
