"""The commands, on a plugin cloud."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.catalogs import machine, write_catalog
from tests.skyhop_cli import Skyhop
from tests.waiting import until


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    (plugin := folder / "plugins" / "toy-1.dist-info").mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[skyhop.providers]\ntoy = toy_cloud:ToyCloud\n")
    (plugin.parent / "toy_cloud.py").write_text(Path(__file__).with_name("toy_cloud.py").read_text())
    prices = write_catalog(
        folder / "catalog",
        "toy",
        machine("m8", "east", 3600),
        machine("m8", "west", 7200),
        machine("g1", "east", 1, spot=0.3, gpus="L4:1"),
        machine("g1", "west", 2, spot=0.2, gpus="L4:1"),
        machine("g4", "west", 8, gpus="L4:4"),
    )
    command = Skyhop(folder, PYTHONPATH=str(plugin.parent), **prices)
    command.configure(allowed_clouds=["toy"])
    command.state = command.home.path / "providers" / "toy"
    yield command
    command.clean_up()


def cells(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_gpus_list_shows_prices(sky):
    assert cells(sky.run("gpus", "list", "L4").out)[1:3] == [
        "L4:1 toy/east g1 8 32 GB $1.00 $0.30",
        "L4:4 toy/west g4 8 32 GB $8.00 -",
    ]
    listed = sky.json("gpus", "list", "L4:1", "--all-regions")
    assert [(it["infra"], it["price"], it["spot_price"]) for it in listed] == [
        ("toy/east", 1, 0.3),
        ("toy/west", 2, 0.2),
    ]


def test_a_dry_run_shows_the_choices_or_the_nearest_offers(sky):
    shown = sky.run("launch", "--dryrun", "--gpus", "L4", "--use-spot", "--num-nodes", 2, "true").err
    assert "toy/west/west-a (+1 more) 2x(gpus=L4:1, cpus=8, mem=32, g1, spot) $0.40 yes" in cells(shown)
    assert "g4: L4:4" in sky.run("launch", "--dryrun", "--gpus", "L4:8", "true", code=1).err


def test_a_launch_fails_over_and_is_paid_for_only_while_it_has_nodes(sky):
    sky.state.mkdir(parents=True, exist_ok=True)
    for zone in ("east-a", "east-b"):
        (sky.state / f"sold_out.{zone}").touch()
    said = sky.run("launch", "-y", "-c", "first", "true").err
    assert said.count("$/HOUR") == 1
    assert said.count("Giving up on toy/east") == 2
    assert said.count("the same reason.") == 1
    sky.run("stop", "-y", "first")
    [stopped] = sky.json("cost-report")
    assert (stopped["infra"], stopped["status"], stopped["hourly_cost"]) == (
        "toy/west/west-a",
        "STOPPED",
        7200,
    )
    assert stopped["total_cost"] == pytest.approx(2 * stopped["duration"], abs=1.01)
    sky.run("down", "-y", "first")

    assert "Giving up" not in sky.run("launch", "-y", "-c", "second", "true", env={"USER": "other"}).err
    sky.kill_server()
    second, first = sorted(sky.json("cost-report"), key=lambda it: it["name"], reverse=True)
    assert (first["status"], first["total_cost"]) == ("GONE", stopped["total_cost"])
    assert [end for _, end in second["usage_intervals"]] == [None]
    assert {it["name"] for it in sky.json("cost-report", "--by", "user")} == {"tester", "other"}


def test_retry_until_up_waits_for_a_zone_to_have_room(sky):
    sky.state.mkdir(parents=True, exist_ok=True)
    (sold_out := sky.state / "sold_out.east-a").touch()
    launch = ("launch", "-y", "-c", "patient", "--infra", "toy/east/east-a", "true")
    assert "toy/east/east-a: It is sold out." in sky.run(*launch, code=1).err
    with sky.start(*launch, "--retry-until-up") as waiting:
        next(line for line in waiting.stderr if b"Trying again" in line)
        sold_out.unlink()
        waiting.communicate(timeout=60)
    assert waiting.returncode == 0


def test_gc_removes_strays_and_nothing_that_is_in_use(sky):
    sky.run("launch", "-y", "-c", "kept", "--infra", "toy/west", "true")
    ids = {it["name"]: it["cluster_hash"] for it in sky.json("cost-report")}
    in_flight, forgotten = sky.state / f"{ids['kept']}-1", sky.state / "f0f0-0"
    on_local = sky.state.with_name("local") / "e0e0-3"
    for folder in (in_flight, forgotten, on_local):
        folder.mkdir(parents=True)
    assert {it["name"] for it in sky.json("gc", "--dry-run")} == {"f0f0-0", "e0e0-3"}
    assert "-y" in sky.run("gc", code=1).err
    assert forgotten.exists()
    assert [it["status"] for it in sky.json("gc", "-y", "--infra", "local")] == ["REMOVED"]
    assert "REMOVED" in sky.run("gc", "-y").out
    assert [it.exists() for it in (in_flight, forgotten, on_local)] == [True, False, False]
    sky.run("exec", "kept", "true")


def test_a_pipeline_is_placed_as_a_whole_and_its_cost_is_summed(sky):
    (sky.cwd / "steps.yaml").write_text(
        "name: steps\n---\nname: a\nresources: {accelerators: L4}\noutputs: {'CLOUD://x': 500}\nrun: 'true'\n"
        "---\nname: b\nresources: {accelerators: 'L4:4'}\nrun: 'true'\n"
    )
    sky.run("jobs", "launch", "-y", "steps.yaml")
    until(lambda: all(it["status"] == "GONE" for it in sky.json("cost-report") if it["owner"]))
    steps = [it for it in sky.json("cost-report") if it["owner"]]
    assert [it["infra"] for it in steps] == ["toy/west/west-a"] * 2
    [job] = sky.json("cost-report", "--by", "job")
    assert job["total_cost"] == pytest.approx(sum(it["total_cost"] for it in steps))
    assert job["name"] in sky.run("cost-report").out

    script = """if True:
        import skyhop as sky
        with sky.Dag() as dag:
            a = sky.Task(run="true", resources=sky.Resources(accelerators="L4")).set_outputs("CLOUD://x", 500)
            a >> sky.Task(run="true", resources=sky.Resources(accelerators="L4:4"))
        best = [task.best_resources for task in sky.get(sky.optimize(dag)).tasks]
        assert [(it.region, it.instance_type) for it in best] == [("west", "g1"), ("west", "g4")], best
        assert sky.get(sky.optimize(a)).tasks[0].best_resources.region == "east"
        assert {"g1", "g4"} <= {it["resources"].instance_type for it in sky.get(sky.cost_report())}
    """
    subprocess.run([sys.executable, "-c", script], env=sky.env, cwd=sky.cwd, check=True)


def test_offline_the_cache_serves_and_says_how_old_it_is(sky):
    sky.run("gpus", "list")
    sky.run("api", "stop")
    kept = sky.state / "prices.json"
    old = [offer | {"priced_at": time.time() - 3.5 * 86400} for offer in json.loads(kept.read_text())]
    kept.write_text(json.dumps(old))
    (Path(sky.env["GPUHUNT_CATALOG_DIR"]) / "toy.csv").rename(sky.cwd / "toy.csv")
    try:
        assert "Age of prices: toy 3 days." in sky.run("gpus", "list").out
        assert "Age of prices: toy 3 days." in sky.run("launch", "--dryrun", "true").err
    finally:
        (sky.cwd / "toy.csv").rename(Path(sky.env["GPUHUNT_CATALOG_DIR"]) / "toy.csv")
