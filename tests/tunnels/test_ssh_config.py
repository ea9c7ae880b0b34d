import base64
import hmac
import re
import stat
from unittest import mock

import pytest

from skyhop.client import ssh_config
from skyhop.spec.config import read_config
from tests.tunnels.clusters import Cluster, refresh

INCLUDE = b'Include "~/.skyhop/ssh/config"'


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SKYHOP_HOME", raising=False)
    monkeypatch.delenv(ssh_config.OPT_OUT, raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh" / "config"


def add(name, nodes):
    """Refreshes as if the server had gained this cluster."""
    with mock.patch.object(ssh_config, "_fetch_node_counts", lambda _: {name: nodes}):
        ssh_config.refresh(only=name)


def hosts(home):
    return " ".join(re.findall(r"^Host (.*)", (home / ".skyhop/ssh/config").read_text(), re.M)).split()


@pytest.mark.parametrize(
    ("content", "ending"),
    [(b"", b"\n"), (b"Host x\n  User \xff", b"\n"), (b"Host x\r\n  User y\r\n", b"\r\n")],
)
def test_one_line_goes_on_top_of_a_linked_file(config, tmp_path, content, ending):
    real = tmp_path / "dotfiles"
    real.write_bytes(content)
    real.chmod(0o640)
    config.symlink_to(real)
    add("a", 1)
    add("b", 2)
    assert config.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert real.read_bytes() == INCLUDE + ending + content
    assert hosts(tmp_path) == ["a", "a.skyhop", "b", "b.skyhop", "b-worker1", "b-worker1.skyhop"]


def test_a_new_config_is_private(config):
    config.parent.rmdir()
    add("a", 1)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (config.parent, config)] == [0o700, 0o600]


def test_a_read_only_file_is_left_with_a_warning(config, capsys):
    config.write_text("Host x\n")
    config.chmod(0o444)
    add("a", 1)
    assert config.read_text() == "Host x\n"
    assert INCLUDE.decode() in capsys.readouterr().err


def test_opting_out_still_writes_the_entries(config, tmp_path, monkeypatch):
    monkeypatch.setenv(ssh_config.OPT_OUT, "1")
    add("a", 1)
    assert not config.exists() and "a" in hosts(tmp_path)


def test_the_users_own_hosts_win(config, tmp_path, capsys):
    config.write_text("Include more/*\nHOST=Mine gpu* !gpu-free\nMatch host m1,m2\nHost *\n")
    (config.parent / "more").mkdir()
    (config.parent / "more" / "work").write_text('Include config\nHost "deep" free-worker1\n')
    salt = bytes(20)
    hashed = b"|1|%s|%s" % tuple(map(base64.b64encode, (salt, hmac.digest(salt, b"secret", "sha1"))))
    (config.parent / "known_hosts").write_bytes(b"[seen]:22,other k k\n|1|broken\n" + hashed + b" k k\n")
    for name in ("mine", "gpu1", "m2", "deep", "seen", "secret", "localhost", "gpu-free"):
        add(name, 1)
    add("free", 2)
    assert [name for name in hosts(tmp_path) if not name.endswith(".skyhop")] == ["free", "gpu-free"]
    assert "`ssh mine.skyhop`" in capsys.readouterr().err


def test_nothing_raises_and_no_server_starts(config, tmp_path, monkeypatch, capsys):
    add("a", 1)
    add("bad\nHost *", 1)
    ssh_config.refresh()
    assert hosts(tmp_path) == ["a", "a.skyhop"]
    assert not (tmp_path / ".skyhop" / "state.db").exists()
    monkeypatch.setenv("SKYHOP_HOME", str(config / "under a file"))
    ssh_config.refresh()
    assert "Cannot update" in capsys.readouterr().err


def test_entries_go_with_their_cluster(sky):
    Cluster.launch(sky, "brief", "--infra", "local")
    assert hosts(sky.user_home) == ["brief", "brief.skyhop"]
    sky.run("down", "-y", "brief")
    refresh(sky)
    assert hosts(sky.user_home) == []


@pytest.mark.parametrize("key", ["networking", "networking_mode"])
@pytest.mark.parametrize("mode", ["portforward", "nodeport"])
def test_skypilots_networking_keys_are_accepted_with_a_warning(key, mode):
    layer = read_config({"kubernetes": {key: mode}}, "config")
    assert layer.data == {"kubernetes": {key: mode}}
    [warning] = layer.warnings
    assert f"kubernetes.{key}" in warning and "Ignored" in warning
