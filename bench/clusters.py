"""A cluster on Kubernetes, beside bare kubectl and SkyPilot. Each tool's server is running already."""

import json
import os
import statistics

from bench import MARK, Row, _peer, at_most, faster, first_line, median, memory_mib, plus, times
from bench._kube import bare_pod, on_kubernetes, percent_of_a_core, processes_of
from bench.measuring import across_a_tick

CPUS = 0.05
IDLE_S = 15
LAUNCH, EXEC, STATUS = "new cluster to first line", "exec to first line", "status"
BARE = "kubectl create -f - && kubectl wait --for=condition=Ready pod/bare --timeout=2m && kubectl logs bare"


def rows(options):
    with on_kubernetes() as (sky, kube):
        env = {**os.environ, "KUBECONFIG": str(kube.kubeconfig), "KUBECACHEDIR": str(kube.folder / "cache")}
        env["POD"] = json.dumps(bare_pod("bare", f"echo {MARK}; exec sleep 3600", CPUS))

        def launch():
            sky.run("down", "-y", "dev")
            size = ("--cpus", CPUS, "--memory", 0.1)
            return sky.first_line("launch", "-y", "-c", "dev", "--infra", "k8s", *size, "echo", MARK)

        def bare_launch():
            kube.kubectl("delete", "pod", "bare", "--ignore-not-found")
            return first_line(["sh", "-c", f'echo "$POD" | {BARE}'], env=env)

        launch()  # the server loads its Kubernetes code on first use
        launched, floor = across_a_tick(2 * options.rounds, launch, bare_launch)
        yield Row(LAUNCH, launched, floor, "kubectl", plus(0.5))
        executed, listed, floor = _in_turn(
            options.rounds * 2,
            lambda: sky.first_line("exec", "dev", "echo", MARK),
            lambda: sky.seconds("status"),
            lambda: first_line(["kubectl", "exec", "bare", "--", "echo", MARK], env=env),
        )
        yield Row(EXEC, executed, floor, "kubectl exec", times(3))
        yield Row(STATUS, listed, floor, "kubectl exec", times(1.5))
        [pod] = kube.get("pods", "-l", "!bare")["items"]
        busy = percent_of_a_core(pod, IDLE_S)
        server, node = sky.server_mib(), median(lambda: memory_mib(processes_of(pod)), 3)
        yield Row("idle server", server, target=at_most(200), unit="MiB")
        yield Row("idle node", node, target=at_most(5), unit="MiB")
        yield Row("idle node, share of a core", busy, target=at_most(1), unit="%")
    if options.peer:
        peer = _peer.measure(max(1, min(options.rounds - 2, 3)))
        yield Row(LAUNCH, launched, peer["launch"], "SkyPilot", faster(20))
        yield Row(EXEC, executed, peer["exec"], "SkyPilot")
        yield Row(STATUS, listed, peer["status"], "SkyPilot", faster(25))
        yield Row("idle server", server, peer["server"], "SkyPilot", unit="MiB")
        yield Row("idle node", node, peer["node"], "SkyPilot", unit="MiB")


def _in_turn(rounds, *steps):
    """The median of each, after one round to warm up. Taking turns spreads any other load evenly."""
    taken = [[step() for step in steps] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*taken[1:], strict=True)]
