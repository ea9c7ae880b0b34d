"""Lists a context's accelerators, and labels the nodes whose GPUs have no name."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping

from skyhop.providers.kubernetes import accelerators, ownership
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import NAMESPACE, NODE, RUNTIME_CLASS, Json
from skyhop.providers.kubernetes.connections import KubeConnection
from skyhop.providers.kubernetes.kube_nodes import UNLABELLED, KubeNode, list_nodes, list_usage
from skyhop.providers.kubernetes.pod import helper_pod
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.accelerators import product_name
from skyhop.spec.errors import AccessDenied, InvalidRequest, ProviderError
from skyhop.wire.gpus import NodeInventory, RegionInventory

_PURPOSE = "label"
_AT_ONCE = 16
PROBE = """\
PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
export LD_LIBRARY_PATH
name=$(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null) ||
  name=$(cat /sys/class/drm/card*/device/product_name 2>/dev/null)
[ -n "$name" ] || { echo "Neither nvidia-smi nor the amdgpu driver names a GPU."; exit 1; }
echo "$name" | head -n 1 >/dev/termination-log
"""


async def _machines(api: KubeApi, settings: KubeSettings) -> list[KubeNode]:
    machines = await list_nodes(api)
    if machines is None:
        raise AccessDenied(
            f"You may not list the nodes of Kubernetes context {api.name!r}. Tasks can still ask for "
            "accelerators by name. To see them, have an administrator apply the output of `skyhop k8s rbac "
            "--nodes`."
        )
    return sorted((m for m in machines if m.allowed_by(settings.allowed_nodes)), key=lambda m: m.name)


async def inventory(api: KubeApi, settings: KubeSettings, env: Mapping[str, str]) -> RegionInventory:
    machines = await _machines(api, settings)
    usage = await list_usage(api) if any(machine.resource(env) for machine in machines) else {}
    nodes = []
    for machine in machines:
        resource = machine.resource(env) or ""
        total = int(machine.allocatable.get(resource, 0))
        held = None if usage is None else int(usage.get(machine.name, {}).get(resource, 0))
        nodes.append(
            NodeInventory(
                name=machine.name,
                accelerator=machine.marking.name if machine.marking else None,
                total=total,
                free=None if held is None else max(0, total - held) if machine.usable else 0,
                address=next(iter(machine.addresses), None),
                cordoned=machine.cordoned,
                ready=machine.ready,
                multi_host_tpu=machine.multi_host_tpu,
            )
        )
    notes = []
    if usage is None:
        notes.append(
            "Free counts need the right to list the pods of all namespaces (`skyhop k8s rbac --nodes`)."
        )
    if any(node.total and not node.accelerator for node in nodes):
        notes.append(UNLABELLED)
    if settings.autoscaler:
        notes.append(f"The {settings.autoscaler} autoscaler may add nodes that are not listed here.")
    return RegionInventory("kubernetes", api.name, tuple(nodes), tuple(notes))


async def label(
    connection: KubeConnection,
    settings: KubeSettings,
    env: Mapping[str, str],
    installation: str,
    *,
    cleanup: bool,
) -> AsyncIterator[str]:
    api, namespace = connection.api, settings.system_namespace
    if cleanup:
        removed = await helper_pod.clear(api, installation, namespace, _PURPOSE)
        yield f"Removed {len(removed)} labelling pods from namespace {namespace}. Labels on nodes stay."
        return
    bare = [
        machine for machine in await _machines(api, settings) if machine.resource(env) and not machine.marking
    ]
    if not bare:
        yield f"Every node with GPUs in context {api.name!r} has a label already."
        return
    nodes = f"{len(bare)} node{'s' * (len(bare) != 1)}"
    yield f"Asking {nodes} which GPUs are there, with pods in namespace {namespace}."
    if not await api.get(NAMESPACE.path(None, namespace), tolerate=(403, 404)):
        meta = ownership.metadata(namespace, None, settings, ownership.owner_labels(installation))
        await api.create(NAMESPACE.new(meta), tolerate=(403,))  # it may exist unseen
    runtime = await api.get(RUNTIME_CLASS.path(None, "nvidia"), tolerate=(403, 404))
    slots = asyncio.Semaphore(_AT_ONCE)

    async def one(machine: KubeNode) -> tuple[bool, str]:
        patch = _probe_patch(machine.resource(env) or "", runtime=runtime is not None)
        pod = helper_pod.render(installation, namespace, settings, _PURPOSE, machine.name, PROBE, patch)
        try:
            async with slots:
                return True, f"{machine.name}: {await _label_one(api, machine, pod)}"
        except ProviderError as error:
            return False, f"{machine.name}: not labelled. {error}"

    tasks = [asyncio.create_task(one(machine)) for machine in bare]
    failed = 0
    try:
        for finished in asyncio.as_completed(tasks):
            labelled, line = await finished
            failed += not labelled
            yield line
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        connection.machines.expire()
    if failed:
        raise InvalidRequest(
            f"{failed} of {nodes} could not be labelled. Run this again, or set the label yourself: "
            f"kubectl label node NODE {accelerators.OWN_LABEL}=h100"
        )


def _probe_patch(resource: str, *, runtime: bool) -> Json:
    patch: Json = {"containers": [{"resources": {"limits": {resource: "1"}}}]}
    return patch | ({"runtimeClassName": "nvidia"} if runtime and resource != accelerators.AMD else {})


async def _label_one(api: KubeApi, machine: KubeNode, pod: Json) -> str:
    if not machine.ready:
        raise InvalidRequest("The node is not ready.")
    product = await helper_pod.run(api, pod)
    name = product_name(product)[:63].strip("-.")
    if not name:
        raise InvalidRequest("The driver gave no name.")
    patch = {"metadata": {"labels": {accelerators.OWN_LABEL: name.lower()}}}
    await api.request("PATCH", NODE.path(None, machine.name), patch)
    return f"{name} ({product})"
