"""Behind a proxy that stops passing on its open connections, or cuts idle ones."""

from urllib.parse import urlsplit

import pytest

from tests.e2e.relay import Relay
from tests.kubernetes_e2e.cluster import launch

pytestmark = [pytest.mark.lab, pytest.mark.slow]


@pytest.fixture
def relay(kube):
    server = urlsplit(kube.config()["clusters"][0]["cluster"]["server"])
    with Relay(server.hostname, server.port) as relay:
        relay.cluster = {"server": f"https://127.0.0.1:{relay.port}", "tls-server-name": server.hostname}
        yield relay


@pytest.fixture
def sky(relay, sky_k8s, kube):
    sky_k8s.env["KUBECONFIG"] = str(kube.write_kubeconfig("relayed", cluster=relay.cluster))
    return sky_k8s


def test_commands_work_after_the_open_connections_go_silent(sky, relay):
    launch(sky, "old", run="echo first")
    relay.silence()
    assert "second" in launch(sky, "new", run="echo second").out
    relay.silence(swallow=True)
    assert "third" in sky.run("exec", "old", "echo third").out
    sky.run("exec", "old", "-d", "sleep 2; echo fourth")
    relay.silence()
    assert "fourth" in sky.run("logs", "old", 3).out
    assert sky.statuses() == {"old": "UP", "new": "UP"}


def test_a_quiet_ssh_outlives_a_proxy_that_cuts_idle_connections(sky, relay):
    relay.idle_limit_s = 15
    launch(sky, "c")
    assert sky.run("ssh", "c", "--", "sleep 40; echo awake").out == "awake\n"
