"""Tunnels to a node: a shell, a port, or a whole SSH connection. `wire/tunnels.py` describes the messages."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from importlib import import_module
from typing import cast

from fastapi import APIRouter, Request, WebSocket

from skyhop.control.admission.workspaces import must_enter
from skyhop.placement.plan import role
from skyhop.providers.base import Phase
from skyhop.server.calls import context
from skyhop.server.guard import allow, who
from skyhop.server.routes.clusters import latest
from skyhop.server.ssh.pipe import Gone, Pipe
from skyhop.server.ssh.relay import first, splice
from skyhop.server.ssh.visit import SshTarget, Visit
from skyhop.spec.errors import ClusterDoesNotExist, ClusterNotUpError, InvalidTaskError, SkyhopError
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.requests import Failure
from skyhop.wire.statuses import ClusterStatus
from skyhop.wire.tunnels import Hold, Kind, Port, Purpose, Shell

router = APIRouter(prefix="/api/v1")


@router.websocket("/clusters/{name}/tunnel")
@allow("user")
async def tunnel(socket: WebSocket, name: str, node: int = 0) -> None:
    # A websocket has all of a request that finding a cluster needs.
    request = cast(Request, socket)
    # Before accepting it too, so that a refusal is audited as one.
    if cluster := await context(request).deps.db.run(lambda db: rows.latest_cluster(db, name)):
        _must_enter(request, cluster)
    await socket.accept()
    pipe = Pipe(socket)
    with suppress(Gone):
        try:
            purpose = await pipe.purpose()
            found = await _find(request, name, node)
            await pipe.send(Kind.DONE, await first(_serve(pipe, found, purpose), pipe.listen()))
        except SkyhopError as error:
            await pipe.send(Kind.FAILED, Failure.of(error))
        except OSError as error:
            if not (lacking := exhausted_resource(error)):
                raise
            await pipe.send(
                Kind.FAILED, Failure("ApiServerConnectionError", server_exhausted_message(lacking))
            )
        # The client hangs up first. Closing on what it is still sending would reset what it has yet to read.
        with suppress(TimeoutError, SkyhopError):
            await asyncio.wait_for(pipe.listen(), 30)


def _must_enter(request: Request, cluster: Cluster) -> None:
    wanted = cluster.spec
    must_enter(who(request), f"Cluster {cluster.name}", cluster.user, wanted.access, wanted.resources)


async def _find(request: Request, name: str, rank: int) -> SshTarget:
    """Any node that runs will do, even of a cluster that is not whole: that is when a shell helps most."""
    cluster = await latest(request, name)
    _must_enter(request, cluster)
    if cluster.status == ClusterStatus.GONE:
        raise ClusterDoesNotExist(f"Cluster {name} is gone. `skyhop why {name}` says why.")
    if not 0 <= rank < (count := cluster.spec.num_nodes):
        nodes = "only node 0" if count == 1 else f"nodes 0 to {count - 1}"
        raise InvalidTaskError(f"Cluster {name} has no node {rank}. It has {nodes}.")
    if cluster.status == ClusterStatus.STOPPED:
        raise ClusterNotUpError(f"Cluster {name} is stopped. `skyhop start {name}` starts it.")
    if plan := cluster.plan:
        provider = context(request).deps.providers[plan.choice.offer.provider]
        state = (await provider.observe(plan)).get(rank)
        if state and state.phase in (Phase.RUNNING, Phase.TERMINATING):
            return SshTarget(provider, plan, rank, state)
    raise ClusterNotUpError(f"Node {role(rank)} of {name} is not running. `skyhop why {name}` says why.")


async def _serve(pipe: Pipe, node: SshTarget, purpose: Purpose) -> int:
    if isinstance(purpose, Port):
        stream = await node.forward(purpose.port)
        try:
            await pipe.send(Kind.READY)
            await first(splice(pipe, stream), pipe.watch(_ignore))
        finally:
            await stream.close()
        return 0
    async with Visit.open(node) as visit:
        await pipe.send(Kind.READY)
        return await first(_attend(pipe, visit, purpose), pipe.watch(visit.hold))


async def _ignore(_: bool) -> None:
    """A forwarded connection does not hold off autostop by itself."""


async def _attend(pipe: Pipe, visit: Visit, purpose: Purpose) -> int:
    if isinstance(purpose, Shell):
        return await visit.run(purpose, pipe)
    if isinstance(purpose, Hold):
        await visit.lost()
    else:
        # Large and slow to import, so only on first use, and off the loop.
        bridge = await asyncio.to_thread(import_module, "skyhop.server.ssh.bridge")
        await first(bridge.serve(pipe, visit), visit.lost())
    return 0
