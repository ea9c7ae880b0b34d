"""The server's log as text, or as one JSON object a line for collectors. Neither shows a credential."""

from __future__ import annotations

import json
import logging
import os
import socket
from collections.abc import Iterable
from datetime import UTC, datetime

from skyhop.common.log_limit import should_log
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.exhaustion import exhausted_resource, server_exhausted_message
from skyhop.spec.redaction import hide_in_message

# A line for each call. Only a structured log has them: a terminal's would show little else.
calls = logging.getLogger("skyhop.calls")


def apply(handlers: Iterable[logging.Handler]) -> None:
    chosen = _choice("SKYHOP_LOG_FORMAT", "text", "json")
    # Only skyhop's own loggers: those of libraries would show what they send.
    logging.getLogger("skyhop").setLevel(_choice("SKYHOP_LOG_LEVEL", "info", "debug").upper())
    calls.setLevel(logging.INFO if chosen == "json" else logging.WARNING)
    for handler in handlers:
        handler.setFormatter(_Json() if chosen == "json" else _Text("%(asctime)s %(levelname)s %(message)s"))
        handler.addFilter(_summarize_exhaustion)


def _choice(variable: str, default: str, other: str) -> str:
    chosen = os.environ.get(variable, "").strip().lower() or default
    if chosen not in (default, other):
        raise InvalidSkyPilotConfigError(f"{variable} is {chosen!r}. Set it to {default} or {other}.")
    return chosen


def _summarize_exhaustion(record: logging.LogRecord) -> bool:
    """Replaces all the tracebacks that one exhausted resource causes with a single line."""
    if record.exc_info and (resource := exhausted_resource(record.exc_info[1])):
        # Each handler filters the same record.
        if not vars(record).setdefault("is_first", should_log(resource)):
            return False
        record.msg, record.args, record.exc_info = server_exhausted_message(resource), (), None
    return True


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hide_in_message(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "host": socket.gethostname(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(
            {key: hide_in_message(value) if isinstance(value, str) else value for key, value in entry.items()}
        )
