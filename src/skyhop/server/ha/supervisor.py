"""A replica is two processes: a worker that does everything, and its parent, which holds the sockets.

A worker leads at most once, and its term ends with its life. The kernel sees to that: a timer whose signal
has no handler runs out before the lease does. A worker that was paused for longer dies as it wakes, so no
provider, node or log file hears from it again. The parent then starts another, which follows.
"""

from __future__ import annotations

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_log = logging.getLogger(__name__)
_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_RELEASE_LIMIT_S = 3
_SHORTEST_LIFE_S = 1


@dataclass(frozen=True)
class ReplicaWorker:
    url: str
    name: str
    is_first: bool
    predecessor: str  # dead for certain, so its lease need not be waited out


def set_kill_deadline(deadline: float) -> None:
    """Has the kernel kill this process at a time of `time.monotonic`, unless a later call moves that."""
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-6))


def kill_worker() -> None:
    os.kill(os.getpid(), signal.SIGALRM)


def fork_workers(url: str, name_file: Path) -> ReplicaWorker:
    """Forks one worker after another, and returns in each. The parent exits when a worker stops on purpose.

    `name_file` is under the server's lock, which workers inherit, so the one that it names has ended.
    Call it before any thread starts.
    """
    parent_gone, parent_lives = os.pipe()
    is_first = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    while True:
        name = f"{socket.gethostname()[-36:]}/{secrets.token_hex(4)}"
        worker = ReplicaWorker(url, name, is_first, name_file.read_text() if name_file.exists() else "")
        name_file.write_text(name)
        started = time.monotonic()
        if (pid := os.fork()) == 0:
            os.close(parent_lives)
            os.setpgid(0, 0)
            threading.Thread(target=_end_with_parent, args=(parent_gone,), daemon=True).start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_STOPS, signal.SIGALRM})
            return worker
        code, is_stopping = _wait_for(pid)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # whatever it was running
        if is_stopping or code >= 0:
            _release(worker)
            sys.exit(max(code, 0))
        why = "its lease ran out" if code == -signal.SIGALRM else f"of signal {-code}"
        _log.warning("The worker ended because %s. Starting another", why)
        time.sleep(max(0, started + _SHORTEST_LIFE_S - time.monotonic()))
        is_first = False


def _wait_for(worker: int) -> tuple[int, bool]:
    """Returns the worker's exit code, and whether it was told to stop. As PID 1, it reaps orphans too."""
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)  # a normal stop, and the quickest way to hand over

    before = {number: signal.getsignal(number) for number in _STOPS}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    while (ended := os.wait())[0] != worker:
        pass
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    for number, handler in before.items():
        signal.signal(number, handler)
    return os.waitstatus_to_exitcode(ended[1]), bool(signals)


def _release(dead: ReplicaWorker) -> None:
    """Releases its lease, so that others need not wait it out. A child does it: the database may hang."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        signal.alarm(_RELEASE_LIMIT_S)
        from skyhop.store.lease import Lease

        lease = Lease(dead.url)
        lease.release(dead.name)
        lease.close()
    finally:
        os._exit(0)


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)
