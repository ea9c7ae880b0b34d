"""Objects for an administrator to apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skyhop.client.caller import caller
from skyhop.client.transport import Transport, url
from skyhop.wire.accelerators import ManifestCall


def manifest(infra: str, kind: str, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    call = ManifestCall(caller(), infra, kind, dict(options))
    return Transport().call("POST", url("manifests"), call, reply=list[dict[str, Any]])
