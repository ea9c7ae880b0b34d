import fcntl
import os
import socket
from pathlib import Path

import pytest

from skyhop.server import instance_lock as module
from skyhop.server.instance_lock import claim, is_on_network_disk, publish
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.wire.home import Address, Home


def claimed(home):
    listener, address = claim(home)
    listener.close()
    os.unlink(address.socket)
    return address


def test_a_folder_has_one_server(tmp_path):
    claimed(Home(tmp_path))
    with pytest.raises(ApiServerConnectionError, match="already using"):
        claim(Home(tmp_path))


def test_a_client_that_is_only_looking_does_not_turn_the_server_away(tmp_path, monkeypatch):
    home = Home(tmp_path)
    home.make()
    with open(home.server_lock, "wb") as look:
        fcntl.flock(look, fcntl.LOCK_SH)
        monkeypatch.setattr(module.time, "sleep", lambda _: look.close())
        assert claimed(home).pid == os.getpid()


def test_a_killed_servers_address_is_withdrawn(tmp_path):
    home = Home(tmp_path)
    home.make()
    publish(home, Address("socket", socket.gethostname(), 1, "0.1.0"))
    claimed(home)
    assert home.address() is None


def test_a_long_path_gets_a_short_socket(tmp_path):
    assert len(claimed(Home(tmp_path / ("x" * 150))).socket) < 100


def test_another_hosts_claim_lasts_while_it_is_fresh(tmp_path, monkeypatch):
    """On a network disk that does not share its locks."""
    monkeypatch.setattr(module, "_mounts", lambda: [("/", "lustre")])
    fresh, stale = Home(tmp_path / "fresh"), Home(tmp_path / "stale")
    for home in (fresh, stale):
        home.make()
        publish(home, Address("socket", "login7", 1, "0.1.0", True))
    os.utime(stale.address_file, (0, 0))
    with pytest.raises(ApiServerConnectionError, match="host login7"):
        claim(fresh)
    assert claimed(stale).on_network_disk


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/nas", True), ("/nas/me", True), ("/nasty", False), ("/nas/scratch/me", False), ("/auto/me", True)],
)
def test_the_nearest_and_latest_mount_decides(monkeypatch, path, expected):
    mounts = [("/", "ext4"), ("/nas", "nfs4"), ("/nas/scratch", "xfs"), ("/auto", "autofs"), ("/auto", "nfs")]
    monkeypatch.setattr(module, "_mounts", lambda: mounts)
    assert is_on_network_disk(Path(path)) is expected
