"""`image_id`, through pyxis or Apptainer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from skyhop.node.shell import quote
from skyhop.placement.plan import ClusterPlan
from skyhop.providers import images
from skyhop.providers.slurm.settings import SlurmSettings, shell_word
from skyhop.spec.errors import InvalidRequest

PYXIS = "pyxis"
HOST_PATH = "host-path"  # the type of a task's `{host_path, mode}` volume
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@#+-]*", re.ASCII)
_LINKED = "/skyhop-volumes"
# Apptainer would mount the machine's own file, to which a job group cannot, or must not, add its names.
_OWN_HOSTS = b'[ -e "$node/hosts" ] || cat /etc/hosts >"$node/hosts"'


@dataclass(frozen=True)
class BindMount:
    source: str  # may hold variables of the compute node
    target: str
    writable: bool


def image(plan: ClusterPlan) -> str | None:
    """The image: a registry's name for it, or the absolute path of a file."""
    asked = plan.choice.resources.image_id
    if isinstance(asked, dict):
        region = plan.choice.offer.region or ""
        if not (asked := asked.get(region) or asked.get("docker") or asked.get("*")):
            raise InvalidRequest(f"image_id names no image for the Slurm cluster {region}.", hint="Add one.")
    return asked.removeprefix("docker:").removeprefix("//") if asked else None


def volume_links(plan: ClusterPlan) -> dict[str, str]:
    """Where each volume under `~` is really mounted. One srun starts all nodes, and their homes differ."""
    paths = (mount.path for mount in plan.volumes if mount.path.startswith("~/"))
    return {path[2:]: f"{_LINKED}/{index}" for index, path in enumerate(paths)}


def mounts(plan: ClusterPlan) -> list[BindMount]:
    found = {}
    for target, entry in SlurmSettings.of_cluster(plan).merged("container_mounts").items():
        entry = {"host_path": entry} if isinstance(entry, str) else entry
        found[target] = BindMount(entry["host_path"], target, entry.get("mode") == "rw")
    linked = volume_links(plan)
    for volume in plan.volumes:
        target = linked[volume.path[2:]] if volume.path.startswith("~/") else volume.path
        config = volume.spec.config
        found[target] = BindMount(config["host_path"], target, config.get("mode") == "rw")
    return list(found.values())


def check_usable(plan: ClusterPlan, runtime: str, base: str) -> None:
    name = image(plan)
    for volume in plan.volumes:
        if volume.spec.type != HOST_PATH:
            raise InvalidRequest(
                f"Slurm cannot mount the {volume.spec.type} volume at {volume.path}.",
                hint="Use a host_path.",
                scope="provider",
            )
        if not name:
            raise InvalidRequest(
                f"The volume at {volume.path} needs a container.",
                hint=f"Set image_id, or remove the volume and use {volume.spec.config['host_path']} itself: "
                "without an image, a task sees the node's files.",
                scope="provider",
            )
    if not name:
        return
    if not runtime:
        raise InvalidRequest(
            f"image_id needs pyxis or Apptainer, and {plan.choice.offer.region} has neither: srun has no "
            "--container-image, and apptainer is not on PATH.",
            hint="Remove image_id, and install in `setup`.",
        )
    if not name.startswith("/") and not _REFERENCE.fullmatch(name):
        raise InvalidRequest(
            f"{name!r} is not an image.", hint="Use docker:NAME:TAG, or a file's absolute path."
        )
    points = [point.path for point in plan.mount_points] if runtime != PYXIS else []
    for path in (base, *points, *(path for each in mounts(plan) for path in (each.source, each.target))):
        if not path.startswith(("/", "$")) or re.search(r"[,:\\\n\"]", path):
            raise InvalidRequest(
                f"{path!r} cannot be mounted in a container.",
                hint='Use an absolute path without , : \\ or ".',
            )
    for point in plan.mount_points:
        if runtime != PYXIS and not point.is_folder:
            raise InvalidRequest(
                f"Apptainer's images are read-only, so no single file can be put at {point.path}.",
                hint="Mount its folder, or put it under ~/.",
            )


def _bind_list(plan: ClusterPlan, folder: str) -> bytes:
    """The mounts, as one shell word."""
    words = [quote(f"{folder}:{folder}")]
    if SlurmSettings.of_cluster(plan).value("tmpdir"):
        words.append(b'"$tmpdir:$tmpdir"')
    for each in mounts(plan):
        words.append(shell_word(each.source) + quote(f":{each.target}" + ("" if each.writable else ":ro")))
    return b",".join(words)


def _enroot_name(name: str) -> str:
    """The image's name for enroot, which separates the registry with `#`."""
    if "#" in name or not images.names_registry(name):
        return name
    return name.replace("/", "#", 1).removeprefix(f"{images.HUB}#")


def shell_functions(plan: ClusterPlan, runtime: str, folder: str) -> list[bytes]:
    """Defines `pull_image`, run once, `launch_step`, which is srun, and `contain`, run on each node."""
    name, binds = image(plan) or "", _bind_list(plan, folder) if runtime else b""
    pull_image, launch_step, contain = b":", b'srun "$@"', b'exec "$@"'
    if runtime == PYXIS:
        flags = [f"--container-image={_enroot_name(name)}", *step_flags(plan, runtime)]
        flags += ["--container-writable", "--no-container-mount-home"]
        # What is mounted must exist.
        pull_image = b'[ -z "$tmpdir" ] || srun --overlap --ntasks-per-node=1 mkdir -p "$tmpdir"'
        launch_step = b'srun %s --container-mounts=%s "$@"' % (b" ".join(map(quote, flags)), binds)
    elif runtime:
        file = quote(name if name.startswith("/") else f"{folder}/image.sif")
        if not name.startswith("/"):
            source = quote(f"docker://{name.replace('#', '/')}")
            pull_image = b"[ -e %s ] || { %s pull --force pulling.sif %s && mv pulling.sif %s; }" % (
                (file, quote(runtime), source, file)
            )
        # The image is read-only, so each absolute mount destination is a folder of the node's.
        folders = [b'"$node/mounts/%d"' % index for index in range(len(plan.mount_points))]
        for made, point in zip(folders, plan.mount_points, strict=True):
            binds += b",%s:%s" % (made, quote(point.path))
        contain = b'mkdir -p "$node" %s; %s; exec %s --silent exec --no-home --pwd /%s --bind %s %s "$@"' % (
            b" ".join(folders),
            _OWN_HOSTS,
            quote(runtime),
            b" --nv" if plan.choice.accelerator_count else b"",
            b'"$node/hosts":/etc/hosts,' + binds,
            file,
        )
    bodies = {b"pull_image": pull_image, b"launch_step": launch_step, b"contain": contain}
    return [b"%s() { %s; }" % each for each in bodies.items()]


def step_flags(plan: ClusterPlan, runtime: str) -> Sequence[str]:
    """The flags with which an srun makes or joins the container."""
    return [f"--container-name={plan.backend_name}", "--container-remap-root"] if runtime == PYXIS else []
