"""What this machine has to offer."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
from collections.abc import Mapping

from skyhop.spec.accelerators import product_name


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
        return {}
    found: dict[str, list[str]] = {}
    for index, product in re.findall(r"^(\d+), *(.+?)\s*$", output.decode(errors="replace"), re.MULTILINE):
        found.setdefault(product_name(product), []).append(index)
    return found
