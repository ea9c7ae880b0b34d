"""Chooses the proxy for an API server as kubectl does."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit


def proxy_for(server: str, configured: str | None, env: Mapping[str, str]) -> str | None:
    """Raises ValueError for an address that cannot be used, without quoting it: it may hold a password."""
    target = _split(server, ("https", "http"), "its server")
    proxy = configured
    if not proxy and not _exempt(target, _variable(env, "no_proxy")):
        proxy = _variable(env, f"{target.scheme}_proxy")
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    _split(proxy, ("http", "https", "socks5", "socks5h"), "its proxy")
    return proxy


def _variable(env: Mapping[str, str], name: str) -> str:
    return env.get(name.upper()) or env.get(name) or ""


def _split(url: str, schemes: tuple[str, ...], what: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ValueError(f"{what} must be an address of the form {'|'.join(schemes)}://HOST[:PORT]")


def _exempt(target: SplitResult, no_proxy: str) -> bool:
    host = target.hostname or ""
    port = target.port or (443 if target.scheme == "https" else 80)
    rules = ["localhost", "127.0.0.0/8", "::1", *(rule.strip().lower() for rule in no_proxy.split(","))]
    return any(_covers(rule.removesuffix(f":{port}"), host) for rule in rules if rule)


def _covers(rule: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        return rule in ("*", host) or host.endswith("." + rule.lstrip("*."))
