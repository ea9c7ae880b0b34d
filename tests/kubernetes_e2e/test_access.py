"""Rights, contexts and dry runs, through the command line."""

import json
import os
import socket

import pytest
import yaml

from tests.kubernetes_e2e.cluster import SMALL, add_storage, launch, thing

pytestmark = pytest.mark.lab


def act_as(sky, kube, *flags):
    """Applies what `skyhop k8s rbac` prints, and becomes its account."""
    kube.apply(*yaml.safe_load_all(sky.run("k8s", "rbac", *flags).out))
    sky.env["KUBECONFIG"] = str(kube.write_kubeconfig("limited", user={"token": kube.token("skyhop")}))


def test_main_flows_with_exactly_the_printed_rights(sky_k8s, kube):
    sky, storage = sky_k8s, {"storage_class_name": add_storage(kube)}
    admin = sky.env["KUBECONFIG"]
    act_as(sky, kube)
    (sky.cwd / "note").write_text("hello")
    assert "hello" in launch(sky, "c", num_nodes=2, workdir=".", setup="true", run="cat note").out
    sky.run("exec", "c", "-d", "sleep 600")
    sky.run("cancel", "-y", "c", 2)
    assert sky.job_statuses("c") == {1: "SUCCEEDED", 2: "CANCELLED"}
    sky.run("autostop", "c", "--down", "-i", 30)
    assert "hello" in sky.run("logs", "c", 1).out
    sky.run("down", "-y", "c")
    assert kube.names() == []

    [check] = sky.json("check", "k8s")
    assert check["status"] == "enabled"
    assert {finding["fix"].split()[-1] for finding in check["findings"]} >= {"--volumes`.", "--nodes`."}
    assert "k8s rbac --jobs" in sky.run("jobs", "launch", "-y", "--cpus", 0.01, "true").err
    assert "k8s rbac --nodes" in sky.run("gpus", "list", code=1).err
    volume = sky.task("volume.yaml", name="data", type="k8s-pvc", size="1Gi", config=storage)
    assert "persistentvolumeclaims" in sky.run("volumes", "apply", "-y", volume, code=1).err
    assert sky.json("volumes", "ls") == []

    sky.env["KUBECONFIG"] = admin
    act_as(sky, kube, "--volumes", "--ports", "--nodes", "--jobs")
    assert not [f for f in sky.json("check", "k8s")[0]["findings"] if "Missing rights" in f["problem"]]
    assert "even while the server is off" in sky.run("jobs", "launch", "-y", "--cpus", 0.02, "true").err
    sky.run("volumes", "apply", "-y", volume)
    launch(sky, "c", resources={"ports": 80}, volumes={"/d": "data"}, run="touch /d/file")
    assert sky.json("gpus", "list")[0]["free"] is not None
    sky.run("down", "-y", "c")
    sky.run("volumes", "delete", "-y", "data")
    assert kube.names() == []


def test_check_lists_every_missing_right_at_once(sky_k8s, kube):
    kube.apply(thing("ServiceAccount", "nobody"))
    sky_k8s.env["KUBECONFIG"] = str(kube.write_kubeconfig("none", user={"token": kube.token("nobody")}))
    out = sky_k8s.run("check", "k8s", code=1).out
    for needed in (
        "Kubernetes: disabled",
        "on pods;",
        "pods/exec",
        "events",
        "services",
        "nodes (cluster-wide)",
    ):
        assert needed in out
    assert out.count("Missing rights") == out.count(f"k8s rbac --namespace {kube.name}")


def test_failover_past_a_silent_context_and_one_that_refuses(sky_k8s, kube):
    sky = sky_k8s
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = {"server": f"https://127.0.0.1:{silent.getsockname()[1]}"}
        files = [
            kube.write_kubeconfig("a", context="dead", cluster=dead),
            kube.write_kubeconfig("b", context="full"),
            kube.write_kubeconfig("c", context="good"),
        ]
        sky.env["KUBECONFIG"] = os.pathsep.join(map(str, files))
        nowhere = {"pod_config": {"spec": {"nodeSelector": {"pool": "nowhere"}}}}
        contexts = {"allowed_contexts": ["dead", "full", "good"], "context_configs": {"full": nowhere}}
        sky.configure(kubernetes={"default_image": "lab/debian:1"} | contexts)
        launch(sky, "c", run="true")
        assert sky.json("status")[0]["infra"].endswith("good")
        assert "pool=nowhere" in sky.run("why", "c").out
        assert len(kube.names("pods")) == 1

        listed = sky.run("gpus", "list", "-o", "json")
        assert {each["infra"] for each in json.loads(listed.out)} == {"kubernetes/full", "kubernetes/good"}
        assert "Warning: kubernetes/dead" in listed.err


def test_a_record_keeps_its_context_and_namespace(sky_k8s, kube):
    sky = sky_k8s
    launch(sky, "c", run="true")
    config = kube.config()
    config["contexts"][0]["context"]["namespace"] = f"{kube.name}-not"
    config["contexts"].append({"name": "other", "context": config["contexts"][0]["context"]})
    kube.kubeconfig.write_text(json.dumps(config | {"current-context": "other"}))
    sky.kill_server()
    assert "still here" in sky.run("exec", "c", "echo still here").out
    assert sky.json("status", "-r")[0]["infra"].endswith(kube.context)
    sky.run("down", "-y", "c")
    kube.write_kubeconfig("kubeconfig")
    assert kube.names() == []


def test_dry_run_prints_what_kubectl_accepts_and_the_server_judges_it(sky_k8s, kube):
    sky, scratch = sky_k8s, {"size": "1Gi", "config": {"access_mode": "ReadWriteMany"}}
    file = sky.task(
        resources=SMALL | {"ports": 80}, num_nodes=2, volumes={"/s": scratch}, secrets={"KEY": "hush"}
    )
    marked = ("--config", "kubernetes.custom_metadata.labels.team=a")
    printed = sky.run("launch", "--dryrun", file, *marked).out
    objects = list(yaml.safe_load_all(printed))
    assert {item["kind"] for item in objects} == {"Pod", "Service", "PersistentVolumeClaim"}
    assert all(item["metadata"]["labels"]["team"] == "a" for item in objects) and "hush" not in printed
    accepted = kube.kubectl("create", "--dry-run=server", "-f", "-", stdin=printed)
    assert len(accepted.splitlines()) == len(objects)

    kube.kubectl("label", "namespace", kube.name, "pod-security.kubernetes.io/enforce=restricted")
    assert "violates PodSecurity" in sky.run("launch", "--dryrun", file, code=1).err
    assert kube.names() == [] and sky.statuses() == {}
