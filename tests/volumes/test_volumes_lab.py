"""Volumes through the command line, on the real cluster."""

import os
import signal
import subprocess
import sys

import pytest

from tests.kubernetes_e2e.cluster import SMALL, add_storage, launch, thing
from tests.kubernetes_e2e.relay import Relay
from tests.trees import fill
from tests.waiting import until

pytestmark = pytest.mark.lab


def apply(sky, name, *flags, code=0, **fields):
    file = sky.task("volume.yaml", name=name, **{"type": "k8s-pvc"} | fields)
    return sky.run("volumes", "apply", "-y", file, *flags, code=code)


def listed(sky, *flags):
    return {volume["name"]: volume for volume in sky.json("volumes", "ls", *flags)}


def test_life_of_a_named_volume(sky_k8s, kube):
    sky, config = sky_k8s, {"storage_class_name": add_storage(kube)}
    assert "Volume data is READY" in apply(sky, "data", size="1Gi", config=config).out
    assert "It keeps its size" in apply(sky, "data", "--size", "5", size="1Gi", config=config).err
    mounts = {"/data": "data", "~/my ckpt": {"name": "data", "sub_path": "run/1"}}
    launch(sky, "first", volumes=mounts, run="echo kept >~/'my ckpt'/file")

    data = listed(sky)["data"]
    assert (data["status"], data["usedby_clusters"], data["region"]) == ("IN_USE", ["first"], kube.context)
    assert [f"pod/{pod}" for pod in data["usedby_pods"]] == kube.names("pods")
    assert "in use by cluster first of user tester" in launch(sky, "second", code=1, volumes=mounts).err
    assert "in use by cluster first" in sky.run("volumes", "delete", "-y", "--purge", "data", code=1).err
    assert sky.statuses() == {"first": "UP"}
    launch(sky, "first", volumes=mounts, run="test -s /data/run/1/file")

    # A holder that went while the server was off does not count.
    sky.kill_server()
    kube.kubectl("delete", "pods", "--all", "--grace-period=1")
    assert "kept" in launch(sky, "second", volumes={"/d": "data"}, run="cat /d/run/1/file").out
    sky.run("down", "-y", "second")
    assert kube.names() == [f"persistentvolumeclaim/{data['name_on_cloud']}"]
    assert "READY" in sky.run("volumes", "ls", "-v").out
    sky.run("volumes", "delete", "-y", "d*")
    assert kube.names() == [] and listed(sky) == {}


def test_registered_claim_and_a_foreign_pod(sky_k8s, kube):
    sky, resources = sky_k8s, {"requests": {"storage": "1Gi"}}
    assert "no claim 'theirs'" in apply(sky, "theirs", use_existing=True, code=1).err
    claim = {"storageClassName": add_storage(kube), "accessModes": ["ReadWriteOnce"], "resources": resources}
    pod = {
        "containers": [{"name": "c", "image": "lab/busybox:1"}],
        "schedulingGates": [{"name": "example.com/hold"}],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "theirs"}}],
    }
    kube.apply(thing("PersistentVolumeClaim", "theirs", spec=claim), thing("Pod", "stranger", spec=pod))
    kube.kubectl("label", "pvc", "theirs", "skypilot-name=alias")
    sky.run("volumes", "apply", "-y", "-n", "theirs", "--type", "k8s-pvc", "--use-existing")
    assert "already registered, as volume theirs" in apply(sky, "alias", use_existing=True, code=1).err

    assert "in use by pod stranger" in launch(sky, "c", code=1, volumes={"/d": "theirs"}).err
    assert "in use by pod stranger" in sky.run("volumes", "delete", "-y", "theirs", code=1).err
    theirs = listed(sky, "--refresh")["theirs"]
    assert (theirs["status"], theirs["usedby_pods"], theirs["size"]) == ("IN_USE", ["stranger"], "2")

    kube.patch_status("pod", "stranger", {"phase": "Succeeded"})
    assert "its data stay" in sky.run("volumes", "delete", "-y", "--all").err
    assert listed(sky) == {} and kube.names("pvc") == ["persistentvolumeclaim/theirs"]


def test_ephemeral_and_host_path_on_two_nodes(sky_k8s, kube):
    sky, folder = sky_k8s, kube.folder / "on-nodes"
    assert "Kubernetes has no" in launch(sky, "c", code=1, volumes={"/h": {"host_path": str(folder)}}).err
    apply(sky, "cache", type="k8s-hostpath", config={"host_path": str(folder)})
    scratch = {
        "size": "1Gi",
        "config": {"storage_class_name": add_storage(kube), "access_mode": "ReadWriteMany"},
    }
    run = "touch /cache/$SKYPILOT_NODE_RANK ~/scratch/$SKYPILOT_NODE_RANK"
    launch(sky, "c", num_nodes=2, volumes={"/cache": "cache", "~/scratch": scratch}, run=run)
    for place in (folder, kube.folder / "disk"):  # the lab's nodes share this machine's files
        assert sorted(file.name for file in place.iterdir()) == ["0", "1"]
    assert {name: v["is_ephemeral"] for name, v in listed(sky).items()} == {
        "cache": False,
        "c:~/scratch": True,
    }
    sky.run("down", "-y", "c")
    assert kube.names() == [] and list(listed(sky)) == ["cache"]
    sky.run("volumes", "delete", "-y", "cache")
    assert len(list(folder.iterdir())) == 2


def test_nodes_that_share_a_volume_do_not_take_each_others_sync_for_a_jobs_work(sky_k8s, kube, tmp_path):
    config = {"storage_class_name": add_storage(kube), "access_mode": "ReadWriteMany"}
    names = [f"file{number}" for number in range(50)]
    for text in ("first", "second"):
        source = fill(tmp_path / "code", dict.fromkeys(names, text))
        launch(
            sky_k8s,
            "c",
            num_nodes=2,
            volumes={"/shared": {"size": "1Gi", "config": config}},
            file_mounts={"/shared/code": str(source)},
            run=f"cd /shared/code; [ {text} = second ] || for f in *; do printf job >$f; done",
        )
    found = [file.read_text() for file in (kube.folder / "disk/code").iterdir()]
    assert sorted(found) == ["job"] * len(names) + ["second"] * len(names)


def test_kill_during_apply_and_delete(sky_k8s, kube):
    sky = sky_k8s
    file = sky.task(name="data", type="k8s-pvc", size="1Gi", config={"storage_class_name": add_storage(kube)})
    with Relay(kube) as relay:
        sky.env["KUBECONFIG"] = str(relay.kubeconfig)
        for verb, command, left in (("POST", ("apply", file), ["data"]), ("DELETE", ("delete", "data"), [])):
            relay.hold = lambda method, path, verb=verb: method == verb and "dryRun" not in path
            with sky.start("volumes", *command, "-y") as waiting:
                until(lambda: relay.held)
                relay.hold = None
                relay.held.clear()
                os.kill(sky.home.address().pid, signal.SIGKILL)  # the waiting command starts another
                assert waiting.wait() == 0, waiting.stderr.read()
            assert list(listed(sky)) == left and len(kube.names("pvc")) == len(left)
        sky.run("api", "stop")


def test_only_one_of_two_racing_launches_gets_the_volume(sky_k8s, kube):
    sky = sky_k8s
    apply(sky, "data", size="1Gi", config={"storage_class_name": add_storage(kube)})
    file = sky.task(resources=SMALL, volumes={"/d": "data"})
    with sky.start("launch", "-y", "-c", "a", file) as a, sky.start("launch", "-y", "-c", "b", file) as b:
        assert sorted([a.wait(), b.wait()]) == [0, 1]
    assert len(sky.statuses()) == len(kube.names("pods")) == 1


SDK = """
import skyhop

for name in "ab":
    volume = skyhop.Volume(name, "k8s-hostpath", config={"host_path": "/srv/" + name})
    skyhop.get(skyhop.volumes.apply(volume))
print([(each["name"], each.cloud, str(each.status)) for each in skyhop.get(skyhop.volumes.ls(refresh=True))])
try:
    skyhop.get(skyhop.volumes.delete(["a", "absent", "b"]))
except skyhop.exceptions.VolumeNotFoundError:
    print(skyhop.get(skyhop.volumes.ls()))
"""


def test_sdk(sky_k8s):
    out = subprocess.check_output([sys.executable, "-c", SDK], env=sky_k8s.env, cwd=sky_k8s.cwd, text=True)
    assert out == "[('a', 'Kubernetes', 'READY'), ('b', 'Kubernetes', 'READY')]\n[]\n"


def test_a_managed_job_keeps_its_volume_until_it_ends(sky_k8s, kube):
    sky = sky_k8s
    apply(sky, "data", size="1Gi", config={"storage_class_name": add_storage(kube)})
    launch(sky, "holder", volumes={"/d": "data"})
    sky.run(
        "jobs", "launch", "-y", "-d", sky.task(resources=SMALL, volumes={"/d": "data"}, run="touch /d/ran")
    )
    assert "job 1" in sky.run("volumes", "delete", "-y", "data", code=1).err
    sky.run("down", "-y", "holder")
    until(lambda: listed(sky)["data"]["status"] == "READY", timeout=120, interval=0.5)
    assert (kube.folder / "disk" / "ran").exists()
