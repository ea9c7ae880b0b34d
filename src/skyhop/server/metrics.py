"""Counts, times and logs the server's calls. `prometheus.py` publishes the figures."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skyhop.common.histogram import Histogram
from skyhop.server import logformat

SCOPE_KEY = "skyhop.metrics"

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_PROBES = ("/api/v1/live", "/api/v1/ready")


@dataclass
class CallMetrics:
    """By route, never by path or by a method as sent: callers must not be able to add labels."""

    open: int = 0
    answered: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by method, route and status
    times: defaultdict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))  # by route


class Measured:
    """ASGI middleware that keeps the `CallMetrics`, and puts them into each call's scope."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._metrics = CallMetrics()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def watched(message: Message) -> None:
            if message["type"].endswith("response.start"):
                self._record(scope, message["status"], time.perf_counter() - started)
            elif message["type"] == "websocket.accept":
                self._record(scope, 101, time.perf_counter() - started)
            await send(message)

        scope[SCOPE_KEY] = self._metrics
        self._metrics.open += 1
        try:
            await self._app(scope, receive, watched)
        finally:
            self._metrics.open -= 1

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = given if (given := scope.get("method", "GET")) in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.answered[method, route, str(status)] += 1
        self._metrics.times[route].observe(seconds)
        if logformat.calls.isEnabledFor(logging.INFO) and route not in _PROBES:
            # Not the path or the query, which may hold a one-time code.
            fields = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
            fields["user"] = getattr(scope.get("skyhop.principal"), "name", None)
            logformat.calls.info("%s %s %d", method, route, status, extra={"fields": fields})
