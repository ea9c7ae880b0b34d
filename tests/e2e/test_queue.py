"""The queue, exit codes and cancelling."""

import os

import pytest

from tests.e2e.scripts import FOREVER, LOCAL, ON_LOCAL, is_alive, said
from tests.waiting import until


@pytest.fixture(scope="module")
def sky(shared):
    smi = shared.cwd / "nvidia-smi"
    smi.write_text("#!/bin/sh\nfor i in 0 1 2 3; do echo $i, NVIDIA L4; done\n")
    smi.chmod(0o755)
    shared.env["PATH"] = f"{shared.cwd}{os.pathsep}{shared.env['PATH']}"
    return shared


def test_exit_codes(sky):
    sky.run("launch", "-y", "-c", "codes", *ON_LOCAL, "exit 3", code=100)
    failed_setup = sky.task(resources=LOCAL, setup="false", run="echo never")
    assert said(sky.run("launch", "-y", "-c", "codes", failed_setup, code=100)) == []
    sky.run("exec", "codes", "-d", FOREVER)
    sky.run("logs", "codes", 1, code=100)
    sky.run("logs", "codes", 3, "--status", code=101)
    sky.run("logs", "codes", 3, "--no-follow", code=0)
    sky.run("logs", "codes", 4, "--status", code=102)
    sky.run("logs", "codes", 10**30, code=102)
    with sky.start("logs", "codes") as follower:
        sky.run("cancel", "codes", 3)
        assert follower.wait() == 103
    assert sky.job_statuses("codes") == {1: "FAILED", 2: "FAILED_SETUP", 3: "CANCELLED"}
    assert "Did you mean codes" in sky.run("exec", "code", "true", code=1).err
    sky.run("exec", "codes", code=2)


def test_cancel_ends_the_whole_tree_and_waits_for_handlers(sky, flags):
    def child(name, body):
        return f"sh -c '{body}; echo $$ >{flags[name]}; while :; do sleep 0.1; done'"

    handler = f'trap "echo >{flags["told"]}; {flags.gate()}; echo saved; exit" TERM'
    script = [
        f"(setsid {child('orphan', ':')} &)",
        f"env -i setsid {child('anonymous', ':')} &",
        child("careful", handler),
        "echo went on",
    ]
    sky.run("launch", "-y", "-d", "-c", "tree", sky.task(resources=LOCAL, run="\n".join(script)))
    pids = [flags.read(name) for name in ("orphan", "anonymous", "careful")]
    with sky.start("cancel", "tree", 1) as cancel:
        flags.read("told")
        flags.open()
        assert cancel.wait() == 0
    assert not any(map(is_alive, pids))
    lines = said(sky.run("logs", "tree", code=103))
    assert "saved" in lines and "went on" not in lines


@pytest.mark.slow
def test_cancel_kills_what_outlasts_the_grace(sky, flags):
    sky.run(
        "launch", "-y", "-d", "-c", "deaf", *ON_LOCAL, f"trap '' TERM; echo $$ >{flags['pid']}; {FOREVER}"
    )
    pid = flags.read("pid")
    sky.run("cancel", "deaf", 1)
    assert not is_alive(pid)


def hold(flags, name):
    tell = f'echo "[$CUDA_VISIBLE_DEVICES] $SKYPILOT_NUM_GPUS_PER_NODE" >{flags[name]}'
    return f"{tell}; {flags.gate(f'end-{name}')}"


def test_first_in_first_out_by_accelerators(sky, flags):
    sky.run("launch", "-y", "-c", "gpus", *ON_LOCAL, "--gpus", "L4:2", "true")
    for name, count in {"a": 0.5, "b": 0.5, "c": 2, "d": 1}.items():
        sky.run("exec", "gpus", "-d", "--gpus", f"L4:{count}", hold(flags, name))
    sky.run("exec", "gpus", "-d", hold(flags, "e"))
    assert [flags.read("a"), flags.read("b")] == ["[0] 1", "[0] 1"]
    waiting = {
        job["job_id"]: job["reason"] for job in sky.json("queue", "gpus") if job["status"] == "PENDING"
    }
    # Device 1 is free, and the last job needs none, yet nothing overtakes.
    assert waiting == {
        4: "Waiting for accelerators, held by job 2, 3.",
        5: "Queued behind job 4.",
        6: "Queued behind job 4.",
    }
    flags.open("end-a")
    flags.open("end-b")
    assert flags.read("c") == "[0,1] 2"
    assert not flags["d"].exists()
    sky.run("cancel", "gpus", "-y")
    assert [flags.read("d"), flags.read("e")] == ["[0] 1", "[] 0"]
    assert "L4" in sky.run("exec", "gpus", "--gpus", "L4:3", "true", code=1).err
    assert (
        "2 are free" in sky.run("launch", "-y", "-c", "more", *ON_LOCAL, "--gpus", "L4:4", "true", code=1).err
    )
    [listed] = sky.json("gpus", "list", *ON_LOCAL)
    assert (listed["name"], listed["total"], listed["free"]) == ("L4", 4, 2)
    sky.run("down", "-y", "gpus")


def test_a_waiting_job_moves_to_the_node_that_finds_room(sky, flags):
    sky.run("launch", "-y", "-c", "pair", *ON_LOCAL, "--gpus", "L4:1", "--num-nodes", 2, "true")
    for name in "abc":
        sky.run("exec", "pair", "-d", "--gpus", "L4:1", hold(flags, name))
    assert [flags.read("a"), flags.read("b")] == ["[0] 1", "[1] 1"]
    flags.open("end-b")
    assert flags.read("c") == "[1] 1"

    sky.run("exec", "pair", "-d", "--gpus", "L4:1", "--num-nodes", 2, f"echo >>{flags['both']}")
    flags.open("end-c")
    sky.wait_for_job("pair", 4, "SUCCEEDED")
    assert sky.job_statuses("pair")[5] == "PENDING"
    assert not flags["both"].exists()
    flags.open("end-a")
    sky.run("logs", "pair", 5)
    assert flags["both"].read_text() == "\n\n"
    sky.run("down", "-y", "pair")


def test_a_failing_rank_stops_the_rest(sky, flags):
    head = f"echo $$ >{flags['head']}; {FOREVER}"
    run = f"if [ $SKYPILOT_NODE_RANK = 0 ]; then {head}; else {flags.gate('head')}; exit 9; fi"
    result = sky.run("launch", "-y", "-c", "ranks", *ON_LOCAL, "--num-nodes", 2, run, code=100)
    assert "code 9 on worker1" in result.out
    assert not is_alive(flags.read("head"))


def test_no_rank_runs_if_one_fails_its_setup(sky, flags):
    setup = "[ $SKYPILOT_SETUP_NODE_RANK = 0 ]"
    task = sky.task(resources=LOCAL, num_nodes=2, setup=setup, run=f"touch {flags['ran']}")
    assert "FAILED_SETUP" in sky.run("launch", "-y", "-c", "ranks", task, code=100).out
    assert not flags["ran"].exists()


def test_what_a_job_leaves_behind_ends_unless_it_used_nohup(sky, flags):
    kept = f"nohup sh -c 'echo $$ >{flags['kept']}; exec {FOREVER}' >/dev/null 2>&1 &"
    run = f"{FOREVER} & echo $! >{flags['left']}; {kept} {flags.gate('kept')}"
    sky.run("launch", "-y", "-c", "daemons", *ON_LOCAL, run)
    until(lambda: not is_alive(flags.read("left")))
    assert is_alive(flags.read("kept"))
    sky.run("down", "-y", "daemons")
    until(lambda: not is_alive(flags.read("kept")))
