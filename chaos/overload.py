"""Faults that a server could outlast by luck, so each checks how it was met. They yield what was wrong."""

import os
import resource
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from chaos.rules import patiently, resident_mib
from chaos.stage import INFRAS
from chaos.work import SIZE

_BACKLOG_JOBS, _BACKLOG_LINES, _LINE_BYTES = 140, 2200, 1000
_BACKLOG_MIB = 100  # that the server may grow by
_SILENT_LAUNCH_S = 120  # 30 to notice, and the rest for a launch on a busy machine
_CROWD = 300


def log_backlog(work, dice):
    """Many jobs print and end while the server is cut off. Once in a run, since their logs stay."""
    stage, sky, name = work.stage, work.sky, f"{work.stage.prefix}-backlog"
    if (sky.cwd / "backlog.yaml").exists():
        return
    script = f"""until [ -e /tmp/go ]; do sleep 0.2; done
        seq -f %0{_LINE_BYTES}g {_BACKLOG_LINES}; echo >>/tmp/ended"""
    task = sky.task("backlog.yaml", resources={"infra": INFRAS[0], "cpus": 0.02, "memory": 0.25}, run=script)
    sky.run("launch", "-y", "-d", "-c", name, task)
    for _ in range(_BACKLOG_JOBS - 1):
        sky.run("exec", "-d", name, task)
    [pod] = (each for each in stage.kube.names("pods") if name in each)
    stage.api_relay.close()
    try:
        wait = f"touch /tmp/go /tmp/ended; until [ $(wc -l </tmp/ended) = {_BACKLOG_JOBS} ]; do sleep 1; done"
        stage.kube.kubectl("exec", pod, "--", "sh", "-c", wait)
        pid = sky.home.address().pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before_mib = resident_mib(pid, "VmHWM")
    finally:
        stage.api_relay.open()

    def unfinished():
        if count := sum(status != "SUCCEEDED" for status in sky.job_statuses(name).values()):
            yield f"{count} jobs of the backlog are not SUCCEEDED"

    yield from patiently(unfinished, 300)
    sky.run("down", "-y", name)
    if (grown_mib := resident_mib(pid, "VmHWM") - before_mib) > _BACKLOG_MIB:
        yield f"the backlog grew the server by {grown_mib:.0f} MiB"
    for job_id in range(1, _BACKLOG_JOBS + 1):
        lines = sky.run("logs", name, job_id, "--no-follow", code=None).out.splitlines()
        if [line.rpartition(" ")[2].lstrip("0") for line in lines] != [
            *map(str, range(1, _BACKLOG_LINES + 1))
        ]:
            yield f"the log of the backlog's job {job_id} is not whole: it has {len(lines)} lines"


def silence_connections(work, dice):
    """The open connections to one back end pass nothing more, and stay open. New ones work."""
    stage, lab = work.stage, dice.randrange(2)
    for relay in stage.host_relays if lab else [stage.api_relay]:
        relay.silence(swallow=dice.random() < 0.5)
    name, began = work.new_name(), time.monotonic()
    task = work.sky.task(f"{name}.yaml", resources={"infra": INFRAS[lab], **SIZE}, run="true")
    launched = work.sky.run("launch", "-y", "-r", "-c", name, task, code=None, timeout=900)
    if (took_s := time.monotonic() - began) > _SILENT_LAUNCH_S or launched.returncode:
        yield f"a launch on {INFRAS[lab]} after a silence took {took_s:.0f} s: {launched.err[-500:]}"
    work.sky.run("down", "-y", "--async", name, code=None)


def exhaust_open_files(work, dice):
    """The server and the balancer can open almost no file, while idle connections crowd them."""
    sky = work.sky
    endpoint = urlsplit(sky.run("serve", "status", work.service, "--endpoint").out.strip())
    server = sky.home.address()
    pids = [server.pid, *_balancer_workers(sky)]
    with ExitStack() as undo:
        for pid in pids:
            soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            undo.callback(_set_file_limit, pid, soft, hard)
            _set_file_limit(pid, len(os.listdir(f"/proc/{pid}/fd")) + dice.randint(0, 20), hard)
        crowded = {socket.AF_UNIX: server.socket, socket.AF_INET: (endpoint.hostname, endpoint.port)}
        for family, address in crowded.items():
            for _ in range(_CROWD):
                idle = undo.enter_context(socket.socket(family))
                idle.setblocking(False)
                idle.connect_ex(address)
        time.sleep(dice.uniform(8, 25))
    sky.run("status")
    if (now := [sky.home.address().pid, *_balancer_workers(sky)]) != pids:
        yield f"out of open files, the server and the balancer went from processes {pids} to {now}"


def _set_file_limit(pid, soft, hard):
    with suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


def _balancer_workers(sky):
    for path in sorted(Path("/proc").glob("[0-9]*/cmdline")):
        with suppress(OSError):
            command = path.read_bytes()
            if b"skyhop.balancer.worker" in command and os.fsencode(sky.home.path) in command:
                yield int(path.parent.name)
