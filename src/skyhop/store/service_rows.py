"""Reading and writing the rows of services, inside a transaction."""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import Connection, delete, select

from skyhop.store import rows, writes
from skyhop.store.managed import AdmittedTask
from skyhop.store.owner import OwnerRef
from skyhop.store.rows import decode_all, decode_first, save_named
from skyhop.store.services import Service
from skyhop.store.tables import events, services
from skyhop.wire.requests import Event

CHANGED = "services"  # the signal for a change to any of them
_EVENTS_KEPT = 2000


def subject(name: str) -> str:
    """Under which a service's events are stored."""
    return str(OwnerRef.service(name))


def service(db: Connection, name: str) -> Service | None:
    return decode_first(db, Service, select(services.c.doc).where(services.c.name == name))


def all_services(db: Connection) -> list[Service]:
    return decode_all(db, Service, select(services.c.doc).order_by(services.c.name))


def orders(db: Connection) -> list[tuple[str, AdmittedTask]]:
    """With the service's name: every version that could be rolled back to."""
    return [(each.name, version.admitted) for each in all_services(db) for version in each.versions]


def save(db: Connection, row: Service) -> None:
    save_named(db, services, row.name, row)
    writes.record(db, "service", row.name)


def add_events(db: Connection, name: str, messages: Collection[str], now: float) -> None:
    """Adds to the service's events. A service may live for years, so only the latest are kept."""
    if messages:
        rows.add_events(db, subject(name), [Event(now, "info", message) for message in messages])
        own = events.c.subject == subject(name)
        last = select(events.c.id).where(own).order_by(events.c.id.desc()).offset(_EVENTS_KEPT).limit(1)
        db.execute(delete(events).where(own, events.c.id <= last.scalar_subquery()))


def remove(db: Connection, name: str) -> None:
    db.execute(delete(services).where(services.c.name == name))
    db.execute(delete(events).where(events.c.subject == subject(name)))
