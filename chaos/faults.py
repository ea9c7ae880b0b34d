"""What goes wrong. Each fault is over when its function returns."""

import fcntl
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from chaos.overload import exhaust_open_files, log_backlog, silence_connections
from tests import ssh_lab

_LAB = Path(__file__).parent.parent / "lab"


def kill_server(work, dice):
    if address := work.sky.home.address():
        with suppress(OSError):
            if b"skyhop.server" in Path(f"/proc/{address.pid}/cmdline").read_bytes():
                os.kill(address.pid, signal.SIGKILL)


def delete_pod(work, dice):
    if pods := work.stage.kube.names("pods"):
        work.stage.kube.kubectl("delete", dice.choice(pods), "--wait=false", "--ignore-not-found")


def reboot_host(work, dice):
    ssh_lab.lab("reboot", work.stage.hosts[0])


def cut_off_api_server(work, dice):
    _cut(work.stage.api_relay, dice)


def cut_off_host(work, dice):
    _cut(dice.choice(work.stage.host_relays), dice)


def fill_server_disk(work, dice):
    filler = work.sky.home.path / "filler"
    try:
        with suppress(OSError), open(filler, "wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        time.sleep(dice.uniform(3, 15))
    finally:
        filler.unlink(missing_ok=True)


def fill_node_disk(work, dice):
    try:
        ssh_lab.on(work.stage.hosts[1], "cat /dev/zero >/home/user/filler; :")
        time.sleep(dice.uniform(3, 15))
    finally:
        ssh_lab.on(work.stage.hosts[1], "rm -f /home/user/filler")


def stop_node(work, dice):
    """Of Kubernetes or Slurm, which runs that share the labs take turns at."""
    lab, number, down_s = (
        _LAB / dice.choice(("kube-lab", "slurm-lab")),
        str(dice.randint(1, 2)),
        dice.uniform(5, 50),
    )
    with _turn() as is_ours:
        if is_ours:
            try:
                subprocess.run([lab, "stop-node", number], check=True, capture_output=True)
                time.sleep(down_s)
            finally:
                subprocess.run([lab, "up"], check=True, capture_output=True)


WEIGHTS = {
    kill_server: 4,
    delete_pod: 4,
    reboot_host: 1,
    cut_off_api_server: 2,
    cut_off_host: 2,
    fill_server_disk: 1,
    fill_node_disk: 1,
    stop_node: 1,
    log_backlog: 1,
    silence_connections: 2,
    exhaust_open_files: 2,
}


def _cut(relay, dice):
    try:
        dice.choice((relay.close, relay.stall, relay.black_hole))()
        time.sleep(dice.uniform(3, 25))
    finally:
        relay.open()


@contextmanager
def _turn():
    with open(__file__) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
