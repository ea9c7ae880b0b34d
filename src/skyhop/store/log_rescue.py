"""Keeps each source's last lines when a log loses its middle. Pure.

Where nodes share a log, one that prints a lot would otherwise push out another's traceback.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

Span = tuple[int, int]  # of offsets in the log

_SOURCE_BYTES = 8 << 10
# The mark holds these, and is written with each piece of output.
_ALL_BYTES = 128 << 10
_ALL_SPANS, _LEAST_SPANS = 512, 4


def extended(
    latest: Mapping[str, tuple[Span, ...]], source: str, start: int, end: int
) -> dict[str, tuple[Span, ...]]:
    """Where each source's last lines are, once this one has written from `start` to `end`."""
    spans, most = latest.get(source, ()), max(_LEAST_SPANS, _ALL_SPANS // (len(latest) + 1))
    if spans and spans[-1][1] == start:
        spans, start = spans[:-1], spans[-1][0]
    # A byte more than is kept, to tell where the first whole line begins.
    kept, room = [], _SOURCE_BYTES + 1
    for first, last in reversed([*spans, (start, end)][-most:]):
        if room > 0:
            kept.append((max(first, last - room), last))
        room -= last - first
    return {**latest, source: tuple(reversed(kept))}


def rescue(
    rescued: Mapping[str, bytes],
    latest: Mapping[str, Sequence[Span]],
    hole: range,
    part: int,
    read: Callable[[int], bytes],
) -> dict[str, bytes]:
    """The last lines in `hole`, by source. `rescued` has those before `part`, which is about to go."""
    found = {}
    for source, spans in latest.items():
        text = rescued.get(source, b"") if spans[0][0] < part else b""
        for first, last in spans:
            if (size := min(last, hole.stop) - (start := max(first, part))) > 0:
                text += read(start)[:size].removesuffix(b"\n") + b"\n"
        if text:
            found[source] = text
    # They are read at the hole's last offsets, so they must fit in it.
    share = min(_SOURCE_BYTES, min(_ALL_BYTES, len(hole) // 2) // max(1, len(found)))
    return {source: _last_lines(text, share) for source, text in found.items()}


def _last_lines(text: bytes, size: int) -> bytes:
    """At most `size` bytes, from the start of a line unless the last one is longer."""
    if len(text) <= size:
        return text
    return text[text.find(b"\n", -size - 1, -1) + 1 or len(text) - size :]
