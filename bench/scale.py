"""A cluster of 50 nodes, beside creating the same pods with kubectl and waiting for them."""

import json
import statistics

import yaml

from bench import MARK, Row, seconds, times
from bench._kube import bare_pod, on_kubernetes
from bench.measuring import until_quiet
from tests.waiting import until

NODES = 50
CPUS = 0.01
LAUNCH = (
    "launch",
    "-y",
    "-c",
    "big",
    "--infra",
    "k8s",
    "--num-nodes",
    NODES,
    "--cpus",
    CPUS,
    "--memory",
    0.02,
)


def rows(options):
    with on_kubernetes() as (sky, kube):
        rendered = yaml.safe_load_all(sky.run(*LAUNCH, "--dryrun", "true").stdout)
        same = [each for each in rendered if each and each["kind"] == "Pod"]
        assert len(same) == NODES
        bare = [bare_pod(f"bare-{n}", f"echo {MARK}; exec sleep 3600", CPUS) for n in range(NODES)]

        def until_gone():
            until(lambda: not kube.names("pods"), timeout=300, interval=1)
            until_quiet()  # the nodes go on removing what the pods had

        def create_and_wait(pods):
            listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
            kube.kubectl("create", "-f", "-", stdin=listed)
            # `kubectl wait` would take the pods one by one, at its client's rate limit.
            unstarted = ("get", "pods", "--field-selector=status.phase!=Running", "--no-headers")
            until(lambda: not kube.kubectl(*unstarted), timeout=600, interval=0.25)

        def floor(pods):
            taken = seconds(lambda: create_and_wait(pods))
            kube.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
            until_gone()
            return taken

        rounds = []
        for _ in range(min(options.rounds, 3)):
            sky.run(*LAUNCH, "--dryrun", "true")  # starts the server, and has it load the provider
            ours, server = sky.first_line(*LAUNCH, "echo", MARK, count=NODES), sky.server_mib()
            sky.run("down", "-y", "big")
            until_gone()
            sky.run("api", "stop")  # or it would watch the pods that kubectl makes
            rounds.append((ours, floor(same), floor(bare)))
        taken, with_same, with_bare = map(statistics.median, zip(*rounds, strict=True))
        name = f"{NODES} nodes to every rank's first line"
        yield Row(name, taken, with_same, "kubectl, the same pods", times(1.25))
        yield Row(name, taken, with_bare, "kubectl, pods that only sleep")
        yield Row(f"server with {NODES} nodes", server, unit="MiB")
