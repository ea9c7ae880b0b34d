"""Variables that a task sets but its scripts would not get, because skyhop or bash sets them too."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from skyhop.spec.types import TaskSpec

# As `assignment` gives them to `setup` and `run`.
_SET_ON_EACH_NODE = (
    *("SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS", "SKYPILOT_NUM_GPUS_PER_NODE", "SKYPILOT_INTERNAL_JOB_ID"),
    *("SKYPILOT_SETUP_NODE_RANK", "SKYPILOT_SETUP_NODE_IPS", "SKYPILOT_SETUP_NUM_GPUS_PER_NODE"),
)
# Read-only in bash, reset as it starts, or computed each time that a script reads them.
_SET_BY_BASH = (
    *("UID", "EUID", "PPID", "GROUPS", "RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "EPOCHREALTIME"),
    *("LINENO", "HISTCMD", "FUNCNAME", "PIPESTATUS", "DIRSTACK", "SHELLOPTS", "BASHOPTS", "BASHPID", "_"),
    *("BASH_ARGC", "BASH_ARGV", "BASH_COMMAND", "BASH_LINENO", "BASH_SOURCE", "BASH_VERSINFO"),
    *("BASH", "BASH_VERSION", "BASH_SUBSHELL", "BASH_ARGV0", "PWD", "OLDPWD", "IFS", "OPTIND", "OPTERR"),
    *("PS1", "PS2", "HISTFILE"),
)


def with_variables(task: TaskSpec, values: Mapping[str, str]) -> TaskSpec:
    """`values` replace the task's own of the same names, secrets too."""
    secrets = {name: value for name, value in task.secrets.items() if name not in values}
    return replace(task, envs={**task.envs, **values}, secrets=secrets)


def overridden(task: TaskSpec, names: Collection[str], why: str) -> list[str]:
    """A warning for each of `names` that the task sets."""
    given = task.envs.keys() | task.secrets.keys()
    return [f"The task's {name} is ignored: {why}." for name in names if name in given]


def overridden_on_nodes(task: TaskSpec) -> list[str]:
    return [
        *overridden(task, _SET_ON_EACH_NODE, "skyhop sets it on each node. Use another name"),
        *overridden(task, _SET_BY_BASH, "bash sets it. Use another name"),
    ]
