"""A backup that is slow to begin, or has no room."""

import asyncio
import errno
import io
import os
import tarfile
from types import SimpleNamespace

import pytest

from skyhop.client.api import save_backup
from skyhop.server.backups import writing
from skyhop.spec.errors import SkyhopError
from skyhop.wire.home import Home


def test_a_backup_that_waits_sends_heartbeats_and_is_still_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "HEARTBEAT_S", 0.001)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "one").write_text("a log")

    async def fetch():
        keeping, pieces = asyncio.Lock(), []
        db = SimpleNamespace(run=lambda _: asyncio.sleep(0))
        deps = SimpleNamespace(db=db, files=SimpleNamespace(keeping=keeping))
        ctx = SimpleNamespace(home=Home(tmp_path), deps=deps)
        await keeping.acquire()  # as another backup does
        async for piece in writing.stream(ctx, ""):
            pieces.append(piece)
            if pieces[2:] == [writing.EMPTY_BLOCK] * 3:
                keeping.release()
        assert not keeping.locked()
        return b"".join(pieces)

    with tarfile.open(fileobj=io.BytesIO(asyncio.run(fetch()))) as archive:
        assert archive.extractfile("home/logs/one").read() == b"a log"


def test_a_full_disk_at_the_client_names_the_file_and_leaves_nothing(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("skyhop.client.api._download_backup", fail)
    with pytest.raises(SkyhopError, match=r"Cannot write .*saved\.tgz: No space"):
        save_backup(tmp_path / "saved.tgz", overwrite=False)
    assert not list(tmp_path.iterdir())
