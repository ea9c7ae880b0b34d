"""The names under which a task's uploads travel."""

from __future__ import annotations

import re

from skyhop.spec.types import GitSource


def source_key(source: str | GitSource) -> str:
    if isinstance(source, str):
        return source
    # Without credentials, since the key may appear in a message.
    return f"git {re.sub(r'://[^/]*@', '://', source.url)} {source.ref or 'HEAD'}"


def is_url(source: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", source) is not None
