"""What this machine has to offer."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
from collections.abc import Mapping

from skyhop.spec.accelerators import canonical_name

_MODEL = re.compile(r"\b(G?[ABHLTVP]\d{1,4}[SG]?)\b")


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
        found.setdefault(gpu_name(product), []).append(index)
    return found


def gpu_name(product: str) -> str:
    """The canonical name for a product name as the driver gives it, such as "NVIDIA A100-SXM4-80GB"."""
    product = product.upper()
    if model := _MODEL.search(product):
        return canonical_name("A100-80GB" if model[1] == "A100" and "80GB" in product else model[1])
    words = [word for word in product.split() if word not in ("NVIDIA", "GEFORCE", "TESLA", "GENERATION")]
    return canonical_name("-".join(words).replace("RTX-", "RTX"))
