"""The files that make an allocation a cluster. Values reach the scripts as quoted words of `plan.sh`."""

from __future__ import annotations

import os
from functools import cache
from importlib import resources

from skyhop.node.boot import boot, script
from skyhop.node.shell import quote
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.slurm import containers
from skyhop.providers.slurm.folder import INPUTS, Folder
from skyhop.providers.slurm.resolved_config import SlurmResolvedConfig
from skyhop.providers.slurm.settings import Settings, shell_word

_TELL = b'tell() { echo "${2:-}" >"$folder/news/.$1" && mv "$folder/news/.$1" "$folder/news/$1"; }\n'


@cache
def _source(name: str) -> bytes:
    return resources.files(__package__).joinpath(name).read_bytes()


def enter() -> str:
    """It travels on srun's command line, so it goes without its comments."""
    return script("enter.sh", package=__package__)


def files(plan: ClusterPlan, folder: Folder) -> dict[str, bytes]:
    return {"plan.sh": _plan(plan, folder), "batch.sh": _source("batch.sh"), "node.sh": _source("node.sh")}


def outline(plan: ClusterPlan, folder: Folder) -> dict[str, str]:
    """`files` for a reader: without the hundreds of lines that are the same for every job."""
    return {
        "plan.sh": os.fsdecode(_plan(plan, folder, supervisor="<the supervisor>")),
        "batch.sh": "<runs node.sh on each node, with srun>",
        "node.sh": "<runs the supervisor, and reports its end>",
    }


def _plan(plan: ClusterPlan, folder: Folder, supervisor: str | None = None) -> bytes:
    choice = plan.choice
    values = {
        "folder": folder.path,
        "nodes": str(plan.num_nodes),
        "unattended": "yes" * plan.unattended,
        # For a site whose gres.conf names no device files, so that Slurm sets no variable.
        "assumed_devices": ",".join(map(str, range(choice.accelerator_count))),
    }
    tmpdir = Settings(plan.access, choice.offer.region or "").value("tmpdir")
    # The root, home, leader and devices differ by node and start, so node.sh sets them.
    command = boot("", cpus=choice.cpus, inputs=f"{folder.path}/{INPUTS}" if plan.unattended else None)
    argv = (*command.argv[:-1], supervisor or command.argv[-1])
    words = ("env", *(f"{name}={value}" for name, value in command.env.items()), *argv)
    return b"".join(
        [
            *(b"%s=%s\n" % (name.encode(), quote(value)) for name, value in values.items()),
            b"tmpdir=%s\n" % shell_word(tmpdir or ""),
            _TELL,
            containers.functions(plan, SlurmResolvedConfig.of(plan).runtime, folder.path),
            b"supervise() { contain %s; }\n" % b" ".join(map(quote, words)),
        ]
    )
