"""What clusters and tasks may be called."""

from __future__ import annotations

import re

from skyhop.spec.errors import InvalidClusterNameError

MAX_NAME_CHARS = 253
CLUSTER_NAME = r"[a-zA-Z](?:[-_.a-zA-Z0-9]*[a-zA-Z0-9])?"
TASK_NAME = r"[a-zA-Z0-9]+(?:[._-]{1,2}[a-zA-Z0-9]+)*"


def check_cluster_name(name: str) -> None:
    """Raises InvalidClusterNameError, with a name that would do, unless a cluster may be called this."""
    if not isinstance(name, str):
        raise InvalidClusterNameError(f"A cluster name must be text, not {type(name).__name__}.")
    if len(name) > MAX_NAME_CHARS:
        raise InvalidClusterNameError(f"The cluster name is longer than {MAX_NAME_CHARS} characters.")
    if re.fullmatch(CLUSTER_NAME, name):
        return
    repaired = re.sub(r"[^-_.a-zA-Z0-9]+", "-", name).strip("-_.")
    example = repaired if repaired[:1].isalpha() else f"sky-{repaired}".rstrip("-")
    raise InvalidClusterNameError(
        f"{name!r} is not a valid cluster name. Use letters, digits and - _ . only, start with a letter "
        f"and end with a letter or digit, as in {example!r}."
    )
