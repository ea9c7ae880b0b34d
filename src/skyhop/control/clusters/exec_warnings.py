"""Warnings for what a task asks for that only `launch` gives a cluster. Pure."""

from __future__ import annotations

from skyhop.control.clusters.placement.abilities import changed_fields
from skyhop.control.clusters.submission import Submission, resolve_autostop
from skyhop.control.volumes.mounts import unmounted_paths
from skyhop.placement.fit import has_other_image
from skyhop.placement.offers import Choice
from skyhop.spec.ports import expand_ports
from skyhop.spec.types import ResourceSpec
from skyhop.store.records import Cluster


def ignored_by_exec(
    submission: Submission, asked: ResourceSpec, cluster: Cluster, choice: Choice
) -> list[str]:
    """Nothing for what the cluster already has, because people `exec` the file that they launched."""
    task, notes = submission.task, []
    if has_other_image(asked, choice):
        notes.append(f"resources.image_id is ignored: `exec` uses the image of cluster {cluster.name}.")
    notes += [
        f"The volume at {path} is ignored: cluster {cluster.name} was made without it."
        for path in unmounted_paths(task, cluster)
    ]
    autostop = None if submission.autostop else resolve_autostop(task, None, None, down=False)
    differs = {
        "resources.ports": not set(expand_ports(asked.ports)) <= set(expand_ports(choice.resources.ports)),
        "resources.autostop": autostop not in (None, cluster.autostop or "off"),
        "config.hooks": task.hooks not in ((), cluster.hooks),
        **{f"resources.{name}": True for name in changed_fields(asked, choice.resources)},
    }
    advice = f"`exec` does not change the cluster. Use `skyhop launch -c {cluster.name}`."
    return notes + [f"{field} is ignored: {advice}" for field in differs if differs[field]]
