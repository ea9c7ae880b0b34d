"""The service controller."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.balancer.messages import BalancerReport
from skyhop.control import replicaset
from skyhop.control.clusters import owned
from skyhop.control.clusters.assignment import with_variables
from skyhop.control.clusters.commands import ClusterCommands
from skyhop.control.clusters.controller import ClusterController
from skyhop.control.clusters.submission import Submission
from skyhop.control.runtime.dependencies import Dependencies
from skyhop.control.services import ports
from skyhop.control.services.balancer_link import BalancerLink, listen, orders_for, stop_all
from skyhop.control.services.commands import REPLICA_ID_VARIABLE
from skyhop.control.services.decide import ObservedReplica, ObservedService, ServiceStep, decide
from skyhop.spec.errors import SkyhopError
from skyhop.store import service_rows
from skyhop.store.owner import OwnerRef
from skyhop.store.services import Replica, Service
from skyhop.wire.home import Home
from skyhop.wire.reasons import Reason, ReasonCode
from skyhop.wire.services import ReplicaStatus

_ENDPOINT_PORTS = range(30001, 31000)
_RESTART_PAUSE_S = 1
_PREEMPTION_MEMORY_S = 3600


class ServiceController(replicaset.ReplicaSetController):
    kind = "service"

    def __init__(self, deps: Dependencies, clusters: ClusterController) -> None:
        super().__init__(deps, clusters)
        self.links: dict[str, BalancerLink] = {}  # by the service's name
        self._folder = Home().run / "services"
        self._since = deps.clock()

    async def _initial_keys(self) -> Iterable[str]:
        services = await self._deps.db.run(service_rows.all_services)
        # Left here while another host reconciled, or by a database that has since been restored.
        ours = self._deps.providers.installation[:8]
        await stop_all(self._folder, prefix=ours, but={service.id for service in services})
        return [service.name for service in services]

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*(link.close() for link in self.links.values()))

    async def _reconcile(self, name: str) -> ServiceStep | None:
        deps = self._deps
        if (link := self.links.get(name)) is None:
            if (row := await self._transact(name, lambda db: service_rows.service(db, name))) is None:
                return None
            link = self.links[name] = BalancerLink(self._folder / row.id, partial(self.wake, name))
        work = partial(self._decide_and_store, name, link.report, link.is_running())
        step = await self._transact(name, work)
        service, rules = step.service, step.service.current.settings.replica_policy
        link.wakes_on_traffic = rules.min_replicas < rules.max_replicas
        if service.is_deleting and not service.leaving:
            await link.stop()
            await self._transact(name, lambda db: service_rows.remove(db, name))
            del self.links[name]
        elif link.is_running() or (not service.is_deleting and await self._start_balancer(service, link)):
            link.send(orders_for(service, step.observed.replicas, deps.providers))
        elif not service.is_deleting:
            step.requeue_at(deps.clock() + _RESTART_PAUSE_S)
        deps.signals.notify(service_rows.CHANGED)
        return step

    async def _start_balancer(self, service: Service, link: BalancerLink) -> bool:
        taken = {each.port for each in await self._transact(service.name, service_rows.all_services)}
        choices = [service.port] if service.port else [port for port in _ENDPOINT_PORTS if port not in taken]
        try:
            with await asyncio.to_thread(listen, service.host, choices) as listener:
                if service.port is None:
                    port = listener.getsockname()[1]
                    await self._transact(service.name, partial(_store_port, service.name, port))
                link.start(listener)
        except SkyhopError as error:
            link.problem = Reason(ReasonCode.LOAD_BALANCER_FAILED, error.message, error.hint)
        except OSError as error:
            link.problem = Reason(ReasonCode.LOAD_BALANCER_FAILED, f"Its load balancer cannot start: {error}")
        else:
            return True
        return False

    def _decide_and_store(
        self, name: str, report: BalancerReport | None, has_balancer: bool, db: Connection
    ) -> ServiceStep:
        before, now = service_rows.service(db, name), self._deps.clock()
        assert before is not None  # only a pass removes it
        replicas = {
            number: ObservedReplica(cluster, job, ports.shared_machine(self._deps.providers, cluster))
            for number, cluster, job in replicaset.load_members(db, before.members)
        }
        starting = (replicas.get(each.number) for each in before.replicas if each.address is None)
        others = _other_services_replicas(db, name) if any(each and each.machine for each in starting) else []
        taken = {(each.machine, each.port): each.attempt.cluster_name for each in others}
        step = decide(before, ObservedService(now, replicas, report, self._since, not has_balancer, taken))
        service = step.service
        for replica in step.take_down:
            replicaset.remove_member(db, replicas[replica.number].cluster, now, purge=service.purged)
        if step.make:
            create = partial(self._create_replica, db, service, _other_services_replicas(db, name), now)
            replicaset.add_members(step, service, step.make, create)
        if service != before:
            service_rows.save(db, service)
        service_rows.add_events(db, name, step.events, now)
        return step

    def _create_replica(
        self, db: Connection, service: Service, others: list[Replica], now: float, is_spot: bool
    ) -> None:
        version, number, owner = service.current, service.replicas_made + 1, OwnerRef.service(service.name)
        admitted, key = version.admitted, f"{owner}/{service.id}/{number}"
        neighbours = [*others, *service.members]
        port = ports.choose(version, key, {each.port for each in neighbours})
        task = replace(
            with_variables(admitted.task, {REPLICA_ID_VARIABLE: str(number), ports.VARIABLE: str(port)}),
            setup=ports.guarded_setup(version, port),
            resources=tuple(replace(each, use_spot=is_spot) for each in admitted.task.resources),
        )
        same_port = [each for each in neighbours if each.port == port and version.may_share_machine]
        attempt = owned.create(
            ClusterCommands(db, self._deps.providers, key, service.user, now),
            service.name,
            number,
            Submission.of(replace(admitted, task=task), owner=owner),
            crowded_places=_crowded_places(service, now) if is_spot else (),
            apart_from=tuple(each.attempt.cluster_id for each in same_port),
        )
        service.replicas += (Replica(number, version.number, attempt, port, is_spot),)
        service.replicas_made = number


def _other_services_replicas(db: Connection, name: str) -> list[Replica]:
    return [replica for it in service_rows.all_services(db) if it.name != name for replica in it.members]


def _crowded_places(service: Service, now: float) -> tuple[str, ...]:
    """The places of the spot replicas, once for each. A recent preemption counts as two."""
    held = [each.place for each in service.replicas if each.is_spot and each.version == service.version]
    lost = [
        each.place
        for each in service.failed
        if each.status == ReplicaStatus.PREEMPTED and now < (each.left_at or 0) + _PREEMPTION_MEMORY_S
    ]
    return tuple(filter(None, held + 2 * lost))


def _store_port(name: str, port: int, db: Connection) -> None:
    if service := service_rows.service(db, name):
        service.port = port
        service_rows.save(db, service)
