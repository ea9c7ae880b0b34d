"""Stop, start, autostop, hooks and down."""

import os
import signal

import pytest

from skyhop.providers.local.folder import NodeFolder
from skyhop.wire.home import NO_BACKUP
from tests.e2e.scripts import FOREVER, LOCAL, ON_LOCAL, command_lines, is_alive, said
from tests.waiting import until


@pytest.fixture
def sky(shared):
    yield shared
    shared.run("down", "-y", "--all")


def nodes(sky):
    return [NodeFolder(path) for path in sorted(sky.home.path.glob("providers/local/*/*/"))]


def signal_supervisor(node, number):
    os.kill(int((node.path / "pid").read_text()), number)


def with_hooks(sky, **fields):
    hooks = [{"run": f"echo {event} $WORD", "events": [event]} for event in ("stop", "down", "preemption")]
    return sky.task(resources=LOCAL, envs={"WORD": "hook"}, config={"hooks": hooks}, **fields)


def test_stop_keeps_the_disk_and_start_runs_no_setup(sky, flags):
    task = with_hooks(sky, setup="echo set up >>~/kept", run=f"echo $$ >{flags['pid']}; {FOREVER}")
    sky.run("launch", "-y", "-d", "-c", "dev", task)
    pid = flags.read("pid")
    sky.run("stop", "-y", "dev")
    assert not is_alive(pid) and not nodes(sky)[0].alive()
    assert sky.statuses() == {"dev": "STOPPED"}
    assert "skyhop start dev" in sky.run("exec", "dev", "true", code=1).err
    sky.run("start", "-y", "dev")
    assert said(sky.run("exec", "dev", "cat ~/kept")) == ["set up"]
    assert sky.job_statuses("dev") == {1: "CANCELLED", 2: "SUCCEEDED"}
    sky.run("stop", "-y", "dev")
    assert said(sky.run("logs", "dev", "--hook", "stop")) == ["stop hook"] * 2
    sky.run("logs", "dev", "--hook", "preemption", code=102)


def test_down_runs_its_hook_and_leaves_no_process_or_file(sky, flags):
    run = f"mkdir -p ~/cache/a; chmod -R a-w ~/cache; setsid {FOREVER} & echo $! >>{flags['pids']}; {FOREVER}"
    sky.run("launch", "-y", "-d", "-c", "dev", with_hooks(sky, num_nodes=2, run=run))
    until(lambda: len(flags.read("pids").split()) == 2)
    folder = nodes(sky)[0].path.parent
    sky.run("down", "-y", "dev")
    assert not any(map(is_alive, flags.read("pids").split()))
    assert [path.name for path in folder.parent.iterdir()] == [NO_BACKUP]
    until(lambda: str(folder) not in "".join(command_lines()))
    assert said(sky.run("logs", "dev", "--hook")) == ["down hook"] * 2
    assert sky.job_statuses("dev") == {1: "CANCELLED"}
    assert sky.statuses() == {}
    sky.run("down", "-y", "dev")


def test_a_hook_that_fails_or_hangs_does_not_hold_the_cluster(sky):
    hooks = [{"run": "exit 4"}, {"run": FOREVER, "timeout": 1}, {"run": "echo last"}]
    sky.run("launch", "-y", "-c", "dev", sky.task(resources=LOCAL, config={"hooks": hooks}))
    sky.run("down", "-y", "dev")
    lines = said(sky.run("logs", "dev", "--hook", "down"))
    assert {"[skyhop: the hook exited with code 4]", "[skyhop: the hook ran out of time]", "last"} <= set(
        lines
    )


def test_preemption_runs_its_hook_and_fails_the_job(sky):
    sky.run("launch", "-y", "-d", "-c", "dev", with_hooks(sky, run=FOREVER))
    sky.wait_for_job("dev", 1, "RUNNING")
    signal_supervisor(nodes(sky)[0], signal.SIGTERM)
    assert "Its node was lost." in sky.run("logs", "dev", code=100).err
    until(lambda: sky.statuses() == {"dev": "STOPPED"})
    assert said(sky.run("logs", "dev", "--hook")) == ["preemption hook"]


def test_a_lost_worker_has_a_code_and_a_hint_in_json(sky):
    sky.run("launch", "-y", "-d", "-c", "dev", *ON_LOCAL, "--num-nodes", 2, FOREVER)
    sky.wait_for_job("dev", 1, "RUNNING")
    signal_supervisor(nodes(sky)[1], signal.SIGKILL)
    sky.wait_for_job("dev", 1, "FAILED")
    [cluster], [story], [job] = sky.json("status"), sky.json("why", "dev"), sky.json("queue", "dev")
    assert [each["reason_code"] for each in (cluster, story, job)] == ["NodeLost"] * 3
    assert cluster["hint"] == story["hint"] == "Launch on this cluster again to replace it."
    assert f"was lost. {cluster['hint']}" in sky.run("status").err


def test_a_node_killed_while_the_server_is_off_keeps_results_and_output(sky, flags):
    """As when a laptop is restarted."""
    sky.run("launch", "-y", "-d", "-c", "dev", *ON_LOCAL, f"{flags.gate()}; echo result")
    sky.run("exec", "dev", "-d", f"{flags.gate()}; echo so far; echo $$ >{flags['pid']}; {FOREVER}")
    sky.kill_server()
    flags.open()
    [node], pid = nodes(sky), flags.read("pid")
    until((node.path / "node/jobs/000000001/ended").exists)
    until((node.path / "node/jobs/000000002/run.log").read_text)
    signal_supervisor(node, signal.SIGKILL)
    assert said(sky.run("logs", "dev", 1)) == ["result"]
    assert said(sky.run("logs", "dev", 2, code=100)) == ["so far"]
    until(lambda: sky.statuses() == {"dev": "STOPPED"})
    assert not is_alive(pid)
    assert said(sky.run("launch", "-y", "-c", "dev", *ON_LOCAL, "echo back")) == ["back"]


def test_autostop_waits_for_the_queue_with_the_server_off(sky, flags):
    sky.run("launch", "-y", "-d", "-c", "dev", with_hooks(sky, run=f"{flags.gate()}; echo done"))
    sky.run("autostop", "dev", "-i", 0)
    [cluster] = sky.json("status")
    assert (cluster["status"], cluster["autostop"], cluster["to_down"]) == ("UP", 0, False)
    sky.kill_server()
    flags.open()
    until(lambda: not nodes(sky)[0].alive())
    assert said(sky.run("logs", "dev")) == ["done"]
    until(lambda: sky.statuses() == {"dev": "STOPPED"})
    assert said(sky.run("logs", "dev", "--hook")) == ["stop hook"]
    sky.run("start", "-y", "dev")
    assert sky.json("status")[0]["autostop"] == -1


def test_autodown_of_an_idle_cluster(sky):
    sky.run("launch", "-y", "-c", "dev", *ON_LOCAL, "--num-nodes", 2, "true")
    sky.run("autostop", "dev", "-i", 0, "--down")
    until(lambda: not nodes(sky))
    assert "autostopped" in sky.run("exec", "dev", "true", code=1).err


def test_autostop_can_be_cancelled_or_made_a_hard_limit(sky, flags):
    task = sky.task(resources={**LOCAL, "autostop": {"idle_minutes": 7, "down": True}}, run=flags.gate())
    sky.run("launch", "-y", "-d", "-c", "dev", task)
    assert "7m (down)" in sky.run("status").out
    sky.run("autostop", "dev", "-i", 0)
    sky.run("autostop", "dev", "--cancel")
    flags.open()
    sky.run("logs", "dev")
    sky.run("exec", "dev", "-d", FOREVER)
    sky.run("autostop", "dev", "-i", 0, "--wait-for", "none")
    assert "autostopped" in sky.run("logs", "dev", code=103).err
    until(lambda: sky.statuses() == {"dev": "STOPPED"})


def test_a_question_that_cannot_be_answered_changes_nothing(sky):
    sky.run("launch", "-c", "dev", *ON_LOCAL, "true", code=1)
    assert sky.statuses() == {}
    sky.run("launch", "-y", "-c", "dev", *ON_LOCAL, "true")
    assert "-y" in sky.run("down", "dev", code=1).err
    assert sky.statuses() == {"dev": "UP"}
