"""What the server says when it runs out of files, memory, ports or disk: to its log once, and to callers."""

from __future__ import annotations

import logging

from skyhop.providers.exhaustion import once
from skyhop.spec.exhaustion import Shortage, shortage

_REMEDIES: dict[Shortage, str] = {
    "open files": "Raise its limit with `ulimit -n` if this lasts",
    "memory": "Give it more if this lasts",
    "disk space": "Free some on the disk of its state folder or its database",
    "network ports": "See what holds this machine's ports if this lasts",
    "processes": "Raise its limit with `ulimit -u` if this lasts",
}


def explain(lacking: Shortage) -> str:
    return f"The server is out of {lacking}. {_REMEDIES[lacking]}; it recovers by itself."


class SayOnce(logging.Filter):
    """Replaces all the tracebacks that one shortage causes, wherever they are logged, with one line."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and (lacking := shortage(record.exc_info[1])):
            # Each handler filters the same record.
            if not vars(record).setdefault("is_first", once(lacking)):
                return False
            record.msg, record.args, record.exc_info = explain(lacking), (), None
        return True
