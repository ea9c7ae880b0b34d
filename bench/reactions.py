"""How soon skyhop tells of what Kubernetes knows."""

from bench import Row, at_most, median, seconds
from bench._kube import on_kubernetes
from tests.waiting import until

LAUNCH = ("launch", "-y", "-c", "dev", "--infra", "k8s", "--cpus", 0.01)
NO_SUCH_NODE = "kubernetes.pod_config={spec: {nodeSelector: {place: nowhere}}}"


def rows(options):
    with on_kubernetes() as (sky, kube):

        def deletion():
            sky.run(*LAUNCH, "-d", "sleep 600")
            sky.wait_for_job("dev", 1, "RUNNING")
            kube.kubectl("delete", "pods", "--all", "--wait=false")
            taken = seconds(
                lambda: until(lambda: not sky.statuses() and sky.job_statuses("dev") == {1: "FAILED"})
            )
            sky.run("down", "-y", "dev")
            return taken

        def hopeless():
            return seconds(lambda: sky.run(*LAUNCH, "--config", NO_SUCH_NODE, "true", code=1))

        yield Row(
            "deleted pod shows as gone, its job as failed",
            median(deletion, options.rounds),
            target=at_most(2),
        )
        yield Row(
            "launch that can never be scheduled fails", median(hopeless, options.rounds), target=at_most(3)
        )
