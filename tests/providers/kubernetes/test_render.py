import math
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skyhop.placement.plan import MountPoint
from skyhop.providers import base
from skyhop.providers.kubernetes import gpus, ownership
from skyhop.providers.kubernetes.client.objects import literal
from skyhop.providers.kubernetes.pod import manifest
from skyhop.providers.kubernetes.resolved_config import KubePlan
from skyhop.spec.errors import InvalidRequest
from tests.providers.kubernetes.plans import NON_ROOT, ephemeral, main, plan_for
from tests.providers.kubernetes.stand_ins import node

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


async def test_abilities(mocked):
    has = (
        base.HasPorts,
        base.HasVolumes,
        base.Validates,
        base.SuppliesMountPoints,
        base.ListsAccelerators,
    )
    assert all(isinstance(mocked.provider, p) for p in (*has, base.LabelsAccelerators, base.PrintsManifests))
    assert not isinstance(mocked.provider, base.Stoppable)


async def test_the_usual_launch_is_one_plain_pod(mocked):
    plan = await plan_for(mocked, cpus=2, memory_gb=0.5, mount_points=(MountPoint("/data", True),))
    (pod,) = mocked.provider.render(plan)
    spec = pod["spec"]
    assert not mocked.provider.supplies_mount_points(plan) and "initContainers" not in spec
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert spec["containers"][0]["resources"] == {"requests": {"cpu": "2", "memory": "512Mi"}}


async def test_custom_metadata_goes_on_every_object_but_cannot_take_ownership(mocked, server):
    custom = {"labels": {"team": "a", ownership.INSTALLATION: "theirs"}, "annotations": {"note": "b"}}
    ingress = {"class_name": "traefik", "annotations": {"strip": "{prefix}"}}
    server.objects["ingressclasses"] = [
        {"metadata": {"name": "traefik"}, "spec": {"controller": "traefik.io/ingress-controller"}}
    ]
    access = server.access(
        custom_metadata=custom, ports="ingress", ingress=ingress, remote_identity="SERVICE_ACCOUNT"
    )
    volumes = (ephemeral("/d", access_mode="ReadWriteMany"),)
    plan = await plan_for(mocked, access, nodes=2, resources={"ports": ("80",)}, volumes=volumes, name="7up")
    objects = mocked.provider.render(plan)
    assert " ".join(item["kind"] for item in objects) == (
        "ServiceAccount Role RoleBinding PersistentVolumeClaim Service Service Middleware Ingress Pod Pod"
    )
    for meta in (item["metadata"] for item in objects):
        assert (meta["labels"]["team"], meta["annotations"]["note"]) == ("a", "b")
        assert meta["labels"][ownership.INSTALLATION] == plan.installation
    assert objects[4]["metadata"]["name"][0].isalpha()
    assert objects[7]["metadata"]["annotations"]["strip"] == f"/skyhop/default/{plan.backend_name}"


async def test_pod_config_patches_the_main_container_but_not_what_skyhop_needs(mocked, server):
    patch = {"name": "ray-node", "command": ["x"], "image": "mine", "env": [{"name": "A", "value": "$(B)"}]}
    config = {
        "metadata": {"labels": {ownership.RANK: "9"}},
        "spec": {
            "restartPolicy": "Always",
            "serviceAccountName": "me",
            "containers": [patch, {"name": "side"}],
        },
    }
    plan = await plan_for(mocked, server.access(pod_config=config))
    (pod,) = mocked.provider.render(plan)
    first, second = pod["spec"]["containers"]
    assert (first["image"], first["imagePullPolicy"], first["command"]) == ("mine", "Always", ["sh"])
    assert first["env"][-1] == {"name": "A", "value": "$(B)"} and second == {"name": "side"}
    assert (pod["spec"]["restartPolicy"], pod["metadata"]["labels"][ownership.RANK]) == ("Never", "0")
    assert pod["spec"]["automountServiceAccountToken"]
    warnings = " ".join((await mocked.provider.prepare(plan)).warnings)
    assert "spec.restartPolicy" in warnings and "main container's command" in warnings


@pytest.mark.parametrize(
    "config",
    [
        {"spec": None},
        {"spec": {"securityContext": "root"}},
        {"spec": {"affinity": ["x"]}},
        {"spec": {"initContainers": "x", "securityContext": NON_ROOT}},
        main(volumeMounts=[{"name": "no-path"}], securityContext=NON_ROOT),
    ],
)
async def test_a_misshapen_pod_config_is_an_error_and_not_a_crash(mocked, server, config):
    access = server.access(pod_config=config, allowed_nodes={"names": ["n1"]})
    with pytest.raises(InvalidRequest, match="pod_config"):
        await plan_for(mocked, access, mount_points=(MountPoint("/a", True),), volumes=(ephemeral("/d"),))


async def test_node_requirements_narrow_each_other(mocked, server):
    addresses = {"InternalIP": "10.0.0.2"}
    server.objects["nodes"] = [
        node("n2", {"skypilot.co/accelerator": "l4"}, addresses=addresses, **{"nvidia.com/gpu": "1"})
    ]
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    config = {
        "spec": {
            "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}}
        }
    }
    access = server.access(
        pod_config=config, allowed_nodes={"label_selector": {"pool": "x"}, "ips": ["10.0.0.2"]}
    )
    (pod,) = mocked.provider.render(await plan_for(mocked, access, gpus=("L4", 1)))
    terms = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    values = [[rule["values"][0] for rules in term.values() for rule in rules] for term in terms]
    assert values == [["a", "l4", "x"], ["a", "l4", "n2"]]


async def test_a_run_duration_without_a_queue_is_said_to_be_ignored(mocked, server):
    plan = await plan_for(mocked, server.access(dws={"enabled": True, "max_run_duration": 30}))
    assert "max_run_duration is ignored" in (await mocked.provider.prepare(plan)).warnings[0]


async def test_queues_priorities_and_limits(mocked, server):
    dws = {"enabled": True, "max_run_duration": "2h"}
    access = server.access(
        quota={"queue": "q"},
        kueue={"local_queue_name": "no"},
        dws=dws,
        priority_class="low",
        set_pod_resource_limits=2,
    )
    plan = await plan_for(mocked, access, nodes=3, cpus=1, memory_gb=1, resources={"disk_size": 5})
    pod = mocked.provider.render(plan)[-1]
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    assert (labels["kueue.x-k8s.io/queue-name"], labels["kueue.x-k8s.io/pod-group-name"]) == (
        "q",
        plan.backend_name,
    )
    assert annotations["kueue.x-k8s.io/pod-group-total-count"] == "3"
    assert annotations["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] == "7200"
    assert pod["spec"]["priorityClassName"] == "low"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {
        "cpu": "2",
        "memory": "2Gi",
        "ephemeral-storage": "10Gi",
    }


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        ({}, 12),
        ({"provision_timeout": -1}, math.inf),
        ({"autoscaler": "karpenter"}, 900),
        ({"quota": {"queue": "q"}}, 86400),
    ],
)
async def test_time_to_schedule(mocked, server, config, seconds):
    plan = await plan_for(mocked, server.access(**config), nodes=11)
    assert manifest.pending_timeouts(KubePlan(plan)).scheduling_s == seconds


@pytest.mark.parametrize(
    ("image", "policy"),
    [
        ("a", "Always"),
        ("a:latest", "Always"),
        ("host:5000/a", "Always"),
        ("a:1", "IfNotPresent"),
        ("a@sha256:0", "IfNotPresent"),
    ],
)
def test_pull_policy(image, policy):
    assert manifest.pull_policy(image) == policy


@settings(derandomize=True, max_examples=200, database=None)
@given(st.text() | st.text("$()a"))
def test_any_text_survives_labels_and_expansion(text):
    assert re.fullmatch(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", ownership.label_value(text), re.ASCII)
    assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", ownership.dns_name(text, text))
    assert re.sub(r"\$(\$|\([^)]*\))", lambda m: "$" if m[1] == "$" else "expanded", literal(text)) == text


async def test_rbac_options(mocked, server):
    def kinds(**options):
        return [item["kind"] for item in mocked.provider.manifest("rbac", server.access(), options)]

    assert kinds() == ["ServiceAccount", "Role", "RoleBinding"]
    assert kinds(group="ml", nodes=True) == ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"]
    with pytest.raises(InvalidRequest, match="not a Kubernetes name"):
        kinds(namespace="A b")
    with pytest.raises(InvalidRequest, match="no RBAC option 'volume'"):
        kinds(volume=True)


def test_the_labelling_probe_reports_the_first_gpu(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4; echo NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    script = gpus.PROBE.replace("/dev/termination-log", "answer")
    subprocess.run(["sh", "-c", script], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, cwd=tmp_path, check=True)
    assert (tmp_path / "answer").read_text() == "NVIDIA L4\n"
