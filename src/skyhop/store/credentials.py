"""What is known of the keys that other rows were admitted with. Like `records`, a stored format."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
from sqlalchemy import Connection, delete, insert, select

from skyhop.store.rows import encode
from skyhop.store.tables import credentials


class Credentials(msgspec.Struct, frozen=True, omit_defaults=True):
    account: str = ""  # the one that they belong to, if the provider can tell
    rotated: dict[str, str] | None = None  # the secret variables that have taken their place


def load(db: Connection) -> dict[str, Credentials]:
    found = db.execute(select(credentials.c.id, credentials.c.doc))
    return {key: msgspec.json.decode(doc, type=Credentials) for key, doc in found}


def replace_all(db: Connection, rows: Mapping[str, Credentials]) -> None:
    db.execute(delete(credentials))
    for key, row in rows.items():
        db.execute(insert(credentials), {"id": key, "doc": encode(row)})
