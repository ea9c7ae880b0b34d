"""Volume files, and the entries of a task's `volumes`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

from skyhop.spec import declarations
from skyhop.spec import validators as v
from skyhop.spec.diagnostics import Diagnostics, Location, log_warnings
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.infra import display_name, format_infra, parse_infra
from skyhop.spec.limits import copy_data, plain_copy
from skyhop.spec.quantities import parse_volume_size
from skyhop.spec.text_files import read_text
from skyhop.spec.types import VolumeSpec, VolumeUse

_USE_KEYS = {
    "size": ("size", "type", "labels", "config"),
    "name": ("name", "sub_path"),
    "host_path": ("host_path", "mode"),
}


def _host_path(text: str) -> str:
    if not text.startswith("/") or not posixpath.normpath(text).strip("/"):
        raise ValueError(f"{text!r} is not valid. Give an absolute path below /.")
    return text


def _sub_path(text: str, at: Location) -> str:
    if ".." in text.split("/"):
        at.error("The path cannot leave the volume. Remove the .. from it.")
    return text


def _volume_use(fields: str | dict[str, Any], at: Location) -> VolumeUse | None:
    if isinstance(fields, str):
        return VolumeUse(name=fields)
    kind = next((key for key in _USE_KEYS if key in fields), None)
    if kind is None:
        at.error("Give a name for an existing volume, a size for an ephemeral one, or a host_path.")
        return None
    for key in [key for key in fields if key not in _USE_KEYS[kind]]:
        (at / key).key.warn(f"This is ignored for a volume given by its {kind}.")
        del fields[key]
    return VolumeUse(size_gb=fields.pop("size", None), **fields)


_SIZE = v.ParsedBy(parse_volume_size)
_HOST_PATH = v.ParsedBy(_host_path, numbers=False)
_CONFIG = v.Fields(
    {
        "storage_class_name": v.Text(),
        "access_mode": v.OneOf("ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany", "ReadOnlyMany"),
        "namespace": v.NON_EMPTY,
        "host_path": _HOST_PATH,
        "cleanup_on_deletion": v.BOOL,
        "disk_tier": v.OneOf("low", "medium", "high", "ultra", "best"),
    },
    lenient=True,
)
_SUB_PATH = v.Text(r"[a-zA-Z0-9._-][a-zA-Z0-9./_-]*", "Give a relative path of letters, digits and . _ - /.")
_USE_FIELDS = v.Fields(
    {
        "name": v.NON_EMPTY,
        "sub_path": v.Converted(_SUB_PATH, _sub_path),
        "size": _SIZE,
        "type": v.OneOf("k8s-pvc"),
        "labels": v.LABELS,
        "config": _CONFIG,
        "host_path": _HOST_PATH,
        "mode": v.OneOf("ro", "rw"),
    },
    lenient=True,
)
VOLUME_USE = v.Converted(v.Either(v.NON_EMPTY, _USE_FIELDS), _volume_use)


def dump_volume_use(use: VolumeUse) -> str | dict[str, Any]:
    if use.host_path is not None:
        return {"host_path": use.host_path, "mode": use.mode}
    if use.name is not None:
        return {"name": use.name, "sub_path": use.sub_path} if use.sub_path else use.name
    fields = {"size": f"{use.size_gb}Gi", "type": use.type, "labels": use.labels, "config": use.config}
    return {key: copy_data(value) for key, value in fields.items() if value}


def _providers_by_type() -> dict[str, declarations.Declaration]:
    return {kind: each for each in declarations.installed().values() for kind in each.volume_types}


class _VolumeType(v.Validator):
    """One of the types that providers declare. Plugins are looked for only when a volume is read."""

    def read(self, value: Any, at: Location) -> Any:
        return v.OneOf(*_providers_by_type()).read(value, at)

    def schema(self) -> v.Schema:
        return v.OneOf(*_providers_by_type()).schema()


def _volume(fields: dict[str, Any], at: Location) -> VolumeSpec:
    cloud, region, zone = fields.pop("infra", (None, None, None))
    kind = fields["type"]
    provider = _providers_by_type()[kind]
    home = provider.name
    if cloud not in (None, home):
        (at / "infra").error(f"A {kind} volume lives on {display_name(home)}. Change infra or type.")
    if kind in provider.disk_volume_types:
        fields["config"] = {"access_mode": "ReadWriteOnce", **fields.get("config", {})}
        if fields["config"]["access_mode"].endswith("Many"):
            (at / "config").error(f"One machine at a time holds a {kind} volume. Remove access_mode.")
    elif "disk_tier" in fields.get("config", {}):
        (at / "config").warn(f"disk_tier is ignored for a {kind} volume.")
    volume = VolumeSpec(cloud=home, region=region, zone=zone, size_gb=fields.pop("size", None), **fields)
    if volume.type == "k8s-hostpath":
        if "host_path" not in volume.config:
            (at / "config").error("A k8s-hostpath volume needs config.host_path. Add it.")
    elif volume.size_gb is None and not volume.use_existing:
        at.error("A new volume needs a size. Add `size: 10Gi` or pass --size, or set use_existing.")
    return volume


_VOLUME_FIELDS = v.Fields(
    {
        "name": v.Text(r"\S{1,253}", "Write it as one word of at most 253 characters."),
        "type": _VolumeType(),
        "infra": v.ParsedBy(parse_infra, numbers=False),
        "size": _SIZE,
        "use_existing": v.BOOL,
        "labels": v.LABELS,
        "config": _CONFIG,
    },
    required=["name", "type"],
    lenient=True,
)
VOLUME = v.Converted(_VOLUME_FIELDS, _volume)


def load_volume(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None
) -> VolumeSpec:
    """Reads a volume file with the flags' values laid over it. Warnings go to the `skyhop` logger."""
    report = Diagnostics(InvalidTaskError)
    data, at = None, report.root()
    if path is not None:
        from skyhop.spec.yaml_documents import load_document

        data, at = load_document(read_text(path, report), os.fspath(path), report)
    data = {} if data is None else plain_copy(data, at)
    for key, value in plain_copy(overrides or {}, report.root()).items():
        if value is not None and isinstance(data, dict):
            data[key] = value
            if at.node:
                at.node.children.pop(key, None)  # the file's line is not to blame for it
    volume: VolumeSpec = VOLUME.read(data, at)
    log_warnings(report.finish())
    return volume


def parse_volume(data: object) -> VolumeSpec:
    """Reads what `dump_volume` wrote, or any other data."""
    volume: VolumeSpec = VOLUME.check(data)
    return volume


def dump_volume(volume: VolumeSpec) -> dict[str, Any]:
    fields = {
        "name": volume.name,
        "type": volume.type,
        "infra": volume.cloud and format_infra(volume.cloud, volume.region, volume.zone),
        "size": volume.size_gb and f"{volume.size_gb}Gi",
        "use_existing": volume.use_existing,
        "labels": volume.labels,
        "config": volume.config,
    }
    return {key: copy_data(value) for key, value in fields.items() if value}
