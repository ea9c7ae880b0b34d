"""Fetches a backup from the server."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import IO

from skyhop.client.retries import ConnectionLost, Retries
from skyhop.client.transport import OLD_SERVER_CALL_S, Transport, url
from skyhop.common.files import exists, open_atomic
from skyhop.spec.errors import SkyhopError


def save(path: Path, *, overwrite: bool) -> int:
    """Returns the size. The file appears whole or not at all, and only its owner can read it."""
    if exists(path) and not (overwrite and path.is_file()):
        raise SkyhopError(f"{path} exists. Choose another name, or add --overwrite if it is a file.")
    if not path.parent.is_dir():
        raise SkyhopError(f"There is no folder {path.parent}.")
    try:
        with open_atomic(path) as file:
            _fetch(file)
    except OSError as error:
        raise SkyhopError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return path.stat().st_size


def _fetch(file: IO[bytes]) -> None:
    """Each try starts again, since a backup is of one moment. Getting further than before is progress."""
    transport, retries, furthest = Transport(), Retries(), 0
    while True:
        file.seek(0)
        file.truncate()
        # Unpacked as it comes, since a proxy can make a reply that was cut short look whole.
        check = zlib.decompressobj(wbits=31)
        try:
            with transport.open("GET", url("backup"), old_server_s=OLD_SERVER_CALL_S) as body:
                while piece := body.some():
                    file.write(piece)
                    while piece:
                        check.decompress(piece, 1 << 20)
                        piece = check.unconsumed_tail
            check.flush()
            if not check.eof:
                raise ConnectionLost("the backup was cut short")
            return
        except (ConnectionLost, zlib.error) as error:
            if file.tell() > furthest:
                furthest = file.tell()
                retries.progressed()
            retries.pause(error if isinstance(error, ConnectionLost) else ConnectionLost(str(error)))
