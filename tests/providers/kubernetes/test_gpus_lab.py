"""Extra nodes here are only objects, and cordoned, so that nothing else is ever placed on them."""

import asyncio
from datetime import UTC, datetime

import pytest

from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.pod import helper_pod
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest
from tests.providers.kubernetes.plans import plan_for
from tests.providers.kubernetes.stand_ins import node
from tests.waiting import until

pytestmark = pytest.mark.lab


def add_node(kube, suffix, labels, **fields):
    item = node(f"{kube.name}-{suffix}", labels | {"test": kube.name}, spec={"unschedulable": True}, **fields)
    item["status"]["conditions"][0]["lastHeartbeatTime"] = datetime.now(UTC).strftime("%FT%TZ")
    kube.apply({"apiVersion": "v1", "kind": "Node"} | item, verb="create")
    return item["metadata"]["name"]


async def test_inventory(bench, kube):
    tpu = {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v5p-slice",
        "cloud.google.com/gke-tpu-topology": "2x2x2",
    }
    addresses = {"InternalIP": "172.30.0.201", "ExternalIP": "172.30.0.202"}
    sliced = add_node(kube, "tpu", tpu, ready=False, addresses=addresses, **{"google.com/tpu": "4"})
    plan = await plan_for(bench, gpus=("H100-80GB", 1))
    await bench.running(plan)
    assert kube.get("pod", plan.node_name(0))["spec"]["nodeName"] == "node1"

    nodes = {item.name: item for item in (await bench.provider.accelerators(kube.access(), None)).nodes}
    real, marked = nodes["node1"], nodes[sliced]
    assert (real.accelerator, real.total, real.address, real.ready) == ("H100-80GB", 4, "172.30.0.11", True)
    assert real.free <= 3
    assert (marked.multi_host_tpu, marked.cordoned, marked.ready, marked.free) == (True, True, False, 0)
    assert marked.address == "172.30.0.202"


async def test_labelling(bench, kube):
    """The test plays the kubelet, since no node has a driver to ask."""
    good, bad = (add_node(kube, suffix, {}, **{"nvidia.com/gpu": "2"}) for suffix in ("a", "b"))
    access = kube.access(system_namespace=kube.name, allowed_nodes={"label_selector": {"test": kube.name}})
    assert any(
        "skyhop gpus label" in finding.fix for finding in (await bench.provider.check(access)).findings
    )

    def kubelet():
        for pod in until(lambda: len(pods := kube.get("pods")["items"]) == 2 and pods):
            works = pod["spec"]["nodeName"] == good
            end = (
                {"exitCode": 0, "message": "NVIDIA A100-SXM4-80GB\n"}
                if works
                else {"exitCode": 1, "message": "no driver"}
            )
            state = {"name": "label", "image": "x", "imageID": "x", "ready": False, "restartCount": 0}
            status = {
                "phase": "Succeeded" if works else "Failed",
                "containerStatuses": [state | {"state": {"terminated": end}}],
            }
            kube.patch_status("pod", pod["metadata"]["name"], status)

    playing = asyncio.create_task(asyncio.to_thread(kubelet))
    lines = []
    with pytest.raises(InvalidRequest, match="1 of 2 nodes could not be labelled"):
        async for line in bench.provider.label_accelerators(access, None):
            lines.append(line)
    await playing
    assert f"{good}: A100-80GB (NVIDIA A100-SXM4-80GB)" in lines
    assert any(line.startswith(f"{bad}: not labelled") and "no driver" in line for line in lines)
    assert kube.get("node", good)["metadata"]["labels"]["skypilot.co/accelerator"] == "a100-80gb"
    assert kube.names() == []
    assert "Removed 0" in "".join(
        [line async for line in bench.provider.label_accelerators(access, None, True)]
    )


async def test_an_errand_that_is_run_again_at_once_gets_its_own_answer(kube):
    api = KubeApi(lambda: kubeconfig.resolve(kube.access().env, kube.context))
    settings = KubeSettings(default_image="lab/busybox:1")
    try:
        for word in ("first", "second"):
            script = f"echo {word} >/dev/termination-log"
            pod = helper_pod.render("test", kube.name, settings, "label", "node1", script, {})
            assert await helper_pod.run(api, pod) == word
    finally:
        await api.close()
