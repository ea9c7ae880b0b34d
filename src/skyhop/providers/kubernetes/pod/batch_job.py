"""A node as a Job, which Kubernetes restarts by itself, and the Secret that holds its inputs."""

from __future__ import annotations

import base64
import re

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.kubernetes import ownership, rbac
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import Json, condition, is_true
from skyhop.providers.kubernetes.resolved_config import KubePlan

# A Secret holds 1 MiB.
MAX_INPUT_BYTES = 1000 << 10
_FOLDER, _KEY = "/.skyhop-inputs", "inputs"
INPUTS_PATH = f"{_FOLDER}/{_KEY}"
# What the supervisor exits with after a TERM.
PREEMPTED = 143


async def explain_unusable(api: KubeApi, kube: KubePlan) -> str | None:
    """Why this plan cannot run as a Job, or None if it can."""
    if kube.settings.queue:
        return "Its pod goes through a Kueue queue as a plain pod."
    if await rbac.missing_rights(api, kube.namespace, rbac.RESTARTS.rights):
        return (
            f"You may not manage Jobs and Secrets in namespace {kube.namespace!r}. "
            "`skyhop k8s rbac --jobs` prints what an administrator would grant."
        )
    return None


async def last_exit_code(api: KubeApi, kube: KubePlan) -> int | None:
    query = ownership.selector(kube.owner_labels)
    for job in await api.items(kinds.JOB.path(kube.namespace), query, tolerate=(403, 404)):
        if is_true(job, "Complete"):
            return 0
        if found := re.search(r"exit code (\d+)", condition(job, "Failed").get("message", "")):
            return int(found[1])
    return None


def render_secret(kube: KubePlan, archive: bytes | None = None) -> Json:
    """The Secret that holds the inputs. Without the archive, it is safe to print."""
    meta = kube.metadata(_secret_name(kube.plan))
    # Immutable, so that the kubelet need not watch it.
    return kinds.SECRET.new(meta, immutable=True, data={_KEY: base64.b64encode(archive or b"").decode()})


def render_job(kube: KubePlan, pod: Json) -> Json:
    spec, main = pod["spec"], pod["spec"]["containers"][0]
    spec["volumes"].append({"name": "skyhop-inputs", "secret": {"secretName": _secret_name(kube.plan)}})
    main["volumeMounts"].append({"name": "skyhop-inputs", "mountPath": _FOLDER, "readOnly": True})
    template = {key: value for key, value in pod["metadata"].items() if key in ("labels", "annotations")}
    not_preempted = {"containerName": main["name"], "operator": "NotIn", "values": [PREEMPTED]}
    # Any other end is the job's own, or a kill for memory, and is the server's to judge.
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": not_preempted},
    ]
    job = {
        "backoffLimit": 2**31 - 1,
        "podReplacementPolicy": "Failed",  # not while the old pod terminates: two attempts never run at once
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": template, "spec": spec},
    }
    return kinds.JOB.new(kube.metadata(kube.plan.node_name(0)), spec=job)


def _secret_name(plan: ClusterPlan) -> str:
    return f"{plan.backend_name}-inputs"
