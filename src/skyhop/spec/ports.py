"""Port lists, kept as merged ranges such as `8000-8010`."""

from __future__ import annotations

import re
from collections.abc import Iterable


def port_bounds(text: str) -> tuple[int, int]:
    """The first and the last port of one range."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", text)
    if match is None:
        raise ValueError(f"{text.strip()!r} is not a port. Write 8080, 8000-8010 or 80,443.")
    first, last = int(match[1]), int(match[2] or match[1])
    if not (1 <= first <= 65535 and 1 <= last <= 65535):
        raise ValueError(f"{text.strip()} is outside the ports 1 to 65535.")
    if first > last:
        raise ValueError(f"The range {first}-{last} runs backwards. Write {last}-{first}.")
    return first, last


def _merged(ranges: Iterable[str | int]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(port_bounds(part) for text in ranges for part in str(text).split(",")):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged


def merge_ports(ranges: Iterable[str | int]) -> tuple[str, ...]:
    """`[80, "81-83"]` becomes `("80-83",)`. Raises ValueError for what is not a port or a range."""
    return tuple(str(first) if first == last else f"{first}-{last}" for first, last in _merged(ranges))


def expand_ports(ranges: Iterable[str | int]) -> list[int]:
    """Every port in the ranges, once and in order."""
    return [port for first, last in _merged(ranges) for port in range(first, last + 1)]


def host_and_port(host: str, port: int | str) -> str:
    """`HOST:PORT`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
