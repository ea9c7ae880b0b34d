"""The key that encrypts secrets in the database, and is kept outside it. Every server has one."""

from __future__ import annotations

import logging
import os
import secrets
from pathlib import Path

from sqlalchemy import Connection

from skyhop.common.files import write_atomic
from skyhop.spec.errors import SkyhopError
from skyhop.store import encryption, reencryption
from skyhop.store.database import Database
from skyhop.wire.home import Home

FILE_NAME = "secret.key"

_log = logging.getLogger(__name__)
_MIN_CHARS = 32


def in_variable() -> str | None:
    key = os.environ.get(encryption.KEY_VARIABLE, "").strip()
    return _checked(key, encryption.KEY_VARIABLE) if key else None


def in_file(home: Home) -> str | None:
    path = home.path / FILE_NAME
    try:
        return _checked(path.read_text(encoding="utf-8-sig", errors="replace").strip(), str(path))
    except FileNotFoundError:
        return None


def find(home: Home) -> str | None:
    """The key that new rows are encrypted with."""
    return in_variable() or in_file(home)


def find_matching(encrypted: str, home: Home) -> str | None:
    """Which of this server's keys opens that text. The file is not read if the variable's does."""
    if (key := in_variable()) and encryption.can_decrypt(encrypted, key):
        return key
    return key if (key := in_file(home)) and encryption.can_decrypt(encrypted, key) else None


def create(folder: Path) -> str:
    """Writes a new key, which is whole and on disk before anything is encrypted with it."""
    key = secrets.token_urlsafe(32)
    write_atomic(folder / FILE_NAME, f"{key}\n".encode())
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
    return key


async def unlock(home: Home, db: Database) -> None:
    """Puts the key in use, and encrypts with it whatever is plain or under the file's earlier key.

    Only the server that holds the lock or the lease calls it, before anything reads a row.
    """
    key_check = await db.run(reencryption.key_check)
    old_key = find_matching(key_check, home) if key_check else None
    if key_check and not old_key:
        raise SkyhopError(
            "The database was encrypted with a key that this server does not have. Put its key back as "
            f"{home.path / FILE_NAME}, or set {encryption.KEY_VARIABLE} to it. If it is lost for good, run "
            "`skyhop api restore --replace` with a personal server's backup, or start afresh with another "
            "SKYHOP_HOME."
        )
    key = find(home) or create(home.path)

    def reencrypt(connection: Connection) -> bool:
        reencryption.use_key(connection, key, old_key)
        return reencryption.needs_compaction(connection)

    if await db.run(reencrypt):
        try:
            await db.compact()
        except SkyhopError as error:
            _log.warning("%s Its file may hold unencrypted secrets until a later start succeeds.", error)
        else:
            await db.run(reencryption.save_compacted)


def _checked(key: str, source: str) -> str:
    if len(key) < _MIN_CHARS:
        raise SkyhopError(
            f"The key in {source} is too short. It needs {_MIN_CHARS} random characters or more."
        )
    return key
