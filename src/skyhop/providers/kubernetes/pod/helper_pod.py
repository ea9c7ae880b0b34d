"""Runs one short command on a given node, in a pod of its own that is removed afterwards."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress

from skyhop.providers.base import Phase
from skyhop.providers.kubernetes import ownership
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.informer import Informer
from skyhop.providers.kubernetes.client.objects import POD, Json, dig, literal, name_of
from skyhop.providers.kubernetes.pod.diagnosis import PendingTimeouts, diagnose, main_status
from skyhop.providers.kubernetes.pod.manifest import pull_policy
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError
from skyhop.spec.pod_config import merge_pod_config

TIMEOUT_S = 600
_NO_LIMITS = PendingTimeouts(math.inf, math.inf, hopeful=True)


def render(
    installation: str,
    namespace: str,
    settings: KubeSettings,
    purpose: str,
    node: str,
    script: str,
    patch: Json,
) -> Json:
    """What `script` writes to /dev/termination-log is its answer. `patch` is laid over the pod's spec."""
    name = ownership.dns_name(f"skyhop-{purpose}-{node}", f"{installation}/{purpose}/{node}/{patch}")
    labels = ownership.owner_labels(installation) | {ownership.ERRAND: purpose}
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "activeDeadlineSeconds": TIMEOUT_S,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "tolerations": [{"operator": "Exists"}],
        "imagePullSecrets": dig(settings.pod_config, "spec", "imagePullSecrets") or [],
        "containers": [
            {
                "name": purpose,
                "image": settings.default_image,
                "imagePullPolicy": pull_policy(settings.default_image),
                "command": ["sh", "-c", literal(script)],
                "resources": {
                    "requests": {"cpu": "1m", "memory": "32Mi"},
                    "limits": {"cpu": "1", "memory": "256Mi"},
                },
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }
        ],
    }
    return POD.new(ownership.metadata(name, namespace, settings, labels), spec=merge_pod_config(spec, patch))


async def run(api: KubeApi, pod: Json) -> str:
    """The command's answer. Raises a ProviderError that says why it could not run, or failed."""
    namespace, name = pod["metadata"]["namespace"], name_of(pod)
    if not await api.create(pod):
        # One that an interrupted run left is taken up. One that is going has an earlier run's answer.
        earlier = await api.get(POD.path(namespace, name))
        if earlier and dig(earlier, "metadata", "deletionTimestamp"):
            await api.delete(POD, earlier, force=True)
        await api.create(pod)
    seen: asyncio.Queue[tuple[Json, bool]] = asyncio.Queue()
    query = {"fieldSelector": f"metadata.name={name}"}
    mirror = Informer(
        api, POD.path(namespace), query, keep=lambda p: p, on_change=lambda *change: seen.put_nowait(change)
    )
    try:
        await mirror.current()
        return await _outcome(seen)
    finally:
        mirror.task.cancel()
        await asyncio.wait([mirror.task])
        with suppress(ProviderError):  # then the next run finds it under the same name
            await api.request("DELETE", POD.path(namespace, name), tolerate=(404,))


async def _outcome(seen: asyncio.Queue[tuple[Json, bool]]) -> str:
    loop = asyncio.get_running_loop()
    deadline, reason = loop.time() + TIMEOUT_S, "The pod did not appear."
    try:
        while True:
            async with asyncio.timeout_at(deadline):
                pod, present = await seen.get()
            cause = diagnose(pod, (), _NO_LIMITS)
            reason = cause.text or "The command did not finish in time."
            end = dig(main_status(pod), "state", "terminated") or {}
            if end.get("exitCode") == 0:
                return str(end.get("message", "")).strip()
            if cause.phase is Phase.EXITED or not present:
                said = "" if cause.patience_s == 0 else " ".join(end.get("message", "").split())[-300:]
                raise InvalidRequest(f"{reason} {said}".strip())
            deadline = min(deadline, loop.time() + cause.patience_s)
    except TimeoutError:
        raise NoCapacity(reason) from None


async def clear(api: KubeApi, installation: str, namespace: str, purpose: str) -> Sequence[str]:
    """Removes the pods that interrupted runs left, and gives their names."""
    query = ownership.selector(ownership.owner_labels(installation) | {ownership.ERRAND: purpose})
    pods = await api.items(POD.path(namespace), query, brief=True)
    for pod in pods:
        await api.delete(POD, pod)
    return [name_of(pod) for pod in pods]
