"""A backup that is slow to begin does not leave its connection idle."""

import asyncio
import io
import tarfile
from types import SimpleNamespace

from skyhop.server.backups import writing
from skyhop.server.routes import monitoring
from skyhop.wire.home import Home


def test_a_backup_that_waits_sends_heartbeats_and_is_still_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "HEARTBEAT_S", 0.001)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "one").write_text("a log")

    async def fetch():
        keeping, pieces = asyncio.Lock(), []
        db = SimpleNamespace(run=lambda _: asyncio.sleep(0))
        ctx = SimpleNamespace(
            home=Home(tmp_path), files=SimpleNamespace(keeping=keeping), world=SimpleNamespace(db=db)
        )
        await keeping.acquire()  # as another backup does
        async for piece in monitoring._backup(ctx, ""):
            pieces.append(piece)
            if pieces[2:] == [writing.EMPTY_BLOCK] * 3:
                keeping.release()
        assert not keeping.locked()
        return b"".join(pieces)

    with tarfile.open(fileobj=io.BytesIO(asyncio.run(fetch()))) as archive:
        assert archive.extractfile("home/logs/one").read() == b"a log"
