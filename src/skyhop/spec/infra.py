"""The names of back ends, and the grammar `cloud[/region[/zone]]`."""

from __future__ import annotations

import functools

from skyhop.spec.diagnostics import did_you_mean
from skyhop.spec.errors import InvalidTaskError

_DISPLAY_NAMES = (
    "AWS", "Azure", "Cudo", "DO", "Fluidstack", "GCP", "Hyperbolic", "IBM", "Kubernetes", "Lambda", "Local",
    "Mithril", "Nebius", "OCI", "Paperspace", "PrimeIntellect", "RunPod", "SCP", "Seeweb", "Shadeform",
    "Slurm", "SSH", "Vast", "Verda", "vSphere", "Yotta",
)  # fmt: skip
CLOUDS = {name.lower(): name for name in _DISPLAY_NAMES}
_ALIASES = {"k8s": "kubernetes"}

# Facts of the task file's grammar, which must be known where no provider is installed.
_REGION_HAS_SLASHES = frozenset({"kubernetes", "ssh"})  # a context or a pool, and no zones
ZERO_MEMORY_MEANS_ALL = frozenset({"slurm"})


@functools.cache
def plugin_clouds() -> frozenset[str]:
    """Back ends that other packages add. Reading the entry points is slow, so ask only after a miss."""
    from importlib.metadata import entry_points

    return frozenset(entry.name.lower() for entry in entry_points(group="skyhop.providers"))


def parse_cloud(text: str) -> str | None:
    """The lower-case name of a back end. None for `*`."""
    name = text.strip().lower()
    name = _ALIASES.get(name, name)
    if name == "*":
        return None
    if name in CLOUDS or name in plugin_clouds():
        return name
    known = sorted({*CLOUDS, *_ALIASES, *plugin_clouds()})
    advice = did_you_mean(name, known) or f" The back ends are {', '.join(known)}."
    advice += " A pool, context or region goes after its back end, as in ssh/POOL."
    raise InvalidTaskError(f"{text!r} is not a known back end.{advice}")


def parse_infra(text: str) -> tuple[str | None, str | None, str | None]:
    """The cloud, region and zone, with None for `*` and for what is left out."""
    parts = [part.strip() for part in text.strip().strip("/").split("/")]
    if parts == [""]:
        return None, None, None
    cloud = parse_cloud(parts[0])
    if cloud in _REGION_HAS_SLASHES and len(parts) > 1:
        parts = [parts[0], text.strip().strip("/").partition("/")[2].strip()]
    if len(parts) > 3 or not all(parts):
        raise InvalidTaskError(f"{text!r} is not valid. Write cloud, cloud/region or cloud/region/zone.")
    region, zone = (None if part == "*" else part for part in [*parts[1:], "*", "*"][:2])
    return cloud, region, zone


def format_infra(cloud: str | None, region: str | None = None, zone: str | None = None) -> str:
    """The text that `parse_infra` reads, such as `aws/*/us-east-1a`. It is `*` when nothing is set."""
    parts = [cloud, region, zone]
    while len(parts) > 1 and parts[-1] is None:
        parts.pop()
    return "/".join(part or "*" for part in parts)


def display_name(cloud: str) -> str:
    """`kubernetes` becomes `Kubernetes`, and `aws` becomes `AWS`."""
    name = cloud.lower()
    return CLOUDS.get(_ALIASES.get(name, name), cloud)
