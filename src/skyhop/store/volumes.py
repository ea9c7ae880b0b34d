"""The rows of named volumes. Like those in `records`, they are a stored format."""

from __future__ import annotations

from typing import Literal

from sqlalchemy import Connection, delete, insert, select, update

from skyhop.placement.plan import Volume
from skyhop.store import writes
from skyhop.store.rows import decode_all, decode_first, encode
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


def get(db: Connection, name: str) -> NamedVolume | None:
    return decode_first(db, NamedVolume, select(volumes.c.doc).where(volumes.c.name == name))


def find(db: Connection) -> list[NamedVolume]:
    return decode_all(db, NamedVolume, select(volumes.c.doc).order_by(volumes.c.name))


def add(db: Connection, row: NamedVolume) -> None:
    db.execute(insert(volumes), {"name": row.name, "doc": encode(row)})
    writes.record(db, "volume", row.name)


def save(db: Connection, row: NamedVolume) -> None:
    db.execute(update(volumes).where(volumes.c.name == row.name).values(doc=encode(row)))
    writes.record(db, "volume", row.name)


def remove(db: Connection, name: str) -> None:
    db.execute(delete(volumes).where(volumes.c.name == name))


def forget_events(db: Connection) -> None:
    """Drops the events of volumes that have no request left to show them."""
    unasked = events.c.subject.not_in(select(requests.c.subject))
    db.execute(delete(events).where(events.c.subject.startswith(subject("")), unasked))
