"""The rows of named volumes. Like those in `records`, they are a stored format."""

from __future__ import annotations

from typing import Literal

from sqlalchemy import Connection, delete, select

from skyhop.placement.plan import Volume
from skyhop.store.rows import NamedRows
from skyhop.store.tables import events, requests, volumes
from skyhop.wire.reasons import HasReason


class NamedVolume(HasReason, omit_defaults=True):
    volume: Volume
    user: str
    created_at: float
    last_use: str = ""
    creation_yaml: str | None = None
    attached_at: float | None = None

    # Written by requests.
    goal: Literal["present", "gone"] = "present"
    purged: bool = False

    # What the back end last said. It has a reason only while it is not ready.
    made: bool = False
    size_gb: int | None = None

    @property
    def name(self) -> str:
        return self.volume.spec.name


def subject(name: str) -> str:
    """The subject of a volume's requests, events and signals."""
    return f"volume/{name}"


_rows = NamedRows(volumes, NamedVolume, "volume")
get, find, save, remove = _rows.get, _rows.find, _rows.save, _rows.remove


def forget_events(db: Connection) -> None:
    """Drops the events of volumes that have no request left to show them."""
    unasked = events.c.subject.not_in(select(requests.c.subject))
    db.execute(delete(events).where(events.c.subject.startswith(subject("")), unasked))
