"""The example plugin, found through its entry point as if it were installed."""

import tomllib
from pathlib import Path

import pytest

from skyhop.providers.registry import installed
from skyhop.spec import declarations
from skyhop.spec.types import Amount, ResourceSpec
from tests.providers.clouds.fake_scp import REGION, FakeSCP
from tests.providers.clouds.suite import VMContract, asking, case, configured

PLUGIN = Path(__file__).parents[3] / "examples/scp-plugin"


@pytest.mark.slow
class TestSCP(VMContract):
    stand_in, config, resources = FakeSCP, FakeSCP.config, ResourceSpec(region=REGION)
    test_preemption_is_noticed = None  # it has no spot machines

    @pytest.fixture(autouse=True)
    def _install(self, tmp_path, monkeypatch):
        project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
        ((group, points),) = project["entry-points"].items()
        (record := tmp_path / "site/skyhop_scp-0.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {project['name']}\n")
        (record / "entry_points.txt").write_text(f"[{group}]\nscp = {points['scp']}\n")
        monkeypatch.syspath_prepend(record.parent)
        monkeypatch.syspath_prepend(PLUGIN)
        monkeypatch.setattr(declarations, "_installed", {})
        self.provider = installed()["scp"]

    @case
    async def test_the_smallest_type_comes_first_unless_prices_say_otherwise(self, bench, cloud):
        resources = asking(bench, cpus=Amount(2, at_least=True), memory=Amount(2, at_least=True))
        priced = configured(bench, scp=cloud.config["scp"] | {"prices": {"s1v2m4": 0.5, "s1v8m32": 0.25}})
        plans = [await bench.plan(resources=resources, **more) for more in ({}, {"access": priced})]
        assert [plan.choice.offer.instance_type for plan in plans] == ["s1v2m4", "s1v8m32"]
