import pytest

from skyhop.control.clusters.phase import ClusterPhase, phase
from skyhop.wire.statuses import ClusterStatus
from tests.control.builders import NOW, new_cluster, plan, up_cluster

CASES = [
    (new_cluster(), "Pending", False),
    (new_cluster(status=ClusterStatus.PENDING, retry_at=NOW), "Pending", False),
    (new_cluster(plan=plan()), "Provisioning", False),
    (up_cluster(bringing_up="raise", status=ClusterStatus.INIT), "Restarting", False),
    (up_cluster(), "Ready", False),
    (up_cluster(status=ClusterStatus.UNKNOWN), "Unknown", False),
    (up_cluster(status=ClusterStatus.INIT), "Degraded", True),
    (up_cluster(bringing_up="clear"), "Repairing", False),
    (up_cluster(bringing_up="clear", status=ClusterStatus.PENDING), "Repairing", False),
    (up_cluster(status=ClusterStatus.AUTOSTOPPING), "Autostopping", True),
    (up_cluster(goal="stopped", status=ClusterStatus.AUTOSTOPPING), "Stopping", True),
    (up_cluster(goal="stopped", status=ClusterStatus.UNKNOWN), "Stopping", True),
    (up_cluster(goal="stopped", status=ClusterStatus.STOPPED), "Stopped", True),
    (new_cluster(goal="down", status=ClusterStatus.TERMINATING), "Terminating", True),
    (up_cluster(goal="down", status=ClusterStatus.GONE), "Terminating", True),
    (new_cluster(goal="down", status=ClusterStatus.GONE, ended_at=NOW), "Terminated", True),
]


@pytest.mark.parametrize(("cluster", "expected", "is_lost"), CASES)
def test_the_phase_follows_from_the_row(cluster, expected, is_lost):
    assert (phase(cluster), phase(cluster).is_lost) == (expected, is_lost)


def test_every_phase_has_a_case():
    assert {expected for _, expected, _ in CASES} == set(ClusterPhase)
