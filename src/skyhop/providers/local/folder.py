"""One local node: its folder, and the processes that belong to it."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skyhop.common.files import list_folder
from skyhop.node.boot import Boot
from skyhop.node.journal import Stage
from skyhop.node.report import OVERLAP_BYTES, LogChunk, format_chunk
from skyhop.spec.exhaustion import raise_if_exhausted

# The supervisor is not the server's child, so it outlives it. The shell that stays behind holds the lock
# for exactly as long as the supervisor lives; as a descriptor of the supervisor's, jobs would inherit it.
_DETACH = '{ "$@" </dev/null & echo $! >pid; wait $!; } <&9 9<&- &'
_STAGES: tuple[Stage, ...] = ("setup", "run")
_PIECE_BYTES = 512 << 10


@dataclass(frozen=True)
class NodeFolder:
    path: Path

    @property
    def root(self) -> str:
        return str(self.path / "node")

    @property
    def home(self) -> str:
        return str(self.path / "home")

    def boot_id(self) -> str | None:
        """An id that differs for each start. None if it has never started."""
        try:
            return f"{(self.path / 'pid').stat().st_mtime_ns:x}" if self._pid() else None
        except FileNotFoundError:
            return None

    def alive(self) -> bool:
        """Whether the supervisor runs. This tests its lock, since a process id can be reused."""
        try:
            with open(self.path / "lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def start(self, boot: Boot, env: Mapping[str, str]) -> None:
        Path(self.home).mkdir(parents=True, exist_ok=True)
        if self.alive():
            return
        with open(self.path / "lock", "a+b") as lock, open(self.path / "errors", "wb") as errors:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for stale in (self.path / "pid", Path(self.root, "ready")):
                stale.unlink(missing_ok=True)
            subprocess.run(
                ["/bin/sh", "-c", f"exec 9<&0; {_DETACH}", "skyhop-node", *boot.argv],
                env={**env, **boot.env},
                cwd=self.path,
                stdin=lock,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
                check=True,
            )

    def terminate(self) -> None:
        if self.alive() and (pid := self._pid()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def kill_all(self, *others: NodeFolder) -> None:
        """End the supervisor and whatever its jobs left behind, known by their environment.

        `others` go too, for the price of one search of the machine's processes.
        """
        marks: list[str] = []
        for node in (self, *others):
            if node.alive() and (pid := node._pid()):
                with suppress(ProcessLookupError, PermissionError):  # macOS's word for a group of zombies
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
            marks += [f"SKYHOP_NODE_ROOT={node.root}\0", f"SKYHOP_JOB={node.root}/"]
        for pid in _processes_with(marks):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def report(self) -> Iterator[bytes]:
        """The last report, from the node's own files, which are whole even if the supervisor was killed."""
        root = Path(self.root)
        for unsent in sorted(list_folder(root / "unsent")):
            for stage in _STAGES:
                path = root / "jobs" / unsent.name / stage
                with suppress(FileNotFoundError), open(f"{path}.log", "rb") as log:
                    sent, pid = _read_number(f"{path}.log.sent"), _read_number(f"{path}.pid")
                    # A job that outlived its supervisor may still be writing.
                    end = os.fstat(log.fileno()).st_size
                    offset = log.seek(max(0, sent - OVERLAP_BYTES) if sent <= end else 0)
                    while offset < end and (data := log.read(min(_PIECE_BYTES, end - offset))):
                        yield format_chunk(LogChunk(unsent.name, stage, offset, pid, data, end))
                        offset += len(data)
        with suppress(FileNotFoundError), open(root / "journal", "rb") as journal:
            yield from iter(lambda: journal.read(_PIECE_BYTES), b"")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if not self.path.exists():
            return
        # Jobs leave read-only folders, such as Go's module cache.
        for parent, folders, _ in os.walk(self.path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    with suppress(OSError):
                        os.chmod(folder, 0o700)
        shutil.rmtree(self.path)

    def _pid(self) -> int:
        return _read_number(self.path / "pid")


def _read_number(path: Path | str) -> int:
    """The number in a file, or 0 if it is not written yet."""
    try:
        return int(Path(path).read_text())
    except (FileNotFoundError, ValueError):
        return 0


def _processes_with(marks: list[str]) -> Iterator[int]:
    """The ids of the processes whose environment holds one of these texts. A NUL marks the end of a value."""
    wanted = [os.fsencode(mark) for mark in marks]
    if os.path.isdir("/proc/self"):
        found = _from_proc()
    else:
        found, wanted = _from_ps(), [mark.replace(b"\0", b" ") for mark in wanted]
    any_mark = re.compile(b"|".join(map(re.escape, wanted)))
    return (pid for pid, environment in found if wanted and any_mark.search(environment))


def _from_proc() -> Iterator[tuple[int, bytes]]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                yield int(pid), file.readall()
        except OSError as error:  # it has ended, or is another user's
            raise_if_exhausted(error)


def _from_ps() -> Iterator[tuple[int, bytes]]:
    """Environments as macOS shows them: after the command, with spaces between the variables."""
    argv = ["/bin/ps", "-AEww", "-o", "pid=", "-o", "command="]
    try:
        # In the C locale, it would escape a path that is not ASCII.
        listed = subprocess.run(argv, capture_output=True, env={"LC_ALL": "en_US.UTF-8"}, check=False)
    except OSError as error:
        raise_if_exhausted(error)
        return
    for line in listed.stdout.splitlines():
        pid, _, rest = line.lstrip().partition(b" ")
        if pid.isdigit():
            yield int(pid), rest + b" "
