"""When a cluster's nodes go, a job that had ended there says so if the last of its output was not copied."""

import pytest

from skyhop.control.clusters.jobs.progress import finish_all
from skyhop.control.clusters.step import ClusterStep, NodeView, ObservedCluster
from skyhop.node.journal import JobOnNode
from skyhop.placement.plan import Access
from skyhop.store.records import Cluster, ClusterSpec, Job
from skyhop.wire.statuses import JobStatus

RUNNING, EXITED = JobOnNode({"run": 7}), JobOnNode({"run": 7}, ending="exit")
SUCCEEDED = {"verdict": JobStatus.SUCCEEDED, "exit_code": 0}
FAILED = {"verdict": JobStatus.FAILED, "exit_code": 3, "reason": "It failed."}
CUT_SHORT = "Its node was lost or removed before the server could copy the last of its output."
CANCELLED = "Cancelled because its cluster was stopped."


@pytest.mark.parametrize(
    ("known", "view", "status", "reason"),
    [
        pytest.param(SUCCEEDED, NodeView("u", parts={1: EXITED}), "SUCCEEDED", CUT_SHORT, id="not copied"),
        pytest.param(SUCCEEDED, NodeView("u", parts={1: EXITED}, copied={1}), "SUCCEEDED", "", id="copied"),
        pytest.param({}, NodeView("u", parts={1: RUNNING}), "CANCELLED", CANCELLED, id="still running"),
        pytest.param(
            {},
            NodeView("u", parts={1: EXITED}),
            "CANCELLED",
            f"{CANCELLED} {CUT_SHORT}",
            id="only one rank ended",
        ),
        pytest.param(FAILED, NodeView("u"), "FAILED", f"It failed. {CUT_SHORT}", id="the server restarted"),
        pytest.param(
            FAILED | {"cause": "lost"}, NodeView("u"), "FAILED", "It failed.", id="lost with its node"
        ),
    ],
)
def test_closing_all_jobs(known, view, status, reason):
    cluster = Cluster("id", "dev", "ann", 0, ClusterSpec((), 1, Access()), node_uids={0: "u"})
    job = Job(1, "ann", 0, node_uids={0: "u"}, delivered=True, **known)
    step = ClusterStep(cluster, [job], [], ObservedCluster(now=9, since=0, views={0: view}), now=9)
    for _ in range(2):  # every pass does it until the nodes have stopped
        finish_all(step)
    assert (job.finished, job.status, job.reason, job.ended_at) == (True, JobStatus(status), reason, 9)
    assert (job.id in step.log_trailers) == reason.endswith(CUT_SHORT)
