"""A pod is used before the kubelet has reported on it."""

import pytest

from skyhop.providers.kubernetes import tracker
from tests.providers.kubernetes.plans import main, plan_for, shell

pytestmark = pytest.mark.lab


async def test_a_pod_tells_its_address_itself(bench, kube, monkeypatch):
    slim = tracker._slim_pod
    monkeypatch.setattr(tracker, "_slim_pod", lambda pod: slim(pod) | {"status": {"phase": "Pending"}})
    monkeypatch.setattr(tracker.head_start, "_LIMIT_S", 60)
    plan = await plan_for(bench, kube.access())
    node = (await bench.running(plan))[0]
    kube.kubectl("wait", "--for=condition=Ready", "pod", plan.node_name(0))
    assert node.ip == kube.get("pod", plan.node_name(0))["status"]["podIP"]


async def test_a_hook_is_waited_for(bench, kube):
    hook = {"exec": {"command": ["sh", "-c", "sleep 1; echo done >/tmp/hook"]}}
    plan = await plan_for(bench, kube.access(pod_config=main(lifecycle={"postStart": hook})))
    await bench.running(plan)
    assert "done" in await shell(bench, plan, "cat /tmp/hook")
