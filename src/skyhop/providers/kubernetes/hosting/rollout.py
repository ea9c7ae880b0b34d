"""Waiting for a deployed server's pods, and saying what holds them up."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable

from skyhop.providers.kubernetes import streams
from skyhop.providers.kubernetes.api import Api
from skyhop.providers.kubernetes.hosting import manifests
from skyhop.providers.kubernetes.hosting.values import Release
from skyhop.providers.kubernetes.objects import CLAIM, POD, STORAGE_CLASS, Json, condition, dig, name_of
from skyhop.spec.errors import CommandError, Unreachable

_PAUSE_S = 0.5
# By size, since an older Kubernetes cannot end a process's input. It is all read even after a failure,
# because an exec whose input is stuck never ends.
_RESTORE = 'head -c "$1" | { skyhop api restore --replace -; code=$?; cat >/dev/null; exit $code; }'


async def wait_for_deployment(api: Api, release: Release, claim: str, limit_s: float) -> None:
    async def obstacle() -> str | None:
        found = await api.get(manifests.DEPLOYMENT.path(release.namespace, release.name), tolerate=()) or {}
        status, wanted = found.get("status", {}), found["spec"]["replicas"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas")}
        if status.get("observedGeneration") == found["metadata"]["generation"] and counts == {wanted}:
            return None
        reasons = (_why_unready(pod) for pod in await _pods(api, release))
        refused = condition(found, "ReplicaFailure").get("message")
        unbound = await _why_unbound(api, release.namespace, claim)
        return refused or unbound or next(filter(None, reasons), "the rollout is under way")

    await _wait("the server", obstacle, limit_s, release.namespace)


async def wait_for_no_pods(api: Api, release: Release, limit_s: float) -> None:
    async def obstacle() -> str | None:
        return "its pods are ending" if await _pods(api, release) else None

    await _wait("the removal", obstacle, limit_s, release.namespace)


async def restore(api: Api, pod: Json, limit_s: float) -> None:
    """Runs `skyhop api restore` in `pod`, on the file that is this process's stdin."""
    namespace, name = pod["metadata"]["namespace"], name_of(pod)
    path = POD.path(namespace, name)

    async def old_one() -> str | None:
        found = await api.request("DELETE", path, {"gracePeriodSeconds": 1}, tolerate=(404,))
        return "its pod is ending" if found else None

    async def obstacle() -> str | None:
        return _why_unready(await api.get(path, tolerate=()) or {})

    await _wait("an earlier restore", old_one, limit_s, namespace)
    await api.create(pod)
    try:
        await _wait("the restore", obstacle, limit_s, namespace)
        argv = ["sh", "-c", _RESTORE, "sh", str(os.fstat(sys.stdin.fileno()).st_size)]
        process = await streams.execute(api, namespace, name, manifests.CONTAINER, argv, tty=False)
        try:
            while piece := await asyncio.to_thread(sys.stdin.buffer.read, 1 << 20):
                await process.write(piece)
            if await process.wait():
                said = (await process.read_stderr()).decode(errors="replace").strip()
                raise CommandError(f"The restore failed in the cluster. {said.removeprefix('Error: ')}")
            print((await process.read()).decode(errors="replace").strip(), file=sys.stderr)
        finally:
            await process.close()
    finally:
        await old_one()


async def _pods(api: Api, release: Release) -> list[Json]:
    selector = ",".join(f"{key}={value}" for key, value in manifests.labels(release).items())
    return await api.items(POD.path(release.namespace), {"labelSelector": selector})


async def _why_unbound(api: Api, namespace: str, name: str) -> str | None:
    claim = await api.get(CLAIM.path(namespace, name))
    if dig(claim, "status", "phase") != "Pending":
        return None
    if not (listed := await api.get(STORAGE_CLASS.path(), tolerate=(403,))):
        return None
    wanted, known = dig(claim, "spec", "storageClassName"), [name_of(each) for each in listed["items"]]
    if wanted in known:
        return None
    lack = f"there is no storage class {wanted}" if wanted else "no storage class is the default"
    return f"claim {name} has no volume, and {lack}. --storage-class can be: {', '.join(known) or 'none yet'}"


def _why_unready(pod: Json) -> str | None:
    if condition(pod, "Ready").get("status") == "True" or dig(pod, "metadata", "deletionTimestamp"):
        return None
    status: Json = next(iter(dig(pod, "status", "containerStatuses") or ()), {})
    last_words = dig(status, "state", "terminated", "message") or dig(
        status, "lastState", "terminated", "message"
    )
    if last_words:
        return f"pod {name_of(pod)} failed: {last_words.strip().splitlines()[-1]}"
    said = dig(status, "state", "waiting", "message") or condition(pod, "PodScheduled").get("message")
    return f"pod {name_of(pod)}: {said}" if said else f"pod {name_of(pod)} is not ready yet"


async def _wait(
    what: str, obstacle: Callable[[], Awaitable[str | None]], limit_s: float, namespace: str
) -> None:
    deadline, told = time.monotonic() + limit_s, set()
    while reason := await obstacle():
        if time.monotonic() > deadline:
            raise Unreachable(
                f"Gave up waiting for {what} after {limit_s:g} s: {reason.rstrip('.')}. "
                f"`kubectl -n {namespace} describe pods` and `logs` say more. It is safe to run this again."
            )
        if reason not in told:
            print(f"Waiting for {what}: {reason}", file=sys.stderr, flush=True)
        told.add(reason)
        await asyncio.sleep(_PAUSE_S)
