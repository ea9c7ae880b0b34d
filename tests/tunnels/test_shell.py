import os
import random
import signal
import subprocess
import termios

import pytest

from tests.tunnels.clusters import Cluster, read_until, running
from tests.waiting import until


def test_a_command_has_its_own_streams_and_exit_code(cluster):
    data = random.Random(0).randbytes(5 << 20)
    with running(cluster.start("cat; echo oops >&2; exit 7", stdin=subprocess.PIPE)) as process:
        out, err = process.communicate(data, timeout=120)
    assert (out == data, err, process.returncode) == (True, b"oops\n", 7)


@pytest.mark.parametrize(("command", "code"), [("exit 3", 3), ("kill $$", 143)])
def test_a_command_may_end_before_its_input(cluster, command, code):
    with running(cluster.start(command, stdin=subprocess.PIPE)) as process:
        assert (process.wait(60), process.stderr.read()) == (code, b"")


def test_a_session_starts_in_the_jobs_home_on_the_chosen_node(cluster):
    show = 'head -n 1 "$SKYHOP_NODE_ROOT/ready"; echo "$HOME"; pwd; echo "$PATH"; hostname'
    home, variable, folder, path, host = cluster.sh(show, node=1).splitlines()
    assert home == variable == folder
    assert "worker1" in home + host
    assert path.endswith("/bin") and "/usr/bin" in path


def test_a_terminal_has_a_size_follows_it_and_passes_ctrl_c(cluster):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (31, 101))
    before = termios.tcgetattr(ours)
    with running(cluster.sky.start("ssh", cluster.name, stdin=theirs, stdout=theirs)) as process:
        until(lambda: termios.tcgetattr(ours) != before)
        os.write(ours, b"stty size\n")
        read_until(ours, b"31 101")
        termios.tcsetwinsize(ours, (40, 120))
        process.send_signal(signal.SIGWINCH)
        os.write(
            ours, b"""sh -c 'until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo re$?sized; """
        )
        os.write(ours, b"exec sleep 600'\n")
        read_until(ours, b"re0sized")
        os.write(ours, b"\x03")
        read_until(ours, b"^C")
        os.write(ours, b"exit 5\n")
        assert process.wait(60) == 5
    assert termios.tcgetattr(ours) == before
    os.close(ours), os.close(theirs)


def test_a_terminal_closes_with_its_shell(local):
    pid = local.sky.run("ssh", "here", "-t", "--", "trap '' HUP; sleep 600 & echo $!; exit 4", code=4).out
    local.sh(f"kill {pid.strip()}")


def test_ctrl_c_overtakes_input_that_nobody_reads(cluster):
    command = "trap 'exit 9' INT; echo up; while :; do sleep 0.1; done"
    with open("/dev/zero") as endless, running(cluster.start(command, stdin=endless)) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 9


@pytest.mark.parametrize("victim", ["client", "server"])
def test_nothing_is_left_but_what_ignores_hang_ups(cluster, victim):
    command = (
        "(trap '' HUP; exec sleep 600) >/dev/null 2>&1 & kept=$!; sleep 600 & trap : HUP; "
        "until grep -q 'SigIgn.*[13579bdf]$' /proc/$kept/status; do :; done; "
        "echo $kept $! $$; while :; do sleep 1; done"
    )
    with running(cluster.start(command)) as process:
        kept, *others = process.stdout.readline().decode().split()
        assert cluster.holds() >= 1
        if victim == "server":
            cluster.sky.kill_server()
            assert process.wait(60) == 255
            assert b"connection to the server broke" in process.stderr.read()
    cluster.wait_until_gone(*others)
    until(lambda: cluster.holds() == 0)
    cluster.sh(f"grep -v ') Z ' /proc/{kept}/stat && kill {kept}")


def test_a_session_holds_off_autostop(sky):
    cluster = Cluster.launch(sky, "idle", "--infra", "local")
    # What `skyhop autostop` writes, but in seconds. The supervisor reads it each time that it is woken.
    arm = 'cd "$SKYHOP_NODE_ROOT"; echo 0 jobs_and_ssh stop >autostop; '
    woken = "echo now >orders/touch; echo 1<>wake; while [ -e orders/touch ]; do sleep 0.05; done; "
    assert cluster.sh(arm + woken * 3 + "grep -c retiring journal; :") == "0\n"
    until(lambda: sky.statuses() == {"idle": "STOPPED"})
    assert "`skyhop start idle` starts it" in sky.run("ssh", "idle", code=255).err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nowhere"], "nowhere"),
        (["here", "--node", 2], "It has nodes 0 to 1"),
        (["a/b"], "not a valid cluster name"),
        (["here", "--", "x" * 100_001], "at most 100,000 bytes"),
    ],
)
def test_what_cannot_work_is_explained(local, arguments, said):
    assert said in local.sky.run("ssh", *arguments, code=255).err
