"""A damaged backup is refused, and changes nothing."""

import gzip
import io
import shutil
import tarfile
from contextlib import suppress

import msgspec
import pytest
from sqlalchemy import create_engine

from skyhop.server.backups import restoring, writing
from skyhop.spec.errors import SkyhopError
from skyhop.store.database import migrate
from skyhop.wire.home import Home
from tests.fuzz.junk import ROUNDS, mangled, spoiled, tally
from tests.team.walks.core import seed

_SHOWN = (SkyhopError, OSError)  # as errors, by `skyhop api restore`


@pytest.fixture
def members(tmp_path, monkeypatch):
    """The names and contents of a real backup."""
    monkeypatch.setattr(
        restoring, "_lock_out_servers", lambda _: None
    )  # its locks last until the process ends
    (home := Home(tmp_path / "old")).make()
    (home.path / "server.yaml").write_text("{}")
    with create_engine("sqlite://").begin() as db:
        migrate(db)
        seed(db)
        writing.write_rows(spool := io.BytesIO(), db)
    with tarfile.open(fileobj=io.BytesIO(b"".join(writing.archive(spool, home)))) as packed:
        return [(info.name, packed.extractfile(info).read()) for info in packed]


def _packed(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as packed:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            packed.addfile(info, io.BytesIO(content))
    return file.getvalue()


def test_a_damaged_backup(dice, members, tmp_path):
    homes = (Home(tmp_path / f"new{number}" / "home") for number in range(ROUNDS))

    def make():
        changed, at = list(members), dice.choice((0, -1, dice.randrange(len(members))))
        name, content = members[at]
        if (kind := dice.randrange(5)) == 0:
            return mangled(dice, gzip.compress(_packed(members)))
        if kind == 1:
            return gzip.compress(mangled(dice, _packed(members)))
        if kind == 2 or name.startswith("home"):
            changed[at] = mangled(dice, name.encode()).decode(errors="replace"), content
        elif kind == 3:
            changed[at] = name, mangled(dice, content)
        else:
            form = msgspec.msgpack if at else msgspec.json
            with suppress(TypeError, OverflowError, UnicodeError):
                changed[at] = name, form.encode(spoiled(dice, form.decode(content)))
        return gzip.compress(_packed(changed))

    def read(data):
        try:
            restoring.restore(io.BytesIO(data), home := next(homes), replace=False)
        except _SHOWN:
            assert [path for path in home.path.parent.rglob("*") if path.is_file()] == []
            raise
        finally:
            shutil.rmtree(home.path.parent)

    read(gzip.compress(_packed(members)))
    assert tally(rounds := ROUNDS // 80, make, read, _SHOWN) < rounds


def test_damage_that_shows_before_the_checksum_is_called_damage(members, tmp_path):
    header, rows = members[0], next(each for each in members if b"cluster_id" in each[1])
    for damaged in (
        [(header[0], header[1].replace(b'"revision":"0', b'"revision":"!'))],
        [header, (rows[0], rows[1].replace(b"cluster_id", b"clustxr_id"))],
        [header, rows, rows],
    ):
        with pytest.raises(SkyhopError, match="not a whole skyhop backup"):
            restoring.restore(
                io.BytesIO(gzip.compress(_packed(damaged))), Home(tmp_path / "new"), replace=False
            )
