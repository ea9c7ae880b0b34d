"""A task's `file_mounts`, and the local paths that a task names."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

from msgspec import structs

from skyhop.spec import validators as v
from skyhop.spec.diagnostics import Location, join_with_or
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.limits import copy_data
from skyhop.spec.resources import DISK
from skyhop.spec.types import StorageSpec, TaskSpec
from skyhop.spec.volume import VOLUME_USE

STORES = ("s3", "gcs", "azure", "r2", "ibm", "oci", "nebius", "coreweave", "vastdata", "hf", "volume")
_SCHEMES = ("s3", "gs", "https", "r2", "cos", "oci", "nebius", "cw", "vastdata", "hf")
REMOTE_WORKDIR = "~/sky_workdir"

PathReporter = Callable[[Location, str], None]  # `Location.error` or `Location.warn`


def resolve_destination(path: str) -> str:
    """Where a mount's destination is on a node: an absolute path, or one under `~/`."""
    if path.startswith("/"):
        return "/" + posixpath.normpath(path).lstrip("/")
    in_home = path == "~" or path.startswith("~/")
    relative = posixpath.normpath(path[2:].lstrip("/") if in_home else f"{REMOTE_WORKDIR[2:]}/{path}")
    if relative.split("/")[0] == "..":
        raise InvalidTaskError(
            f"The mount destination {path} leads out of the home folder. Use a path under ~/."
        )
    return f"~/{relative}"


def url_scheme(source: str) -> str | None:
    """`s3` for `s3://bucket`. None for a local path."""
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", source)
    return match[1].lower() if match else None


def _reject_final_slash(path: str, at: Location) -> str:
    if path.endswith("/"):
        at.error(f"A mount path cannot end with a slash. Write {path.rstrip('/') or '/data'!r}.")
    return path


def _destination(path: str, at: Location) -> str:
    if url_scheme(path):
        at.error("The key is the path on the node, so it cannot be a URL. Write `/path/on/node: source`.")
    return path


def _copy_source(source: str, at: Location) -> str:
    if url_scheme(source) not in (None, "http", *_SCHEMES):
        at.warn(f"Only local paths and buckets can be copied. Download {source!r} in setup instead.")
    return _reject_final_slash(source, at)


def _storage(fields: dict[str, Any], at: Location) -> StorageSpec:
    fields = {key: value for key, value in fields.items() if not key.startswith("_")}
    if isinstance(fields.get("source"), list):
        fields["source"] = tuple(fields["source"])
    for key in ("name", "source"):
        if fields.get(key) == "":  # as an empty variable leaves it
            del fields[key]
    if fields.get("store") == "volume":
        disk = StorageSpec(**{"persistent": False, **fields})
        if disk.name is None and disk.config.get("storage_type") != "instance":
            at.error("A network disk needs a name. Add one.")
        return disk
    storage = StorageSpec(**fields)
    _check_source(storage, at)
    for place, given, mode in (
        (at / "type", storage.type, "MOUNT_CACHED"),
        (at / "config" / "mount_cached", "mount_cached" in storage.config, "MOUNT_CACHED"),
        (at / "config" / "mount", "mount" in storage.config, "MOUNT"),
    ):
        if given and storage.mode != mode:
            place.key.error(f"This needs mode: {mode}, and the mode is {storage.mode}.")
    return storage


def _check_source(storage: StorageSpec, at: Location) -> None:
    source = storage.source
    if storage.name is not None and url_scheme(storage.name):
        (at / "name").error("A name cannot be a URL. To use an existing bucket, give the URL as source.")
    elif source is None:
        if storage.name is None:
            at.error("A bucket needs a name or a source. Add one.")
    elif isinstance(source, str) and (scheme := url_scheme(source)):
        if scheme not in _SCHEMES:
            schemes = join_with_or(f"{each}://" for each in _SCHEMES)
            (at / "source").error(f"A bucket's URL starts with {schemes}.")
        elif storage.name is not None:
            (at / "name").key.error("A bucket given by its URL has a name already. Remove this one.")
        elif not source.partition("://")[2].strip("/"):
            (at / "source").error(f"{source!r} names no bucket. Add the name after ://.")
    else:
        _check_upload(storage, [source] if isinstance(source, str) else list(source), at)


def _check_upload(storage: StorageSpec, paths: list[str], at: Location) -> None:
    if storage.name is None:
        at.error("A local source is uploaded to a bucket, which needs a name. Add one.")
    for path in paths:
        if url_scheme(path):
            (at / "source").error("A list of sources holds local paths only. Give each bucket its own mount.")
        _reject_final_slash(path, at / "source")
    if len({posixpath.basename(path) for path in paths}) < len(paths):
        (at / "source").error("Two sources end in the same name, so they would overwrite each other.")


_BYTES = v.Text(r"[0-9]+[bkmgtpBKMGTP]?", "Write a size such as 64M or 10G.")
_DURATION = v.Text(
    r"(?:[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:ms|[smhdwMy]))+|[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)",
    "Write a duration such as 30s or 1h30m.",
)
_MOUNT_CACHED = v.Fields(
    {
        "transfers": v.Integer(1),
        "buffer_size": _BYTES,
        "vfs_cache_max_size": _BYTES,
        "vfs_cache_max_age": _DURATION,
        "vfs_read_ahead": _BYTES,
        "vfs_read_chunk_size": _BYTES,
        "vfs_read_chunk_streams": v.Integer(0),
        "vfs_write_back": _DURATION,
        "read_only": v.BOOL,
    }
)
_MOUNT = v.Fields({"read_only": v.BOOL, "hf_mount_args": v.TEXTS})
_STORAGE_CONFIG = v.Fields({"mount": _MOUNT, "mount_cached": _MOUNT_CACHED, **DISK}, lenient=True)
_STORAGE_FIELDS = v.Fields(
    {
        "name": v.TEXT,
        "source": v.Either(v.TEXT, v.ListOf(v.NON_EMPTY, least=1)),
        "store": v.OneOf(*STORES),
        "persistent": v.BOOL,
        "mode": v.OneOf("MOUNT", "COPY", "MOUNT_CACHED"),
        "type": v.OneOf("MODEL_CHECKPOINT_RO", "MODEL_CHECKPOINT_RW", "DATASET_RO", "DATASET_RW"),
        "config": _STORAGE_CONFIG,
        "_bucket_sub_path": v.WithWarning(v.TEXT, "This is ignored: the whole bucket is used."),
        "_force_delete": v.BOOL,
        "_is_sky_managed": v.BOOL,
    }
)
STORAGE = v.Converted(_STORAGE_FIELDS, _storage)
FILE_MOUNTS = v.MapOf(
    v.Either(v.Converted(v.NON_EMPTY, _copy_source), STORAGE), key=v.Converted(v.NON_EMPTY, _destination)
)
VOLUMES = v.MapOf(
    VOLUME_USE,
    key=v.Converted(v.Text(r"[/~][\s\S]*", "A volume's mount path starts with / or ~."), _reject_final_slash),
)


def disk_as_storage(disk: dict[str, Any]) -> dict[str, Any]:
    """An entry of `resources.volumes`, which is how SkyPilot writes out a `store: volume` mount."""
    return {
        "name": disk.get("name"),
        "store": "volume",
        "persistent": not disk.get("auto_delete", False),
        "config": {key: disk[key] for key in DISK if key in disk},
    }


def check_destinations(task: TaskSpec, at: Location) -> None:
    for field, paths in (("file_mounts", task.file_mounts), ("volumes", task.volumes)):
        if task.workdir is not None and REMOTE_WORKDIR in paths:
            (at / field / REMOTE_WORKDIR).key.error("The workdir goes there. Mount this at a path below it.")
    for path, mount in task.file_mounts.items():
        if isinstance(mount, str):
            _reject_final_slash(path, (at / "file_mounts" / path).key)
    for path in task.volumes:
        if path in task.file_mounts:
            (at / "volumes" / path).key.error("file_mounts has this path too. Change one of them.")


def check_local_paths(task: TaskSpec, at: Location, workdir_at: Location, report: PathReporter) -> None:
    def check(path: str, place: Location, *, if_file: str = "") -> None:
        full = os.path.expanduser(path)
        if not os.path.exists(full):
            relative = "" if os.path.isabs(full) else " A relative path starts at the current directory."
            report(place, f"{path!r} does not exist on this machine.{relative}")
        elif if_file and not os.path.isdir(full):
            report(place, f"{path!r} is not a directory. {if_file}")

    if isinstance(task.workdir, str):
        check(task.workdir, workdir_at, if_file="Copy a single file with file_mounts.")
    for destination, mount in task.file_mounts.items():
        place = at / "file_mounts" / destination
        if isinstance(mount, str):
            if not url_scheme(mount):
                check(mount, place)
        elif isinstance(mount.source, tuple):
            for index, path in enumerate(mount.source):
                check(path, place / "source" / index)
        elif mount.source is not None and not url_scheme(mount.source):
            advice = "" if mount.store == "volume" else "To upload a file, put it in a list."
            check(mount.source, place / "source", if_file=advice)


def dump_storage(storage: StorageSpec) -> dict[str, Any]:
    fields = structs.asdict(storage)
    return {key: copy_data(value) for key, value in fields.items() if value not in (None, {})}
