"""Volumes, mount points and what a pod is given, on the real cluster."""

import pytest

from skyhop.placement.plan import MountPoint, VolumeMount
from skyhop.providers.base import Phase
from skyhop.spec.errors import (
    InvalidRequest,
    VolumeInUseError,
    VolumeNotFoundError,
    VolumeTopologyConflictError,
)
from skyhop.spec.types import VolumeSpec
from tests.providers.kubernetes.plans import NON_ROOT, ephemeral, main, plan_for, shell
from tests.waiting import eventually

pytestmark = pytest.mark.lab


@pytest.fixture
def storage_class(kube):
    """With one volume of its own, since the lab does not reuse those that were released."""
    folder = kube.folder / "disk"
    folder.mkdir()
    folder.chmod(0o777)
    meta = {"metadata": {"name": kube.name}}
    spec = {
        "storageClassName": kube.name,
        "capacity": {"storage": "2Gi"},
        "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
        "hostPath": {"path": str(folder)},
    }
    kube.apply(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "provisioner": "kubernetes.io/no-provisioner",
        }
        | meta,
        {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec} | meta,
    )
    return kube.name


async def test_restricted_pod_gets_writable_mount_points_that_keep_the_images_files(bench, kube):
    kube.kubectl("label", "namespace", kube.name, "pod-security.kubernetes.io/enforce=restricted")
    security = NON_ROOT | {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    odd = "/new/a b/$(HOME) é'"
    folders, files = ("/etc", "/etc/deep/er", odd, "/dev/shm/in"), ("/conf/app.ini", "/bin/zcat")
    points = (*(MountPoint(path, True) for path in folders), *(MountPoint(path, False) for path in files))
    plan = await plan_for(bench, kube.access(pod_config=main(securityContext=security)), mount_points=points)
    assert bench.provider.supplies_mount_points(plan)
    await bench.running(plan)
    assert (
        await shell(bench, plan, "head -c 6 /etc/passwd; test -s /bin/zcat; test -s /etc/hosts") == "root:x"
    )
    await shell(
        bench, plan, "echo >>/etc/passwd; mkdir -p /etc/deep/er /dev/shm/in; echo >/conf/app.ini; ! touch /x"
    )
    assert (await bench.run(plan, "touch", f"{odd}/file")).code == 0


async def test_what_a_node_is_given(bench):
    plan = await plan_for(bench, nodes=2)
    nodes = await bench.running(plan)
    assert await shell(bench, plan, "echo $NVIDIA_VISIBLE_DEVICES; test ! -e /var/run/secrets") == "void"
    assert int(await shell(bench, plan, "df -k /dev/shm | awk 'END { print $2 }'")) > 2**20
    leader = await shell(
        bench, plan, "tr '\\0' '\\n' </proc/1/environ | sed -n s/^SKYHOP_NODE_LEADER=//p", rank=1
    )

    async def head_resolves():
        return nodes[0].ip.encode() in (await bench.run(plan, "nslookup", "-type=a", leader, rank=1)).stdout

    await eventually(head_resolves, 20)
    await shell(bench, plan, f"echo 0 jobs down >{nodes[1].root}/autostop", rank=1)
    await bench.retire(plan, nodes[0].root)
    await bench.until(plan, lambda nodes: nodes[1].phase is Phase.EXITED)


async def test_life_of_a_named_volume(bench, kube, storage_class):
    provider = bench.provider
    spec = VolumeSpec(
        "My_Data", "k8s-pvc", size_gb=1, labels={"a": "b"}, config={"storage_class_name": storage_class}
    )
    volume = await provider.prepare_volume(spec, kube.access())
    assert kube.names() == []
    await provider.ensure_volume(volume)
    await provider.ensure_volume(volume)
    mounts = (VolumeMount("/data", volume.spec, volume), VolumeMount("~/sub", volume.spec, volume, "sub"))
    with pytest.raises(InvalidRequest, match="ReadWriteOnce, so 2 nodes cannot share it"):
        await plan_for(bench, nodes=2, volumes=mounts)
    with pytest.raises(VolumeTopologyConflictError, match=kube.name):
        await plan_for(bench, kube.access(namespace="default"), volumes=mounts)

    first = await plan_for(bench, volumes=mounts, name="first")
    root = (await bench.running(first))[0].root
    await shell(bench, first, f"echo kept >{provider.volume_links(first)['sub']}/file")
    state = await provider.observe_volume(volume)
    assert (state.ready, state.size_gb, state.used_by_clusters) == (True, 2, ["first"])
    await bench.prepare(first)
    with pytest.raises(VolumeInUseError, match="in use by cluster 'first' of user \"zoë o'brien\""):
        await plan_for(bench, volumes=mounts)
    with pytest.raises(VolumeInUseError):
        await provider.delete_volume(volume)

    await bench.retire(first, root)
    kube.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod", first.node_name(0))
    second = await plan_for(bench, volumes=mounts)
    await bench.running(second)
    assert await shell(bench, second, "cat /data/sub/file") == "kept"
    for plan in (first, second):
        await bench.remove(plan)
    assert kube.names() == [f"persistentvolumeclaim/{volume.name_on_backend}"]
    await eventually(lambda: provider.delete_volume(volume))
    assert kube.names() == []
    assert "does not exist" in (await provider.observe_volume(volume)).reason


async def test_existing_claim_is_registered_and_never_deleted(bench, kube, storage_class):
    provider = bench.provider
    existing = VolumeSpec("theirs", "k8s-pvc", use_existing=True)
    with pytest.raises(VolumeNotFoundError, match="no claim 'theirs'"):
        await provider.prepare_volume(existing, kube.access())
    with pytest.raises(InvalidRequest, match=r"no storage class 'fast'.*standard"):
        await provider.prepare_volume(
            VolumeSpec("v", "k8s-pvc", size_gb=1, config={"storage_class_name": "fast"}), kube.access()
        )
    spec = {
        "storageClassName": storage_class,
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": "2Gi"}},
    }
    meta = {"name": "theirs-1a2b", "labels": {"skypilot-name": "theirs"}}
    kube.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec})
    volume = await provider.prepare_volume(existing, kube.access())
    assert (volume.name_on_backend, volume.spec.size_gb) == ("theirs-1a2b", 2)
    assert volume.spec.config["access_mode"] == "ReadWriteMany"
    await provider.ensure_volume(volume)
    assert await provider.delete_volume(volume)
    assert kube.names() == ["persistentvolumeclaim/theirs-1a2b"]


async def test_ephemeral_volume_is_shared_and_goes_with_its_cluster(bench, kube, storage_class):
    mount = ephemeral("/scratch", storage_class_name=storage_class, access_mode="ReadWriteMany")
    plan = await plan_for(bench, nodes=2, volumes=(mount,))
    await bench.running(plan)
    await shell(bench, plan, "echo shared >/scratch/file")
    assert await shell(bench, plan, "cat /scratch/file", rank=1) == "shared"
    await bench.remove(plan)
    assert kube.names() == []


async def test_host_path_is_emptied_on_request(bench, kube):
    folder = kube.folder / "on-nodes"
    spec = VolumeSpec("cache", "k8s-hostpath", config={"host_path": str(folder), "cleanup_on_deletion": True})
    volume = await bench.provider.prepare_volume(spec, kube.access())
    await bench.provider.ensure_volume(volume)
    plan = await plan_for(bench, volumes=(VolumeMount("/cache", volume.spec, volume),))
    await bench.running(plan)
    await shell(bench, plan, "touch /cache/a /cache/.b")
    assert len(list(folder.iterdir())) == 2  # the lab's nodes share this machine's files
    assert (await bench.provider.observe_volume(volume)).used_by_pods == [plan.node_name(0)]
    await bench.remove(plan)
    assert await bench.provider.delete_volume(volume)
    assert list(folder.iterdir()) == []
