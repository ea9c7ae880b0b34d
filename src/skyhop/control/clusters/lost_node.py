"""A node that carried its job is gone, and the server never saw how the job ended.

An autoscaler removes a finished pod with its machine. That is no reason to run the job again, and the back
end may still know the supervisor's exit code.
"""

from __future__ import annotations

from skyhop.control.clusters import teardown
from skyhop.control.clusters.actions import AskExit
from skyhop.control.clusters.jobs.progress import CUT_SHORT
from skyhop.control.clusters.step import ClusterStep
from skyhop.node.boot import EXIT_FAILED, EXIT_SUCCEEDED
from skyhop.wire.statuses import JobStatus


def is_being_traced(step: ClusterStep) -> bool:
    """True while nothing else should be concluded."""
    cluster, jobs = step.cluster, [job for job in step.open_jobs if job.verdict is None]
    if not (step.seen.abilities.remembers_exit and jobs and cluster.goal == "up") or step.seen.nodes:
        return False
    # Otherwise this server has been watching all along, and the node has yet to be made.
    if not cluster.node_uids and step.seen.since < cluster.created_at + 1:
        return False
    outcome = step.want(AskExit(cluster.generation, cluster.revision))
    if outcome is None or outcome.error:
        step.caught_up = outcome is not None
        return True
    if outcome.value not in (EXIT_SUCCEEDED, EXIT_FAILED):
        return False
    for job in jobs:
        job.delivered, job.sealed, job.ended_at = True, True, job.started_at or step.seen.now
        if outcome.value == EXIT_SUCCEEDED:
            job.status, job.reason, job.exit_code = JobStatus.SUCCEEDED, CUT_SHORT, 0
        else:
            job.status, job.reason, job.cause = JobStatus.FAILED, f"It failed. {CUT_SHORT}", "program"
        job.verdict = job.status
    teardown.begin(step, "down", "Its job ended.")
    return True
