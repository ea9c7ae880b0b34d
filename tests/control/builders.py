"""Records for tests that call a `decide` directly. Each builder hides the fields that a case is not about."""

from skyhop.placement.offers import Choice, Offer
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.spec.types import ResourceSpec
from skyhop.store.records import Cluster, ClusterSpec, Job
from skyhop.wire.statuses import ClusterStatus, JobStatus

NOW = 10_000.0
ASKED = ResourceSpec()


def plan(num_nodes=1, **fields):
    choice = Choice(Offer("local"), ASKED, cpus=4, memory_gb=16)
    return ClusterPlan("test", "id", 0, "dev", "ada", num_nodes, choice, Access(), **fields)


def new_cluster(num_nodes=1, wait_policy=None, **fields):
    wanted = ClusterSpec((ASKED,), num_nodes, Access(), wait_policy=wait_policy)
    return Cluster(**{"id": "id", "name": "dev", "user": "ada", "created_at": NOW, "spec": wanted} | fields)


def up_cluster(num_nodes=1, **fields):
    uids = {rank: f"uid{rank}" for rank in range(num_nodes)}
    up = {
        "plan": plan(num_nodes),
        "status": ClusterStatus.UP,
        "bringing_up": None,
        "established": True,
        "was_up": True,
        "has_room": True,
        "node_uids": uids,
        "up_uids": tuple(uids.values()),
        "applied_serial": 1,
    }
    return new_cluster(num_nodes, **up | fields)


def new_job(**fields):
    return Job(
        **{"id": 1, "user": "ada", "submitted_at": NOW - 1, "requested": (ASKED,), "synced": True} | fields
    )


def running_job(num_nodes=1, **fields):
    running = {
        "num_nodes": num_nodes,
        "status": JobStatus.RUNNING,
        "ranks": tuple(range(num_nodes)),
        "node_uids": {rank: f"uid{rank}" for rank in range(num_nodes)},
        "delivered": True,
        "started_at": NOW - 1,
    }
    return new_job(**running | fields)


def ended_job(status, **fields):
    return running_job(**{"status": status, "verdict": status, "ended_at": NOW, "finished": True} | fields)
