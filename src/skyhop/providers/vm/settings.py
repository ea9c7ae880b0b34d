"""Reads the settings that all clouds share, from a plan's task and config."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from skyhop.placement.plan import Access, ClusterPlan, Volume
from skyhop.spec.config import get_nested
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.ports import port_bounds

ANYWHERE = "0.0.0.0/0"


def setting(access: Access, *key: str, default: Any = None) -> Any:
    """The task's value, or else the config's, as in `setting(access, "aws", "vpc_name")`."""
    return get_nested(access.overrides, key, get_nested(access.config, key, default))


def name_for_cluster(plan: ClusterPlan, key: str) -> str | None:
    """The cloud's setting that is one name, or a list of `{pattern of cluster names: name}`."""
    given = setting(plan.access, plan.choice.offer.provider, key)
    if not isinstance(given, list):
        return str(given) if given else None
    return next((name for each in given for glob, name in each.items() if fnmatchcase(plan.name, glob)), None)


def uses_internal_ips(plan: ClusterPlan) -> bool:
    """Whether machines get no public address, so that the layer logs in to their private one."""
    return bool(setting(plan.access, plan.choice.offer.provider, "use_internal_ips"))


def ssh_sources(plan: ClusterPlan) -> tuple[str, ...]:
    """The address ranges that may reach port 22."""
    return tuple(setting(plan.access, plan.choice.offer.provider, "ssh_source_ranges") or [ANYWHERE])


def open_tcp_ports(plan: ClusterPlan) -> list[tuple[int, int, str]]:
    """What a cluster's firewall lets in from outside: the first port, the last, and the source range."""
    ssh = [(22, 22, source) for source in ssh_sources(plan)]
    return ssh + [(*port_bounds(ports), ANYWHERE) for ports in plan.choice.resources.ports]


def machine_image(plan: ClusterPlan) -> str | None:
    """The cloud's own image that the task names for this region. None: the default one."""
    named = plan.choice.resources.image_id
    if isinstance(named, dict):
        named = named.get(plan.choice.offer.region or "") or named.get("*")
    return named if named and not named.startswith(("docker:", "skypilot:")) else None


def container_image(plan: ClusterPlan) -> str | None:
    named = plan.choice.resources.image_id
    if isinstance(named, dict):
        if "docker" in named:
            return named["docker"].removeprefix("docker:")
        named = named.get(plan.choice.offer.region or "") or named.get("*")
    return named.removeprefix("docker:") if named and named.startswith("docker:") else None


def named_volumes(plan: ClusterPlan) -> dict[str, Volume]:
    """The plan's volumes by their names in the cloud. One that is mounted at several paths appears once."""
    return {mount.volume.name_on_backend: mount.volume for mount in plan.volumes if mount.volume}


def labels_of(plan: ClusterPlan) -> dict[str, str]:
    configured = setting(plan.access, plan.choice.offer.provider, "labels", default={})
    return {**configured, **plan.choice.resources.labels}


def proxy_command(plan: ClusterPlan) -> str | None:
    offer = plan.choice.offer
    command = setting(plan.access, offer.provider, "ssh_proxy_command")
    return (command.get(offer.region) if isinstance(command, dict) else command) or None


class LabelRule(NamedTuple):
    """A cloud's rule for labels. It is checked first, or failover would try a bad one in every zone."""

    key_pattern: str
    value_pattern: str
    in_words: str

    def check(self, plan: ClusterPlan) -> None:
        for key, value in labels_of(plan).items():
            if re.fullmatch(self.key_pattern, key) and re.fullmatch(self.value_pattern, value, re.DOTALL):
                continue
            message = f"The label {key}={value!r} is not valid."
            raise InvalidRequest(message, hint=self.in_words, scope="provider")


def billed_while_off(cloud: str) -> str:
    """The warning for a cloud that goes on billing a machine that has powered itself off."""
    return (
        f"{cloud} bills a machine that has powered itself off. Autostop and autodown therefore take effect "
        "only while skyhop's server runs."
    )
