"""Reading and writing the rows of services, inside a transaction."""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import Connection, delete

from skyhop.store import rows
from skyhop.store.owner import OwnerRef
from skyhop.store.services import Service
from skyhop.store.tables import events, services
from skyhop.wire.requests import Event

CHANGED = "services"  # the signal for a change to any of them
_EVENTS_KEPT = 2000


def subject(name: str) -> str:
    """The key under which a service's events are stored."""
    return str(OwnerRef.service(name))


_rows = rows.NamedRows(services, Service, "service")
service, all_services, save = _rows.get, _rows.find, _rows.save


def add_events(db: Connection, name: str, messages: Collection[str], now: float) -> None:
    """Adds to the service's events. A service may live for years, so only the latest are kept."""
    if messages:
        rows.add_events(db, subject(name), [Event(now, "info", message) for message in messages])
        db.execute(delete(events).where(rows.is_spare_event(subject(name), _EVENTS_KEPT)))


def remove(db: Connection, name: str) -> None:
    _rows.remove(db, name)
    db.execute(delete(events).where(events.c.subject == subject(name)))
