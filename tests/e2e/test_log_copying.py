"""Output gets from the node to the user through backlogs, limits and damage to the node's files."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.scripts import FOREVER, ON_LOCAL, read_until, said
from tests.waiting import until

GAP = "[skyhop: output may be missing here: the log on the node was truncated, replaced or removed]"
LOG = '"$SKYHOP_JOB/run.log"'
JOURNAL = '"$SKYHOP_JOB/../../journal"'


@pytest.fixture(scope="module")
def dev(shared):
    shared.configure(api_server={"max_log_gb": 4 / 1024})
    shared.run("launch", "-y", "-c", "dev", *ON_LOCAL, "true")
    return shared


def numbers(first, last):
    return [str(number) for number in range(first, last + 1)]


@pytest.mark.parametrize(
    "damage",
    [
        f"truncate -s 0 {LOG}",
        f"seq 100001 110000 | tee {LOG} >/dev/null",
        f"rm {LOG}",
        f"mv {LOG} {LOG}.1; touch {LOG}",
        f"echo 100001 >{LOG}.new; mv {LOG}.new {LOG}",
    ],
    ids=["truncated", "regrown", "deleted", "rotated", "replaced"],
)
def test_later_output_follows_a_line_that_marks_the_gap(dev, flags, damage):
    script = f"seq 5000; {flags.gate(1)}; {damage}; echo after; {flags.gate(2)}; echo Traceback; exit 3"
    with dev.start("exec", "dev", script) as job:
        read_until(job.stdout, b") 5000\n")
        flags.open(1)
        read_until(job.stdout, b") after\n")
        flags.open(2)
        assert job.wait() == 100
    lines = said(dev.run("logs", "dev", "--tail", 0, code=100))
    assert (lines[:5001], lines[-2:]) == ([*numbers(1, 5000), GAP], ["after", "Traceback"])
    assert lines[5001:-2] == numbers(100001, 100000 + len(lines) - 5003)


def test_a_log_that_is_deleted_as_the_job_ends_repeats_nothing(dev):
    copied = f'until [ "$(cat {LOG}.sent 2>&1)" = $(wc -c <{LOG}) ] && [ -s {LOG} ]; do sleep 0.05; done'
    result = dev.run("exec", "dev", f"echo before; {copied}; rm {LOG}; echo Traceback")
    assert said(result) == ["before", GAP, "Traceback"]


@pytest.mark.parametrize("what", ['"$SKYHOP_JOB"', '"$SKYHOP_JOB"/*', LOG])
def test_a_job_that_removes_its_folder_and_fails_at_once_is_heard(dev, what):
    begun = 'until [ -s "$SKYHOP_JOB/pid" ] && [ -s "$SKYHOP_JOB/phase" ]; do sleep 0.01; done'
    result = dev.run("exec", "dev", f"echo before; {begun}; rm -r {what}; echo Traceback; exit 3", code=100)
    assert (said(result)[0], said(result)[-1]) == ("before", "Traceback")
    assert dev.json("queue", "dev")[0]["exit_code"] == 3


def test_a_job_whose_end_was_cut_from_the_journal_still_ends(dev, flags):
    dev.run("exec", "dev", "-d", f"echo $SKYHOP_JOB >{flags['job']}; {flags.gate()}; echo last; exit 3")
    folder = Path(flags.read("job"))
    dev.kill_server()
    flags.open()
    until((folder / "ended").exists)
    (folder.parent.parent / "journal").write_text("")
    assert said(dev.run("logs", "dev", code=100)) == ["last"]
    assert said(dev.run("exec", "dev", f"rm {JOURNAL}; echo one")) == ["one"]
    assert said(dev.run("exec", "dev", f"yes junk | head -n 100000 >{JOURNAL}; echo two")) == ["two"]


def test_a_log_over_its_limit_keeps_its_start_and_its_end(dev):
    assert said(dev.run("exec", "dev", "-n", "big", "seq 2000000; echo Traceback"))[-1] == "Traceback"
    result = dev.run("logs", "dev", "--tail", 0)
    [left_out] = re.findall(r"^\[skyhop: (\d+) bytes of output are left out .*max_log_gb", result.out, re.M)
    lines, whole = said(result), [*numbers(1, 2000000), "Traceback"]
    head = next(index for index, line in enumerate(lines) if line != whole[index])
    assert head and lines[head:] == whole[head - len(lines) :]
    assert int(left_out) == len("\n".join(whole)) - len("\n".join(lines))
    assert said(dev.run("logs", "dev", "--tail", 2)) == whole[-2:]
    stored = dev.home.path.glob(f"logs/*/{dev.json('queue', 'dev')[0]['job_id']}.log*")
    assert sum(path.stat().st_size for path in stored) <= 4 << 20


def test_a_node_that_floods_the_log_does_not_push_out_anothers_traceback(dev, flags):
    head = f"seq 200000; {flags.gate(2)}; seq 1000000"
    worker = f"{flags.gate(1)}; echo Traceback; echo KeyError"
    script = f"if [ $SKYPILOT_NODE_RANK = 0 ]; then {head}; else {worker}; fi"
    dev.run("launch", "-y", "-d", "-c", "two", "--num-nodes", 2, *ON_LOCAL, script)
    for gate, last in enumerate(["200000", "KeyError"], 1):
        until(lambda last=last: said(dev.run("logs", "two", "--no-follow", "--tail", 1, code=None)) == [last])
        flags.open(gate)
    dev.wait_for_job("two", 1, "SUCCEEDED")
    result = dev.run("logs", "two", "--tail", 0)
    assert "bytes of output are left out" in result.out and said(result)[-1] == "1000000"
    assert re.findall(r"^\(worker1, .*\) (.*)", result.out, re.M) == ["Traceback", "KeyError"]


def test_a_job_ends_although_what_it_left_behind_floods_its_log(dev, flags):
    flood = f"timeout 100 sh -c 'until [ -e {flags['go']} ]; do yes {'x' * 500} | head -c 3000000; done'"
    try:
        dev.run("exec", "dev", "-d", f"nohup {flood} &")
        dev.wait_for_job("dev", dev.json("queue", "dev")[0]["job_id"], "SUCCEEDED")
    finally:
        flags.open()


def leave_a_backlog(sky, flags, count):
    """Job 1 runs on. The next `count` print 2.2 MB each and end while the server is off."""
    sky.run("launch", "-y", "-d", "-c", "c", *ON_LOCAL, f"echo waiting; {FOREVER}")
    script = f"echo $SKYHOP_JOB >{flags['job']}; {flags.gate()}; seq -f %099g 22000"
    program = (
        f"import skyhop\nfor _ in range({count}): skyhop.get(skyhop.exec(skyhop.Task(run={script!r}), 'c'))"
    )
    subprocess.run([sys.executable, "-c", program], env=sky.env, cwd=sky.cwd, check=True)
    jobs = Path(flags.read("job")).parent
    sky.kill_server()
    flags.open()
    until(lambda: len(list(jobs.glob("*/ended"))) == count, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["wait", "down"])
def test_a_backlog_larger_than_any_reply_is_copied_whole(sky, flags, then):
    leave_a_backlog(sky, flags, 140)
    expected = {1: "RUNNING" if then == "wait" else "CANCELLED"} | dict.fromkeys(range(2, 142), "SUCCEEDED")
    if then == "down":
        sky.run("down", "-y", "c")
    until(lambda: sky.job_statuses("c") == expected, timeout=200)
    for job_id in (2, 70, 141):
        assert list(map(int, said(sky.run("logs", "c", job_id, "--tail", 0)))) == list(range(1, 22001))
