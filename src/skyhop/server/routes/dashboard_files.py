"""Serves the dashboard's files. They hold no data, so they are public."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

import skyhop

_FOLDER = Path(skyhop.__file__).parent / "dashboard"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # The browser then refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def redirect() -> Response:
    """The address is relative, so that it stays under a proxy's prefix."""
    return RedirectResponse("dashboard/")


async def file(request: Request, name: str) -> Response:
    if (path := _files().get(name or "index.html")) is None:
        return PlainTextResponse("The dashboard has no such file.", 404, _HEADERS)
    content = path.read_bytes()
    tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, {**_HEADERS, "ETag": tag})
    return Response(content, 200, {**_HEADERS, "ETag": tag}, _TYPES[path.suffix])


@cache
def _files() -> dict[str, Path]:
    """The files by name. A name from a request is looked up here, and never joined to a path."""
    found = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in found}
