"""Listings, as aligned text or as JSON."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec

from skyhop.client import server_clock
from skyhop.client.console import paint, printable

_GOOD = {"UP", "SUCCEEDED", "RUNNING", "READY", "IN_USE", "enabled", "healthy"}
_NEUTRAL = {"STOPPED", "CANCELLED", "GONE", "disabled"}
_WIDEST = 60


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, whole: bool = False) -> None:
    """Long cells are cut, unless `whole`."""
    cells = [list(header), *([_cell(value, whole) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for number, row in enumerate(cells):
        padded = (
            (paint_status(cell) if number and title == "STATUS" else cell) + " " * (width - len(cell))
            for title, cell, width in zip(header, row, widths, strict=True)
        )
        lines.append("  ".join(padded).rstrip())
    click.echo("\n".join(lines))


def paint_status(status: str) -> str:
    colour = "green" if status in _GOOD else "dim" if status in _NEUTRAL else "yellow"
    return paint(status, "red" if status.startswith("FAILED") else colour, sys.stdout)


def ago(moment: float | None) -> str:
    return "-" if moment is None else f"{duration(server_clock.now() - moment).split()[0]} ago"


def duration(seconds: float) -> str:
    """The two largest units."""
    left = max(0, int(seconds))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if left >= size or parts:
            parts.append(f"{left // size}{unit}")
            left %= size
    return " ".join(parts[:2]) or "0s"


def _cell(value: object, whole: bool) -> str:
    text = "-" if value in (None, "") else printable(" ".join(str(value).split()))
    return text if whole or len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def print_rows(rows: Sequence[Mapping[str, object]], *, whole: bool) -> None:
    """The first row's keys are the headings."""
    print_table(list(rows[0]), [list(row.values()) for row in rows], whole=whole)
