from types import SimpleNamespace

from skyhop.control.gc import orphans
from skyhop.providers.belongings import Belonging


def test_a_disk_that_was_registered_again_by_its_id_is_no_orphan(monkeypatch):
    row = SimpleNamespace(volume=SimpleNamespace(name_on_backend="vol-1"))
    monkeypatch.setattr(orphans.volumes, "find", lambda db: [row])
    disks = [Belonging("disk", name, "us-east-1", None, None, "data-0a1b") for name in ("vol-1", "vol-2")]
    assert [bool(reason) for reason in orphans._reasons(None, disks)] == [False, True]
