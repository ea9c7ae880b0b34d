"""Hides credentials in data that is about to be shown."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

HIDDEN = "<redacted>"

_SECRET_KEY = (
    r"(?i)(?:token|password|passwd|secret|credentials?|authorization|(?:api|access|private)[-_]?key)$|^db$"
)
_CHOICES = {("credentials", word) for word in ("auto", "mine", "node")}  # of `data.credentials`
_SECRET_VARIABLE = r"(?i)token|passw|secret|credential|key"


def hide_credentials(value: Any, key: str = "") -> Any:
    """A copy without what looks like a credential: by its key, its variable's name or its place in a URL."""
    if isinstance(value, dict):
        hidden = {name: hide_credentials(item, name) for name, item in value.items()}
        if "value" in value and re.search(_SECRET_VARIABLE, str(value.get("name"))):
            hidden["value"] = HIDDEN
        return hidden
    if isinstance(value, list):
        return [hide_credentials(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(_SECRET_KEY, key) and (key, value) not in _CHOICES:
        return HIDDEN
    value = re.sub(r"(https?://)[^/@\s]+@", rf"\1{HIDDEN}@", value)
    return re.sub(r"(?i)((?:token|password|secret|key)=)[^&\s]+", rf"\1{HIDDEN}", value)


def hide_values(value: Any, secrets: Collection[str]) -> Any:
    """A copy with each of `secrets` hidden wherever it occurs, in keys too."""
    if not secrets:
        return value
    pattern = re.compile("|".join(re.escape(secret) for secret in sorted(secrets, key=len, reverse=True)))

    def hide(item: Any) -> Any:
        if isinstance(item, dict):
            return {hide(key): hide(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [hide(inner) for inner in item]
        return pattern.sub(HIDDEN, item) if isinstance(item, str) else item

    return hide(value)
