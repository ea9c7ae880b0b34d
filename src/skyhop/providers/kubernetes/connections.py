"""Shares one connection, one view of the nodes and one watch per namespace among all who use a context."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from skyhop.placement.plan import Access
from skyhop.providers.base import Host
from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.kube_nodes import NodeCapacity, list_nodes, list_usage
from skyhop.providers.kubernetes.pod import tracker
from skyhop.providers.kubernetes.pod.tracker import PodTracker
from skyhop.providers.kubernetes.resolved_config import KubernetesResolvedConfig
from skyhop.spec.errors import AccessDenied

_T = TypeVar("_T")
_RECENT_S = 2.0
_UNUSED_S = 900.0


async def together(calls: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Runs them at once. The first error is raised when all have ended, so nothing is left in flight."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]


class _Recent(Generic[_T]):
    """A costly look-up, shared by those who ask at about the same time."""

    def __init__(self, fetch: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        self._fetch = fetch
        self._task: asyncio.Task[_T] | None = None
        self._good_until = 0.0

    async def get(self) -> _T:
        if self._task is None or (self._task.done() and time.monotonic() > self._good_until):
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)

    async def _run(self) -> _T:
        value = await self._fetch()
        self._good_until = time.monotonic() + _RECENT_S
        return value

    def expire(self) -> None:
        self._good_until = 0.0

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)


class KubeConnection:
    def __init__(self, api: KubeApi, host: Host) -> None:
        self.api, self._host = api, host
        self.machines = _Recent(partial(list_nodes, api))
        self.usage = _Recent(partial(list_usage, api))
        self.used_at = time.monotonic()
        self._trackers: dict[str, PodTracker] = {}

    def tracker(self, namespace: str) -> PodTracker:
        if namespace not in self._trackers:
            self._trackers[namespace] = PodTracker(self.api, namespace, self._host, self.room)
        self._trackers[namespace].touch()
        return self._trackers[namespace]

    async def room(self) -> NodeCapacity:
        machines = await self.machines.get()
        return machines, await self.usage.get() if machines else None

    async def trim(self) -> None:
        for namespace in list(self._trackers):
            self._trackers[namespace].prune()
            if self._trackers[namespace].idle():
                await self._trackers.pop(namespace).close(wake=True)

    def unused(self) -> bool:
        return (
            not self._trackers and not self.api.has_websockets and time.monotonic() - self.used_at > _UNUSED_S
        )

    async def close(self) -> None:
        while self._trackers:
            await self._trackers.popitem()[1].close()
        await self.machines.close()
        await self.usage.close()
        await self.api.close()


class KubeConnections:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: dict[object, KubeConnection] = {}
        self._janitor: asyncio.Task[None] | None = None

    def to(self, access: Access, name: str) -> KubeConnection:
        context = kubeconfig.resolve(access.env, name)
        key = (name, kubeconfig.load(access.env).paths, context.proxy, context.plugin_env)
        if key not in self._open:
            self._open[key] = KubeConnection(
                KubeApi(partial(kubeconfig.resolve, access.env, name)), self._host
            )
            self._janitor = self._janitor or asyncio.create_task(self._trim_forever())
        self._open[key].used_at = time.monotonic()
        return self._open[key]

    def pinned(self, access: Access, pins: KubernetesResolvedConfig) -> KubeConnection:
        """Refuses a context that now names another cluster, where everything of ours would look gone."""
        connection = self.to(access, pins.context)
        if pins.identity and set(pins.identity).isdisjoint(connection.api.context.identity()):
            raise AccessDenied(
                f"Context {pins.context!r} now points to another Kubernetes cluster than the one that this "
                "was made in. Restore the kubeconfig. If that cluster no longer exists, remove this with "
                "--purge."
            )
        return connection

    async def _trim_forever(self) -> None:
        while True:
            await asyncio.sleep(tracker.IDLE_S / 2)
            for key, connection in list(self._open.items()):
                await connection.trim()
                if connection.unused():
                    await self._open.pop(key).close()

    async def close(self) -> None:
        if self._janitor:
            self._janitor.cancel()
            await asyncio.gather(self._janitor, return_exceptions=True)
            self._janitor = None
        while self._open:
            await self._open.popitem()[1].close()
