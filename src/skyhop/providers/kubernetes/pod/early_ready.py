"""Learns a pod's address by `exec` as soon as its container starts, before its status says so.

A kubelet polls its containers once a second, so a pod's status is half a second late on average. Its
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
from skyhop.wire.reasons import ReasonCode

ADDRESS_VARIABLE = "SKYHOP_NODE_IP"
_EXEC_TIMEOUT_S = 2
_MAX_PENDING_PODS = 3  # with more starting at once, the extra exec would only slow the others
# Kubernetes marks no pod as lost that was never reported ready.
STATUS_TIMEOUT_S = 120
_UNREPORTED = Diagnosis(
    Phase.SILENT, ReasonCode.NODE_UNREACHABLE, "Its kubelet has stopped reporting, so the node may be down."
)


@dataclass(frozen=True)
class EarlyAddress:
    ip: str = ""  # empty while the pod is asked, or if it did not say
    trusted_until: float = 0

    def diagnosis(self, now: float) -> Diagnosis:
        return Diagnosis(Phase.RUNNING) if now < self.trusted_until else _UNREPORTED


def address_variable() -> Json:
    return {"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def is_applicable(num_nodes: int, pending_pods: int) -> bool:
    """Only for a single node: several need each other's DNS names, which come only with their status."""
    return num_nodes == 1 and pending_pods <= _MAX_PENDING_PODS


def is_last_start(pod: Json, event: Json) -> bool:
    """Whether the kubelet has nothing more to do. A job must not get ahead of a sidecar or a hook."""
    main, *sidecars = pod["spec"]["containers"]
    if sidecars or dig(main, "lifecycle", "postStart"):
        return False
    return bool(event["event"].reason == "Started" and event["part"] == f"spec.containers{{{main['name']}}}")


async def fetch_address(api: KubeApi, pod: Json) -> EarlyAddress:
    return EarlyAddress(await _read_address(api, pod), time.monotonic() + STATUS_TIMEOUT_S)


async def _read_address(api: KubeApi, pod: Json) -> str:
    """The pod's IP. Empty if anything is wrong, which its status will then show."""
    where = pod["metadata"]["namespace"], name_of(pod), pod["spec"]["containers"][0]["name"]
    with suppress(SkyhopError, TimeoutError, ValueError):
        async with asyncio.timeout(_EXEC_TIMEOUT_S):
            shell = await streams.execute(api, *where, ["sh", "-c", f'echo "${ADDRESS_VARIABLE}"'], tty=False)
            try:
                output = await shell.read()
                return str(ip_address(output.decode().strip())) if output.endswith(b"\n") else ""
            finally:
                await shell.close()
    return ""
