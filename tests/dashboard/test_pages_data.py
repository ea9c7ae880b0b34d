"""What the server works out for the pages of cost and GPUs, and how it serves the pages' files."""

import asyncio
import posixpath
import re
from types import SimpleNamespace

import pytest

from skyhop.control.api import dashboard
from skyhop.control.principal import Principal
from skyhop.placement.offers import Choice, Offer
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.server.routes import server as routes
from skyhop.spec.types import ResourceSpec
from skyhop.store.records import Cluster, ClusterSpec
from skyhop.store.usage import Interval
from skyhop.wire.gpus import AcceleratorRecord, Inventory, NodeInventory
from skyhop.wire.statuses import ClusterStatus

HOUR = 3600
ADMIN = Principal("admin", "admin")


def interval(user, start, end, **fields):
    ended_at = None if end is None else end * HOUR
    return Interval(
        "id", "name", user, "default", start * HOUR, 2, "aws", "", 1, 1, ended_at=ended_at, **fields
    )


def test_an_interval_is_shared_out_over_the_periods_that_it_touches():
    intervals = [
        interval("long", -5, 30, price=3, accelerators={"L4": 4}),
        interval("open", 47, None, price=1),
        interval("backwards", 10, 9),
        interval("later", 80, 90),
    ]
    found = {}
    dashboard.spread_cost(intervals, [0, 24 * HOUR, 48 * HOUR, 72 * HOUR], "user", 50 * HOUR, found)
    assert list(found.values()) == [
        dashboard.Series("long", [144, 36, 0], [192, 48, 0], [48, 12, 0]),
        dashboard.Series("open", [0, 2, 4], [0, 0, 0], [0, 2, 4]),
    ]


def cluster(name, user, provider, count, status=ClusterStatus.UP, **where):
    choice = Choice(Offer(provider, "main"), ResourceSpec(), 1, 1, "L4", count)
    plan = ClusterPlan("", name, 0, name, user, 1, choice, Access())
    return Cluster(name, name, user, 0, ClusterSpec((), 1, Access()), plan=plan, status=status, **where)


def holders(clusters, me=ADMIN):
    def listed(infra, *nodes):
        return AcceleratorRecord("L4", "BUSY", infra, 0, 0, 0, list(nodes))

    machines = [
        listed("kubernetes/main", NodeInventory("a", "L4", 4, 1), NodeInventory("b", "L4", 4, 4)),
        listed("ssh/main", NodeInventory("a", "L4", 4, 2, "10.0.0.1")),
    ]
    nodes = dashboard.gpu_nodes(Inventory(machines, []), clusters, me)
    return {(node.infra, node.name): node.holders for node in nodes if node.holders}


def test_gpus_are_held_on_the_machine_that_a_node_is_on():
    rented = cluster("rented", "evals", "aws", 8, node_ips={0: "10.0.0.1"})
    assert holders(
        [
            cluster("pod", "research", "kubernetes", 3, node_machines={0: "a"}, owner="job/7"),
            cluster("unplaced", "research", "kubernetes", 4, ClusterStatus.INIT),
            cluster("host", "evals", "ssh", 2, node_ips={0: "10.0.0.1"}),
            cluster("off", "evals", "aws", 8, ClusterStatus.STOPPED, node_ips={0: "10.0.0.2"}),
            rented,
        ]
    ) == {
        ("kubernetes/main", "a"): [dashboard.Holder(3, "research", "pod", "job/7")],
        ("ssh/main", "a"): [dashboard.Holder(2, "evals", "host")],
        ("aws/main", rented.plan.node_name(0)): [dashboard.Holder(8, "evals", "rented")],
    }


def test_a_user_learns_no_name_of_anothers():
    clusters = [
        cluster("pod", "research", "kubernetes", 3, node_machines={0: "a"}),
        cluster("rented", "research", "aws", 8, node_ips={0: "10.0.0.1"}),
    ]
    assert holders(clusters, Principal("evals", "user")) == {("kubernetes/main", "a"): [dashboard.Holder(3)]}


def fetch(name, **headers):
    return asyncio.run(routes.dashboard_file(SimpleNamespace(headers=headers), name))


def test_every_file_that_the_page_needs_is_served_and_none_is_elsewhere():
    wanted, seen = ["index.html"], set()
    while wanted:
        if (name := wanted.pop()) in seen:
            continue
        seen.add(name)
        reply = fetch(name)
        assert reply.status_code == 200, name
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        links = r'(?:src|href)="(.+?)"' if name.endswith(".html") else r'(?:from |import\()"(.+?)"'
        wanted += [posixpath.normpath(f"{name}/../{link}") for link in re.findall(links, reply.body.decode())]
    assert seen == set(routes._files())


@pytest.mark.parametrize("name", ["../_version.py", "/etc/passwd", "core", "core/../main.js", "\0"])
def test_no_other_file_is_served(name):
    assert fetch(name).status_code == 404


def test_a_file_that_the_browser_has_is_not_sent_again():
    assert fetch("", **{"if-none-match": fetch("").headers["etag"]}).status_code == 304
