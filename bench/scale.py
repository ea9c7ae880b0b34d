"""A cluster of 50 nodes, beside creating as many pods with kubectl and waiting for them."""

import json
import statistics

from bench import MARK, Row, seconds, times
from bench._kube import bare_pod, on_kubernetes
from tests.waiting import until

NODES = 50
CPUS = 0.01


def rows(options):
    with on_kubernetes() as (sky, kube):
        pods = [bare_pod(f"bare-{n}", f"echo {MARK}; exec sleep 3600", CPUS) for n in range(NODES)]

        def create_and_wait():
            kube.kubectl(
                "create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
            )
            # `kubectl wait` would take the pods one by one, at its client's rate limit.
            unstarted = ("get", "pods", "--field-selector=status.phase!=Running", "-o", "name")
            until(lambda: not kube.kubectl(*unstarted), timeout=600, interval=0.25)

        ours, floors = [], []
        for _ in range(min(options.rounds, 2)):
            size = ("--num-nodes", NODES, "--cpus", CPUS, "--memory", 0.02)
            ours.append(
                sky.first_line(
                    "launch", "-y", "-c", "big", "--infra", "k8s", *size, "echo", MARK, count=NODES
                )
            )
            server = sky.server_mib()
            sky.run("down", "-y", "big")
            until(lambda: not kube.names("pods"), timeout=300, interval=1)
            floors.append(seconds(create_and_wait))
            kube.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
            until(lambda: not kube.names("pods"), timeout=300, interval=1)
        taken, floor = statistics.median(ours), statistics.median(floors)
        yield Row(f"{NODES} nodes to every rank's first line", taken, floor, "kubectl", times(1.25))
        yield Row(f"server with {NODES} nodes", server, unit="MiB")
