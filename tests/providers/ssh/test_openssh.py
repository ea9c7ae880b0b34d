import asyncssh
import pytest

from skyhop.providers.remote import openssh
from skyhop.providers.remote.destination import SshDestination


def options(tmp_path, config):
    (tmp_path / "config").write_text(config)
    route = openssh.route(SshDestination("a", config_files=(str(tmp_path / "config"),), home=str(tmp_path)))
    return asyncssh.SSHClientConnectionOptions(
        config=None, client_keys=None, known_hosts=None, **route.options
    )


def test_algorithms_that_only_openssh_has_are_skipped(tmp_path):
    config = "KexAlgorithms new@openssh.com,curve25519-sha256\nCiphers ^new,aes256-ctr\nMACs +new\n"
    found, usual = options(tmp_path, config), options(tmp_path, "")
    assert found.kex_algs == [b"curve25519-sha256"]
    assert found.encryption_algs[0] == b"aes256-ctr" and len(found.encryption_algs) > 1
    assert found.mac_algs == usual.mac_algs


def test_a_list_with_nothing_usable_does_not_fall_back(tmp_path):
    with pytest.raises(ValueError, match="new"):
        options(tmp_path, "KexAlgorithms new\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_configs_and_their_includes_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "config").write_bytes(f"# café\r\nInclude {tmp_path}/more\r\n".encode(encoding))
    (tmp_path / "more").write_bytes("Host\xa0a\r\r\n  Port 2222\r\n".encode("utf-16"))
    assert openssh.route(SshDestination("a", config_files=("~/config",), home=str(tmp_path))).port == 2222
