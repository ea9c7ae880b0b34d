"""Numbers in what a machine prints."""

from __future__ import annotations

_MAX_DIGITS = 18


def whole(text: str | bytes) -> int | None:
    """None unless it is plain digits. `isdigit` alone passes some that `int` refuses, such as ²."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None
