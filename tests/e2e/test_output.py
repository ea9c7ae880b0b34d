"""Logs, listings and what a terminal shows."""

import os
import random
import re
import signal
from contextlib import suppress

import pytest
from click.testing import CliRunner

from skyhop.cli.main import cli
from skyhop.node.boot import job_slots
from tests.e2e.scripts import LOCAL, ON_LOCAL, read_until, said


@pytest.fixture(scope="module")
def sky(shared):
    shared.run("launch", "-y", "-c", "dev", *ON_LOCAL, "true")
    return shared


def test_binary_output_is_intact(sky, tmp_path):
    data = b" 10%\r 50%\r100%\r\n" + random.Random(1).randbytes(5 << 20) + b"no newline"
    (tmp_path / "data").write_bytes(data)
    sky.run("exec", "dev", "-d", "-n", "raw", f"cat {tmp_path}/data")
    got = sky.run("logs", "dev", "--tail", 0).stdout
    prefix = re.match(rb"\(raw, pid=\d+\) ", got)[0]
    assert got == prefix + data.replace(b"\n", b"\n" + prefix)


def test_an_unfinished_line_streams_live(sky, flags):
    with sky.start("exec", "dev", f"printf '10%%\\r'; {flags.gate()}; echo done") as job:
        read_until(job.stdout, b"10%\r")
        flags.open()
        assert job.stdout.read().startswith(b"done\n")


def test_a_follower_resumes_across_kills_of_the_server(sky, flags):
    parts = f"seq 10001 20000; {flags.gate(1)}; seq 20001 30000; {flags.gate(2)}; seq 30001 40000"
    with sky.start("exec", "dev", parts) as job:
        got = b""
        for n in (1, 2):
            got += read_until(job.stdout, b"%d5000\n" % n)
            flags.open(n)
            sky.kill_server()
        got += job.stdout.read()
    assert job.returncode == 0
    assert re.findall(rb"^\(sky-cmd, pid=\d+\) (.*)$", got, re.M) == [b"%d" % n for n in range(10001, 40001)]


def test_lines_of_several_nodes_do_not_mix(sky):
    result = sky.run("launch", "-y", "-c", "two", *ON_LOCAL, "--num-nodes", 2, "seq 20000")
    for node in ("head", "worker1"):
        assert re.findall(rf"^\({node}, .*?\) (.*)$", result.out, re.M) == [str(n) for n in range(1, 20001)]


def test_tail_download_and_logs_after_down(sky):
    sky.run("launch", "-y", "-c", "brief", "-n", "count", *ON_LOCAL, "seq 1500")
    sky.run("down", "-y", "brief")
    assert said(sky.run("logs", "brief", "--tail", 2)) == ["1499", "1500"]
    assert len(said(sky.run("logs", "brief"))) == 1000
    whole = sky.run("logs", "brief", "--no-follow")
    assert len(said(whole)) == 1500
    sky.run("logs", "brief", "--sync-down")
    assert (sky.user_home / "sky_logs/brief/1-count/run.log").read_bytes() == whole.stdout
    assert sky.job_statuses("brief") == {1: "SUCCEEDED"}
    assert "Nodes are up" in sky.run("logs", "brief", "--provision").out


@pytest.mark.parametrize(
    "listing", ["status", "queue", "queue dev", "check local", "api status -a", "api info"]
)
def test_every_listing_prints_json(sky, listing):
    rows = sky.json(*listing.split())
    assert rows
    assert all({"name", "status"} <= row.keys() for row in rows)


def test_piped_output_is_plain(sky):
    for command in (("launch", "-y", "-c", "piped", *ON_LOCAL, "true"), ("status",), ("queue",)):
        result = sky.run(*command)
        assert result.out
        assert not re.search("[\x1b\r]", result.out + result.err)


def test_a_reader_that_leaves_early_causes_no_complaint(sky):
    with sky.start("exec", "dev", "seq 100000") as job:
        read_until(job.stdout, b") 1\n")
        job.stdout.close()
        assert b"rror" not in job.stderr.read()


def test_a_terminal_shows_what_is_waited_for(sky, flags):
    sky.run("launch", "-y", "-c", "tty", sky.task(resources=LOCAL))
    for _ in range(job_slots(sky.json("status", "tty")[0]["cpus"])):
        sky.run("exec", "tty", "--async", flags.gate())
    ours, theirs = os.openpty()
    with (
        sky.start("exec", "tty", "echo ran", stdout=theirs, stderr=theirs, env={"TERM": "xterm"}) as job,
        open(ours, "rb") as terminal,
    ):
        os.close(theirs)
        assert re.search(r"\r[⠀-⣿] Waiting for a free slot", read_until(terminal, b"free slot").decode())
        flags.open()
        rest = b""
        with suppress(OSError):
            while chunk := terminal.read1():
                rest += chunk
    assert job.returncode == 0
    assert re.search(rb"\r\x1b\[J\(sky-cmd, pid=\d+\) ran\r\n", rest)


def test_ctrl_c_detaches(sky, flags):
    def hear_interrupts():  # whatever runs the tests may be deaf to them
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with sky.start(
        "exec", "dev", f"echo began; {flags.gate()}; echo ended", preexec_fn=hear_interrupts
    ) as job:
        read_until(job.stdout, b"began")
        job.send_signal(signal.SIGINT)
        assert b"the job goes on" in job.stderr.read()
    flags.open()
    assert said(sky.run("logs", "dev")) == ["began", "ended"]


def test_ctrl_c_before_the_servers_answer_does_not_claim_that_nothing_happened(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("skyhop.launch", interrupted)
    result = CliRunner().invoke(cli, ["launch", "-y", "true"])
    assert (result.exit_code, "it goes on: see `skyhop status`" in result.output) == (1, True)
