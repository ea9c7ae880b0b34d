"""This machine's memory, GPUs and processes."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping

from skyhop.spec.accelerators import product_name
from skyhop.spec.exhaustion import raise_if_exhausted


def memory_gb() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1024**3


async def gpus(env: Mapping[str, str]) -> dict[str, list[str]]:
    """Device ids by canonical name."""
    program = shutil.which("nvidia-smi", path=env.get("PATH"))
    if program is None:
        return {}
    process = await asyncio.create_subprocess_exec(
        *(program, "--query-gpu=index,name", "--format=csv,noheader"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 20)
    except TimeoutError:
        process.kill()
        await process.wait()
        return {}
    found: dict[str, list[str]] = {}
    for index, product in re.findall(r"^(\d+), *(.+?)\s*$", output.decode(errors="replace"), re.MULTILINE):
        found.setdefault(product_name(product), []).append(index)
    return found


def with_variable(*marks: str) -> Iterator[int]:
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
