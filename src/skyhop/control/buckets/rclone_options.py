"""Turns a mount's mode, type and config into rclone's options. Pure."""

from __future__ import annotations

import re

from skyhop.spec.types import StorageSpec

# A job's end waits for its last write to be due.
MAX_WRITE_BACK_S = 60

_SHARED = {"vfs_cache_max_size": "10G"}
# MOUNT keeps a file on disk only while it is written, and uploads it as it is closed.
_MODES = {
    "MOUNT": {
        "vfs_cache_mode": "writes",
        "vfs_write_back": "50ms",
        "vfs_cache_max_age": "10s",
        "dir_cache_time": "2s",
    },
    "MOUNT_CACHED": {"vfs_cache_mode": "full", "vfs_write_back": "1s", "dir_cache_time": "10s"},
}
_CHECKPOINT = {"vfs_read_chunk_streams": "16", "vfs_read_chunk_size": "32M"}
_DATASET = {"vfs_read_chunk_streams": "0", "vfs_read_chunk_size": "8M"}
_TYPES = {
    "MODEL_CHECKPOINT_RO": _CHECKPOINT | {"read_only": "true"},
    "MODEL_CHECKPOINT_RW": _CHECKPOINT | {"transfers": "8"},
    "DATASET_RO": _DATASET | {"read_only": "true"},
    "DATASET_RW": _DATASET | {"transfers": "16"},
}
_DAY_S = 86400
_UNIT_S = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}
_UNIT_S |= {"d": _DAY_S, "w": 7 * _DAY_S, "M": 30 * _DAY_S, "y": 365 * _DAY_S}


def mount_options(storage: StorageSpec, *, sequential: bool) -> tuple[dict[str, str], list[str]]:
    """rclone's options for a mount, and warnings."""
    if storage.mode == "COPY":
        return {}, []
    given, warnings = dict(storage.config.get("mount") or storage.config.get("mount_cached") or {}), []
    if given.pop("hf_mount_args", None):
        warnings.append("`hf_mount_args` is ignored: rclone does the mounting.")
    one_by_one = {"transfers": "1"} if sequential and storage.mode == "MOUNT_CACHED" else {}
    values = _SHARED | _MODES[storage.mode] | one_by_one | _TYPES.get(storage.type or "", {})
    values |= {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in given.items()
    }
    delay_s = sum(
        float(n) * _UNIT_S[unit] for n, unit in re.findall(r"([\d.]+)(ms|[a-zM]?)", values["vfs_write_back"])
    )
    if delay_s > MAX_WRITE_BACK_S:
        warnings.append(f"`vfs_write_back` is cut to {MAX_WRITE_BACK_S} s, since a job's end waits for it.")
        values["vfs_write_back"] = f"{MAX_WRITE_BACK_S}s"
    elif not delay_s or "-" in values["vfs_write_back"]:  # rclone would never retry a failed upload
        values["vfs_write_back"] = "1ms"
    return values, warnings
