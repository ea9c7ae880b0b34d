"""Values as words of POSIX sh."""

from __future__ import annotations


def quote(value: bytes | str) -> bytes:
    """One word that stands for exactly `value`, which cannot hold NUL."""
    raw = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return b"'" + raw.replace(b"'", b"'\\''") + b"'"


def write_file(path: bytes, content: bytes | str) -> bytes:
    """A command that writes `content` to the word `path`. printf is built in, so no argv shows it."""
    return b"printf %s " + quote(content) + b" >" + path + b"\n"
