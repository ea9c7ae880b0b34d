"""Keys are rotated under running work, on stand-ins that refuse the old ones."""

import urllib.request

import pytest

from tests.providers.clouds.fake_aws import KEY_ID, FakeAWS
from tests.providers.clouds.fake_runpod import FakeRunPod
from tests.skyhop_cli import Skyhop
from tests.team.servers import TeamServer
from tests.waiting import until

pytestmark = pytest.mark.lab


@pytest.fixture
def aws():
    with FakeAWS() as cloud:
        cloud.owners["ANOTHERS"] = ("999999999999", "me")
        yield cloud


@pytest.fixture
def sky(aws, tmp_path):
    command = Skyhop(tmp_path, **aws.env(tmp_path))
    yield command
    command.clean_up()


def test_a_cluster_a_volume_and_a_managed_job(sky, aws):
    sky.run("launch", "-y", "-c", "dev", "--infra", "aws", "true")
    sky.run(
        "volumes", "apply", "-y", "--name", "data", "--type", "aws-ebs", "--size", "10Gi", "--infra", "aws"
    )
    sky.run("jobs", "launch", "-y", "-d", "--infra", "aws", "sleep 600")
    until(lambda: sky.json("jobs", "queue")[0]["status"] == "RUNNING", interval=0.3)

    aws.revoked.add(KEY_ID)
    another = {"AWS_ACCESS_KEY_ID": "ANOTHERS"}
    assert sky.json("status", "--refresh", env=another)[0]["status"] == "UNKNOWN"
    sky.env["AWS_ACCESS_KEY_ID"] = "SECOND"
    assert sky.json("status", "--refresh")[0]["status"] == "UP"

    sky.kill_server()
    assert "alive" in sky.run("exec", "dev", "echo alive", env=another).out
    aws.preempt(aws.machines()[1])
    until(lambda: len(aws.runs) == 3, timeout=90)
    sky.run("jobs", "cancel", "-y", "1")
    sky.run("volumes", "delete", "-y", "data")
    sky.run("down", "-y", "dev", env=another)
    until(lambda: not aws.leftovers(), timeout=60)
    assert "validate" not in sky.run("gc", "--dry-run", "--infra", "aws").err


def test_a_pool_replaces_its_worker_with_the_new_keys(sky, aws):
    sky.run(
        "jobs", "pool", "apply", "-y", "-p", "team", sky.task(resources={"infra": "aws"}, pool={"workers": 1})
    )
    sky.run("jobs", "launch", "-y", "-p", "team", "true")
    aws.revoked.add(KEY_ID)
    sky.env["AWS_ACCESS_KEY_ID"] = "SECOND"
    sky.run("status")
    aws.preempt(aws.machines()[0])
    until(lambda: len(aws.runs) == 2, timeout=90)
    assert "alive" in sky.run("jobs", "launch", "-y", "-p", "team", "echo alive").out
    sky.run("jobs", "pool", "down", "-y", "team")
    until(lambda: not aws.leftovers(), timeout=60)


def test_a_services_balancer_gets_the_new_keys(sky, aws):
    task = sky.task(
        resources={"infra": "aws", "ports": 8080},
        service={"readiness_probe": "/page", "replicas": 1},
        run="echo served >page; busybox httpd -f -p 8080",
    )
    sky.run("serve", "up", "-y", "-n", "web", task)
    url = sky.run("serve", "status", "web", "--endpoint").out.strip()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_served():
        try:
            return direct.open(f"{url}/page", timeout=10).read() == b"served\n"
        except OSError:
            return False

    until(is_served, timeout=60)
    aws.revoked.add(KEY_ID)
    sky.env["AWS_ACCESS_KEY_ID"] = "SECOND"
    sky.run("status")
    aws.preempt(aws.machines()[0])
    until(lambda: len(aws.runs) == 2, timeout=90)
    until(is_served, timeout=60)


def test_a_team_server_restarts_with_new_keys(aws, tmp_path):
    server = TeamServer(tmp_path, **aws.env(tmp_path))
    try:
        server.client("admin").run("launch", "-y", "-c", "dev", "--infra", "aws", "true")
        server.owner.kill_server()
        aws.revoked.add(KEY_ID)
        server.owner.env["AWS_ACCESS_KEY_ID"] = "SECOND"
        assert "alive" in server.owner.run("exec", "dev", "echo alive").out
        server.owner.run("down", "-y", "dev")
        assert aws.leftovers() == []
    finally:
        server.close()


def test_a_cloud_that_cannot_say_whose_a_key_is(tmp_path):
    with FakeRunPod() as cloud:
        sky = Skyhop(tmp_path, **cloud.env(tmp_path))
        try:
            sky.run("launch", "-y", "-c", "dev", "--infra", "runpod", "--gpus", "L4", "true")
            assert (
                sky.json("status", "--refresh", env={"RUNPOD_API_KEY": "rpa_ANOTHERS"})[0]["status"] == "UP"
            )
            cloud.key = sky.env["RUNPOD_API_KEY"] = "rpa_SECOND"
            assert sky.json("status", "--refresh")[0]["status"] == "UP"
            sky.run("down", "-y", "dev")
            assert cloud.leftovers() == []
        finally:
            sky.clean_up()
