"""Drives one cloud's `Region` against its stand-in with machines that never boot, which needs no root."""

import asyncio
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from skyhop.placement.offers import Choice
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.providers.base import Host
from skyhop.providers.vm.render import NodeTemplate, shared_order
from skyhop.spec.types import ResourceSpec


@dataclass(eq=False)
class _Machine:
    public_ip: str
    private_ip: str = "127.0.0.3"
    is_on: bool = True
    asked_to_go: bool = False
    boots: int = 1

    def power_off(self):
        self.is_on = False

    def power_on(self):
        self.is_on = True

    def attach(self, disk, path):
        pass

    destroy = power_off


@dataclass
class _Paper:
    folder: Path

    def create(self, user_data=None, *, public=True, **_):
        return _Machine("127.0.0.2" if public else "")

    def disk(self):
        return object()


class Desk:
    def __init__(self, provider, stand_in, folder):
        self.cloud, self.folder = stand_in(_Paper(folder)), folder
        self.env = {"HOME": str(folder)} | self.cloud.env(folder)
        self.provider = provider(Host("abc123", folder / "state", lambda _: None))
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def access(self, **config):
        return Access(self.env, {self.provider.name: config})

    def check(self):
        """All that `check` says against it."""
        findings = self.run(self.provider.check(self.access())).findings
        return " ".join(f"{it.problem} {it.fix}" for it in findings if it.blocking)

    def plan(self, machine=None, *, config=None, plan=None, offer=None, **resources):
        access = self.access(**config or {})
        found = self.run(self.provider.offers(access, None))
        found = replace(next(it for it in found if machine in (None, it.instance_type)), **offer or {})
        choice = Choice(found, ResourceSpec(**resources), 8, 32, found.accelerator, found.accelerator_count)
        draft = ClusterPlan("abc123", uuid.uuid4().hex[:16], 1, "demo", "zoë", 1, choice, access)
        prepared = self.run(self.provider.prepare(replace(draft, **plan or {})))
        self.warnings = " ".join(prepared.warnings)
        return prepared.plan

    def region(self, plan):
        return self.provider.region(plan.access, plan.choice.offer.region, plan.pinned.get("account"))

    def share(self, plan):
        self.run(self.region(plan).share(shared_order(plan)))

    def create(self, plan, rank=0):
        """What the cloud was asked for."""
        self.share(plan)
        self.run(self.region(plan).create(order := NodeTemplate(plan, rank).order(str(uuid.uuid4()))))
        return self.region(plan).render(order)

    def instances(self, plan):
        return self.run(self.region(plan).instances("abc123"))

    def close(self):
        self.run(self.provider.close())
        self._runner.close()
        self.cloud.close()
        assert not getattr(self.cloud, "violations", None)


def desk_of(provider, stand_in):
    @pytest.fixture(name="desk")
    def fixture(tmp_path):
        yield (desk := Desk(provider, stand_in, tmp_path))
        desk.close()

    return fixture
