"""Builders that hide what a case is not about."""

from msgspec.structs import replace

from skyhop.placement.plan import VolumeMount
from skyhop.spec.types import ResourceSpec, VolumeSpec

NON_ROOT = {"runAsUser": 1234, "runAsGroup": 1234, "runAsNonRoot": True}


def main(**fields):
    """A pod_config for the main container."""
    return {"spec": {"containers": [fields]}}


async def plan_for(
    bench, access=None, *, nodes=1, gpus=None, cpus=0.01, memory_gb=0.03, resources=None, **fields
):
    """`gpus` is (name, count). The offer is the one with that name, or else the last."""
    draft = await bench.draft(nodes, access=access or bench.subject.access, **fields)
    name, count = gpus or (None, 0)
    offers = await bench.provider.offers(draft.access, draft.choice.offer.region)
    choice = replace(
        draft.choice,
        offer=next((offer for offer in offers if offer.accelerator == name), offers[-1]),
        resources=ResourceSpec(**resources or {}),
        cpus=cpus,
        memory_gb=memory_gb,
        accelerator=name,
        accelerator_count=count,
    )
    return await bench.prepare(replace(draft, choice=choice))


def with_ports(plan, *ports):
    return replace(plan, choice=replace(plan.choice, resources=replace(plan.choice.resources, ports=ports)))


def ephemeral(path, **config):
    return VolumeMount(path, VolumeSpec("scratch", "k8s-pvc", size_gb=1, config=config))


async def failure_of(bench, plan):
    await bench.provider.ensure(plan, range(plan.num_nodes))
    nodes = await bench.until(plan, lambda nodes: any(node.failure for node in nodes.values()))
    return next(node.failure for node in nodes.values() if node.failure)


async def shell(bench, plan, script, rank=0):
    code, stdout, stderr = await bench.run(plan, "sh", "-ec", script, rank=rank)
    assert code == 0, stderr
    return stdout.decode().strip()
