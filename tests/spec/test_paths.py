"""A failing disk or machine is not read as a missing file."""

import errno
import os

import pytest

from skyhop.client import remote
from skyhop.client.files.ignore import rules_for
from skyhop.common.files import exists, is_file
from skyhop.server.ha import pairing
from skyhop.spec.config import server_layer
from skyhop.wire import listening
from skyhop.wire.home import Home


def test_what_is_absent(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    assert not any(exists(f"{tmp_path}/{name}") for name in ("no", "file/no", "loop", "x" * 999, "a\0b"))
    assert exists(tmp_path / "loop", follow_symlinks=False)
    assert (is_file(tmp_path / "file"), is_file(tmp_path)) == (True, False)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOMEM])
@pytest.mark.parametrize(
    "decide",
    [
        lambda home: server_layer({"SKYHOP_HOME": str(home.path)}),
        lambda home: rules_for(os.fsencode(home.path)),
        pairing.database_url,
    ],
    ids=["a team's rules", "ignore files", "which database"],
)
def test_a_failed_look_decides_nothing(tmp_path, monkeypatch, decide, code):
    def fail(path, *args, stat=os.stat, **options):
        if os.fsdecode(path).startswith(str(tmp_path)):
            raise OSError(code, "failed")
        return stat(path, *args, **options)

    with monkeypatch.context() as patched, pytest.raises(OSError, match="failed"):
        patched.setattr(os, "stat", fail)
        decide(Home(tmp_path))


@pytest.mark.parametrize("read", [Home.address, listening.load, lambda _: remote._configured()])
def test_out_of_files_a_setting_is_not_taken_for_unset(tmp_path, monkeypatch, read):
    def fail(*_, **__):
        raise OSError(errno.EMFILE, "failed")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="failed"):
        patched.setattr("io.open", fail)
        patched.setattr("builtins.open", fail)
        read(Home(tmp_path))
