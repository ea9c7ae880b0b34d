"""Learns from a pod itself that it runs, and where.

A kubelet looks at its containers once a second, so a pod's status is half a second late on average. Its
`Started` event is not, and `exec` goes by the container runtime, not by the status.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from skyhop.providers.base import Phase
from skyhop.providers.kubernetes.client import streams
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import Json, dig, name_of
from skyhop.providers.kubernetes.pod.diagnosis import Diagnosis
from skyhop.spec.errors import SkyhopError

ADDRESS_VARIABLE = "SKYHOP_NODE_IP"
_LIMIT_S = 2
_FEW_PODS = 3  # with more starting at once, a head start for one would only slow the others
# Kubernetes marks no pod as lost that was never reported ready.
STATUS_PATIENCE_S = 120
_UNREPORTED = Diagnosis(
    Phase.SILENT, "Its kubelet has not reported on the pod since it started, so the node may be down."
)


@dataclass(frozen=True)
class EarlyAddress:
    ip: str = ""  # empty while the pod is asked, or if it did not say
    until: float = 0

    def cause(self, now: float) -> Diagnosis:
        return Diagnosis(Phase.RUNNING) if now < self.until else _UNREPORTED


def address_variable() -> Json:
    return {"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def is_worth_having(num_nodes: int, pending_pods: int) -> bool:
    """Several nodes need each other's DNS names, which come only with their status."""
    return num_nodes == 1 and pending_pods <= _FEW_PODS


def is_last_start(pod: Json, event: Json) -> bool:
    """Whether the kubelet has nothing more to do. A job must not get ahead of a sidecar or a hook."""
    main, *sidecars = pod["spec"]["containers"]
    if sidecars or dig(main, "lifecycle", "postStart"):
        return False
    return bool(event["event"].reason == "Started" and event["part"] == f"spec.containers{{{main['name']}}}")


async def ask(api: KubeApi, pod: Json) -> EarlyAddress:
    return EarlyAddress(await _ask_address(api, pod), time.monotonic() + STATUS_PATIENCE_S)


async def _ask_address(api: KubeApi, pod: Json) -> str:
    """Empty if anything is amiss, which the pod's status will then tell."""
    where = pod["metadata"]["namespace"], name_of(pod), pod["spec"]["containers"][0]["name"]
    with suppress(SkyhopError, TimeoutError, ValueError):
        async with asyncio.timeout(_LIMIT_S):
            shell = await streams.execute(api, *where, ["sh", "-c", f'echo "${ADDRESS_VARIABLE}"'], tty=False)
            try:
                said = await shell.read()
                return str(ip_address(said.decode().strip())) if said.endswith(b"\n") else ""
            finally:
                await shell.close()
    return ""
