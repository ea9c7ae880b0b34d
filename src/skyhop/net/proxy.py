"""Chooses the proxy for an address, from `https_proxy`, `http_proxy` and `no_proxy`.

Nothing uses aiohttp's `trust_env` in its place. That reads only this process's variables, knows no CIDR
ranges, and sends the passwords in `~/.netrc`.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

_ALWAYS_DIRECT = ("localhost", "127.0.0.0/8", "::1")


def proxy_for(
    url: str, env: Mapping[str, str], *, configured: str | None = None, upper_case_first: bool = False
) -> str | None:
    """The proxy's URL, or None for a direct connection. A `configured` proxy beats the variables.

    Of a variable that is set in both cases, curl takes the lower-case one, and kubectl the upper-case one.
    Raises ValueError for an address that cannot be used, without quoting it: it may hold a password.
    """

    def variable(name: str) -> str:
        first, second = (name.upper(), name) if upper_case_first else (name, name.upper())
        return env.get(first) or env.get(second) or ""

    target = _split(url, ("https", "http"), "the server")
    proxy = configured
    if not proxy and not _is_exempt(target, variable("no_proxy")):
        proxy = variable(f"{target.scheme}_proxy")
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    _split(proxy, ("http", "https", "socks5", "socks5h"), "the proxy")
    return proxy


def _split(url: str, schemes: tuple[str, ...], what: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ValueError(f"{what} must be an address of the form {'|'.join(schemes)}://HOST[:PORT]")


def _is_exempt(target: SplitResult, no_proxy: str) -> bool:
    port = target.port or (443 if target.scheme == "https" else 80)
    rules = [*_ALWAYS_DIRECT, *(rule.strip().lower() for rule in no_proxy.split(","))]
    return any(_covers(rule.removesuffix(f":{port}"), target.hostname or "") for rule in rules if rule)


def _covers(rule: str, host: str) -> bool:
    """A rule is an address, a CIDR range, a domain with its subdomains, or `*`."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        return rule == "*" or f".{host}".endswith("." + rule.lstrip("*."))
