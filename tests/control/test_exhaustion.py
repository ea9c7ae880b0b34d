"""The server's own lack of open files is never taken for news of a back end, and is not remembered."""

import asyncio
import errno
import os
import resource
import sys
import time
from contextlib import contextmanager

import pytest
import yaml

from skyhop.control.runtime import effects
from skyhop.providers import logins
from skyhop.providers.base import Host
from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.providers.local import LocalProvider
from skyhop.providers.remote.connections import SshConnections, _load_asyncssh
from skyhop.providers.remote.destination import SshDestination
from skyhop.providers.remote.node_host import KnownNodes
from skyhop.providers.remote.nodes import NodeName
from skyhop.spec.errors import NoCapacity, Unreachable
from skyhop.spec.exhaustion import Exhausted
from tests.ports import free_port
from tests.providers.kubernetes.stand_ins import write_kubeconfig
from tests.waiting import eventually, until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextmanager
def out_of_files(pid=None):
    limit = (lambda *new: resource.prlimit(pid, resource.RLIMIT_NOFILE, *new)) if pid else _own_limit
    before = limit()
    limit((3, before[1]))
    try:
        yield
    finally:
        limit(before)


def _own_limit(*new):
    return (resource.setrlimit if new else resource.getrlimit)(resource.RLIMIT_NOFILE, *new)


def test_a_kubeconfig_is_not_remembered_as_unreadable(tmp_path):
    env = {"KUBECONFIG": str(write_kubeconfig(tmp_path / "config", {"one": "http://127.0.0.1:1"}))}
    with pytest.raises(Exhausted, match="out of open files"), out_of_files():
        kubeconfig.load(env)
    assert kubeconfig.load(env).contexts == ["one"]


def test_a_login_is_not_missing(tmp_path):
    (path := tmp_path / "key.json").write_text("{}")
    with pytest.raises(Exhausted), out_of_files():
        logins.problem_of(lambda: logins.read_json(path))


def test_a_ledger_is_neither_empty_nor_taken_for_written(tmp_path):
    path, uids = tmp_path / "host.json", {NodeName("installation", "cluster", 0, 0): "uid"}
    ledger = KnownNodes(path, is_read_only=False)
    with pytest.raises(OSError, match="Too many open files"), out_of_files():
        ledger.update(uids)
    ledger.update(dict(uids))
    with pytest.raises(Exhausted), out_of_files():
        KnownNodes(path, is_read_only=False)
    assert KnownNodes(path, is_read_only=False).uids == uids


@pytest.mark.anyio
async def test_a_host_has_not_refused_the_login(tmp_path):
    _load_asyncssh()
    connections = SshConnections(tmp_path)
    target = SshDestination("127.0.0.1", port=free_port(), config_files=(), home=str(tmp_path))
    with pytest.raises(Unreachable, match="refused"):
        await connections.remote(target).exec(["true"])
    with pytest.raises(Exhausted), out_of_files():
        await connections.remote(target).exec(["true"])


@pytest.mark.anyio
async def test_a_local_port_is_not_closed(tmp_path):
    provider, port = LocalProvider(Host("i", tmp_path, lambda _: None)), free_port()
    with pytest.raises(Unreachable, match="Nothing listens"):
        await provider.forward(None, 0, port)
    with pytest.raises(Exhausted), out_of_files():
        await provider.forward(None, 0, port)


@pytest.mark.anyio
@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.ENOSPC, errno.EAGAIN])
async def test_an_action_waits_for_room_however_a_plugin_words_it(monkeypatch, code):
    monkeypatch.setattr(effects, "_EXHAUSTED_PAUSE_S", 0)
    kept, effect, outcomes = effects.Effects(lambda: None, time.time), effects.Effect(), []

    async def perform(_):
        outcomes.append(dict(kept.outcomes))
        try:
            if len(outcomes) < 5:
                raise OSError(code, os.strerror(code))
        except OSError:
            raise NoCapacity("No room on the back end.") from None
        return "made"

    kept.keep([effect], perform)
    await kept.running[effect]
    assert outcomes == [{}] * 5
    assert kept.outcomes[effect].value == "made"
    assert [event.message[:16] for event in kept.spans] == ["skyhop is out of"]


@pytest.mark.anyio
async def test_an_action_that_waits_for_room_ends_once_it_is_not_wanted(monkeypatch):
    monkeypatch.setattr(effects, "_EXHAUSTED_PAUSE_S", 0)
    kept = effects.Effects(lambda: None, time.time)

    async def perform(_):
        raise MemoryError

    kept.keep([effects.Effect()], perform)
    await eventually(lambda: asyncio.sleep(0, kept.spans))
    kept.keep([], perform)
    await asyncio.gather(*kept.running.values())
    assert not kept.outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit")
def test_a_pipeline_goes_on_after_the_server_has_run_out_of_files(sky):
    gate, local = sky.cwd / "gate", {"infra": "local"}
    steps = [
        {"name": "pipeline"},
        {"name": "first", "resources": local, "run": f"until [ -e {gate} ]; do sleep 0.1; done"},
        {"name": "second", "resources": local, "run": "true"},
    ]
    (sky.cwd / "steps.yaml").write_text(yaml.safe_dump_all(steps))
    sky.run("jobs", "launch", "-y", "-d", "steps.yaml")
    until(lambda: sky.json("jobs", "queue")[0]["status"] == "RUNNING")
    with out_of_files(sky.home.address().pid):
        gate.touch()
        until(lambda: "skyhop is out of open files" in sky.home.server_log.read_text())
    until(lambda: {task["status"] for task in sky.json("jobs", "queue")} == {"SUCCEEDED"})
    assert [task["recovery_count"] for task in sky.json("jobs", "queue")] == [0, 0]
    log = sky.home.server_log.read_text()
    assert log.count("skyhop is out of") == 1 and "Traceback" not in log, log
