"""Whole pools: `ssh up`, `ssh down`, `check` and `gpus list`."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skyhop.placement.plan import Access
from skyhop.providers.remote.hardware import HardwareProbe, probe_hardware
from skyhop.providers.ssh.allocator import HostAllocator
from skyhop.providers.ssh.records import HostLogin, PoolHost, PoolStore
from skyhop.spec.errors import ProviderError
from skyhop.wire.backends import Finding
from skyhop.wire.gpus import NodeInventory
from skyhop.wire.hosts import HostResult

if TYPE_CHECKING:
    from skyhop.spec.ssh_pools import HostSpec

_MAX_CONCURRENT = 64  # well inside the usual limit on open files


async def add_pools(
    allocator: HostAllocator, store: PoolStore, access: Access, file: str, folder: str, named: str | None
) -> list[HostResult]:
    from skyhop.spec.ssh_pools import load_pools, select

    pools, _ = await asyncio.to_thread(load_pools, file)
    places = [folder, os.path.dirname(file)]
    logins = {
        name: [_login(h, name, file, places) for h in pools[name]] for name in select(pools, named, file)
    }
    allocator.connections.forget_refusals()
    slots = asyncio.Semaphore(_MAX_CONCURRENT)

    async def probe(login: HostLogin) -> HardwareProbe | ProviderError:
        async with slots:
            remote = allocator.connections.remote(login.target(access))
            try:
                found = await probe_hardware(remote)
            except ProviderError as error:
                return error
        key = login.identity_file
        if key and not os.path.exists(re.sub("^~(?=/)", lambda _: access.env.get("HOME", "~"), key)):
            found.notes.append(f"The key {key} does not exist, so it logged in another way.")
        return found

    found = await asyncio.gather(*(asyncio.gather(*map(probe, each)) for each in logins.values()))
    results = []
    for (name, each), probes in zip(logins.items(), found, strict=True):
        hosts, pool_results = _merge_probes(each, probes, store.all().get(name, ()))
        store.put(name, hosts)
        results += pool_results
        for host in hosts:
            allocator.node_host(host, access, current=True)
    return results


def _login(spec: HostSpec, pool: str, file: str, places: Sequence[str]) -> HostLogin:
    key = spec.identity_file
    if key and not key.startswith(("/", "~")):
        paths = [os.path.normpath(os.path.join(place, key)) for place in places]
        key = next(filter(os.path.exists, paths), paths[0])
    return HostLogin(spec.name, spec.host, pool, spec.port, spec.user, key, file if spec.password else None)


def _merge_probes(
    logins: Sequence[HostLogin], probes: Sequence[HardwareProbe | ProviderError], before: Sequence[PoolHost]
) -> tuple[tuple[PoolHost, ...], list[HostResult]]:
    """The pool's hosts from now on, and a result for each.

    One that has worked before stays while it is down.
    """
    known = {(host.login.name, host.login.user): host.hardware for host in before}
    hosts, results = [], []
    node_hosts: dict[tuple[str, str], str] = {}
    for login, found in zip(logins, probes, strict=True):
        earlier = known.get((login.name, login.user))
        if isinstance(found, ProviderError):
            results.append(HostResult(login.pool, login.name, "FAILED", str(found)))
            hosts += [PoolHost(login, earlier)] if earlier else []
            continue
        hardware = found.hardware
        first_name = node_hosts.setdefault((found.boot_id, os.path.basename(hardware.folder)), login.name)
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


async def remove_pool(
    allocator: HostAllocator, store: PoolStore, access: Access, pool: str
) -> list[HostResult]:
    hosts = store.all().get(pool, ())
    store.put(pool, ())
    # By folder too: another pool may know the machine by another name.
    others = {(h.hardware.folder, h.hardware.address) for each in store.all().values() for h in each}

    async def clear(host: PoolHost) -> HostResult:
        if (host.hardware.folder, host.hardware.address) not in others:
            node_host = allocator.node_host(host, access, current=True)
            try:
                await node_host.clear()
            except ProviderError as error:
                reason = f"{error} Anything that skyhop left there is in {host.hardware.folder}."
                return HostResult(pool, host.login.name, "FAILED", reason)
            finally:
                node_host.known.update({})
                await allocator.forget(host)
        return HostResult(pool, host.login.name, "REMOVED")

    return await asyncio.gather(*map(clear, hosts))


async def check_pool(
    allocator: HostAllocator, access: Access, pool: str, hosts: Sequence[PoolHost]
) -> list[Finding]:
    """A finding for each host that cannot be used. They block only if none can."""
    listings = (allocator.node_host(host, access, current=True).list_nodes(fresh=True) for host in hosts)
    errors = []
    for outcome in await asyncio.gather(*listings, return_exceptions=True):
        if isinstance(outcome, ProviderError):
            errors.append(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
    return [Finding(error.message, error.hint, len(errors) == len(hosts), pool) for error in errors]


async def count_gpus(
    allocator: HostAllocator, access: Access, host: PoolHost
) -> tuple[list[NodeInventory], str]:
    """A row for each kind, and why the host cannot be used, if it cannot."""
    try:
        nodes, problem = await allocator.node_host(host, access, current=True).list_nodes(fresh=True), ""
    except ProviderError as error:
        nodes, problem = {}, str(error)
    taken = {device for hosted in nodes.values() if hosted.is_live for device in hosted.claim.devices}
    rows = []
    for kind, ids in host.hardware.gpus.items() or [(None, ())]:
        free = 0 if problem else len(set(ids) - taken)
        rows.append(
            NodeInventory(host.login.name, kind, len(ids), free, host.hardware.address, ready=not problem)
        )
    return rows, problem
