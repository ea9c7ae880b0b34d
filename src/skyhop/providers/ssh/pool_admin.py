"""Whole pools: `ssh up`, `ssh down`, `check` and `gpus list`."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skyhop.common.tasks import gather_all
from skyhop.placement.plan import Access
from skyhop.providers.base import Host
from skyhop.providers.error_text import check_result
from skyhop.providers.remote.hardware import HardwareProbe, probe_hardware
from skyhop.providers.remote.watcher import Nodes
from skyhop.providers.ssh.allocator import HostAllocator
from skyhop.providers.ssh.records import HostLogin, PoolHost, PoolStore
from skyhop.spec.config import get_nested
from skyhop.spec.diagnostics import did_you_mean
from skyhop.spec.errors import InvalidRequest, ProviderError, SkyhopError
from skyhop.wire.backends import CheckResult, Finding
from skyhop.wire.gpus import NodeInventory, RegionInventory
from skyhop.wire.hosts import HostResult

if TYPE_CHECKING:
    from skyhop.spec.ssh_pools import HostSpec

_MAX_CONCURRENT = 64  # well inside the usual limit on open files


_SETUP_HINT = "List its hosts in ~/.sky/ssh_node_pools.yaml, and run `skyhop ssh up`."


class PoolAdmin:
    """The half of the `ssh` provider that deals with pools, and not with clusters."""

    name = "ssh"

    def __init__(self, host: Host) -> None:
        self._store = PoolStore(host.state_dir)
        self._allocator = HostAllocator(host)

    async def add_pools(self, access: Access, file: str, folder: str, pool: str | None) -> list[HostResult]:
        from skyhop.spec.ssh_pools import load_pools, select

        pools, _ = await asyncio.to_thread(load_pools, file)
        names, places = select(pools, pool, file), [folder, os.path.dirname(file)]
        logins = {name: [_login(host, name, file, places) for host in pools[name]] for name in names}
        self._allocator.connections.retry_denied_logins()
        slots = asyncio.Semaphore(_MAX_CONCURRENT)

        async def probe(login: HostLogin) -> HardwareProbe | ProviderError:
            async with slots:
                try:
                    found = await probe_hardware(self._allocator.connections.remote(login.target(access)))
                except ProviderError as error:
                    return error
            key = login.identity_file
            if key and not os.path.exists(re.sub("^~(?=/)", lambda _: access.env.get("HOME", "~"), key)):
                found.notes.append(f"The key {key} does not exist, so it logged in another way.")
            return found

        found = await gather_all(gather_all(map(probe, each)) for each in logins.values())
        results = []
        for (name, each), probes in zip(logins.items(), found, strict=True):
            hosts, pool_results = _merge_probes(each, probes, self._store.all().get(name, ()))
            self._store.put(name, hosts)
            results += pool_results
            for host in hosts:
                self._allocator.node_host(host, access, current=True)
        return results

    def pools_in_use(self, pool: str | None) -> Sequence[str]:
        if pool:
            self._hosts(pool)
        return [pool] if pool else [*self._store.all()]

    async def remove_pool(self, access: Access, pool: str) -> list[HostResult]:
        hosts = self._store.all().get(pool, ())
        self._store.put(pool, ())
        # By folder too: another pool may know the machine by another name.
        others = {
            (h.hardware.folder, h.hardware.address) for each in self._store.all().values() for h in each
        }

        async def clear(host: PoolHost) -> HostResult:
            if (host.hardware.folder, host.hardware.address) not in others:
                node_host = self._allocator.node_host(host, access, current=True)
                try:
                    await node_host.clear()
                except ProviderError as error:
                    reason = f"{error} Anything that skyhop left there is in {host.hardware.folder}."
                    return HostResult(pool, host.login.name, "FAILED", reason)
                finally:
                    node_host.known.update({})
                    await self._allocator.forget(host)
            return HostResult(pool, host.login.name, "REMOVED")

        return await gather_all(map(clear, hosts))

    def regions(self, access: Access, named: str | None) -> Sequence[str]:
        key = ("ssh", "allowed_node_pools")
        allowed = get_nested(access.overrides, key, get_nested(access.config, key, None))
        if named is None:
            pools = self._store.all()
            return [*pools] if allowed is None else [pool for pool in allowed if pool in pools]
        self._hosts(named)
        if allowed is not None and named not in allowed:
            raise InvalidRequest(f"The pool {named} is not in the config's ssh.allowed_node_pools.")
        return [named]

    async def check(self, access: Access) -> CheckResult:
        """Gives a finding for each host that cannot be used. They block a pool only if none of it can."""
        try:
            pools = self.regions(access, None)
        except SkyhopError as error:
            return check_result(self.name, [Finding(error.message, error.hint)])
        if not pools:
            finding = Finding("No pool is up.", _SETUP_HINT)
            if self._store.all():
                finding = Finding("No pool that is up is in ssh.allowed_node_pools.", "Add one there.")
            return check_result(self.name, [finding])
        self._allocator.connections.retry_denied_logins()
        listed = await gather_all(self._list_nodes(access, self._hosts(pool)) for pool in pools)
        findings = []
        for pool, outcomes in zip(pools, listed, strict=True):
            errors = [each for each in outcomes if isinstance(each, ProviderError)]
            findings += [Finding(e.message, e.hint, len(errors) == len(outcomes), pool) for e in errors]
        return check_result(self.name, findings, pools)

    async def accelerators(self, access: Access, region: str | None) -> RegionInventory:
        hosts, rows = self._hosts(region), []
        outcomes = await self._list_nodes(access, hosts)
        for host, nodes in zip(hosts, outcomes, strict=True):
            is_up, address = not isinstance(nodes, ProviderError), host.hardware.address
            live = (node for node in nodes.values() if node.is_live) if isinstance(nodes, dict) else ()
            taken = {device for node in live for device in node.claim.devices}
            for kind, ids in host.hardware.gpus.items() or [(None, ())]:
                free = len(set(ids) - taken) if is_up else 0
                rows.append(NodeInventory(host.login.name, kind, len(ids), free, address, ready=is_up))
        notes = tuple(str(each) for each in outcomes if isinstance(each, ProviderError))
        return RegionInventory(self.name, region, tuple(rows), notes)

    async def _list_nodes(self, access: Access, hosts: Sequence[PoolHost]) -> list[Nodes | ProviderError]:
        async def try_host(host: PoolHost) -> Nodes | ProviderError:
            try:
                return await self._allocator.node_host(host, access, current=True).list_nodes(fresh=True)
            except ProviderError as error:
                return error

        return await gather_all(map(try_host, hosts))

    def _hosts(self, pool: str | None) -> Sequence[PoolHost]:
        pools = self._store.all()
        if pool is None or pool not in pools:
            hint = did_you_mean(pool or "", pools).strip() or _SETUP_HINT
            raise InvalidRequest(f"No SSH pool named {pool} is up.", hint=hint)
        return pools[pool]


def _login(spec: HostSpec, pool: str, file: str, places: Sequence[str]) -> HostLogin:
    key = spec.identity_file
    if key and not key.startswith(("/", "~")):
        paths = [os.path.normpath(os.path.join(place, key)) for place in places]
        key = next(filter(os.path.exists, paths), paths[0])
    return HostLogin(spec.name, spec.host, pool, spec.port, spec.user, key, file if spec.password else None)


def _merge_probes(
    logins: Sequence[HostLogin], probes: Sequence[HardwareProbe | ProviderError], before: Sequence[PoolHost]
) -> tuple[tuple[PoolHost, ...], list[HostResult]]:
    """The pool's new hosts, and a result for each. One that has worked before stays while it is down."""
    known = {(host.login.name, host.login.user): host.hardware for host in before}
    hosts, results = [], []
    names_by_machine: dict[tuple[str, str], str] = {}
    for login, found in zip(logins, probes, strict=True):
        earlier = known.get((login.name, login.user))
        if isinstance(found, ProviderError):
            results.append(HostResult(login.pool, login.name, "FAILED", str(found)))
            hosts += [PoolHost(login, earlier)] if earlier else []
            continue
        hardware = found.hardware
        first_name = names_by_machine.setdefault(
            (found.boot_id, os.path.basename(hardware.folder)), login.name
        )
        if first_name != login.name:
            reason = f"It is the same machine as {first_name}. Remove one of them from the pool."
            results.append(HostResult(login.pool, login.name, "FAILED", reason))
            continue
        if earlier and _without_name(earlier.folder) == _without_name(hardware.folder):
            hardware = replace(hardware, folder=earlier.folder)  # it was renamed, and its nodes are there
        hosts.append(PoolHost(login, hardware))
        results.append(
            HostResult(
                login.pool,
                login.name,
                "READY",
                cpus=hardware.cpus,
                memory_gb=round(hardware.memory_mb / 1024, 1),
                accelerators={name: len(ids) for name, ids in hardware.gpus.items()},
                container_engine=hardware.engine,
                notes=tuple(found.notes),
            )
        )
    return tuple(hosts), results


def _without_name(folder: str) -> tuple[str, str]:
    return os.path.dirname(folder), folder.rpartition("-")[2]
