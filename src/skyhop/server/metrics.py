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
    """ASGI middleware that measures each call, and puts itself into the call's scope.

    It counts by route, never by path or by a method as sent: callers must not be able to add labels.
    """

    app: ASGIApp
    open: int = 0
    answered: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by method, route and status
    times: defaultdict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))  # by route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def watched(message: Message) -> None:
            if message["type"].endswith(("response.start", "websocket.accept")):
                self._record(scope, message.get("status", 101), time.perf_counter() - started)
            await send(message)

        scope[SCOPE_KEY] = self
        self.open += 1
        try:
            await self.app(scope, receive, watched)
        finally:
            self.open -= 1

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = given if (given := scope.get("method", "GET")) in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        self.answered[method, route, str(status)] += 1
        self.times[route].observe(seconds)
        if logformat.calls.isEnabledFor(logging.INFO) and route not in _PROBES:
            # Not the path or the query, which may hold a one-time code.
            fields = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
            fields["user"] = getattr(scope.get("skyhop.principal"), "name", None)
            logformat.calls.info("%s %s %d", method, route, status, extra={"fields": fields})
