"""A job gets the longest grace that applies, by a clock that nobody can set."""

import os
import shutil
import signal
import subprocess

import pytest

from skyhop.node.boot import EXIT_FAILED, boot, job_grace_s
from skyhop.node.driver import Assignment
from skyhop.node.inputs import Recorder
from skyhop.node.journal import job_key
from skyhop.spec.types import Autostop, Hook
from tests.e2e.scripts import FOREVER, wait_for
from tests.node.test_supervisor import Node, node  # noqa: F401
from tests.waiting import until

LONG_S = 3600


def start_saver(node, number=1):  # noqa: F811
    """A program that, at TERM, saves its work once the test lets it. Its script's shell ends at once."""
    saver = node.folder / "saver.sh"
    saver.write_text(
        f"trap 'trap \"\" TERM; echo saving; {wait_for(node.folder / 'go')}; echo saved; exit' TERM\n"
        f"echo began; {FOREVER}\n"
    )
    node.submit(number, f"sh {saver} 2>/dev/null\necho AFTER")
    until(lambda: node.output(number))


@pytest.fixture
def host(tmp_path):
    host = Node(tmp_path, "sh")
    yield host
    host.close()


def granted(host, number=1):
    path = host.root / "jobs" / job_key(number) / "grace"
    return int(path.read_text().split()[-1]) if path.exists() and path.read_text() else None


def outlast(host, grace_s):
    """Waits until a job that ignores TERM has been killed, after that grace."""
    host.submit(9, f"trap '' TERM; echo began; {FOREVER}")
    until(lambda: host.output(9))
    host.do(host.driver.cancel(job_key(9), grace_s))
    assert host.ending(9) == "cancelled"


def finish(host):
    (host.folder / "go").touch()
    ending = host.ending(1)
    assert host.output(1) == "began\nsaving\nsaved\n"
    return ending


def test_a_shorter_order_does_not_cut_a_longer_one(host):
    start_saver(host)
    host.do(host.driver.cancel(job_key(1), LONG_S))
    until(lambda: "saving" in host.output(1))
    host.do(host.driver.cancel(job_key(1), 0))
    outlast(host, 0)
    host.do(host.driver.retire("down", 0))
    until(lambda: "retiring" in (host.root / "journal").read_text())
    assert granted(host) == LONG_S
    assert finish(host) == "cancelled"


def test_a_longer_order_extends_a_shorter_one(tmp_path, host):
    # The second order comes while the supervisor is still at work on the first.
    (tmp_path / "bin/rm").write_text(f'#!/bin/sh\nsleep 0.3\nexec {shutil.which("rm")} "$@"\n')
    (tmp_path / "bin/rm").chmod(0o755)
    host.kill()
    host.start()
    start_saver(host)
    host.do(host.driver.cancel(job_key(1), 4))
    until(lambda: granted(host) == 4)
    host.do(host.driver.cancel(job_key(1), LONG_S))
    outlast(host, 4)
    assert finish(host) == "cancelled"


@pytest.mark.parametrize("first", ["cancel", "retire", None])
def test_the_back_ends_grace_applies_whatever_came_first(host, first):
    start_saver(host)
    if first:
        host.do(host.driver.cancel(job_key(1), 20) if first == "cancel" else host.driver.retire("down", 20))
        until(lambda: granted(host) == 20)
    host.process.terminate()
    until(lambda: granted(host) == job_grace_s(30, has_mounts=False))
    host.do(host.driver.run(b"echo 90 >orders/grace; echo 1<>wake"))
    until(lambda: granted(host) == job_grace_s(90, has_mounts=False))
    host.do(host.driver.cancel(job_key(1), LONG_S))
    until(lambda: granted(host) == LONG_S)
    assert finish(host) == ("cancelled" if first else "lost")


def test_a_program_outlives_its_shell_when_every_process_gets_term(node):  # noqa: F811
    start_saver(node)
    os.killpg(node.part(1).pids["run"], signal.SIGTERM)
    os.killpg(node.process.pid, signal.SIGTERM)
    until(lambda: granted(node) and "saving" in node.output(1))
    os.killpg(node.process.pid, signal.SIGTERM)
    assert finish(node) == "lost"


@pytest.mark.skipif(not os.path.exists("/proc/uptime"), reason="needs /proc")
def test_setting_the_clock_ends_neither_a_grace_nor_an_idle_wait(host):
    host.do(host.driver.configure(1, Autostop(60, True, "none"), (), {}))
    start_saver(host)
    host.do(host.driver.cancel(job_key(1), LONG_S))
    until(lambda: "saving" in host.output(1))
    date = host.folder / "bin/date"
    date.write_text(f"#!/bin/sh\necho $(($({shutil.which('date')} +%s) + 86400))\n")
    date.chmod(0o755)
    outlast(host, 0)
    assert finish(host) == "cancelled"
    assert "retiring" not in (host.root / "journal").read_text()
    assert host.part(1).ended_at - host.part(1).started_at < LONG_S


def test_a_hooks_success_is_not_the_jobs(host, tmp_path):
    recorder = Recorder()
    host.do(recorder.driver.configure(1, Autostop(0, True, "jobs"), [Hook("true", ("down",), 60)], {}))
    host.do(recorder.submit(Assignment(job_key(1), "1", {"run": "exit 3", "setup": "true"}, {})))
    (tmp_path / "inputs").write_bytes(recorder.archive())
    files = {"result_file": str(tmp_path / "result"), "inputs": str(tmp_path / "inputs")}
    command = boot(str(tmp_path / "alone"), cpus=1, home=str(tmp_path / "alone-home"), **files)
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **command.env}
    done = subprocess.run(command.argv, env=env, stdout=subprocess.DEVNULL, timeout=120)
    assert "exit run 0" in (tmp_path / "result").read_text()
    assert done.returncode == EXIT_FAILED
