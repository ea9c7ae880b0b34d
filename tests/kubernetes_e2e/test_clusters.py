"""Room, ports, accelerators and the load on the API server, through the command line."""

import threading

import pytest

from tests.kubernetes_e2e.cluster import SMALL, launch, thing
from tests.kubernetes_e2e.relay import Relay
from tests.waiting import until

pytestmark = pytest.mark.lab


def test_two_launches_that_cannot_both_fit_do_not_deadlock(sky_k8s, kube):
    """There is room for two pods, one on each node, and each launch begins by holding one of them."""
    sky, label = sky_k8s, {"matchLabels": {"slot": "taken"}}
    apart = [{"labelSelector": label, "topologyKey": "kubernetes.io/hostname"}]
    spec = {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
        "schedulingGates": [{"name": "example.com/hold"}],
    }
    pod_config = {"metadata": {"labels": label["matchLabels"]}, "spec": spec}
    config = {"kubernetes": {"provision_timeout": 3, "pod_config": pod_config}}
    file = sky.task(resources=SMALL, num_nodes=2, run="true", config=config)

    def release(suffix):
        for pod in kube.get("pods")["items"]:
            if pod["spec"].get("schedulingGates") and pod["metadata"]["name"].endswith(suffix):
                patch = '{"spec":{"schedulingGates":null}}'
                kube.kubectl("patch", "pod", pod["metadata"]["name"], "-p", patch, check=False)

    def one_ran():
        release("")
        return [name for name, process in launches.items() if process.poll() == 0]

    launches = {name: sky.start("launch", "-y", "-r", "-c", name, file) for name in "ab"}
    try:
        until(lambda: len(kube.names("pods")) == 4)
        release("head")
        until(lambda: sum("nodeName" in pod["spec"] for pod in kube.get("pods")["items"]) == 2)
        [winner] = until(one_ran, timeout=90, interval=0.3)
        del launches[winner]
        sky.run("down", "-y", winner)
        until(one_ran, timeout=90, interval=0.3)
    finally:
        for process in launches.values():
            process.kill()
            process.communicate()


def test_ports_are_added_on_relaunch_and_removed_on_down(sky_k8s, kube):
    sky = sky_k8s
    launch(sky, "web", "--ports", 80)
    [service] = [item for item in kube.get("services")["items"] if item["spec"]["type"] == "LoadBalancer"]
    name = service["metadata"]["name"]
    with sky.start("status", "web", "--endpoint", 80) as waiting:
        kube.patch_status("service", name, {"loadBalancer": {"ingress": [{"hostname": "lb.test"}]}})
        assert waiting.stdout.read() == b"lb.test:80\n"
    launch(sky, "web", "--ports", 8080)
    assert sky.run("status", "web", "--endpoints").out == "80: lb.test:80\n8080: lb.test:8080\n"
    assert [port["port"] for port in kube.get("service", name)["spec"]["ports"]] == [80, 8080]
    assert "does not expose port 81" in sky.run("status", "web", "--endpoint", 81, code=1).err

    launch(sky, "direct", "--ports", 80, "--config", "kubernetes.ports=podip")
    address = sky.run("status", "direct", "--ip").out.strip()
    assert sky.json("status", "direct", "--endpoints")[0]["endpoint"] == f"{address}:80"
    sky.run("down", "-y", "--all")
    assert kube.names() == []


def test_an_idle_cluster_causes_no_requests(sky_k8s, kube):
    sky = sky_k8s
    with Relay(kube) as relay:
        sky.env["KUBECONFIG"] = str(relay.kubeconfig)
        launch(sky, "c", num_nodes=2, run="true")
        assert any("watch=" in path for _, path in relay.requests)
        relay.requests.clear()
        for _ in range(4):
            threading.Event().wait(3)  # the claim is about a stretch of time
            assert sky.statuses() == {"c": "UP"}
        assert [path for _, path in relay.requests if "watch=" not in path] == []
        sky.run("down", "-y", "c")


def test_gpus_list(sky_k8s, kube):
    sky, labels = sky_k8s, {"skypilot.co/accelerator": "a10", "test": kube.name}
    status = {"allocatable": {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "2"}}
    node = thing("Node", kube.name, spec={"unschedulable": True}, status=status)
    node["metadata"]["labels"] = labels
    kube.apply(node, verb="create")
    launch(sky, "c", "--gpus", "L4:1", run="true")

    [l4] = sky.json("gpus", "list", "l4")
    assert (l4["name"], l4["infra"], l4["total"]) == ("L4", f"kubernetes/{kube.context}", 4)
    assert l4["free"] <= 3 and l4["nodes"][0]["address"]
    [row] = [
        line.split() for line in sky.run("show-gpus", "--infra", "k8s").out.splitlines() if kube.name in line
    ]
    assert row[2:] == ["A10", "2", "0", "-", "NOT_READY,", "CORDONED"]
    assert "No node has L4:8" in sky.run("gpus", "list", "L4:8").out
    assert "L4:x" in sky.run("gpus", "list", "L4:x", code=1).err

    only = ("--config", f"kubernetes.allowed_nodes.label_selector.test={kube.name}")
    assert "has a label already" in sky.run("gpus", "label", *only).out
    kube.kubectl("label", "node", kube.name, "skypilot.co/accelerator-")
    failed = sky.run("gpus", "label", *only, "--config", f"kubernetes.system_namespace={kube.name}", code=1)
    assert f"{kube.name}: not labelled" in failed.out and "1 of 1 node could not" in failed.err
