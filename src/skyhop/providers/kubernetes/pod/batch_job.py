"""A node as a Job, which Kubernetes restarts by itself, and the Secret that holds its inputs."""

from __future__ import annotations

import base64
import re

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.kubernetes import ownership, rbac
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import JOB, SECRET, Json, condition
from skyhop.providers.kubernetes.connections import together
from skyhop.providers.kubernetes.resolved_config import KubernetesResolvedConfig
from skyhop.providers.kubernetes.settings import KubeSettings

# A Secret holds 1 MiB.
MAX_INPUT_BYTES = 1000 << 10
_FOLDER, _KEY = "/.skyhop-inputs", "inputs"
INPUTS_PATH = f"{_FOLDER}/{_KEY}"
# What the supervisor exits with after a TERM.
PREEMPTED = 143


async def obstacle(api: KubeApi, pins: KubernetesResolvedConfig, settings: KubeSettings) -> str | None:
    if settings.queue:
        return "Its pod goes through a Kueue queue as a plain pod."
    asked = [(right, verb) for right in rbac.RESTARTS.rights for verb in right.verbs]
    if not all(await together(rbac.may(api, pins.namespace, right, verb) for right, verb in asked)):
        return (
            f"You may not manage Jobs and Secrets in namespace {pins.namespace!r}. "
            "`skyhop k8s rbac --jobs` prints what an administrator would grant."
        )
    return None


async def last_exit_code(api: KubeApi, plan: ClusterPlan, pins: KubernetesResolvedConfig) -> int | None:
    query = ownership.selector(ownership.owner_labels(plan.installation, ownership.owned_by(plan)))
    for job in await api.items(JOB.path(pins.namespace), query, tolerate=(403, 404)):
        if condition(job, "Complete").get("status") == "True":
            return 0
        if found := re.search(r"exit code (\d+)", condition(job, "Failed").get("message", "")):
            return int(found[1])
    return None


def render_secret(
    plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, archive: bytes | None = None
) -> Json:
    """Without the archive, it is fit to be shown."""
    meta = ownership.cluster_metadata(plan, _secret_name(plan), pins.namespace, settings)
    # Immutable, so that the kubelet need not watch it.
    return SECRET.new(meta, immutable=True, data={_KEY: base64.b64encode(archive or b"").decode()})


def render_job(plan: ClusterPlan, pins: KubernetesResolvedConfig, settings: KubeSettings, pod: Json) -> Json:
    spec, main = pod["spec"], pod["spec"]["containers"][0]
    spec["volumes"].append({"name": "skyhop-inputs", "secret": {"secretName": _secret_name(plan)}})
    main["volumeMounts"].append({"name": "skyhop-inputs", "mountPath": _FOLDER, "readOnly": True})
    template = {key: value for key, value in pod["metadata"].items() if key in ("labels", "annotations")}
    own_fault = {"containerName": main["name"], "operator": "NotIn", "values": [PREEMPTED]}
    return JOB.new(
        ownership.cluster_metadata(plan, plan.node_name(0), pins.namespace, settings),
        spec={
            "backoffLimit": 2**31 - 1,
            # Not while the old pod is still terminating: two attempts never run at once.
            "podReplacementPolicy": "Failed",
            # Any other end is the job's own, or a kill for memory, and is the server's to judge.
            "podFailurePolicy": {
                "rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    {"action": "FailJob", "onExitCodes": own_fault},
                ]
            },
            "template": {"metadata": template, "spec": spec},
        },
    )


def _secret_name(plan: ClusterPlan) -> str:
    return f"{plan.backend_name}-inputs"
