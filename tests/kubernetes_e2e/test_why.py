"""A cause reaches the status line while the launch waits, and `skyhop why` afterwards."""

import json

import pytest

from tests.kubernetes_e2e.cluster import SMALL, launch, thing
from tests.waiting import until

pytestmark = pytest.mark.lab


def test_a_wait_is_told_live_and_afterwards(sky_k8s, kube):
    sky, patient = sky_k8s, {"provision_timeout": -1}
    apart = [{"labelSelector": {"matchLabels": {"a": "b"}}, "topologyKey": "kubernetes.io/hostname"}]
    needy = {"spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}}
    unbound = {"/d": {"size": "1Gi", "config": {"storage_class_name": ""}}}
    greedy = {"spec": {"containers": [{"resources": {"requests": {"cpu": "900"}}}]}}
    cases = {
        "A volume is not bound yet": {"volumes": unbound, "config": {"kubernetes": patient}},
        "Too little CPU: asked for 900": {"config": {"kubernetes": patient | {"pod_config": greedy}}},
        "affinity": {"config": {"kubernetes": patient | {"pod_config": needy}}},
        "Cannot pull": {"resources": SMALL | {"image_id": "docker:localhost:1/absent:1"}},
    }
    for said, task in cases.items():
        with sky.start("launch", "-y", "-c", "c", sky.task(**{"resources": SMALL} | task)) as waiting:
            try:
                lines = []
                assert any(lines.append(line) or said.encode() in line for line in waiting.stderr), lines
                assert said in sky.json("why", "c")[0]["reason"]
                sky.run("down", "-y", "c")
                assert waiting.wait() == 1
            finally:
                waiting.kill()
        assert said in sky.run("why", "c").out
    assert kube.names() == []


def test_what_cannot_succeed_fails_with_its_cause(sky_k8s, kube):
    sky, no_shell = sky_k8s, {"spec": {"containers": [{"env": [{"name": "PATH", "value": "/nowhere"}]}]}}
    assert "has no shell" in launch(sky, "bare", code=1, config={"kubernetes": {"pod_config": no_shell}}).err
    kube.apply(thing("ResourceQuota", "small", spec={"hard": {"requests.cpu": "30m"}}))
    assert "exceeded quota: small" in launch(sky, "large", code=1, num_nodes=2).err
    sky.kill_server()
    assert "has no shell" in sky.run("why", "bare").out
    assert "exceeded quota: small" in sky.run("why", "large").out
    assert kube.names() == []


def test_an_eviction_is_told(sky_k8s, kube):
    sky = sky_k8s
    launch(sky, "c", "-d", run="sleep 600")
    name = kube.get("pods")["items"][0]["metadata"]["name"]
    path = f"/api/v1/namespaces/{kube.name}/pods/{name}/eviction"
    kube.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(thing("Eviction", name, "policy/v1")))
    until(lambda: sky.json("why", "c")[0]["status"] == "GONE")
    assert "Evicted from node" in sky.run("why", "c").out.splitlines()[-1]


def test_timeline(sky_k8s):
    sky = sky_k8s
    launch(sky, "c", "--timeline", "launch.json", workdir=".", run="true")
    sky.run("why", "c", "--timeline", "why.json")
    for file in ("launch.json", "why.json"):
        events = json.loads((sky.cwd / file).read_text())["traceEvents"]
        bars = [event for event in events if event["ph"] == "X"]
        assert all(isinstance(bar["ts"], int) and bar["dur"] >= 0 for bar in bars)
        assert {bar["tid"] for bar in bars} == {event["tid"] for event in events if event["ph"] == "M"}
        spans = {bar["name"] for bar in bars if bar["cat"] == "span"}
        assert spans >= {"choose a place", "create nodes", "copy files", "submit the job"}
        assert any(name.startswith("wait") for name in spans), spans
        assert any(bar["cat"] == "phase" for bar in bars)
