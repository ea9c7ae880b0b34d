"""Finds this machine's processes by their environment."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator

from skyhop.spec.exhaustion import raise_if_exhausted


def with_variable(*marks: str) -> Iterator[int]:
    """The ids of those that hold one of these texts. A NUL in it stands for the end of a value."""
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
    """As macOS has it: the variables follow the command, with spaces between them."""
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
