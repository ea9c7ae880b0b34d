"""Reads the catalogs that the gpuhunt project publishes.

Its own loader downloads every cloud's at once, with no time limit, so only its files and its two
environment variables are used.
"""

from __future__ import annotations

import asyncio
import csv
import functools
import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, zip_longest
from pathlib import Path
from sys import intern
from typing import IO

from msgspec.structs import replace

from skyhop.net.proxy import proxy_for
from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access
from skyhop.spec.accelerators import canonical_name, device_memory_gb
from skyhop.spec.errors import Unreachable
from skyhop.spec.exhaustion import raise_if_exhausted
from skyhop.spec.infra import display_name

_URL = "https://dstack-gpu-pricing.s3.eu-west-1.amazonaws.com/v3"
_FILE_NAMES = {"lambda": "lambdalabs"}
_LISTED_BY_ZONE = frozenset({"gcp"})
_MAX_BYTES = 128 << 20
_TOO_LARGE = f"the catalog is larger than {_MAX_BYTES >> 20} MiB"
_ACCELERATORS = {
    "A4500": "RTXA4500",
    "H100NVL": "H100-NVL",
    "H200NVL": "H200-NVL",
    "RTX2000Ada": "RTX2000-Ada",
    "RTX4000Ada": "RTX4000-Ada",
    "RTX6000Ada": "RTX6000-Ada",
}
_SOLD_IN_TWO_SIZES = {"A100": 80, "V100": 32}


async def catalog(access: Access, cloud: str, *, flags: Collection[str] = ()) -> list[Offer]:
    """Every machine of `cloud`, without TPUs. A row with flags, which marks a machine that needs special
    handling, is left out unless all of them are in `flags`."""
    env = {**os.environ, **access.env}
    folder = env.get("GPUHUNT_CATALOG_DIR")
    name = _FILE_NAMES.get(cloud, cloud)
    try:
        if folder:
            data = await asyncio.to_thread(_read_file, Path(folder) / f"{name}.csv")
        else:
            data = await asyncio.to_thread(_unzip, await _download_catalog(env, name), f"{name}.csv")
        lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
        return await asyncio.to_thread(_parse, lines, cloud, flags, strict=bool(folder))
    except (OSError, ValueError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise_if_exhausted(error)
        source = folder or env.get("GPUHUNT_CATALOG_URL") or _URL
        advice = "Check the connection, or set GPUHUNT_CATALOG_DIR to a folder of catalogs."
        raise Unreachable(
            f"The prices of {display_name(cloud)} cannot be loaded from {source}: {error}. "
            + ("Mend the file, or unset GPUHUNT_CATALOG_DIR." if folder else advice),
            scope="provider",
        ) from None


def edition(access: Access) -> object:
    """Changes when a local folder of catalogs is named, or edited. None for the published ones."""
    if not (folder := access.env.get("GPUHUNT_CATALOG_DIR", os.environ.get("GPUHUNT_CATALOG_DIR"))):
        return None
    try:
        return folder, {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("*.csv")}
    except OSError:
        return folder


async def _download_catalog(env: Mapping[str, str], name: str) -> bytes:
    base = f"{(env.get('GPUHUNT_CATALOG_URL') or _URL).rstrip('/')}/{name}"
    version = (await _download(f"{base}/version", env)).decode().strip()
    if not re.fullmatch(r"[\w.-]{1,100}", version):
        raise ValueError("the answer is not a catalog's version")
    return await _download(f"{base}/{version}/catalog.zip", env)


async def _download(url: str, env: Mapping[str, str]) -> bytes:
    from skyhop.net.http import NETWORK_ERRORS, TooLarge, fetch

    try:
        status, body = await fetch("GET", url, proxy=proxy_for(url, env), max_bytes=_MAX_BYTES)
    except TooLarge:
        raise ValueError(_TOO_LARGE) from None
    except NETWORK_ERRORS as error:
        raise OSError(getattr(error, "strerror", None) or type(error).__name__) from None
    if status != 200:
        raise OSError(f"HTTP {status}")
    return body


def _unzip(packed: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive, archive.open(name) as member:
        return _read(member)


def _read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return _read(file)


def _read(file: IO[bytes]) -> bytes:
    if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    return data


def _rows(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """With their line numbers. A spreadsheet may have changed the separator, or the header's case."""
    lines = iter(lines)
    header = next(lines, "")
    reader = csv.reader(
        chain([header], lines), delimiter=max(",;\t", key=header.count), skipinitialspace=True
    )
    names = [name.strip().lower() for name in next(reader, [])]
    for cells in filter(any, reader):
        yield reader.line_num, dict(zip_longest(names, map(str.strip, cells), fillvalue=""))


def _parse(lines: Iterable[str], cloud: str, flags: Collection[str], *, strict: bool) -> list[Offer]:
    """A machine's on-demand and spot rows become one offer.

    A row that makes no sense is passed over, unless `strict`: only a file of the user's own can be mended.
    """
    offers: dict[tuple[object, ...], Offer] = {}
    device_gb: dict[tuple[object, ...], float] = {}
    for line, row in _rows(lines):
        if row.get("gpu_vendor") == "google" or any(it not in flags for it in row.get("flags", "").split()):
            continue
        try:
            offer, price, is_spot = _machine(row, cloud), float(row["price"]), row["spot"].lower() == "true"
            if not 0 <= price < math.inf:
                raise ValueError(f"{row['price']} is not a price")
        except (ValueError, OverflowError) as error:
            if strict:
                raise ValueError(f"line {line}: {error}") from None
            continue
        except KeyError as column:
            raise ValueError(f"the catalog's first line has no column {column}") from None
        if not price:  # not on sale yet
            continue
        key = (offer.instance_type, row["location"], offer.accelerator, offer.accelerator_count)
        if offer.accelerator:
            device_gb[key] = float(row["gpu_memory"] or 0)
        offer = offers.get(key, offer)
        offers[key] = replace(offer, spot=True, spot_price=price) if is_spot else replace(offer, price=price)
    if not offers:
        raise ValueError("the catalog lists no machine")
    return _without_slices(offers, device_gb)


def _without_slices(
    offers: Mapping[tuple[object, ...], Offer], device_gb: Mapping[tuple[object, ...], float]
) -> list[Offer]:
    """A machine with half a GPU or less is listed as having one, and would win on price."""
    whole_gb: dict[str | None, float] = {}
    for key, gb in device_gb.items():
        name = offers[key].accelerator
        whole_gb[name] = max(gb, whole_gb.get(name, 0))
    slices = {key for key, gb in device_gb.items() if 0 < gb <= whole_gb[offers[key].accelerator] / 2}
    return [offer for key, offer in offers.items() if key not in slices]


def _machine(row: Mapping[str, str], cloud: str) -> Offer:
    location, count = intern(row["location"]), int(float(row["gpu_count"]))
    if not (location and row["instance_name"] and (location + row["instance_name"]).isprintable()):
        raise ValueError("the location or instance_name is empty, or has a control character")
    by_zone = cloud in _LISTED_BY_ZONE
    return Offer(
        cloud,
        intern(location.rpartition("-")[0]) if by_zone else location,
        location if by_zone else None,
        cpus=float(row["cpu"]),
        memory_gb=float(row["memory"]),
        accelerator=_accelerator(row["gpu_name"], float(row["gpu_memory"] or 0)) if count else None,
        accelerator_count=count,
        instance_type=intern(row["instance_name"]),
        is_arm=row.get("cpu_arch") == "arm",
        disk_gb=int(float(row["disk_size"])) if row.get("disk_size") else None,
    )


@functools.lru_cache(maxsize=1024)
def _accelerator(name: str, memory_gb: float) -> str:
    if not name:
        raise ValueError("a device with no name")
    name = canonical_name(_ACCELERATORS.get(name, name))
    if name in _SOLD_IN_TWO_SIZES and memory_gb > 1.2 * (device_memory_gb(name) or 0):
        return f"{name}-{_SOLD_IN_TWO_SIZES[name]}GB"
    return name
