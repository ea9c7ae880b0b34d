"""Who has uploaded what. Contents are stored once for all users, so each must be sent once by each."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from sqlalchemy import Connection, delete, func, insert, select

from skyhop.store.tables import blobs, grants, trees

# A tree is granted once its manifest and all its blobs are.
Kind = Literal["blob", "manifest", "tree"]


def held(db: Connection, user: str, kind: Kind, hashes: Collection[str]) -> set[str]:
    is_theirs = (grants.c.user_name == user) & (grants.c.kind == kind)
    return set(db.scalars(select(grants.c.hash).where(is_theirs, grants.c.hash.in_(hashes))))


def grant(db: Connection, user: str, kind: Kind, sizes: Mapping[str, int], now: float) -> None:
    if new := sizes.keys() - held(db, user, kind, list(sizes)):
        values = [{"user_name": user, "kind": kind, "hash": h, "size": sizes[h], "at": now} for h in new]
        db.execute(insert(grants), values)


def stored_bytes(db: Connection, user: str) -> int:
    return int(db.scalar(select(func.sum(grants.c.size)).where(grants.c.user_name == user)) or 0)


def forget(db: Connection, granted_before: float) -> None:
    """Drops the grants of what is no longer stored."""
    is_blob = select(blobs.c.hash).where(blobs.c.hash == grants.c.hash).exists()
    is_tree = select(trees.c.id).where(trees.c.id == grants.c.hash).exists()
    db.execute(delete(grants).where(grants.c.at < granted_before, ~is_blob, ~is_tree))
